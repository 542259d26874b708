# The channel suite's port tests, with the link forced and with the link chosen between nodes.
function(tcp_conformance name setting)
    ccomm_ranks_tests(${name} test_channels DEVICES cpu gpu ARGS --scale 25 /port)
    set_property(TEST ${name}-cpu-threads ${name}-cpu-procs ${name}-gpu-threads ${name}-gpu-procs
                 APPEND PROPERTY ENVIRONMENT ${setting})
endfunction()
tcp_conformance(tcp-forced CCOMM_LINK=tcp)
tcp_conformance(tcp-nodes CCOMM_RANKS_PER_NODE=1)
