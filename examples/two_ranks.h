/*
 * What both examples need around their channel: two ranks as threads, and a way to run one function
 * as a kernel or on the CPU. nvcc builds them for either; a C compiler builds them for the CPU.
 */
#ifndef TWO_RANKS_H
#define TWO_RANKS_H

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <ccomm/ccomm.h>
#include <ccomm/device.h>

typedef struct rank {
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    int number;
    int peer;
    bool on_gpu;
    ccomm_id_t id;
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

#ifdef __CUDACC__
template <auto body, typename arguments_t> __global__ void kernel(arguments_t arguments)
{
    body(arguments);
}

static void check_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

template <auto body, typename arguments_t> void launch(const rank_t *rank, arguments_t arguments)
{
    cudaStream_t stream;
    cudaFuncAttributes attributes;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    /* Loading a kernel waits for those that run, so both ranks load before either launches. */
    check_cuda(cudaFuncGetAttributes(&attributes, kernel<body, arguments_t>));
    check(ccomm_comm_barrier(rank->comm));
    kernel<body><<<1, 256, 0, stream>>>(arguments);
    check_cuda(cudaGetLastError());
    check_cuda(cudaStreamSynchronize(stream));
    check(ccomm_comm_barrier(rank->comm));
    check_cuda(cudaStreamDestroy(stream));
}

#define DEVICE_KIND CCOMM_DEVICE_AUTO
#define RUN(rank, body, arguments) \
    ((rank)->on_gpu ? launch<body>(rank, arguments) : body(arguments))
#else
#define DEVICE_KIND CCOMM_DEVICE_CPU
#define RUN(rank, body, arguments) body(arguments)
#endif

static void *live(void *argument)
{
    rank_t *rank = (rank_t *)argument;
    ccomm_context_config_t context_config = CCOMM_CONTEXT_CONFIG_INIT;
    context_config.device_kind = DEVICE_KIND;
    check(ccomm_context_create(&context_config, &rank->context));
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    check(ccomm_context_info(rank->context, &info));
    rank->on_gpu = info.device_kind != CCOMM_DEVICE_CPU;

    ccomm_comm_config_t comm_config = CCOMM_COMM_CONFIG_INIT;
    comm_config.rank = rank->number;
    comm_config.size = 2;
    comm_config.id = &rank->id;
    check(ccomm_comm_create(rank->context, &comm_config, &rank->comm));

    run_rank(rank);
    printf("rank %d, on the %s: all data arrived\n", rank->number, rank->on_gpu ? "GPU" : "CPU");
    /* Destroying waits for no peer, and ends what the peer may still be waiting for. */
    check(ccomm_comm_barrier(rank->comm));
    check(ccomm_context_destroy(rank->context));
    return NULL;
}

static int run_two_ranks(void)
{
    ccomm_id_t id;
    check(ccomm_id_create(&id));
    rank_t ranks[] = {{NULL, NULL, 0, 1, false, id}, {NULL, NULL, 1, 0, false, id}};
    pthread_t second;
    require(pthread_create(&second, NULL, live, &ranks[1]) == 0, "cannot start a thread");
    live(&ranks[0]);
    pthread_join(second, NULL);
    return EXIT_SUCCESS;
}

#endif
