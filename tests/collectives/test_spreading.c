/*
 * A failure must not reach healthy ranks as data. A plan that is made before an error and performed
 * after it stands in, on any device, for a call that was queued.
 */
#include <math.h>

#include "collectives/fused_kernel.h"
#include "collectives/trial.h"
#include "support/launch.h"

enum {
    SCRATCH = 1 << 20,
    COUNT = 30001,
};

static plan_args_t planned_sum(const player_t *player, float *data, ccomm_status_t expected)
{
    ccomm_coll_call_t call = {sizeof call,     CCOMM_ALL_REDUCE, .send = data,
                              .receive = data, .count = 64,      .type = CCOMM_FLOAT32};
    plan_args_t args = {.expected = expected};
    check_ok(ccomm_coll_plan(player->coll, &call, &args.plan));
    return args;
}

static void perform(const rank_t *rank, const plan_args_t *args)
{
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, args, sizeof *args));
}

static player_t open_copy(rank_t *rank)
{
    ccomm_comm_t *copy;
    check_ok(ccomm_comm_split(rank->comm, 0, 0, NULL, &copy));
    return player_open(copy, SCRATCH);
}

static void close_copy(rank_t *rank, player_t *player)
{
    ranks_meet(rank);
    player_close(player);
    check_ok(ccomm_comm_destroy(player->comm));
}

static bool holds_nan(const player_t *player, const float *word)
{
    float value;
    player_read(player, &value, word, sizeof value);
    return isnan(value);
}

/* Rank 0's first call times out. Rank 1 makes only the second, on a healthy communicator. */
static void a_call_behind_a_failed_one_sends_nothing_and_its_peers_hear(rank_t *rank)
{
    player_t first = open_copy(rank);
    player_t second = open_copy(rank);
    player_t later = open_copy(rank);
    perform(rank, &(plan_args_t){0});
    check_ok(ccomm_comm_set_timeout(first.comm, 20000000));
    check_ok(ccomm_comm_set_timeout(second.comm, CCOMM_NEVER));
    plan_args_t failing = planned_sum(&first, (void *)second.base, CCOMM_ERR_TIMEOUT);
    plan_args_t behind = planned_sum(&second, (void *)second.base,
                                     rank->index == 0 ? CCOMM_ERR_TIMEOUT : CCOMM_ERR_PEER_LOST);
    ranks_meet(rank);
    if (rank->index == 0)
        perform(rank, &failing);
    perform(rank, &behind);
    check(holds_nan(&second, (void *)second.base));
    if (rank->index == 0)
        check_fails(ccomm_comm_error(first.comm, NULL), CCOMM_ERR_TIMEOUT, "rank 1");
    check_fails(ccomm_comm_error(second.comm, NULL), behind.expected,
                rank->index == 0 ? "queued behind" : "rank 0, whose own call has failed");

    trial_run(&later, plain_trial(CCOMM_ALL_REDUCE, 7, rank->seed));
    plan_args_t unaffected = planned_sum(&later, (void *)later.base, CCOMM_OK);
    perform(rank, &unaffected);
    close_copy(rank, &later);
    close_copy(rank, &second);
    close_copy(rank, &first);
}

static void a_failed_reduction_leaves_nan(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    float *output = (void *)(player.base + REGION_BYTES / 2);
    check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
    if (rank->index == 0) {
        ccomm_status_t status =
            ccomm_reduce_scatter(player.coll, player.base, output, COUNT, CCOMM_FLOAT32,
                                 CCOMM_OP_SUM, player.streams[0]);
        check_fails(player_outcome(&player, status), CCOMM_ERR_TIMEOUT, "rank 1");
        for (size_t i = 0; i < COUNT; i += 1000)
            check(holds_nan(&player, output + i));
        check(!holds_nan(&player, output + COUNT));
    }
    ranks_meet(rank);
    player_close(&player);
}

static void nothing_is_written_after_an_abort(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    plan_args_t args = planned_sum(&player, (void *)player.base, CCOMM_ERR_ABORTED);
    ranks_meet(rank);
    if (rank->index == 0) {
        check_ok(ccomm_comm_abort(rank->comm));
        perform(rank, &args);
        check(!holds_nan(&player, (void *)player.base));
    }
    ranks_meet(rank);
    player_close(&player);
}

const rank_test_t spreading_tests[] = {
    {RANK_TEST(a_call_behind_a_failed_one_sends_nothing_and_its_peers_hear)},
    {"a_call_behind_a_failed_one_is_heard_across_nodes",
     a_call_behind_a_failed_one_sends_nothing_and_its_peers_hear,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_failed_reduction_leaves_nan)},
    {RANK_TEST(nothing_is_written_after_an_abort)},
    {0},
};
