/* Every way in which a collective ends early. */
#include <ccomm/device.h>
#include <pthread.h>

#include "base/handle.h"
#include "collectives/fused_kernel.h"
#include "collectives/trial.h"
#include "core/comm.h"
#include "support/launch.h"

enum {
    SCRATCH = 1 << 20
};

/* Gives the call's failure, or on a GPU its kernel's. */
static ccomm_status_t outcome(const player_t *player, const trial_t *trial)
{
    return player_outcome(player, ccomm_coll_run(player->coll, &trial->call, player->streams[0]));
}

static trial_t prepared(const player_t *player, ccomm_algorithm_t algorithm)
{
    trial_t trial = plain_trial(CCOMM_ALL_REDUCE, 100, 1);
    trial.call.algorithm = algorithm;
    trial_prepare(player, &trial);
    return trial;
}

static void a_missing_rank_is_named_and_later_calls_fail(rank_t *rank)
{
    for (int algorithm = CCOMM_ALGORITHM_PACKETS; algorithm <= CCOMM_ALGORITHM_ZERO_COPY;
         algorithm++) {
        ranks_connect(rank);
        player_t player = player_open(rank->comm, SCRATCH);
        trial_t trial = prepared(&player, (ccomm_algorithm_t)algorithm);
        check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
        if (rank->index == 0) {
            check_fails(outcome(&player, &trial), CCOMM_ERR_TIMEOUT,
                        "waited 20 ms for rank 1 in an all-reduce of 400 bytes on memory channel");
            check_fails(ccomm_barrier(player.coll, player.streams[0]), CCOMM_ERR_TIMEOUT, "rank 1");
        }
        ranks_meet(rank);
        player_close(&player);
    }
}

/* The setting would also apply to the set-up that must succeed before. */
static void shorten_setup_timeout(const rank_t *rank)
{
    cc_comm_t *comm = cc_handle_use(rank->comm, CC_KIND_COMM);
    comm->setup_timeout = 20000000;
    cc_handle_unuse(rank->comm);
}

static void a_registration_by_one_rank_alone_names_the_call(rank_t *rank)
{
    const char *mention =
        "for rank 1 in * ccomm_coll_register(): * all ranks must (ccomm_coll_register_local()";
    player_t player = player_open(rank->comm, SCRATCH);
    if (rank->index == 0) {
        shorten_setup_timeout(rank);
        check_fails(ccomm_coll_register(player.coll, player.memory), CCOMM_ERR_TIMEOUT, mention);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, mention);
    }
    ranks_meet(rank);
    player_close(&player);
}

static void *abort_soon(void *comm)
{
    sleep_us(50000);
    check_ok(ccomm_comm_abort(comm));
    return NULL;
}

/* Rank 2 never calls. Rank 0 aborts, and with that rank 1 loses a peer. */
static void abort_ends_a_call_at_both_ends(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = prepared(&player, CCOMM_ALGORITHM_AUTO);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    ranks_meet(rank);
    if (rank->index == 0) {
        pthread_t thread;
        check(pthread_create(&thread, NULL, abort_soon, rank->comm) == 0);
        check_fails(outcome(&player, &trial), CCOMM_ERR_ABORTED, "");
        pthread_join(thread, NULL);
    }
    ranks_meet(rank);
    await(ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
    if (rank->index == 1)
        check_fails(outcome(&player, &trial), CCOMM_ERR_PEER_LOST, "rank 0");
    player_close(&player);
}

static void a_killed_rank_ends_a_call(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = prepared(&player, CCOMM_ALGORITHM_AUTO);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    ranks_meet(rank);
    if (rank->index == 1) {
        sleep_us(50000);
        rank_end(rank, RANK_IS_KILLED);
    }
    check_fails(outcome(&player, &trial), CCOMM_ERR_PEER_LOST, "rank 1");
    player_close(&player);
}

static ccomm_status_t transfer(const player_t *player, int peer, bool is_send, size_t bytes)
{
    ccomm_coll_transfer_t one = {player->base, bytes, peer, is_send};
    return player_outcome(player, ccomm_send_receive(player->coll, &one, 1, player->streams[0]));
}

/* Each rank receives from the one before it, and rank 0 dies. Nobody aborts. */
static void a_failure_reaches_those_who_wait_for_a_survivor(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    ranks_meet(rank);
    if (rank->index == 0)
        rank_end(rank, RANK_IS_KILLED);
    check_fails(transfer(&player, rank->index - 1, false, 4), CCOMM_ERR_PEER_LOST, "rank");
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 0 broadcasts and sends, and is gone before any other rank has made a call. */
static void only_a_call_that_needs_a_departed_rank_fails(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = plain_trial(CCOMM_BROADCAST, 100, rank->seed);
    trial_prepare(&player, &trial);
    if (rank->index == 0) {
        check_ok(outcome(&player, &trial));
        check_ok(transfer(&player, 1, true, 4));
        rank_end(rank, RANK_EXITS_AT_ONCE);
    }
    rank_await_end(0);
    await(ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
    /* One after the other, since neither needs the other. */
    for (int turn = 1; turn < rank->size; turn++) {
        if (turn == rank->index)
            check_ok(outcome(&player, &trial));
        ranks_meet(rank);
    }
    trial_check(&player, &trial);
    if (rank->index == 1)
        check_ok(transfer(&player, 0, false, 4));
    check_ok(transfer(&player, 3 - rank->index, rank->index == 1, 100000));
    ranks_meet(rank);
    check_fails(player_outcome(&player, ccomm_barrier(player.coll, player.streams[0])),
                CCOMM_ERR_PEER_LOST, "rank 0");
    player_close(&player);
}

/* NCCL's layer counts on this for its signals, which are waits on channels of its own. */
static void a_death_counts_once_any_wait_has_met_it(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_setup_t *setup;
    ccomm_channel_set_t *set;
    ccomm_channel_t channel;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    check_ok(ccomm_setup_memory_channels(setup, rank->peer, 1, &set));
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_channel_set_handle(set, 0, &channel));
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    await(ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
    check_ok(ccomm_coll_error(player.coll));
    check_equal(ccomm_wait(ccomm_team_thread(), channel), CCOMM_ERR_PEER_LOST);
    check_fails(ccomm_coll_error(player.coll), CCOMM_ERR_PEER_LOST, "rank 1");
    player_close(&player);
}

static void a_rank_that_only_sends_does_not_wait_for_its_peers(rank_t *rank)
{
    static const ccomm_collective_t collectives[] = {CCOMM_BROADCAST, CCOMM_SCATTER, CCOMM_REDUCE,
                                                     CCOMM_GATHER, CCOMM_ALL_REDUCE};
    player_t player = player_open(rank->comm, SCRATCH);
    for (int i = 0; i < 5; i++) {
        trial_t trial = plain_trial(collectives[i], i < 4 ? 100 : 0, rank->seed);
        trial.call.root = i >= 2;
        trial_prepare(&player, &trial);
        for (int turn = 0; turn < rank->size; turn++) {
            if (turn == rank->index)
                check_ok(outcome(&player, &trial));
            ranks_meet(rank);
        }
        trial_check(&player, &trial);
    }
    player_close(&player);
}

/* Rank 0 has closed its scratch, though not its communicator, before the others start the call. */
static void a_sender_may_destroy_before_its_peers_call(rank_t *rank)
{
    static const ccomm_collective_t collectives[] = {CCOMM_BROADCAST, CCOMM_GATHER};
    for (int i = 0; i < 2; i++) {
        player_t player = player_open(rank->comm, SCRATCH);
        trial_t trial = plain_trial(collectives[i], 100, rank->seed);
        trial.call.root = i;
        trial_prepare(&player, &trial);
        if (rank->index == 0) {
            check_ok(outcome(&player, &trial));
            check_ok(ccomm_coll_destroy(player.coll));
            player.coll = NULL;
        }
        ranks_meet(rank);
        if (rank->index != 0)
            check_ok(outcome(&player, &trial));
        ranks_meet(rank);
        trial_check(&player, &trial);
        check_ok(ccomm_comm_error(rank->comm, NULL));
        player_close(&player);
    }
}

static void a_send_that_times_out_names_its_size(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_comm_set_timeout(rank->comm, 20000000));
    if (rank->index == 0)
        check_fails(transfer(&player, 1, true, REGION_BYTES), CCOMM_ERR_TIMEOUT,
                    "waited 20 ms for rank 1 in a send of 16777216 bytes");
    ranks_meet(rank);
    player_close(&player);
}

static void a_plan_of_a_destroyed_object_fails(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = prepared(&player, CCOMM_ALGORITHM_AUTO);
    plan_args_t args = {.expected = CCOMM_ERR_INVALID};
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    check_ok(ccomm_coll_destroy(player.coll));
    player_t successor = player_open(rank->comm, SCRATCH);
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    trial_run(&successor, plain_trial(CCOMM_ALL_REDUCE, 7, rank->seed));
    player.coll = NULL;
    player_close(&successor);
    player_close(&player);
}

static void a_count_over_the_capacity_fails_both_ends_and_writes_nothing(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = plain_trial(CCOMM_ALL_TO_ALL_V, 64, rank->seed);
    trial.call.capacity = 500;
    trial.excess = 1;
    trial_prepare(&player, &trial);
    if (rank->index < 2)
        check_fails(outcome(&player, &trial), CCOMM_ERR_RANGE, "501 is over the capacity of 500");
    else
        check_ok(outcome(&player, &trial));
    trial_check(&player, &trial);
    ranks_meet(rank);
    player_close(&player);
}

static void a_barrier_holds_every_rank_for_the_last(rank_t *rank)
{
    static int arrived;
    player_t player = player_open(rank->comm, SCRATCH);
    sleep_us(10000 * (unsigned)rank->index);
    __atomic_add_fetch(&arrived, 1, __ATOMIC_RELAXED);
    check_ok(ccomm_barrier(player.coll, player.streams[0]));
    player_wait(&player);
    check_equal(__atomic_load_n(&arrived, __ATOMIC_RELAXED) % rank->size, 0);
    player_close(&player);
}

/* Two kernels with one plan, of which the first to start waits for rank 1 until the abort. */
static void overlapping_work_is_refused(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = prepared(&player, CCOMM_ALGORITHM_AUTO);
    plan_args_t args = {.may_fail = true};
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    ranks_meet(rank);
    if (rank->index == 0) {
        launch_t *first = launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args);
        launch_t *second = launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args);
        await(ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID, "order the streams");
        check_ok(ccomm_comm_abort(rank->comm));
        launch_finish(first);
        launch_finish(second);
    }
    ranks_meet(rank);
    player_close(&player);
}

static void a_kernel_refuses_a_plan_of_another_version(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    trial_t trial = prepared(&player, CCOMM_ALGORITHM_AUTO);
    plan_args_t args = {.may_fail = true};
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    args.plan.peers.plan_version++;
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_MISMATCH, "plans of version");
    ranks_meet(rank);
    player_close(&player);
}

const rank_test_t failure_tests[] = {
    {RANK_TEST(a_missing_rank_is_named_and_later_calls_fail), .flags = RANKS_NO_COMM},
    {RANK_TEST(a_registration_by_one_rank_alone_names_the_call)},
    {RANK_TEST(abort_ends_a_call_at_both_ends), .ranks = 3},
    {"abort_ends_a_call_across_nodes", abort_ends_a_call_at_both_ends, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(a_killed_rank_ends_a_call), .flags = RANKS_ONLY_PROCESSES},
    {"a_killed_node_ends_a_call", a_killed_rank_ends_a_call, 2, RANKS_ONLY_PROCESSES,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_failure_reaches_those_who_wait_for_a_survivor), 4, RANKS_ONLY_PROCESSES,
     .environment = "CCOMM_RANKS_PER_NODE=3"},
    {RANK_TEST(only_a_call_that_needs_a_departed_rank_fails), 3, .flags = RANKS_ONLY_PROCESSES},
    {"only_a_call_that_needs_a_departed_node_fails", only_a_call_that_needs_a_departed_rank_fails,
     3, RANKS_ONLY_PROCESSES, .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_death_counts_once_any_wait_has_met_it),
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
    {RANK_TEST(a_rank_that_only_sends_does_not_wait_for_its_peers)},
    {"a_node_that_only_sends_does_not_wait", a_rank_that_only_sends_does_not_wait_for_its_peers,
     .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_sender_may_destroy_before_its_peers_call), .ranks = 3},
    {"a_sending_node_may_destroy_before_its_peers_call", a_sender_may_destroy_before_its_peers_call,
     3, .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_send_that_times_out_names_its_size)},
    {RANK_TEST(a_plan_of_a_destroyed_object_fails)},
    {RANK_TEST(a_count_over_the_capacity_fails_both_ends_and_writes_nothing), .ranks = 3},
    {RANK_TEST(a_barrier_holds_every_rank_for_the_last), 4, RANKS_ONLY_THREADS,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(overlapping_work_is_refused)},
    {RANK_TEST(a_kernel_refuses_a_plan_of_another_version)},
    {0},
};
