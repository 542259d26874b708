/* Ordinary slips in a kernel, each of which must end in a status and harm nothing else. */
#include "misuse/fixture.h"

int main(int argc, char **argv)
{
    return ranks_main(
        argc, argv,
        (const rank_test_t *[]){closed_tests, closing_tests, look_up_tests, version_tests, NULL});
}
