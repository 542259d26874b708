/*
 * An elastic loop. Four processes share out a batch, and add its sum to their weights in each step.
 * Rank 0 is killed in the middle of a step. The others shrink the communicator, keep their context
 * and buffer, share out the batch anew, and end with the weights of a run that lost nobody.
 */
#include <signal.h>

#include <ccomm/device.h>

#include "processes.h"

enum {
    RANKS = 4,
    WORDS = 1000,
    BATCH = 10,
    STEPS = 20,
    FATAL_STEP = 7,
    SHRINK_ATTEMPTS = 20,
};

/* Even and odd steps take turns, because a rank can be one step ahead of another. */
typedef struct buffer {
    uint64_t weights[2][WORDS];
    uint64_t sums[2][RANKS][WORDS];
    ccomm_status_t status;
} buffer_t;

typedef struct job {
    ccomm_peers_t peers;
    uint32_t step;
    uint32_t audience; /* The ranks below this get this rank's sum. */
} job_t;

typedef struct rank {
    ccomm_context_t *context;
    ccomm_memory_t *memory;
    ccomm_comm_t *comm;
    bool on_gpu;
    bool doomed;
    uint32_t steps_done;
} rank_t;

CCOMM_INLINE uint64_t sample(uint32_t step, uint32_t number, uint32_t word)
{
    return (uint64_t)(step * BATCH + number + 1) * (word + 1) * 0x9e3779b97f4a7c15 >> 8;
}

CCOMM_INLINE ccomm_status_t exchange_sums(job_t job, buffer_t *buffer)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_peers_t peers = job.peers;
    uint64_t *mine = buffer->sums[job.step % 2][peers.rank];
    for (uint32_t i = block.rank; i < WORDS; i += block.size) {
        mine[i] = 0;
        for (uint32_t number = peers.rank; number < BATCH; number += peers.size)
            mine[i] += sample(job.step, number, i);
    }
    ccomm_team_sync(block);

    /* A failure poisons its channel, so the waits and the flush report it. */
    uint64_t offset = (uint64_t)((char *)mine - (char *)buffer);
    for (uint32_t peer = 0; peer < peers.size && peer < job.audience; peer++) {
        ccomm_channel_t channel = ccomm_peer_channel(peers, peer, 0);
        ccomm_put_signal(block, channel, ccomm_peer_ref(peers, peer, offset),
                         ccomm_peer_ref(peers, peers.rank, offset),
                         peer == peers.rank ? 0 : WORDS * sizeof *mine);
    }
    ccomm_status_t status = ccomm_peers_wait(block, peers, 0);
    return status == CCOMM_OK ? ccomm_peers_flush(block, peers, 0) : status;
}

/* A step that fails leaves the weights alone. */
CCOMM_INLINE void train(job_t job)
{
    ccomm_team_t block = ccomm_team_block();
    buffer_t *buffer = (buffer_t *)ccomm_peer_ref(job.peers, job.peers.rank, 0).address;
    ccomm_status_t status = exchange_sums(job, buffer);
    for (uint32_t i = block.rank; i < WORDS && status == CCOMM_OK; i += block.size) {
        uint64_t weight = buffer->weights[job.step % 2][i];
        for (uint32_t peer = 0; peer < job.peers.size; peer++)
            weight += buffer->sums[job.step % 2][peer][i];
        buffer->weights[(job.step + 1) % 2][i] = weight;
    }
    if (block.rank == 0)
        buffer->status = status;
}

#ifdef BUILT_FOR_GPU
static __global__ void train_kernel(job_t job)
{
    train(job);
}

static void launch(const rank_t *rank, job_t job)
{
    if (!rank->on_gpu)
        return train(job);
    train_kernel<<<1, 256>>>(job);
    check_cuda(cudaStreamSynchronize(0));
}
#else
#define launch(rank, job) train(job)
#endif

/* Some survivors may have finished the step that others lost, so all go back to the slowest. */
static ccomm_status_t agree_on_step(rank_t *rank)
{
    uint32_t steps[RANKS];
    for (int i = 0; i < RANKS; i++)
        steps[i] = rank->steps_done;
    ccomm_status_t status =
        ccomm_comm_all_gather(rank->comm, &rank->steps_done, steps, sizeof *steps);
    for (int i = 0; i < RANKS && status == CCOMM_OK; i++)
        if (steps[i] < rank->steps_done)
            rank->steps_done = steps[i];
    return status;
}

static ccomm_status_t run_steps(rank_t *rank)
{
    ccomm_mesh_t *mesh = NULL;
    job_t job;
    ccomm_status_t status = agree_on_step(rank);
    if (status == CCOMM_OK)
        status = ccomm_mesh_create(rank->comm, rank->memory, NULL, &mesh);
    if (status == CCOMM_OK)
        status = ccomm_mesh_handle(mesh, &job.peers);
    while (status == CCOMM_OK && rank->steps_done < STEPS) {
        bool dying = rank->doomed && rank->steps_done == FATAL_STEP;
        job.step = rank->steps_done;
        job.audience = dying ? 2 : RANKS;
        launch(rank, job);
        if (dying)
            raise(SIGKILL);
        check(ccomm_memory_read(rank->memory, offsetof(buffer_t, status), &status, sizeof status));
        if (status == CCOMM_OK)
            rank->steps_done++;
        else
            ccomm_comm_error(rank->comm, NULL); /* For its text. */
    }
    /* No rank leaves while another may still need it to repeat a step. */
    return status == CCOMM_OK ? ccomm_comm_barrier(rank->comm) : status;
}

/* Survivors may know of different losses. Each attempt that fails tells them more. */
static void shrink(rank_t *rank)
{
    check(ccomm_comm_abort(rank->comm));
    int size;
    check(ccomm_comm_size(rank->comm, &size));
    ccomm_comm_t *smaller = NULL;
    ccomm_status_t status = CCOMM_PENDING;
    for (int attempt = 0; attempt < SHRINK_ATTEMPTS && status != CCOMM_OK; attempt++) {
        int gone[RANKS];
        int count;
        check(ccomm_comm_lost_ranks(rank->comm, CCOMM_LOST_GONE, gone, RANKS, &count));
        require(size - count > size / 2, "this rank is not among a majority");
        status = ccomm_comm_shrink(rank->comm, gone, count, NULL, &smaller);
    }
    check(status);
    check(ccomm_comm_destroy(rank->comm));
    rank->comm = smaller;
}

static void check_weights(const rank_t *rank)
{
    uint64_t weights[WORDS];
    check(ccomm_memory_read(rank->memory, STEPS % 2 * sizeof weights, weights, sizeof weights));
    for (uint32_t i = 0; i < WORDS; i++) {
        for (uint32_t n = 0; n < STEPS * BATCH; n++)
            weights[i] -= sample(n / BATCH, n % BATCH, i);
        require(weights[i] == 0, "a weight is wrong");
    }
}

static void run_process(const ccomm_comm_config_t *config)
{
    int number = config->rank;
    rank_t rank = {open_context(DEVICE_KIND, 0), NULL, NULL, false, number == 0, 0};
    rank.on_gpu = is_on_gpu(rank.context);
    check(ccomm_memory_alloc(rank.context, sizeof(buffer_t), CCOMM_MEMORY_DEVICE, &rank.memory));
    check(ccomm_comm_create(rank.context, config, &rank.comm));

    while (run_steps(&rank) != CCOMM_OK) {
        printf("rank %d stopped after %u steps: %s\n", number, rank.steps_done, ccomm_last_error());
        shrink(&rank);
    }
    check_weights(&rank);
    int size;
    check(ccomm_comm_size(rank.comm, &size));
    printf("rank %d, on the %s: the weights are right, with %d ranks left\n", number,
           rank.on_gpu ? "GPU" : "CPU", size);
    check(ccomm_context_destroy(rank.context));
}

int main(void)
{
    pid_t processes[RANKS];
    start_processes(RANKS, processes);
    bool as_planned = true;
    for (int number = 0; number < RANKS; number++) {
        int status = await_process(processes[number]);
        as_planned &= number == 0 ? WIFSIGNALED(status) : status == 0;
    }
    return as_planned ? EXIT_SUCCESS : EXIT_FAILURE;
}
