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

/* First with no region to write to, so that the ranks fall back to dense packets for both hops. */
static void long_all_reduces_with_zero_copy(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    for (unsigned i = 0; i < 6; i++) {
        if (i == 2)
            check_ok(ccomm_coll_register(player.coll, player.memory));
        trial_t trial = plain_trial(CCOMM_ALL_REDUCE, (all_on_gpu(rank) ? 500001 : 50001) + 7 * i,
                                    rank->seed + i);
        trial.call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
        trial.call.type = i < 4 ? CCOMM_FLOAT16 : CCOMM_FLOAT32;
        trial.in_place = i % 2;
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

/* A long round's packets lie untouched until short ones have brought its flag round again. */
static void old_packets_never_pass_for_new(rank_t *rank)
{
    player_t player = player_open(rank->comm, 8 << 20);
    for (int lap = 0; lap < 3; lap++) {
        trial_t trial = plain_trial(CCOMM_ALL_REDUCE, 256, rank->seed + (unsigned)lap);
        if (rank->index == 1)
            sleep_us(20000);
        trial_run(&player, trial);
        for (int i = 0; lap < 2 && i < 4095; i++)
            check_ok(ccomm_all_reduce(player.coll, player.base, player.base, 1, CCOMM_INT32,
                                      CCOMM_OP_MAX, player.streams[0]));
        player_wait(&player);
    }
    player_close(&player);
}

static bool is_in_scratch(ccomm_plan_t plan, const char *pattern)
{
    const ccoll_scope_t *all = &plan.scopes[CCOLL_ALL];
    const char *slots = all->peer_slots[1 - all->self].in;
    return memmem(slots, 2 * (size_t)all->slot_bytes, pattern, strlen(pattern)) != NULL;
}

static void registered_outputs_bypass_scratch_until_one_rank_deregisters(rank_t *rank)
{
    static const char *const patterns[] = {"straight to the output", "by way of the scratch."};
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    ccomm_coll_call_t call = {sizeof call, CCOMM_ALL_GATHER, CCOMM_ALGORITHM_ZERO_COPY,
                              .receive = player.base + (size_t)rank->index * 48, .count = 23};
    for (size_t turn = 0; turn < 2; turn++) {
        ccomm_plan_t plan;
        call.send = patterns[turn];
        check_ok(ccomm_coll_plan(player.coll, &call, &plan));
        check_ok(ccomm_coll_run(player.coll, &call, NULL));
        check(strcmp((char *)call.receive + (size_t)rank->peer * 23, patterns[turn]) == 0);
        ranks_meet(rank);
        check_equal(is_in_scratch(plan, patterns[turn]), turn);
        ranks_meet(rank);
        if (turn == 0 && rank->index == 0)
            check_ok(ccomm_coll_deregister(player.coll, player.memory));
    }
    player_close(&player);
}

static ccomm_memory_t *new_region(const rank_t *rank, char **address)
{
    ccomm_memory_t *memory;
    ccomm_ref_t ref;
    check_ok(ccomm_memory_alloc(rank->context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &memory));
    check_ok(ccomm_memory_ref(memory, &ref));
    *address = ref.address;
    return memory;
}

static trial_t zero_copy_trial(const rank_t *rank)
{
    trial_t trial = plain_trial(CCOMM_ALL_GATHER, 1024, rank->seed);
    trial.call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    return trial;
}

/* Rank 0 has a free place for the second region where rank 1 still has the first. */
static void ranks_deregister_when_they_like(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    player_t second = player;
    second.memory = new_region(rank, &second.base);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    if (rank->index == 0)
        check_ok(ccomm_coll_deregister(player.coll, player.memory));
    check_ok(ccomm_coll_register(player.coll, second.memory));
    check(trial_run(rank->index == 0 ? &second : &player, zero_copy_trial(rank)));
    check(trial_run(&second, zero_copy_trial(rank)));
    check(trial_run(&player, zero_copy_trial(rank)));
    ranks_meet(rank);
    check_ok(ccomm_memory_close(second.memory));
    player_close(&player);
}

/* Peers still map the old pages, and new memory may take their address here. */
static void a_closed_region_is_written_no_more(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t stale = zero_copy_trial(rank);
    check(trial_prepare(&player, &stale));
    check_ok(ccomm_memory_close(player.memory));
    player.memory = new_region(rank, &player.base);
    ranks_meet(rank);
    check(trial_run(&player, zero_copy_trial(rank)));
    ccomm_plan_t plan;
    check_ok(ccomm_coll_plan(player.coll, &stale.call, &plan));
    check_equal(plan.region, CCOMM_COLL_MAX_REGIONS);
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

static void a_plan_outlives_its_region(rank_t *rank)
{
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = zero_copy_trial(rank);
    check(trial_prepare(&player, &trial));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    check_ok(ccomm_coll_deregister(player.coll, player.memory));
    char *base;
    ccomm_memory_t *successor = new_region(rank, &base);
    check_ok(ccomm_coll_register(player.coll, successor));
    ranks_meet(rank);
    shape_t shape = {.blocks = args.plan.blocks, .threads = {200}, .cpu_threads = 2};
    launch_finish(launch_start(rank, &fused_kernel, shape, &args, sizeof args));
    trial_check(&player, &trial);
    player_close(&player);
}

static void note_a_wait(void *is_waiting, const ccomm_channel_info_t *info)
{
    *(bool *)is_waiting |= info->waited_ns != 0;
}

/* Rank 0's kernel has found the region usable, and waits for the others, when it deregisters. */
static void deregistering_waits_for_a_plan_that_is_running(rank_t *rank)
{
#ifdef __SANITIZE_THREAD__
    rank_skip(rank, "the host's accesses to the running plan's words are races on purpose");
#endif
    player_t player = player_open(rank->comm, SMALL_SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    trial_t trial = zero_copy_trial(rank);
    check(trial_prepare(&player, &trial));
    plan_args_t args = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    ranks_meet(rank);
    shape_t shape = {.blocks = args.plan.blocks, .threads = {200}};
    if (rank->index != 0) {
        ranks_meet(rank);
        sleep_us(50000);
    }
    launch_t *launch = launch_start(rank, &fused_kernel, shape, &args, sizeof args);
    if (rank->index == 0) {
        for (bool is_waiting = false; !is_waiting; sleep_us(100))
            check_ok(ccomm_comm_list_channels(rank->comm, note_a_wait, &is_waiting));
        ranks_meet(rank);
        check_ok(ccomm_coll_deregister(player.coll, player.memory));
    }
    launch_finish(launch);
    trial_check(&player, &trial);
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
    {RANK_TEST(long_all_reduces_with_zero_copy), .ranks = 3},
    {RANK_TEST(old_dense_packets_never_pass_for_new), .ranks = 3, .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(old_packets_never_pass_for_new), .flags = RANKS_ONLY_THREADS},
    {RANK_TEST(registered_outputs_bypass_scratch_until_one_rank_deregisters),
     .flags = RANKS_ONLY_CPU},
    {RANK_TEST(ranks_deregister_when_they_like), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_closed_region_is_written_no_more), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_call_reaches_past_4_gib), .flags = RANKS_ONLY_CPU | RANKS_ONLY_THREADS},
    {RANK_TEST(a_users_kernel_performs_plans), .ranks = 3},
    {"a_users_kernel_performs_plans_across_nodes", a_users_kernel_performs_plans, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {RANK_TEST(a_plan_outlives_its_region)},
    {RANK_TEST(deregistering_waits_for_a_plan_that_is_running)},
    {RANK_TEST(teams_differ_by_rank_and_by_call), .ranks = 3},
    {"teams_differ_across_nodes", teams_differ_by_rank_and_by_call, 3,
     .environment = "CCOMM_RANKS_PER_NODE=2"},
    {0},
};
