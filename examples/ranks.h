/*
 * What the examples need around their subject: ranks as threads, and checks. nvcc builds them for a
 * GPU or the CPU, whichever the machine has; a C compiler builds them for the CPU.
 */
#ifndef RANKS_H
#define RANKS_H

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <ccomm/ccomm.h>
#include <ccomm/device.h>

typedef struct rank {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    int number;
    int peer; /* The next rank around the ring. */
    bool on_gpu;
    ccomm_comm_config_t config;
    pthread_t thread;
} rank_t;

/* The example itself. */
static void run_rank(const rank_t *rank);

static void require(bool condition, const char *otherwise)
{
    if (condition)
        return;
    fprintf(stderr, "%s\n", otherwise);
    _Exit(EXIT_FAILURE);
}

static void check(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        require(false, ccomm_last_error());
}

static void *allocate(size_t bytes)
{
    void *zeros = calloc(1, bytes);
    require(zeros != NULL, "out of memory");
    return zeros;
}

#ifdef __CUDACC__
#define DEVICE_KIND CCOMM_DEVICE_AUTO

static void check_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}
#else
#define DEVICE_KIND CCOMM_DEVICE_CPU
#endif

static void *live(void *argument)
{
    rank_t *rank = (rank_t *)argument;
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = DEVICE_KIND;
    check(ccomm_context_create(&config, &rank->context));
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check(ccomm_context_info(rank->context, &info));
    rank->on_gpu = info.device_kind != CCOMM_DEVICE_CPU;
    check(ccomm_comm_create(rank->context, &rank->config, &rank->comm));

    run_rank(rank);
    printf("rank %d, on the %s: all data arrived\n", rank->number, rank->on_gpu ? "GPU" : "CPU");
    /* Destroying waits for no peer, and ends what the peer may still be waiting for. */
    check(ccomm_comm_barrier(rank->comm));
    check(ccomm_context_destroy(rank->context));
    return NULL;
}

/* Unless `ranks_per_node` is 0, the ranks pretend to be on nodes of that size. */
static int run_ranks(int size, int ranks_per_node)
{
    /* With the usual 8 work queues, a proxy's copy could queue behind another rank's kernel. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    ccomm_id_t id;
    check(ccomm_id_create(&id));
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = size;
    config.id = &id;
    config.ranks_per_node = ranks_per_node;

    rank_t *ranks = (rank_t *)allocate((size_t)size * sizeof *ranks);
    for (int i = 0; i < size; i++) {
        ranks[i].number = config.rank = i;
        ranks[i].peer = (i + 1) % size;
        ranks[i].config = config;
        require(pthread_create(&ranks[i].thread, NULL, live, &ranks[i]) == 0,
                "cannot start a thread");
    }
    for (int i = 0; i < size; i++)
        pthread_join(ranks[i].thread, NULL);
    free(ranks);
    return EXIT_SUCCESS;
}

#endif
