#include "collectives/persistent_kernel.h"

#include "support/check.h"

enum {
    MOST_SMS = 1024
};

/* Word 0 stops the kernel, and block b sets word b + 1 when it starts. */
static volatile int *flags;

static __global__ void persist(volatile int *words)
{
    words[1 + blockIdx.x] = 1;
    while (!words[0])
        __nanosleep(10000);
}

void persistent_kernel_start(void *stream)
{
    int sms = 0;
    int shared = 0;
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0) == cudaSuccess);
    check(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0) ==
          cudaSuccess);
    check(cudaFuncSetAttribute(persist, cudaFuncAttributeMaxDynamicSharedMemorySize, shared) ==
          cudaSuccess);
    if (!flags)
        check(cudaMallocHost((void **)&flags, MOST_SMS * sizeof *flags) == cudaSuccess);
    for (int i = 0; i < sms; i++)
        flags[i] = 0;
    /* With all of an SM's shared memory taken, no other block fits beside one of these. */
    persist<<<sms - 1, 1, shared, (cudaStream_t)stream>>>(flags);
    check(cudaGetLastError() == cudaSuccess);
    for (int i = 1; i < sms; i++)
        await(flags[i]);
}

void persistent_kernel_stop(void)
{
    flags[0] = 1;
}
