/* What a job that rebuilds its groups needs from the links. */
#include "groups/family.h"
#include "support/holdings.h"

/* Ranks of one group in this thread. All but rank 0 force tcp. */
static void start_group(ccomm_context_t *const *contexts, int size, ccomm_link_t first_link,
                        ccomm_comm_t **comms)
{
    ccomm_id_t id;
    check_ok(ccomm_id_create(&id));
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = size;
    config.id = &id;
    for (int rank = 0; rank < size; rank++) {
        config.rank = rank;
        config.link = rank == 0 ? first_link : CCOMM_LINK_TCP;
        check_ok(ccomm_comm_start(contexts[rank], &config, &comms[rank]));
    }
    for (int i = 0; i < size; i++)
        check_ok(finish(comms[i]));
}

static ccomm_setup_t *post_port(ccomm_comm_t *comm, int peer, ccomm_channel_set_t **set)
{
    ccomm_setup_t *setup;
    check_ok(ccomm_setup_begin(comm, 0, &setup));
    check_ok(ccomm_setup_port_channels(setup, peer, 1, set));
    return setup;
}

/* Two ranks take turns at opening a port, until rank 0 leaves. Gives rank 1's result. */
static ccomm_status_t leave_after(rank_t *rank, int turns, ccomm_link_t first_link)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->device_kind;
    ccomm_context_t *contexts[] = {NULL, rank->context};
    ccomm_comm_t *comms[2];
    ccomm_channel_set_t *sets[2];
    check_ok(ccomm_context_create(&config, &contexts[0]));
    start_group(contexts, 2, first_link, comms);
    ccomm_setup_t *setups[] = {post_port(comms[0], 1, &sets[0]), post_port(comms[1], 0, &sets[1])};
    ccomm_status_t results[] = {CCOMM_PENDING, CCOMM_PENDING};
    for (int turn = 0; turn < turns; turn++) {
        if (results[turn % 2] == CCOMM_PENDING)
            results[turn % 2] = ccomm_setup_test(setups[turn % 2]);
        sleep_us(2000);
    }
    check_ok(ccomm_context_destroy(contexts[0]));
    return results[1] == CCOMM_PENDING ? ccomm_setup_finish(setups[1]) : results[1];
}

static void a_peer_that_leaves_at_any_step_of_set_up_is_lost(rank_t *rank)
{
    for (int turns = 1; turns <= 10; turns++) {
        check_note("after %d turns", turns);
        ccomm_status_t status = leave_after(rank, turns, CCOMM_LINK_TCP);
        if (status != CCOMM_OK)
            check_fails(status, CCOMM_ERR_PEER_LOST, "");
    }
}

/* Forcing different links stands in for the refused dial that a peer's death causes. */
static void a_link_is_blamed_only_if_the_peer_outlives_its_failure(rank_t *rank)
{
    check_fails(leave_after(rank, 3, CCOMM_LINK_DMA), CCOMM_ERR_PEER_LOST, "rank 0");
}

static void use_ports_and_trim(rank_t *rank, int size)
{
    ccomm_context_t *contexts[MAX_TEST_RANKS] = {0};
    ccomm_comm_t *comms[MAX_TEST_RANKS];
    ccomm_channel_set_t *set;
    for (int i = 0; i < size; i++)
        contexts[i] = rank->context;
    start_group(contexts, size, CCOMM_LINK_TCP, comms);
    for (int i = 0; i < size; i++)
        check_ok(ccomm_setup_finish(post_port(comms[i], i, &set)));
    for (int i = 0; i < size; i++)
        check_ok(ccomm_comm_destroy(comms[i]));
    check_ok(ccomm_context_trim(rank->context));
}

static void a_trim_releases_the_buffers_of_a_larger_group(rank_t *rank)
{
    use_ports_and_trim(rank, 1);
    int before = count_descriptors();
    use_ports_and_trim(rank, 12);
    await(count_descriptors() <= before);
    use_ports_and_trim(rank, 2);
}

const rank_test_t rebuild_tests[] = {
    {RANK_TEST(a_peer_that_leaves_at_any_step_of_set_up_is_lost), .ranks = 1,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(a_link_is_blamed_only_if_the_peer_outlives_its_failure), .ranks = 1,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(a_trim_releases_the_buffers_of_a_larger_group), .ranks = 1, .flags = RANKS_NO_COMM},
    {0},
};
