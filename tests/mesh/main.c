#include "mesh/fixture.h"

int main(int argc, char **argv)
{
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){kernel_tests, reach_tests, setup_tests, NULL});
}
