#include "collectives/dependent_kernel.h"

enum {
    BLOCKS = 1024,
    THREADS = 1024,
    HOPPER = 90,
};

static __global__ void __launch_bounds__(THREADS)
    dependent(float *data, uint32_t count, float factor)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" : : : "memory");
#endif
    uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count)
        return;
    float value = data[index];
    __nanosleep(20000);
    data[index] = value * factor + 1;
}

cudaError_t launch_dependent(float *data, uint32_t count, float factor, cudaStream_t stream)
{
    cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, dependent);
    if (error != cudaSuccess)
        return error;
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {dim3(BLOCKS), dim3(THREADS), 0,
                                 stream,       &early,        attributes.ptxVersion >= HOPPER};
    void *arguments[] = {(void *)&data, &count, &factor};
    return cudaLaunchKernelExC(&config, (const void *)dependent, arguments);
}
