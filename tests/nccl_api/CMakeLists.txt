# How clients find, configure and call the NCCL layer. ../nccl tests its collectives.

ccomm_ranks_program(test_nccl_api main.c ../nccl/member.c test_calls.c test_one_sided.c
                    test_settings.c)
target_link_libraries(test_nccl_api PRIVATE ccomm_nccl)
ccomm_ranks_tests(nccl-api test_nccl_api DEVICES cpu gpu)
# The library takes a GPU wherever it sees one.
set_property(TEST nccl-api-cpu-threads nccl-api-cpu-procs
             APPEND PROPERTY ENVIRONMENT CUDA_VISIBLE_DEVICES=)

ccomm_test_program(test_nccl_driver test_driver.c $<TARGET_OBJECTS:ccomm_nccl_objects>)
target_link_libraries(test_nccl_driver PRIVATE ccomm_collectives_static)
ccomm_fake_cuda_test(nccl-driver COMMAND test_nccl_driver)

if(CCOMM_HAVE_VERBS)
    ccomm_ranks_program(test_nccl_nics test_nics.c ../nccl/member.c)
    target_link_libraries(test_nccl_nics PRIVATE ccomm_nccl)
    add_dependencies(test_nccl_nics fake_verbs)
    ccomm_test(nccl-nics COMMAND test_nccl_nics)
    run_against(fake_verbs nccl-nics CUDA_VISIBLE_DEVICES= CCOMM_COLL_SCRATCH=4M)
endif()

# A sanitizer's runtime must be the first library to load, so nothing can be preloaded before it.
if(NOT CCOMM_SANITIZE)
    add_library(other_nccl SHARED other_nccl.c)
    set_target_properties(other_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/other_nccl)
    ccomm_test_program(test_nccl_loading test_loading.c)
    target_link_libraries(test_nccl_loading PRIVATE other_nccl ${CMAKE_DL_LIBS})
    # PyTorch has an RPATH, which comes before LD_LIBRARY_PATH.
    target_link_options(test_nccl_loading PRIVATE LINKER:--disable-new-dtags)
    target_compile_definitions(test_nccl_loading PRIVATE OTHER_NCCL="$<TARGET_FILE:other_nccl>"
                               CCOMM_NCCL="$<TARGET_FILE:ccomm_nccl>")
    add_dependencies(test_nccl_loading ccomm_nccl)
    ccomm_test(nccl-loading COMMAND env LD_PRELOAD=$<TARGET_FILE:ccomm_as_nccl>
               CUDA_VISIBLE_DEVICES= $<TARGET_FILE:test_nccl_loading>)

    set(CCOMM_TEST_NCCL_LEVEL "" CACHE PATH "What scripts/fetch-nccl prints, to compare with it")
    ccomm_tools_test(nccl-level COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/level.sh ${CMAKE_C_COMPILER}
                     $<TARGET_FILE:ccomm_nccl> $<TARGET_FILE:ccomm_as_nccl> ${CCOMM_TEST_NCCL_LEVEL})
endif()

foreach(client cupy jax)
    ccomm_test(nccl-${client} GPU COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/clients/run.sh
               $<TARGET_FILE:ccomm_as_nccl> ${client})
endforeach()
