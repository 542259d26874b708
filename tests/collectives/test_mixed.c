/* A group of a GPU rank, on the fake driver, and a CPU rank. */
#include <ccomm/collectives.h>

#include "support/ranks.h"

static void mixed_group_is_refused_on_every_rank(rank_t *rank)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->index == 0 ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU;
    check_ok(ccomm_context_create(&config, &rank->context));
    ranks_connect(rank);
    ccomm_coll_t *coll = NULL;
    check_fails(ccomm_coll_create(rank->comm, NULL, &coll), CCOMM_ERR_UNSUPPORTED,
                "cannot mix GPU and CPU ranks");
    check(!coll);
}

static const rank_test_t tests[] = {
    {RANK_TEST(mixed_group_is_refused_on_every_rank), .flags = RANKS_NO_CONTEXT},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
