ccomm_ranks_program(test_primitives main.c fixture.c atomic_kernels.cu counter_kernels.cu
                    flag_kernels.cu put_kernels.cu test_atomics.c test_counters.c test_flags.c
                    test_puts.c)
ccomm_ranks_tests(primitives test_primitives DEVICES cpu gpu)
ccomm_ranks_tests(counters test_primitives DEVICES mixed ARGS overtake)

ccomm_test(primitives-tcp COMMAND test_primitives --scale 25 /port)
set_property(TEST primitives-tcp APPEND PROPERTY ENVIRONMENT CCOMM_LINK=tcp)
