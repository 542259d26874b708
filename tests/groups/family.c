#include "groups/family.h"

void check_members(const rank_t *rank, ccomm_comm_t *comm, const int *members, int count)
{
    int self;
    int size;
    int all[MAX_TEST_RANKS];
    check_ok(ccomm_comm_rank(comm, &self));
    check_ok(ccomm_comm_size(comm, &size));
    check_equal(size, count);
    check_equal(members[self], rank->index);
    check_ok(ccomm_comm_all_gather(comm, &rank->index, all, sizeof rank->index));
    for (int i = 0; i < count; i++)
        check_equal(all[i], members[i]);
}

unsigned lost_ranks(ccomm_comm_t *comm, unsigned losses)
{
    int ranks[MAX_TEST_RANKS];
    int count;
    check_ok(ccomm_comm_lost_ranks(comm, losses, ranks, MAX_TEST_RANKS, &count));
    unsigned bits = 0;
    for (int i = 0; i < count; i++)
        bits |= 1U << ranks[i];
    return bits;
}

ccomm_status_t finish(ccomm_comm_t *comm)
{
    await(ccomm_comm_test(comm) != CCOMM_PENDING);
    return ccomm_comm_test(comm);
}

ccomm_child_config_t with_deadline(uint64_t setup_timeout_ns)
{
    ccomm_child_config_t config = CCOMM_CHILD_CONFIG_INIT;
    config.setup_timeout_ns = setup_timeout_ns;
    return config;
}

void connect_in_nodes(rank_t *rank, int ranks_per_node)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.ranks_per_node = ranks_per_node;
    check_ok(ccomm_comm_create(rank->context, &config, &rank->comm));
}
