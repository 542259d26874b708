ccomm_ranks_program(test_mesh main.c fixture.c kernels.cu test_kernels.c test_reach.c
                    test_setup.c ../device/failing_malloc.c)
# So that tests can count the messages of set-up, and fail its allocations.
target_link_options(test_mesh PRIVATE
                    LINKER:--wrap=cc_bootstrap_post,--wrap=malloc,--wrap=calloc,--wrap=realloc)
ccomm_ranks_tests(mesh test_mesh DEVICES cpu gpu mixed)
