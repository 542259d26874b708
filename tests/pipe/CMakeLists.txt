ccomm_ranks_program(test_pipe bulk_kernel.cu ends.c main.c test_bulk.c test_cursors.c
                    test_failures.c test_streams.c traffic_kernel.cu)
ccomm_ranks_tests(pipe test_pipe DEVICES cpu gpu mixed)

ccomm_ranks_tests(pipe-tcp test_pipe DEVICES cpu ARGS --scale 25 /port)
set_property(TEST pipe-tcp-cpu-threads pipe-tcp-cpu-procs APPEND PROPERTY ENVIRONMENT CCOMM_LINK=tcp)
