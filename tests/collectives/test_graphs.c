/* Streams, threads and graphs. */
#include <pthread.h>
#include <stdlib.h>

#include "collectives/trial.h"
#include "support/gpu.h"

#if TESTS_HAVE_CUDA
#include "collectives/dependent_kernel.h"
#endif

enum {
    SCRATCH = 1 << 20,
    DOUBLINGS = 24,
};

typedef struct errand {
    const player_t *player;
    int turn;
} errand_t;

static void *double_up(void *argument)
{
    const errand_t *errand = argument;
    const player_t *player = errand->player;
    check_ok(ccomm_all_reduce(player->coll, player->base, player->base,
                              errand->turn % 3 ? 1 : 300000, CCOMM_UINT32, CCOMM_OP_SUM,
                              player->streams[errand->turn % 2]));
    return NULL;
}

static void calls_from_new_threads_and_other_streams_keep_their_order(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    uint32_t value = 1;
    player_write(&player, player.base, &value, sizeof value);
    for (int turn = 0; turn < DOUBLINGS; turn++) {
        pthread_t thread;
        check(pthread_create(&thread, NULL, double_up, &(errand_t){&player, turn}) == 0);
        pthread_join(thread, NULL);
    }
    player_wait(&player);
    check_ok(ccomm_comm_error(rank->comm, NULL));
    player_read(&player, &value, player.base, sizeof value);
    check_equal(value, 1u << DOUBLINGS);
    player_close(&player);
}

#if TESTS_HAVE_CUDA
static cudaGraphExec_t capture(const player_t *player, const trial_t *trial)
{
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    check_cuda(cudaStreamBeginCapture(player->streams[0], cudaStreamCaptureModeThreadLocal));
    check_ok(ccomm_barrier(player->coll, player->streams[0]));
    check_ok(ccomm_coll_run(player->coll, &trial->call, player->streams[0]));
    check_cuda(cudaStreamEndCapture(player->streams[0], &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    check_cuda(cudaGraphUpload(instance, player->streams[0]));
    check_cuda(cudaGraphDestroy(graph));
    player_wait(player);
    return instance;
}

static void replay(rank_t *rank, const player_t *player, trial_t trial)
{
    trial.call.op = CCOMM_OP_PREMULTIPLIED_SUM;
    trial.call.scalar_on_device = true;
    if (!trial_prepare(player, &trial))
        return;
    ranks_meet(rank);
    cudaGraphExec_t instance = capture(player, &trial);
    ranks_meet(rank);
    for (unsigned i = 0; i < 3; i++) {
        trial.seed += 1u << 20;
        trial_prepare(player, &trial);
        check_cuda(cudaGraphLaunch(instance, player->streams[0]));
        player_wait(player);
        trial_check(player, &trial);
        trial_run(player, plain_trial(CCOMM_ALL_GATHER, 5, trial.seed));
    }
    ranks_meet(rank);
    check_cuda(cudaGraphExecDestroy(instance));
}
#endif

static void graphs_replay_with_new_input_among_eager_calls(rank_t *rank)
{
    player_t player = player_open(rank->comm, SCRATCH);
    check_ok(ccomm_coll_register(player.coll, player.memory));
#if TESTS_HAVE_CUDA
    for (unsigned i = 10; i < 10 * 6; i++) {
        trial_t trial = plain_trial((ccomm_collective_t)(i % 10), 3001, rank->seed + i);
        trial.call.algorithm = (ccomm_algorithm_t)(i / 10);
        replay(rank, &player, trial);
    }
#endif
    player_close(&player);
}

#if TESTS_HAVE_CUDA
enum {
    CHAIN_ROUNDS = 4,
    CHAIN_HIDDEN = 2048,
};

/*
 * Each round adds 1 to every element, by calls in place that follow each other and a compute
 * kernel. Its norm leaves the sums where they were, since `residual_out` is its input.
 */
static void queue_chain(const player_t *player, uint32_t count)
{
    float *data = (void *)player->base;
    float size = (float)player->size;
    void *stream = player->streams[0];
    ccomm_rms_norm_t norm = CCOMM_RMS_NORM_INIT;
    norm.send = norm.residual_out = data;
    norm.weight = data + count;
    norm.receive = data + (size_t)2 * count;
    norm.hidden = count < CHAIN_HIDDEN ? count : CHAIN_HIDDEN;
    norm.tokens = count / norm.hidden;
    norm.type = CCOMM_FLOAT32;
    float *spare = data + (size_t)3 * count;
    int next = (player->rank + 1) % player->size;
    int previous = (player->rank + player->size - 1) % player->size;
    const ccomm_coll_transfer_t there[] = {{data, count * sizeof *data, next, true},
                                           {spare, count * sizeof *data, previous, false}};
    const ccomm_coll_transfer_t back[] = {{spare, count * sizeof *data, previous, true},
                                          {data, count * sizeof *data, next, false}};
    for (int round = 0; round < CHAIN_ROUNDS; round++) {
        check_ok(ccomm_send_receive(player->coll, there, 2, stream));
        check_ok(ccomm_send_receive(player->coll, back, 2, stream));
        check_ok(
            ccomm_all_reduce(player->coll, data, data, count, CCOMM_FLOAT32, CCOMM_OP_SUM, stream));
        check_ok(ccomm_all_reduce_rms_norm(player->coll, &norm, stream));
        check_ok(ccomm_broadcast(player->coll, data, data, count * sizeof *data,
                                 round % player->size, stream));
        check_ok(
            ccomm_all_reduce(player->coll, data, data, count, CCOMM_FLOAT32, CCOMM_OP_SUM, stream));
        check_cuda(launch_dependent(data, count, 1 / (size * size * size), stream));
    }
}

static void run_chain(rank_t *rank, const player_t *player, uint32_t count)
{
    enum {
        REPLAYS = 10
    };
    float *values = calloc(count, sizeof *values);
    check(values);
    for (uint32_t i = 0; i < count; i++)
        values[i] = (float)(i % 251);
    player_write(player, player->base, values, count * sizeof *values);
    ranks_meet(rank);
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    check_cuda(cudaStreamBeginCapture(player->streams[0], cudaStreamCaptureModeThreadLocal));
    queue_chain(player, count);
    check_cuda(cudaStreamEndCapture(player->streams[0], &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    check_cuda(cudaGraphUpload(instance, player->streams[0]));
    player_wait(player);
    ranks_meet(rank);
    /* The others' kernels are all waiting by the time that this rank's start. */
    if (rank->index == 0)
        sleep_us(5000);
    /* One rank calls eagerly while the others replay. */
    for (int i = 0; i < REPLAYS; i++)
        if (rank->index == 1)
            queue_chain(player, count);
        else
            check_cuda(cudaGraphLaunch(instance, player->streams[0]));
    check_ok(player_outcome(player, CCOMM_OK));
    player_read(player, values, player->base, count * sizeof *values);
    for (uint32_t i = 0; i < count; i++)
        check(values[i] == (float)(i % 251 + REPLAYS * CHAIN_ROUNDS));
    ranks_meet(rank);
    check_cuda(cudaGraphExecDestroy(instance));
    check_cuda(cudaGraphDestroy(graph));
    free(values);
}
#endif

/* No kernel may read early, and none may fill the GPU while a rank's call needs room there. */
static void dependent_launches_keep_their_order_and_starve_no_rank(rank_t *rank)
{
    player_t player = player_open(rank->comm, 0);
#if TESTS_HAVE_CUDA
    /* Loading the kernel later would wait for the other ranks' kernels. */
    check_cuda(launch_dependent(NULL, 0, 0, player.streams[0]));
    player_wait(&player);
    size_t stack_bytes[2];
    check_cuda(cudaDeviceGetLimit(&stack_bytes[0], cudaLimitStackSize));
    const uint32_t most = REGION_BYTES / 4 / sizeof(float);
    for (uint32_t count = 256; count <= most; count *= 8)
        run_chain(rank, &player, count);
    check_ok(ccomm_coll_register(player.coll, player.memory));
    run_chain(rank, &player, most);
    check_ok(ccomm_coll_deregister(player.coll, player.memory));
    /* To grow the stack, the driver would wait for kernels that may be waiting for this rank. */
    check_cuda(cudaDeviceGetLimit(&stack_bytes[1], cudaLimitStackSize));
    check_equal(stack_bytes[1], stack_bytes[0]);
#endif
    player_close(&player);
}

const rank_test_t graph_tests[] = {
    {RANK_TEST(dependent_launches_keep_their_order_and_starve_no_rank),
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_THREADS},
    {"dependent_launches_among_8", dependent_launches_keep_their_order_and_starve_no_rank, 8,
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_THREADS},
    {RANK_TEST(calls_from_new_threads_and_other_streams_keep_their_order)},
    {RANK_TEST(graphs_replay_with_new_input_among_eager_calls), 3,
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_THREADS},
    {"graphs_replay_across_nodes", graphs_replay_with_new_input_among_eager_calls, 4,
     RANKS_ONLY_GPU | RANKS_ONLY_THREADS, .environment = "CCOMM_RANKS_PER_NODE=2"},
    {0},
};
