ccomm_ranks_program(test_requests fixture.c kernel.cu main.c test_endings.c test_failures.c
                    test_order.c ../trace/timeline.c)
ccomm_ranks_tests(requests test_requests DEVICES cpu gpu)
ccomm_ranks_tests(requests-tcp test_requests DEVICES cpu gpu)
set_property(TEST requests-tcp-cpu-threads requests-tcp-cpu-procs requests-tcp-gpu-threads
                  requests-tcp-gpu-procs APPEND PROPERTY ENVIRONMENT CCOMM_RANKS_PER_NODE=1)
