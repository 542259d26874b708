/* Regions that one rank registers alone. */
#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "collectives/coll.h"
#include "collectives/fused_kernel.h"
#include "collectives/nccl_support.h"
#include "collectives/trial.h"
#include "support/gpu.h"
#include "support/launch.h"
#include "support/mappings.h"

enum {
    SCRATCH = 1 << 20,
    COUNT = 12288,
    ODD_BYTES = 777 << 12, /* No other mapping has this size. */
    TEST_TAG = 1,
};

static trial_t zero_copy_call(ccomm_collective_t collective, uint64_t seed)
{
    trial_t trial = plain_trial(collective, COUNT, seed);
    trial.call.algorithm = CCOMM_ALGORITHM_ZERO_COPY;
    return trial;
}

static void register_and_await(const player_t *player, ccomm_memory_t *memory)
{
    check_ok(ccomm_coll_register_local(player->coll, memory));
    check_ok(ccomm_coll_await_mapped(player->coll, memory, CCOMM_NEVER));
}

static ccomm_memory_t *register_part(const rank_t *rank, void *address, size_t bytes)
{
    ccomm_memory_t *memory;
    check_ok(ccomm_memory_register(rank->context, address, bytes, &memory));
    return memory;
}

/* A copy of the part of this rank's scratch through which data passes, while no rank is in a call.
 */
static char *copy_slots(rank_t *rank, const player_t *player, size_t *bytes)
{
    cc_coll_t *coll;
    ranks_meet(rank);
    check_ok(cc_coll_use(player->coll, &coll));
    *bytes = coll->layout.scratch_bytes - coll->layout.packets;
    char *copy = malloc(*bytes);
    check(copy);
    check_ok(ccomm_memory_read(coll->scratch, coll->layout.packets, copy, *bytes));
    cc_coll_unuse(coll, CCOMM_OK);
    ranks_meet(rank);
    return copy;
}

/* Runs a call, from a plan if one is given, and says whether it left the scratch untouched. */
static bool bypasses_scratch(rank_t *rank, const player_t *player, trial_t trial, plan_args_t *args)
{
    size_t bytes;
    char *before = copy_slots(rank, player, &bytes);
    if (args) {
        check(trial_prepare(player, &trial));
        ranks_meet(rank);
        shape_t shape = {.blocks = args->plan.blocks, .threads = {256}};
        launch_finish(launch_start(rank, &fused_kernel, shape, args, sizeof *args));
        trial_check(player, &trial);
    } else {
        check(trial_run(player, trial));
    }
    char *after = copy_slots(rank, player, &bytes);
    bool is_untouched = memcmp(before, after, bytes) == 0;
    free(before);
    free(after);
    return is_untouched;
}

static void check_calls(rank_t *rank, const player_t *player, uint64_t seed, bool bypass)
{
    static const ccomm_collective_t collectives[] = {CCOMM_ALL_REDUCE, CCOMM_REDUCE_SCATTER,
                                                     CCOMM_ALL_GATHER};
    for (size_t i = 0; i < sizeof collectives / sizeof *collectives; i++)
        check_equal(
            bypasses_scratch(rank, player, zero_copy_call(collectives[i], 3 * seed + i), NULL),
            bypass);
}

static bool has_handler_thread(void)
{
    DIR *tasks = opendir("/proc/self/task");
    check(tasks);
    bool found = false;
    for (const struct dirent *task; !found && (task = readdir(tasks));) {
        char text[300];
        snprintf(text, sizeof text, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(text, "re");
        found = file && fgets(text, sizeof text, file) && strcmp(text, "ccomm-handlers\n") == 0;
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return found;
}

/* The ranks register in turn, each in another slot, while the others make no call. */
static void local_regions_bypass_the_scratch(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *fillers[MAX_TEST_RANKS] = {0};
    check_calls(rank, &player, 1, false);
    check(!has_handler_thread());
    for (int turn = 0; turn < rank->size; turn++) {
        ranks_meet(rank);
        for (int i = 0; i < turn && rank->index == turn; i++) {
            fillers[i] = register_part(rank, player.base, 16);
            check_ok(ccomm_coll_register_local(player.coll, fillers[i]));
        }
        if (rank->index == turn)
            register_and_await(&player, player.memory);
        check_calls(rank, &player, 2 + (uint64_t)turn, turn + 1 == rank->size);
    }
    check(has_handler_thread());
    if (rank->index == 1)
        check_ok(ccomm_coll_deregister(player.coll, player.memory));
    check_calls(rank, &player, 20, false);
    if (rank->index == 1)
        register_and_await(&player, player.memory);
    check_calls(rank, &player, 21, true);
    for (int i = 0; i < rank->index; i++)
        check_ok(ccomm_memory_close(fillers[i]));
    player_close(&player);
}

/* A handler that keeps the rank from answering its peers, as if the rank were stopped. */
typedef struct gate {
    atomic_bool is_entered;
    atomic_bool is_open;
} gate_t;

static void wait_at_gate(void *argument, const ccomm_active_message_t *message)
{
    gate_t *gate = argument;
    (void)message;
    gate->is_entered = true;
    while (!gate->is_open)
        sleep_us(100);
}

/* Returns once this rank has handled all the messages that had reached it. */
static void reach_gate(const rank_t *rank, gate_t *gate)
{
    check_ok(ccomm_comm_set_handler(rank->comm, TEST_TAG, wait_at_gate, gate));
    check_ok(ccomm_comm_send_active(rank->comm, rank->index, TEST_TAG, NULL, 0, NULL));
    while (!gate->is_entered)
        sleep_us(100);
}

static void leave_gate(const rank_t *rank, gate_t *gate)
{
    gate->is_open = true;
    check_ok(ccomm_comm_set_handler(rank->comm, TEST_TAG, NULL, NULL));
}

static void a_plan_gains_once_a_slow_peer_has_mapped_its_region(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    plan_args_t args = {0};
    gate_t gate = {0};
    launch_finish(launch_start(rank, &fused_kernel, (shape_t){0}, &args, sizeof args));
    if (rank->index == 1)
        reach_gate(rank, &gate);
    ranks_meet(rank);
    check_ok(ccomm_coll_register_local(player.coll, player.memory));
    trial_t trial = zero_copy_call(CCOMM_ALL_REDUCE, 1);
    check(trial_prepare(&player, &trial));
    check_ok(ccomm_coll_plan(player.coll, &trial.call, &args.plan));
    check(!bypasses_scratch(rank, &player, trial, &args));
    do {
        check_equal(ccomm_coll_await_mapped(player.coll, player.memory, 1000000), CCOMM_PENDING);
    } while (rank->index == 0 && !strstr(ccomm_last_error(), "rank 1 has not mapped"));
    ranks_meet(rank);

    leave_gate(rank, &gate);
    check_ok(ccomm_coll_await_mapped(player.coll, player.memory, CCOMM_NEVER));
    trial.seed++;
    check(bypasses_scratch(rank, &player, trial, &args));

    check_ok(ccomm_coll_deregister(player.coll, player.memory));
    trial.seed++;
    check(!bypasses_scratch(rank, &player, trial, &args));

    /* The successor takes the same slot, and lies elsewhere. */
    ccomm_memory_t *successor = register_part(rank, player.base + 4096, REGION_BYTES / 2);
    register_and_await(&player, successor);
    trial.seed++;
    check(!bypasses_scratch(rank, &player, trial, &args));
    check_ok(ccomm_memory_close(successor));
    player_close(&player);
}

typedef struct churn {
    const rank_t *rank;
    const player_t *player;
    atomic_bool stops;
} churn_t;

/* The regions differ in their start, so a stale address at a peer would give wrong data. */
static void *register_and_deregister(void *argument)
{
    churn_t *churn = argument;
    const player_t *player = churn->player;
    for (size_t round = 0; !churn->stops; round++) {
        size_t skipped = round % 3 * 16;
        ccomm_memory_t *memory =
            register_part(churn->rank, player->base + skipped, REGION_BYTES - skipped);
        check_ok(ccomm_coll_register_local(player->coll, memory));
        if (round % 2) {
            check_ok(ccomm_coll_await_mapped(player->coll, memory, CCOMM_NEVER));
            sleep_us(3000);
        }
        check_ok(cc_coll_deregister_local(player->coll, memory));
        check_ok(ccomm_memory_close(memory));
    }
    return NULL;
}

static void regions_come_and_go_during_calls(rank_t *rank)
{
#ifdef __SANITIZE_THREAD__
    if (rank->own_process)
        rank_skip(rank, "a mapping is ordered with its use through another process");
#endif
    player_t player = player_open(rank->comm, SCRATCH);
    churn_t churn = {rank, &player, false};
    pthread_t thread;
    check_equal(pthread_create(&thread, NULL, register_and_deregister, &churn), 0);
    for (unsigned i = 0; i < rank_rounds(rank, 60); i++)
        check(trial_run(&player, zero_copy_call(i % 2 ? CCOMM_ALL_REDUCE : CCOMM_ALL_GATHER, i)));
    churn.stops = true;
    pthread_join(thread, NULL);
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 0 gives up a region that rank 1 has mapped. It gives whether rank 1 still maps it. */
static bool peer_keeps_mapping(rank_t *rank, ccomm_memory_t *memory)
{
    if (rank->index == 0)
        check_ok(ccomm_memory_close(memory));
    for (int turn = 0; turn < 2; turn++) {
        gate_t gate = {.is_open = true};
        if (rank->index == turn) {
            reach_gate(rank, &gate);
            leave_gate(rank, &gate);
        }
        check_ok(ccomm_comm_barrier(rank->comm));
    }
    bool keeps = rank->index == 1 && count_shared_mappings(ODD_BYTES) != 0;
    ranks_broadcast(rank, 1, &keeps, sizeof keeps);
    return keeps;
}

static ccomm_memory_t *register_odd_region(rank_t *rank, const player_t *player)
{
    ccomm_memory_t *memory = NULL;
    if (rank->index == 0) {
        check_ok(ccomm_memory_alloc(rank->context, ODD_BYTES, CCOMM_MEMORY_DEVICE, &memory));
        register_and_await(player, memory);
    }
    ranks_meet(rank);
    check_equal(count_shared_mappings(ODD_BYTES), 1);
    ranks_meet(rank);
    return memory;
}

static void peers_unmap_a_region_that_its_owner_gives_up(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    for (int destroys = 0; destroys < 2; destroys++) {
        ccomm_memory_t *memory = register_odd_region(rank, &player);
        if (rank->index == 0)
            check_ok(destroys ? ccomm_coll_destroy(player.coll)
                              : ccomm_coll_deregister(player.coll, memory));
        check(!peer_keeps_mapping(rank, memory));
    }
    if (rank->index == 0)
        player.coll = NULL;
    else
        check_ok(ccomm_coll_register_local(player.coll, player.memory));
    if (rank->index == 1)
        check_equal(ccomm_coll_await_mapped(player.coll, player.memory, 1000000), CCOMM_PENDING);
    ranks_meet(rank);
    player_close(&player);
}

/* Rank 1 has yet to make the call in which rank 0 offered its buffers, and then gave up. */
static void peers_keep_the_region_of_a_failed_call(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *memory = register_odd_region(rank, &player);
    if (rank->index == 0) {
        ccomm_coll_call_t call = zero_copy_call(CCOMM_ALL_REDUCE, 0).call;
        call.send = call.receive = cc_coll_address(memory);
        check_ok(ccomm_comm_set_timeout(rank->comm, 1000000));
        check_equal(ccomm_coll_run(player.coll, &call, NULL), CCOMM_ERR_TIMEOUT);
        check_ok(ccomm_coll_deregister(player.coll, memory));
    }
    check(peer_keeps_mapping(rank, memory));
    player_close(&player);
    ranks_meet(rank);
    check_equal(count_shared_mappings(ODD_BYTES), 0);
}

static void a_killed_peer_ends_the_wait_for_a_mapping(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    gate_t gate = {0};
    if (rank->index == 1)
        reach_gate(rank, &gate);
    ranks_meet(rank);
    check_ok(ccomm_coll_register_local(player.coll, player.memory));
    ranks_meet(rank);
    if (rank->index == 1)
        rank_end(rank, RANK_IS_KILLED);
    check_fails(ccomm_coll_await_mapped(player.coll, player.memory, CCOMM_NEVER),
                CCOMM_ERR_PEER_LOST, "rank 1");
    check_ok(ccomm_coll_deregister(player.coll, player.memory));
    player_close(&player);
}

static void local_registration_checks_its_arguments_and_limit(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *parts[CCOMM_COLL_MAX_LOCAL_REGIONS];
    check_fails(ccomm_coll_register_local(player.coll, NULL), CCOMM_ERR_INVALID, "null");
    check_fails(ccomm_coll_await_mapped(player.coll, player.memory, 0), CCOMM_ERR_INVALID,
                "not registered * call ccomm_coll_register_local() first");
    for (int i = 0; i < CCOMM_COLL_MAX_LOCAL_REGIONS; i++) {
        parts[i] = register_part(rank, player.base, 16);
        check_ok(ccomm_coll_register_local(player.coll, parts[i]));
    }
    check_fails(ccomm_coll_register_local(player.coll, parts[5]), CCOMM_ERR_INVALID, "already");
    check_fails(ccomm_coll_register_local(player.coll, player.memory), CCOMM_ERR_LIMIT, "191");
    check_ok(ccomm_coll_deregister(player.coll, parts[CCOMM_COLL_MAX_LOCAL_REGIONS - 1]));
    register_and_await(&player, player.memory);
    check(bypasses_scratch(rank, &player, zero_copy_call(CCOMM_ALL_REDUCE, 1), NULL));
    for (int i = 0; i < CCOMM_COLL_MAX_LOCAL_REGIONS; i++)
        check_ok(ccomm_memory_close(parts[i]));
    player_close(&player);
}

static void a_closed_local_region_is_passed_over(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *memory = register_part(rank, player.base, REGION_BYTES);
    register_and_await(&player, memory);
    check(bypasses_scratch(rank, &player, zero_copy_call(CCOMM_ALL_REDUCE, 1), NULL));
    check_ok(ccomm_memory_close(memory));
    check(!bypasses_scratch(rank, &player, zero_copy_call(CCOMM_ALL_REDUCE, 2), NULL));
    check_ok(ccomm_coll_deregister(player.coll, memory));
    player_close(&player);
}

static void check_gains_nothing(rank_t *rank, const player_t *player, ccomm_memory_t *memory,
                                const char *reason)
{
    check_ok(ccomm_coll_register_local(player->coll, memory));
    check_fails(ccomm_coll_await_mapped(player->coll, memory, CCOMM_NEVER), CCOMM_ERR_UNSUPPORTED,
                reason);
    check(trial_run(player, plain_trial(CCOMM_ALL_REDUCE, COUNT, 1)));
    check_ok(ccomm_coll_deregister(player->coll, memory));
    ranks_meet(rank);
}

static void a_local_region_gains_nothing_across_nodes(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_gains_nothing(rank, &player, player.memory, "one node");
    player_close(&player);
}

static void a_local_region_that_peers_cannot_map_gains_nothing(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    char private_bytes[64];
    ccomm_memory_t *memory = register_part(rank, private_bytes, sizeof private_bytes);
    check_gains_nothing(rank, &player, memory, "only within its process");
    check_ok(ccomm_memory_close(memory));
    player_close(&player);
}

/* The second allocation tends to get the first one's address, while the peer maps its old pages. */
static void a_local_region_that_had_a_cuda_free_is_passed_over(rank_t *rank)
{
#if TESTS_HAVE_CUDA
    player_t player = player_open(rank->comm, SCRATCH);
    ccomm_memory_t *memory = NULL;
    for (int round = 1; round <= 2; round++) {
        uint8_t sums[COUNT];
        ccomm_coll_call_t call = zero_copy_call(CCOMM_ALL_REDUCE, 0).call;
        call.type = CCOMM_UINT8;
        check_cuda(cudaMalloc(&call.receive, REGION_BYTES));
        check_cuda(cudaMemset(call.receive, round, COUNT));
        check_cuda(cudaDeviceSynchronize());
        call.send = call.receive;
        if (!memory)
            register_and_await(&player, memory = register_part(rank, call.receive, REGION_BYTES));
        ranks_meet(rank);
        check_ok(player_outcome(&player, ccomm_coll_run(player.coll, &call, player.streams[0])));
        ranks_meet(rank);
        check_cuda(cudaMemcpy(sums, call.receive, COUNT, cudaMemcpyDeviceToHost));
        for (size_t i = 0; i < COUNT; i++)
            check_equal(sums[i], round * rank->size);
        check_cuda(cudaFree(call.receive));
    }
    check_ok(ccomm_coll_deregister(player.coll, memory));
    check_ok(ccomm_memory_close(memory));
    player_close(&player);
#else
    rank_skip(rank, "it needs a build with CUDA");
#endif
}

const rank_test_t local_region_tests[] = {
    {RANK_TEST(local_regions_bypass_the_scratch), .ranks = 3},
    {RANK_TEST(a_plan_gains_once_a_slow_peer_has_mapped_its_region)},
    {RANK_TEST(regions_come_and_go_during_calls)},
    {RANK_TEST(peers_unmap_a_region_that_its_owner_gives_up), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(peers_keep_the_region_of_a_failed_call), .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_killed_peer_ends_the_wait_for_a_mapping),
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
    {RANK_TEST(local_registration_checks_its_arguments_and_limit)},
    {RANK_TEST(a_closed_local_region_is_passed_over)},
    {RANK_TEST(a_local_region_gains_nothing_across_nodes), .environment = "CCOMM_RANKS_PER_NODE=1"},
    {RANK_TEST(a_local_region_that_peers_cannot_map_gains_nothing),
     .flags = RANKS_ONLY_PROCESSES | RANKS_ONLY_CPU},
    {RANK_TEST(a_local_region_that_had_a_cuda_free_is_passed_over), .flags = RANKS_ONLY_GPU},
    {0},
};
