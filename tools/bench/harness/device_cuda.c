/*
 * An NVIDIA GPU as a benchmark's device. Kernels go through the CUDA runtime. The floors' copies
 * call the driver, which is the quicker of the two.
 */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "bench.h"
#include "device/cuda/loader.h"

typedef struct gpu {
    bench_device_t device;
    cudaStream_t kernels;
    cudaStream_t copies;
    const bench_kernel_t *running;
} gpu_t;

static void must(cudaError_t error, const char *action, const char *object)
{
    if (error != cudaSuccess)
        bench_fail("cannot %s %s: %s", action, object, cudaGetErrorString(error));
}

static void must_queue(CUresult result, const char *function)
{
    if (result != CUDA_SUCCESS)
        bench_fail("a floor's %s failed with CUDA driver error %d", function, (int)result);
}

static bench_footprint_t load(const bench_kernel_t *kernel)
{
    struct cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, kernel->gpu_entry());
    if (error != cudaSuccess)
        bench_fail("cannot load the kernel %s: %s; build with this GPU in CMAKE_CUDA_ARCHITECTURES",
                   kernel->name, cudaGetErrorString(error));
    return (bench_footprint_t){attributes.numRegs, attributes.localSizeBytes};
}

static uint32_t grant_shared_memory(const bench_kernel_t *kernel, uint32_t wanted)
{
    int gpu;
    int most;
    must(cudaGetDevice(&gpu), "find the GPU of", kernel->name);
    must(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu),
         "ask for the shared memory of", kernel->name);
    int granted = (int)wanted < most ? (int)wanted : most;
    must(cudaFuncSetAttribute(kernel->gpu_entry(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                              granted),
         "give shared memory to", kernel->name);
    return (uint32_t)granted;
}

static void launch(bench_device_t *device, const bench_kernel_t *kernel, const bench_job_t *job,
                   uint32_t threads)
{
    gpu_t *gpu = (gpu_t *)device;
    bench_job_t fitted = *job;
    if (job->shared_bytes)
        fitted.shared_bytes = grant_shared_memory(kernel, job->shared_bytes);
    void *arguments[] = {&fitted};
    dim3 grid = {job->blocks, 1, 1};
    dim3 block = {threads, 1, 1};
    gpu->running = kernel;
    must(cudaLaunchKernel(kernel->gpu_entry(), grid, block, arguments, fitted.shared_bytes,
                          gpu->kernels),
         "launch the kernel", kernel->name);
}

static void join(bench_device_t *device)
{
    gpu_t *gpu = (gpu_t *)device;
    cudaError_t error = cudaStreamSynchronize(gpu->kernels);
    if (error == cudaErrorLaunchFailure)
        bench_fail("the kernel %s failed, as a floor does if it waits in vain; check that the "
                   "kernels of all ranks can run at once",
                   gpu->running->name);
    must(error, "finish the kernel", gpu->running->name);
}

static void copy(bench_device_t *device, void *to, const void *from, size_t bytes)
{
    gpu_t *gpu = (gpu_t *)device;
    must_queue(cc_cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu->copies),
               "cuMemcpyAsync");
}

static void store(bench_device_t *device, uint64_t *word, uint64_t value)
{
    gpu_t *gpu = (gpu_t *)device;
    must_queue(cc_cuda.cuStreamWriteValue64_v2(gpu->copies, (CUdeviceptr)word, value,
                                               CU_STREAM_WRITE_VALUE_DEFAULT),
               "cuStreamWriteValue64");
}

static void drain(bench_device_t *device)
{
    must(cudaStreamSynchronize(((gpu_t *)device)->copies), "finish", "a floor's copies");
}

static size_t used_gpu_bytes(void)
{
    size_t available = 0;
    size_t total = 0;
    must(cudaMemGetInfo(&available, &total), "measure", "the GPU's memory");
    return total - available;
}

static void close_gpu(bench_device_t *device)
{
    gpu_t *gpu = (gpu_t *)device;
    must(cudaStreamDestroy(gpu->copies), "destroy", "a stream");
    must(cudaStreamDestroy(gpu->kernels), "destroy", "a stream");
    free(gpu);
}

bench_device_t *bench_open_gpu(int local_rank, const char **reason)
{
    static const bench_device_ops_t ops = {load,  launch, join,           copy,
                                           store, drain,  used_gpu_bytes, close_gpu};
    const char *missing = cc_cuda_load();
    if (cc_cuda_open_error()) {
        *reason = "no CUDA driver is installed";
        return NULL;
    }
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess || count == 0) {
        *reason = cudaGetErrorString(error != cudaSuccess ? error : cudaErrorNoDevice);
        return NULL;
    }
    if (missing)
        bench_fail("the CUDA driver lacks %s; update it", missing);

    gpu_t *gpu = bench_allocate(1, sizeof *gpu);
    gpu->device = (bench_device_t){&ops, local_rank % count, NULL};
    must(cudaSetDevice(gpu->device.index), "use", "the GPU");
    must(cudaStreamCreateWithFlags(&gpu->kernels, cudaStreamNonBlocking), "create", "a stream");
    must(cudaStreamCreateWithFlags(&gpu->copies, cudaStreamNonBlocking), "create", "a stream");
    gpu->device.copy_stream = gpu->copies;
    return &gpu->device;
}
