ccomm_ranks_program(test_pipe bulk_kernel.cu ends.c main.c test_bulk.c test_failures.c
                    test_streams.c traffic_kernel.cu)
ccomm_ranks_tests(pipe test_pipe DEVICES cpu gpu mixed)
