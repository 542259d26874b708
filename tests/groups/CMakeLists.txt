ccomm_ranks_program(test_groups main.c family.c test_rebuild.c test_shrink.c test_split.c)
ccomm_ranks_tests(groups test_groups DEVICES cpu gpu)
