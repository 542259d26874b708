/*
 * What must finish while the GPU's driver blocks every call of a process, as it does behind
 * cudaFree() while a kernel runs. They run on the fake driver, and test_hazards.c has their
 * counterparts for a real one.
 */
#include "stalls/fixture.h"

int main(int argc, char **argv)
{
    static const rank_test_t *const lists[] = {host_op_tests, process_tests, process_life_tests,
                                               NULL};
    return ranks_main(argc, argv, lists);
}
