#include "groups/family.h"

static ccomm_comm_t *split(ccomm_comm_t *parent, int color, int key)
{
    ccomm_comm_t *child;
    check_ok(ccomm_comm_split(parent, color, key, NULL, &child));
    return child;
}

static void a_strided_split_orders_by_key_and_then_by_old_rank(rank_t *rank)
{
    static const int keys[] = {7, 0, -3, 0, 7, 0};
    ccomm_comm_t *child = split(rank->comm, rank->index % 2 * 1000000, keys[rank->index]);
    if (rank->index % 2 == 0)
        check_members(rank, child, LIST(2, 0, 4));
    else
        check_members(rank, child, LIST(1, 3, 5));
}

static void a_rank_without_a_color_gets_no_child(rank_t *rank)
{
    ccomm_comm_t *child = split(rank->comm, rank->index % 3 ? 5 : CCOMM_NO_COLOR, 0);
    if (rank->index % 3)
        check_members(rank, child, LIST(1, 2));
    else
        check(child == NULL);
    check(split(rank->comm, CCOMM_NO_COLOR, 0) == NULL);

    int size;
    check_ok(ccomm_comm_split_start(rank->comm, CCOMM_NO_COLOR, 0, NULL, &child));
    check_ok(finish(child));
    check_ok(ccomm_comm_size(child, &size));
    check_equal(size, 0);
    check_fails(ccomm_comm_barrier(child), CCOMM_ERR_INVALID, "no ranks");
    check_ok(ccomm_comm_abort(child));
    check_ok(ccomm_comm_destroy(child));
}

static int color_in(uint64_t seed, int round, int index)
{
    uint64_t mixed = (seed + (uint64_t)round * 131 + (uint64_t)index + 1) * 0x9e3779b97f4a7c15;
    return (int)((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 62) - 1;
}

static void repeated_splits_match_a_model(rank_t *rank)
{
    for (int round = 0; round < 30; round++) {
        check_note("round %d", round);
        int color = color_in(rank->seed, round, rank->index);
        ccomm_comm_t *child = split(rank->comm, color, -rank->index);
        int members[MAX_TEST_RANKS];
        int count = 0;
        for (int other = rank->size - 1; other >= 0; other--)
            if (color_in(rank->seed, round, other) == color)
                members[count++] = other;
        if (color != CCOMM_NO_COLOR)
            check_members(rank, child, members, count);
        check_ok(ccomm_comm_destroy(child));
    }
}

static void nested_children_outlive_their_parents(rank_t *rank)
{
    ccomm_comm_t *half = split(rank->comm, rank->index / 3, -rank->index);
    check_ok(ccomm_comm_destroy(rank->comm));
    rank->comm = NULL;
    ccomm_comm_t *part = split(half, rank->index % 3 == 1, 0);
    check_ok(ccomm_comm_abort(half));
    int first = rank->index / 3 * 3;
    if (rank->index % 3 == 1) {
        check_members(rank, part, LIST(rank->index));
        check_members(rank, split(part, 0, 0), LIST(rank->index));
    } else {
        check_members(rank, part, LIST(first + 2, first));
    }
    check_ok(ccomm_comm_error(part, NULL));
}

static void a_parent_outlives_its_aborted_child(rank_t *rank)
{
    ccomm_comm_t *child = split(rank->comm, 0, 0);
    check_ok(ccomm_comm_abort(child));
    check_ok(ccomm_comm_destroy(child));
    check_members(rank, rank->comm, LIST(0, 1));
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void one_thread_drives_two_splits_of_three_ranks(rank_t *rank)
{
    ccomm_id_t id;
    check_ok(ccomm_id_create(&id));
    ccomm_comm_t *parents[3];
    ccomm_comm_t *children[3][2];
    for (int i = 0; i < 3; i++) {
        ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
        config.rank = i;
        config.size = 3;
        config.id = &id;
        check_ok(ccomm_comm_start(rank->context, &config, &parents[i]));
    }
    int number;
    for (int i = 0; i < 3; i++) {
        check_ok(finish(parents[i]));
        if (i > 0)
            check_fails(ccomm_comm_rank(children[0][0], &number), CCOMM_ERR_INVALID, "joining");
        check_ok(ccomm_comm_split_start(parents[i], 0, -i, NULL, &children[i][0]));
        check_ok(ccomm_comm_split_start(parents[i], i / 2, 0, NULL, &children[i][1]));
    }
    for (int i = 0; i < 3; i++) {
        check_ok(finish(children[i][1]));
        check_ok(ccomm_comm_rank(children[i][1], &number));
        check_equal(number, i % 2);
        check_ok(finish(children[i][0]));
        check_ok(ccomm_comm_rank(children[i][0], &number));
        check_equal(number, 2 - i);
    }
}

static void a_child_keeps_its_parents_pretend_nodes(rank_t *rank)
{
    static const int keys[] = {1, 3, 0, 2, 0};
    static const int nodes[] = {0, 1, 2, 1};
    connect_in_nodes(rank, 2);
    ccomm_comm_t *child =
        split(rank->comm, rank->index == 2 ? CCOMM_NO_COLOR : 0, keys[rank->index]);
    if (!child)
        return;
    check_members(rank, child, LIST(4, 0, 3, 1));
    for (int i = 0; i < 4; i++) {
        ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
        check_ok(ccomm_comm_rank_info(child, i, &info));
        check_equal(info.node, nodes[i]);
        check_equal(info.node_count, 3);
        check_equal(info.local_rank, i == 3);
    }
}

static void a_child_takes_its_own_deadline_and_passes_it_on(rank_t *rank)
{
    ccomm_child_config_t config = with_deadline(MILLISECONDS(700));
    ccomm_comm_t *child;
    ranks_meet(rank);
    check_ok(ccomm_comm_split(rank->comm, 0, 0, &config, &child));
    check_fails(ccomm_comm_receive(split(child, 0, 0), rank->peer, 0, NULL, 0), CCOMM_ERR_TIMEOUT,
                "700 ms");
}

static void a_child_takes_its_own_link(rank_t *rank)
{
    ccomm_child_config_t config = CCOMM_CHILD_CONFIG_INIT;
    config.link = rank->index ? CCOMM_LINK_DMA : CCOMM_LINK_TCP;
    ccomm_comm_t *child;
    ccomm_setup_t *setup;
    ccomm_channel_set_t *set;
    check_ok(ccomm_comm_split(rank->comm, 0, 0, &config, &child));
    check_ok(ccomm_setup_begin(child, 0, &setup));
    ccomm_setup_port_channels(setup, rank->peer, 1, &set);
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_MISMATCH, "tcp");
}

static void a_split_names_the_rank_that_never_calls(rank_t *rank)
{
    ccomm_child_config_t config = with_deadline(rank->index ? CCOMM_NEVER : MILLISECONDS(500));
    ccomm_comm_t *child;
    if (rank->index != 2)
        check_fails(ccomm_comm_split(rank->comm, 0, 0, &config, &child), CCOMM_ERR_TIMEOUT,
                    "for rank 2 in a split");
    ranks_meet(rank);
    if (rank->index == 2)
        check_fails(ccomm_comm_split(rank->comm, 0, 0, &config, &child), CCOMM_ERR_PEER_LOST,
                    "rank 0 has given up");
    check_members(rank, split(rank->comm, 0, 0), LIST(0, 1, 2));
}

static void a_death_fails_a_split_that_has_no_deadline(rank_t *rank)
{
    ccomm_child_config_t config = with_deadline(CCOMM_NEVER);
    ccomm_comm_t *child = NULL;
    if (rank->index != 2)
        check_ok(ccomm_comm_split_start(rank->comm, 0, 0, &config, &child));
    ranks_meet(rank);
    if (rank->index == 2)
        rank_end(rank, RANK_IS_KILLED);
    check_fails(finish(child), CCOMM_ERR_PEER_LOST, "rank 2 has died");
}

/* Rank 2 never calls the split, so only an abort or a destroy can end it. */
static void end_a_split(rank_t *rank, ccomm_comm_t **ended, ccomm_comm_t **child,
                        ccomm_status_t (*ending)(ccomm_comm_t *))
{
    ccomm_child_config_t config = with_deadline(CCOMM_NEVER);
    ranks_connect(rank);
    if (rank->index != 2)
        check_ok(ccomm_comm_split_start(rank->comm, 0, 0, &config, child));
    if (rank->index == 1) {
        check_ok(ending(*ended));
        check_fails(finish(*child), CCOMM_ERR_ABORTED, "");
    } else if (rank->index == 0) {
        check_fails(finish(*child), CCOMM_ERR_PEER_LOST, "rank 1");
    }
}

static void ending_the_parent_or_the_child_ends_a_split(rank_t *rank)
{
    ccomm_comm_t *child = NULL;
    end_a_split(rank, &child, &child, ccomm_comm_abort);
    end_a_split(rank, &rank->comm, &child, ccomm_comm_abort);
    if (rank->index == 1)
        check_fails(ccomm_comm_split(rank->comm, 0, 0, NULL, &child), CCOMM_ERR_ABORTED, "shrink");
    end_a_split(rank, &rank->comm, &child, ccomm_comm_destroy);
    if (rank->index == 1)
        rank->comm = NULL;
}

static void a_refused_call_does_not_count_as_a_split(rank_t *rank)
{
    ccomm_comm_t *child;
    ccomm_child_config_t config = CCOMM_CHILD_CONFIG_INIT;
    config.link = (ccomm_link_t)9;
    if (rank->index == 1) {
        check_fails(ccomm_comm_split(rank->comm, -2, 0, NULL, &child), CCOMM_ERR_INVALID, "color");
        check_fails(ccomm_comm_split(rank->comm, 0, 0, NULL, NULL), CCOMM_ERR_INVALID, "null");
        check_fails(ccomm_comm_split(NULL, 0, 0, NULL, &child), CCOMM_ERR_INVALID, "");
        check_fails(ccomm_comm_split(rank->comm, 0, 0, &config, &child), CCOMM_ERR_INVALID, "link");
    }
    check_members(rank, split(rank->comm, 0, 0), LIST(0, 1));
}

const rank_test_t split_tests[] = {
    {RANK_TEST(a_strided_split_orders_by_key_and_then_by_old_rank), .ranks = 6},
    {RANK_TEST(a_rank_without_a_color_gets_no_child), .ranks = 4},
    {RANK_TEST(repeated_splits_match_a_model), .ranks = 6},
    {RANK_TEST(nested_children_outlive_their_parents), .ranks = 6},
    {RANK_TEST(a_parent_outlives_its_aborted_child)},
    {RANK_TEST(one_thread_drives_two_splits_of_three_ranks), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(a_child_keeps_its_parents_pretend_nodes), .ranks = 5, .flags = RANKS_NO_COMM},
    {RANK_TEST(a_child_takes_its_own_deadline_and_passes_it_on)},
    {RANK_TEST(a_child_takes_its_own_link)},
    {RANK_TEST(a_split_names_the_rank_that_never_calls), .ranks = 3},
    {RANK_TEST(ending_the_parent_or_the_child_ends_a_split), .ranks = 3},
    {RANK_TEST(a_refused_call_does_not_count_as_a_split)},
    {RANK_TEST(a_death_fails_a_split_that_has_no_deadline), .ranks = 3,
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
    {0},
};
