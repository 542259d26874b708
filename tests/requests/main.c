/* Requests of the user's own. CCOMM_LINK and CCOMM_RANKS_PER_NODE choose the link. */
#include "requests/fixture.h"

int main(int argc, char **argv)
{
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){order_tests, failure_tests, ending_tests, NULL});
}
