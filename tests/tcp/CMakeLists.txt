# The channel suite's port tests, with the link forced and with the link chosen between nodes.
function(tcp_conformance name setting)
    ccomm_ranks_tests(${name} test_channels DEVICES cpu gpu ARGS --scale 25 /port)
    set_property(TEST ${name}-cpu-threads ${name}-cpu-procs ${name}-gpu-threads ${name}-gpu-procs
                 APPEND PROPERTY ENVIRONMENT ${setting})
endfunction()
tcp_conformance(tcp-forced CCOMM_LINK=tcp)
tcp_conformance(tcp-nodes CCOMM_RANKS_PER_NODE=1)

ccomm_test_program(test_tcp_link late_streams.c main.c node.c pair.c test_driver.c test_guards.c
                   test_traffic.c)
foreach(name cc_now cc_stream_copy cc_stream_copy_rows cc_stream_store cc_stream_destroy)
    target_link_options(test_tcp_link PRIVATE LINKER:--wrap=${name})
endforeach()
target_link_libraries(test_tcp_link PRIVATE bootstrap_ranks ccomm_static ${CMAKE_DL_LIBS})
ccomm_test(tcp-link-cpu COMMAND test_tcp_link cpu)
ccomm_test(tcp-link-gpu GPU COMMAND test_tcp_link gpu)
ccomm_fake_cuda_test(tcp-link-fake-gpu COMMAND test_tcp_link fake)
ccomm_fake_cuda_test(tcp-link-late-gpu COMMAND test_tcp_link late)

ccomm_ranks_program(test_tcp_fallback fallback_test.c)
ccomm_test(tcp-fallback COMMAND test_tcp_fallback --procs)

ccomm_ranks_program(test_tcp_partition partition_test.c)
ccomm_test(tcp-two-hosts-partition COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/two_hosts.sh
           $<TARGET_FILE:test_tcp_partition> 4 cut)

if(CCOMM_BUILD_PROGRAMS)
    foreach(version 4 6)
        ccomm_test(tcp-two-hosts-ipv${version} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/two_hosts.sh
                   $<TARGET_FILE:ccomm-bench> ${version})
    endforeach()
endif()
