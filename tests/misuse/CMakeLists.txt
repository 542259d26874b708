ccomm_ranks_program(test_misuse main.c fixture.c calls.cu newer_calls.cu test_closed.c test_closing.c
                    test_look_ups.c test_versions.c)
ccomm_ranks_tests(misuse test_misuse DEVICES cpu gpu ARGS --patience 60)
