#include "nccl/member.h"

int main(int argc, char **argv)
{
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){operation_tests, group_tests, creation_tests,
                                              failure_tests, memory_tests, program_tests,
#if TESTS_HAVE_CUDA
                                              gpu_tests,
#endif
                                              NULL});
}
