ccomm_ranks_program(test_mesh main.c fixture.c kernels.cu test_kernels.c test_setup.c)
# So that a test can count the messages of set-up.
target_link_options(test_mesh PRIVATE LINKER:--wrap=cc_bootstrap_post)
ccomm_ranks_tests(mesh test_mesh DEVICES cpu gpu mixed)
