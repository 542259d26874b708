#include <stdlib.h>

#include "collectives/player.h"

int main(int argc, char **argv)
{
    /* Ranks that are threads deadlock if their streams share a work queue. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    return ranks_main(argc, argv,
                      (const rank_test_t *[]){result_tests, transfer_tests, graph_tests, call_tests,
                                              retry_tests, failure_tests, average_tests,
                                              disagreement_tests, spreading_tests, zero_copy_tests,
                                              norm_tests, short_call_tests, local_region_tests,
                                              tuning_tests, NULL});
}
