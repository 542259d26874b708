#include "primitives/fixture.h"

int main(int argc, char **argv)
{
    return ranks_main(
        argc, argv,
        (const rank_test_t *[]){atomic_tests, flag_tests, counter_tests, put_tests, NULL});
}
