#include "groups/family.h"

int main(int argc, char **argv)
{
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){split_tests, shrink_tests, rebuild_tests, NULL});
}
