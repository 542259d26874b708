#include "nccl_api/suites.h"

int main(int argc, char **argv)
{
    hide_nccl_files();
    return ranks_main(
        argc, argv,
        (const rank_test_t *[]){setting_tests, call_tests, one_sided_tests, window_tests, NULL});
}
