#include "device/kernels.h"

#include <cuda_runtime.h>

typedef struct spin_flags {
    int started;
    int stop;
} spin_flags_t;

static volatile spin_flags_t *flags;
static cudaStream_t captured;

static __device__ uint64_t now(void)
{
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

static __global__ void spin(volatile spin_flags_t *shared, uint64_t nanoseconds,
                            uint64_t *last_word)
{
    uint64_t start = now();
    if (threadIdx.x == 0) {
        shared->started = 1;
        while (!shared->stop && now() - start < nanoseconds)
            __nanosleep(10000);
    }
    __syncthreads();
    *last_word = 1;
}

bool spin_start(uint64_t nanoseconds, uint64_t *last_word)
{
    const int threads = 512;
    int sms;
    int blocks_per_sm;
    if ((!flags && cudaMallocHost((void **)&flags, sizeof *flags) != cudaSuccess) ||
        cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0) != cudaSuccess ||
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, spin, threads, 0) !=
            cudaSuccess)
        return false;
    flags->started = 0;
    flags->stop = 0;
    spin<<<sms * blocks_per_sm, threads>>>(flags, nanoseconds, last_word);
    while (!flags->started && spin_is_running())
        continue;
    return flags->started;
}

bool spin_is_running(void)
{
    return cudaStreamQuery(cudaStreamLegacy) == cudaErrorNotReady;
}

bool spin_stop(void)
{
    flags->stop = 1;
    return cudaDeviceSynchronize() == cudaSuccess;
}

bool capture_begin(void)
{
    return cudaStreamCreateWithFlags(&captured, cudaStreamNonBlocking) == cudaSuccess &&
           cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal) == cudaSuccess;
}

bool capture_end(void)
{
    cudaGraph_t graph;
    return cudaStreamEndCapture(captured, &graph) == cudaSuccess &&
           cudaGraphDestroy(graph) == cudaSuccess && cudaStreamDestroy(captured) == cudaSuccess;
}
