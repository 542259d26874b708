/* Results, against the reference. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "collectives/fused_kernel.h"
#include "collectives/reference.h"
#include "collectives/trial.h"
#include "support/launch.h"

enum {
    SMALL_SCRATCH = 1 << 20
};

/* Sizes must follow from this, and not from the rank's own device, or a mixed group disagrees. */
static bool all_on_gpu(const rank_t *rank)
{
    return rank->on_gpu && !rank->mixed;
}

static void play(const rank_t *rank, ccomm_comm_t *comm)
{
    player_t player = player_open(comm, SMALL_SCRATCH);
    size_t most_bytes = (size_t)(all_on_gpu(rank) ? 1024 << 10 : 256 << 10) / (size_t)rank->size;
    run_random_trials(&player, rank->seed, rank_rounds(rank, 40), most_bytes);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    run_random_trials(&player, ~rank->seed, rank_rounds(rank, 40), most_bytes);
    /* At once, while other ranks may still be in their last call. */
    player_close(&player);
}

static void random_calls(rank_t *rank)
{
    play(rank, rank->comm);
}

/* Reversed or interleaved, so that a node's ranks are not consecutive. */
static void random_calls_in_sub_groups(rank_t *rank)
{
    ccomm_comm_t *child;
    check_ok(ccomm_comm_split(rank->comm, rank->index == 1 || rank->index == 6, -(rank->index % 3),
                              NULL, &child));
    play(rank, child);
    ranks_meet(rank);
    check_ok(ccomm_comm_destroy(child));
}

static void every_type_operator_and_algorithm(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    unsigned served = 0;
    unsigned stride = all_on_gpu(rank) && rank->own_process ? 17 : 1;
    for (unsigned i = 0; i < 12 * 6 * 7; i += stride) {
        trial_t trial = plain_trial(CCOMM_ALL_REDUCE, 1021, rank->seed + i);
        trial.call.type = (ccomm_type_t)(i % 12);
        trial.call.op = (ccomm_op_t)(i / 12 % 6);
        trial.call.algorithm = (ccomm_algorithm_t)(i / 72);
        if (trial.call.algorithm != CCOMM_ALGORITHM_AUTO &&
            trial.call.algorithm != CCOMM_ALGORITHM_ZERO_COPY)
            served |= (unsigned)trial_run(&player, trial) << trial.call.algorithm;
    }
    unsigned special = player.nodes[2]
                           ? 1u << CCOMM_ALGORITHM_HIERARCHICAL
                           : 1u << CCOMM_ALGORITHM_PACKETS | 1u << CCOMM_ALGORITHM_DENSE_PACKETS;
    check_equal(served, special | 1u << CCOMM_ALGORITHM_DIRECT | 1u << CCOMM_ALGORITHM_TWO_PHASE);
    player_close(&player);
}

/* Packets take two hops, and most of the counts leave a remainder. */
static void long_all_reduces_in_packets(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    for (unsigned i = 0; i < 12; i++) {
        trial_t trial = plain_trial(CCOMM_ALL_REDUCE, (all_on_gpu(rank) ? 500001 : 50001) + 7 * i,
                                    rank->seed + i);
        trial.call.algorithm = i < 6 ? CCOMM_ALGORITHM_PACKETS : CCOMM_ALGORITHM_DENSE_PACKETS;
        trial.call.type = i % 6 < 3 ? CCOMM_FLOAT32 : CCOMM_BFLOAT16;
        trial.call.op = (ccomm_op_t)(i % 6);
        trial.in_place = i % 2;
        trial.send_skew = i % 6 == 2;
        ccomm_plan_t plan;
        check(trial_prepare(&player, &trial));
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &plan));
        check_equal(plan.packet_hops, 2);
        check(trial_run(&player, trial));
    }
    player_close(&player);
}

/*
 * Calls of many lengths give each dense packet its own count of rounds, and the first packets'
 * counts wrap.
 */
static void old_dense_packets_never_pass_for_new(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    for (unsigned i = 0; i < 300; i++) {
        uint64_t bits = scramble(rank->seed + i);
        trial_t trial = plain_trial(bits & 1 ? CCOMM_ALL_REDUCE : CCOMM_ALL_GATHER,
                                    1 + (bits >> 8) % (i % 16 ? 300 : 9000), bits);
        trial.call.algorithm = CCOMM_ALGORITHM_DENSE_PACKETS;
        if (i % 16 == 0 && rank->index == (int)(bits >> 1 & 1))
            sleep_us(2000);
        check(trial_run(&player, trial));
    }
    player_close(&player);
}

/* Rank 1's packets lie untouched until broadcasts from rank 0 have brought their flag round again.
 */
static void old_packets_never_pass_for_new(rank_t *rank)
{
    player_t player = player_open(rank->comm, 8 << 20);
    for (int lap = 0; lap < 3; lap++) {
        trial_t trial = plain_trial(CCOMM_ALL_REDUCE, 256, rank->seed + (unsigned)lap);
        if (rank->index == 1)
            sleep_us(20000);
        trial_run(&player, trial);
        for (int i = 0; lap < 2 && i < 4095; i++)
            check_ok(
                ccomm_broadcast(player.coll, player.base, player.base, 4, 0, player.streams[0]));
        player_wait(&player);
    }
    player_close(&player);
}

/* The same few pages over and over, with pages of their own at the end. */
static char *map_huge(size_t bytes, size_t tile)
{
    int file = memfd_create("tile", 0);
    check(file >= 0 && ftruncate(file, (off_t)tile) == 0);
    char *base = mmap(NULL, bytes + tile, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    check(base != MAP_FAILED);
    for (size_t at = 0; at < bytes; at += tile)
        check(mmap(base + at, tile, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                   file, 0) != MAP_FAILED);
    close(file);
    return base;
}

static void a_call_reaches_past_4_gib(rank_t *rank)
{
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    rank_skip(rank, "a sanitizer would take minutes and gigabytes");
#endif
    const size_t body = (size_t)4 << 30;
    const size_t tile = 4 << 20;
    const size_t tail = 1021;
    player_t player = player_open(rank->comm, 0);
    uint32_t *data = (void *)map_huge(body, tile);
    const size_t head = body / sizeof *data;
    uint32_t *end = data + head;
    for (uint32_t i = 0; i < tail; i++)
        end[i] = i << rank->index;
    check_ok(
        ccomm_all_reduce(player.coll, data, data, head + tail, CCOMM_UINT32, CCOMM_OP_SUM, NULL));
    for (uint32_t i = 0; i <= tail; i++)
        check_equal(end[i] + data[i], i < tail ? 3 * i : 0);
    munmap(data, body + tile);
    player_close(&player);
}

static void a_users_kernel_performs_plans(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    plan_args_t args = {0};
    /* An empty plan, to load the kernel before any rank waits. */
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    for (unsigned i = 10; i < 10 * 7; i++) {
        trial_t trial = plain_trial((ccomm_collective_t)(i % 10), 6007, rank->seed + i);
        trial.call.algorithm = (ccomm_algorithm_t)(i / 10);
        if (!trial_prepare(&player, &trial))
            continue;
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
        shape_t shape = {.blocks = args.plan.blocks, .threads = {200}, .cpu_threads = 2};
        launch_finish(launch_start(rank, &fused_kernel, shape, &args, sizeof args));
        trial_check(&player, &trial);
    }
    player_close(&player);
}

/* Threads that each copied everything would give the right result, a hundred times slower. */
static void a_thread_copies_only_its_share(rank_t *rank)
{
    enum {
        BYTES = 1 << 20
    };
    static char bytes[BYTES];
    player_t player = player_open(rank->comm, 0);
    for (uint32_t members = 20; members <= 512; members = (members / 32 + 1) * 64) {
        share_args_t args = {player.base, player.base + BYTES, BYTES, members};
        player_write(&player, args.from, memset(bytes, 1, BYTES), BYTES);
        player_write(&player, args.to, memset(bytes, 0, BYTES), BYTES);
        launch_finish(launch_start(rank, &share_kernel, (shape_t){0}, &args, sizeof args));
        player_read(&player, bytes, args.to, BYTES);
        size_t copied = 0;
        for (size_t i = 0; i < BYTES; i++)
            copied += bytes[i] != 0;
        check(copied >= BYTES / members / 2 && copied <= (size_t)BYTES / members * 2);
    }
    player_close(&player);
}

/*
 * A dense packet belongs to another thread in each call, and to different threads at its two ends.
 */
static void teams_differ_by_rank_and_by_call(rank_t *rank)
{
    static const ccomm_collective_t collectives[] = {CCOMM_ALL_REDUCE, CCOMM_REDUCE_SCATTER,
                                                     CCOMM_ALL_GATHER};
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    ranks_meet(rank);
    for (unsigned i = 0; i < rank_rounds(rank, 12); i++) {
        uint64_t bits = scramble(rank->seed + i);
        uint32_t own = (uint32_t)scramble(bits + (uint64_t)rank->index);
        trial_t trial = plain_trial(collectives[i % 3], 1 + bits % (i % 4 ? 900 : 30000), bits);
        trial.in_place = bits >> 32 & 1;
        trial.call.algorithm = i % 6 ? CCOMM_ALGORITHM_DENSE_PACKETS : CCOMM_ALGORITHM_ZERO_COPY;
        if (player.nodes[player.size - 1] != 0)
            trial.call.algorithm = CCOMM_ALGORITHM_HIERARCHICAL;
        check(trial_prepare(&player, &trial));
        check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
        shape_t shape = {args.plan.blocks, {1 + own % 200}, .cpu_threads = 1 + own % 3};
        launch_finish(launch_start(rank, &fused_kernel, shape, &args, sizeof args));
        trial_check(&player, &trial);
    }
    player_close(&player);
}

typedef struct crowd_member {
    ccomm_comm_config_t config;
    pthread_barrier_t *finish;
    uint64_t seed;
} crowd_member_t;

static void *play_in_crowd(void *argument)
{
    const crowd_member_t *member = argument;
    ccomm_context_config_t config = {sizeof config, .device_kind = CCOMM_DEVICE_CPU};
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    check_origin()->rank = member->config.rank;
    check_ok(ccomm_context_create(&config, &context));
    check_ok(ccomm_comm_create(context, &member->config, &comm));
    player_t player = player_open(comm, SMALL_SCRATCH);
    check_equal(player.nodes[MOST_PLAYERS - 1], 7);
    for (int collective = CCOMM_ALL_REDUCE; collective <= CCOMM_ALL_GATHER; collective++) {
        trial_t trial = plain_trial((ccomm_collective_t)collective, 1021, member->seed);
        trial.call.algorithm = CCOMM_ALGORITHM_HIERARCHICAL;
        trial.call.type = CCOMM_BFLOAT16;
        trial_run(&player, trial);
    }
    run_random_trials(&player, member->seed, 6, 1024);
    pthread_barrier_wait(member->finish);
    player_close(&player);
    check_ok(ccomm_context_destroy(context));
    return NULL;
}

static void random_calls_of_8_nodes_of_8(rank_t *rank)
{
#ifdef __SANITIZE_THREAD__
    rank_skip(rank, "ThreadSanitizer is too slow with so many threads");
#endif
    /* Every pair of ranks has sockets, and both ends are in this process. */
    struct rlimit files;
    check(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur < 16384)
        rank_skip(rank, "it needs 16384 descriptors: raise `ulimit -Hn`");
    ccomm_id_t id;
    pthread_barrier_t finish;
    pthread_t threads[MOST_PLAYERS];
    crowd_member_t members[MOST_PLAYERS];
    check_ok(ccomm_id_create(&id));
    pthread_barrier_init(&finish, NULL, MOST_PLAYERS);
    for (int i = 0; i < MOST_PLAYERS; i++) {
        members[i] = (crowd_member_t){{sizeof(ccomm_comm_config_t), i, MOST_PLAYERS, &id,
                                       .timeout_ns = CCOMM_NEVER, .setup_timeout_ns = CCOMM_NEVER,
                                       .link = CCOMM_LINK_TCP, .ranks_per_node = 8},
                                      &finish,
                                      rank->seed};
        check(pthread_create(&threads[i], NULL, play_in_crowd, &members[i]) == 0);
    }
    for (int i = 0; i < MOST_PLAYERS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&finish);
}

#define SHAPE(words, count, per_node)               \
    {"random_calls_of_" words, random_calls, count, \
     .environment = "CCOMM_RANKS_PER_NODE=" #per_node}

const rank_test_t result_tests[] = {
    SHAPE("1_rank", 1, 8),
    SHAPE("2_ranks", 2, 8),
    SHAPE("3_ranks", 3, 8),
    SHAPE("4_ranks", 4, 8),
    SHAPE("8_ranks", 8, 8),
    SHAPE("2_nodes_of_2", 4, 2),
    SHAPE("3_nodes_of_1", 3, 1),
    SHAPE("nodes_of_3_and_2", 5, 3),
    SHAPE("nodes_of_3_3_and_1", 7, 3),
    {RANK_TEST(random_calls_in_sub_groups), 7, RANKS_ONLY_CPU,
     .environment = "CCOMM_RANKS_PER_NODE=3"},
    {RANK_TEST(random_calls_of_8_nodes_of_8), 1,
     .flags = RANKS_NO_CONTEXT | RANKS_ONLY_CPU | RANKS_ONLY_THREADS | RANKS_FRESH},
    {RANK_TEST(every_type_operator_and_algorithm), .ranks = 3},
    {"every_type_and_operator_across_nodes", every_type_operator_and_algorithm, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(long_all_reduces_in_packets), .ranks = 3},
    {RANK_TEST(old_dense_packets_never_pass_for_new), .ranks = 3, .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(old_packets_never_pass_for_new), .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(a_call_reaches_past_4_gib), .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    {RANK_TEST(a_users_kernel_performs_plans), .ranks = 3},
    {"a_users_kernel_performs_plans_across_nodes", a_users_kernel_performs_plans, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(a_thread_copies_only_its_share), .ranks = 1},
    {RANK_TEST(teams_differ_by_rank_and_by_call), .ranks = 3},
    {"teams_differ_across_nodes", teams_differ_by_rank_and_by_call, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {0},
};
