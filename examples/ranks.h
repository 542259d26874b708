/* Starts an example's ranks: as threads on one device, or under a launcher, one in each process. */
#ifndef RANKS_H
#define RANKS_H

#include <pthread.h>

#include <ccomm/device.h>

#include "common.h"

typedef struct rank {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    int number;
    int peer; /* The next rank around the ring. */
    bool on_gpu;
    int local_rank;
    ccomm_comm_config_t config;
    pthread_t thread;
} rank_t;

/* The example itself. */
static void run_rank(const rank_t *rank);

static void *live(void *argument)
{
    rank_t *rank = (rank_t *)argument;
    rank->number = rank->config.rank;
    rank->peer = (rank->number + 1) % rank->config.size;
    rank->context = open_context(DEVICE_KIND, rank->local_rank);
    rank->on_gpu = is_on_gpu(rank->context);
    check(ccomm_comm_create(rank->context, &rank->config, &rank->comm));

    run_rank(rank);
    printf("rank %d, on the %s: all data arrived\n", rank->number, rank->on_gpu ? "GPU" : "CPU");
    /* Destroying waits for no peer, and ends what the peer may still be waiting for. */
    check(ccomm_comm_barrier(rank->comm));
    check(ccomm_context_destroy(rank->context));
    return NULL;
}

static void run_as_threads(ccomm_comm_config_t config)
{
    ccomm_id_t id;
    check(ccomm_id_create(&id));
    config.id = &id;
    rank_t *ranks = (rank_t *)allocate((size_t)config.size * sizeof *ranks);
    for (int i = 0; i < config.size; i++) {
        ranks[i].config = config;
        ranks[i].config.rank = i;
        require(pthread_create(&ranks[i].thread, NULL, live, &ranks[i]) == 0,
                "cannot start a thread");
    }
    for (int i = 0; i < config.size; i++)
        pthread_join(ranks[i].thread, NULL);
    free(ranks);
}

/* Unless `ranks_per_node` is 0, the ranks pretend to be on nodes of that size. */
static int run_ranks(int size, int ranks_per_node)
{
    /* With the usual 8 work queues, a proxy's copy could queue behind another rank's kernel. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    check(ccomm_launcher_info(&launcher));
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = size;
    config.ranks_per_node = ranks_per_node;
    if (launcher.size == 1) {
        run_as_threads(config);
        return EXIT_SUCCESS;
    }
    if (launcher.size != size) {
        fprintf(stderr, "this example takes %d ranks, and %s started %d\n", size, launcher.name,
                launcher.size);
        return EXIT_FAILURE;
    }
    rank_t rank;
    rank.config = config;
    rank.config.rank = launcher.rank;
    rank.local_rank = launcher.local_rank;
    live(&rank);
    return EXIT_SUCCESS;
}

#endif
