/* Streams, threads and graphs. */
#include <pthread.h>

#include "collectives/trial.h"
#include "support/gpu.h"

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

const rank_test_t graph_tests[] = {
    {RANK_TEST(calls_from_new_threads_and_other_streams_keep_their_order)},
    {RANK_TEST(graphs_replay_with_new_input_among_eager_calls), 3,
     .flags = RANKS_ONLY_GPU | RANKS_ONLY_THREADS},
    {"graphs_replay_across_nodes", graphs_replay_with_new_input_among_eager_calls, 4,
     RANKS_ONLY_GPU | RANKS_ONLY_THREADS, .environment = "CCOMM_RANKS_PER_NODE=2"},
    {0},
};
