ccomm_ranks_program(test_pipe ends.c main.c test_failures.c test_streams.c traffic_kernel.cu)
ccomm_ranks_tests(pipe test_pipe DEVICES cpu gpu mixed)
