/* libibverbs.so.1 is here a library that has none of its functions. */
#include "verbs/fixture.h"

static void forcing_verbs_says_what_to_install(rank_t *rank)
{
    ports_t ports;
    check_fails(try_a_port(rank, &ports), CCOMM_ERR_UNSUPPORTED, "install*libibverbs");
}

static void named_nic_says_what_to_install(rank_t *rank)
{
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    check_fails(ccomm_context_create(&config, &rank->context), CCOMM_ERR_INVALID,
                "CCOMM_VERBS_DEVICE is \"mlx5_0\"*install*libibverbs");
}

static const rank_test_t tests[] = {
    {RANK_TEST(forcing_verbs_says_what_to_install),
     .environment = "CCOMM_LINK=verbs CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(named_nic_says_what_to_install), .ranks = 1, .flags = RANKS_NO_CONTEXT,
     .environment = "CCOMM_VERBS_DEVICE=mlx5_0"},
    {0},
};

int main(int argc, char **argv)
{
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
