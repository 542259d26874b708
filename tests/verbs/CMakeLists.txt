# Each is a libibverbs.so.1 in a folder of its own, which nothing finds by accident.
function(fake_verbs_library name)
    add_library(${name} MODULE ${ARGN})
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src
                                               ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ibverbs SUFFIX .so.1
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/${name})
endfunction()

function(run_against library test)
    set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT CCOMM_RANKS_PER_NODE=1 ${ARGN})
    set_property(TEST ${test} APPEND PROPERTY ENVIRONMENT_MODIFICATION CCOMM_VERBS_DEVICE=unset:
                 LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:${library}>)
endfunction()

fake_verbs_library(empty_verbs ../device/fake_cuda/incomplete_driver.c)
ccomm_ranks_program(test_no_verbs test_no_library.c fixture.c)
add_dependencies(test_no_verbs empty_verbs)
ccomm_test(verbs-no-library COMMAND test_no_verbs)
run_against(empty_verbs verbs-no-library)

if(NOT CCOMM_HAVE_VERBS)
    ccomm_test(verbs COMMAND sh -c "echo 'skipped, because this build has no RDMA' && exit 77")
    return()
endif()

set(versions ${CMAKE_CURRENT_SOURCE_DIR}/fake_verbs/versions.map)
fake_verbs_library(fake_verbs fake_verbs/fake_verbs.c)
target_link_options(fake_verbs PRIVATE LINKER:--version-script=${versions})

ccomm_ranks_program(test_fake_nics test_fake_nics.c fixture.c)
add_dependencies(test_fake_nics fake_verbs)
ccomm_fake_cuda_test(verbs-fake-nics COMMAND test_fake_nics)
run_against(fake_verbs verbs-fake-nics)

ccomm_ranks_program(test_warnings test_warnings.c fixture.c)
target_link_options(test_warnings PRIVATE LINKER:--wrap=access,--wrap=readlink)
add_dependencies(test_warnings fake_verbs)
ccomm_fake_cuda_test(verbs-fake-warnings COMMAND test_warnings)
run_against(fake_verbs verbs-fake-warnings)

# With the shallowest queue, and a small max_msg_sz that is enforced.
ccomm_test(verbs-fake-channels COMMAND test_channels --scale 10 /port)
run_against(fake_verbs verbs-fake-channels CCOMM_LINK=verbs CCOMM_VERBS_QUEUE_DEPTH=4
            CCOMM_VERBS_ADAPTIVE_ROUTING=0)
ccomm_test(verbs-fake-adaptive COMMAND test_channels --scale 10 /port)
run_against(fake_verbs verbs-fake-adaptive CCOMM_LINK=verbs CCOMM_VERBS_ADAPTIVE_ROUTING=1)
ccomm_test(verbs-fake-requests COMMAND test_requests --scale 10)
run_against(fake_verbs verbs-fake-requests CCOMM_LINK=verbs CCOMM_VERBS_QUEUE_DEPTH=4)

# The shallow queue makes the proxy decode a counter's requests more than once.
ccomm_test(verbs-fake-primitives COMMAND test_primitives --scale 25 /port)
run_against(fake_verbs verbs-fake-primitives CCOMM_VERBS_QUEUE_DEPTH=4)

ccomm_test(verbs-fake-host-ops COMMAND test_host_ops --scale 10 /port)
run_against(fake_verbs verbs-fake-host-ops CCOMM_LINK=verbs CCOMM_VERBS_QUEUE_DEPTH=4)
ccomm_fake_cuda_test(verbs-fake-stalls COMMAND test_stalls over_verbs)
run_against(fake_verbs verbs-fake-stalls CCOMM_LINK=verbs)

ccomm_test_program(verbs-proxy-cost ${PROJECT_SOURCE_DIR}/tools/bench/verbs/proxy_cost.c)
target_link_libraries(verbs-proxy-cost PRIVATE ccomm_static ${CMAKE_DL_LIBS})
target_compile_definitions(verbs-proxy-cost PRIVATE FAKE_VERBS_PATH="$<TARGET_FILE:fake_verbs>")
target_link_options(fake_verbs PRIVATE LINKER:-soname,libibverbs.so.1)
add_dependencies(verbs-proxy-cost fake_verbs)
if(NOT CCOMM_SANITIZE)
    ccomm_test(verbs-proxy-cost COMMAND verbs-proxy-cost)
    run_against(fake_verbs verbs-proxy-cost)
endif()

ccomm_ranks_program(test_softroce test_softroce.c fixture.c)
if(TARGET ccomm-bench)
    set(bench $<TARGET_FILE:ccomm-bench>)
endif()
ccomm_test(verbs-softroce COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/softroce.sh
           $<TARGET_FILE:test_softroce> $<TARGET_FILE:test_channels>
           $<TARGET_FILE:test_collectives> ${bench})
set_tests_properties(verbs-softroce PROPERTIES LABELS softroce RUN_SERIAL ON TIMEOUT 900)
