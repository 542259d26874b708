/* Two ranks, and a way to run one function as a kernel of one block or on the CPU. */
#ifndef TWO_RANKS_H
#define TWO_RANKS_H

#include "ranks.h"

#ifdef BUILT_FOR_GPU
template <auto body, typename arguments_t> __global__ void kernel(arguments_t arguments)
{
    body(arguments);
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

#define RUN(rank, body, arguments) \
    ((rank)->on_gpu ? launch<body>(rank, arguments) : body(arguments))
#else
#define RUN(rank, body, arguments) body(arguments)
#endif

static int run_two_ranks(void)
{
    return run_ranks(2, 0);
}

#endif
