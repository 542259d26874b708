/* Launches kernels in the order of the calls, whatever their streams. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "batch.h"
#include "fail.h"
#include "kernels.h"
#include "runner.h"

/* The latest launch, and the stream or capture that it went to. */
typedef struct mark {
    cudaEvent_t event;
    unsigned long long id;
    bool is_set;
} mark_t;

typedef struct gpu {
    cc_coll_runner_t runner;
    mark_t eager;
    mark_t captured;
    /* Through the driver, because restoring a device by cudaSetDevice() would create its context.
     */
    void *driver;
    CUdevice device;
    CUcontext context;
    CUresult (*push)(CUcontext context);
    CUresult (*pop)(CUcontext *context);
    CUresult (*release)(CUdevice device);
} gpu_t;

static ccomm_status_t check(cudaError_t error, const char *action, const char *remedy)
{
    if (error == cudaSuccess)
        return CCOMM_OK;
    cudaGetLastError();
    return cc_coll_fail(CCOMM_ERR_DEVICE, "cannot %s: %s: %s", action, cudaGetErrorString(error),
                        remedy);
}

static cudaError_t enter(gpu_t *gpu)
{
    return gpu->push(gpu->context) == CUDA_SUCCESS ? cudaSuccess : cudaErrorDeviceUninitialized;
}

static cudaError_t leave(gpu_t *gpu, cudaError_t error)
{
    CUcontext popped;
    gpu->pop(&popped);
    return error;
}

static cudaError_t launch_in_order(gpu_t *gpu, cc_coll_kernel_t kernel, uint32_t blocks,
                                   uint32_t threads, const void *argument, cudaStream_t stream)
{
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaError_t error = cudaStreamGetCaptureInfo(stream, &capture, &id);
    bool is_eager = capture == cudaStreamCaptureStatusNone;
    mark_t *mark = is_eager ? &gpu->eager : &gpu->captured;
    if (error == cudaSuccess && is_eager)
        error = cudaStreamGetId(stream, &id);
    /* A stream follows another stream, and a capture can follow only its own branches. */
    if (error == cudaSuccess && mark->is_set && (mark->id == id) != is_eager)
        error = cudaStreamWaitEvent(stream, mark->event, 0);
    void *arguments[] = {(void *)argument};
    if (error == cudaSuccess)
        error = cudaLaunchKernel(cc_coll_kernel(kernel), blocks, threads, arguments, 0, stream);
    if (error != cudaSuccess)
        return error;
    mark->id = id;
    mark->is_set = true;
    return cudaEventRecord(mark->event, stream);
}

static ccomm_status_t launch(cc_coll_runner_t *runner, cc_coll_kernel_t kernel, uint32_t blocks,
                             uint32_t threads, const void *argument, void *stream)
{
    gpu_t *gpu = (gpu_t *)runner;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(
            gpu, launch_in_order(gpu, kernel, blocks, threads, argument, (cudaStream_t)stream));
    return check(error, "launch a collective",
                 "check that the stream is the context's GPU's, and that no kernel has crashed");
}

static ccomm_status_t perform(cc_coll_runner_t *runner, const ccomm_plan_t *plan, void *stream)
{
    cc_coll_kernel_t kernel = CC_COLL_IN_ROUNDS;
    if (plan->algorithm == CCOMM_ALGORITHM_PACKETS)
        kernel = CC_COLL_IN_PACKETS;
    if (plan->cell_chunk_bytes != 0)
        kernel = plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY ? CC_COLL_WITH_ZERO_COPY
                                                              : CC_COLL_IN_CELLS;
    return launch(runner, kernel, plan->blocks, plan->threads, plan, stream);
}

static ccomm_status_t transfer(cc_coll_runner_t *runner, const cc_coll_batch_t *batch, void *stream)
{
    return launch(runner, CC_COLL_TRANSFER, 2 * batch->streams * batch->classes, CC_COLL_THREADS,
                  batch, stream);
}

static void drain(cc_coll_runner_t *runner)
{
    gpu_t *gpu = (gpu_t *)runner;
    if (gpu->eager.is_set && enter(gpu) == cudaSuccess)
        leave(gpu, cudaEventSynchronize(gpu->eager.event));
}

static void close_gpu(cc_coll_runner_t *runner)
{
    gpu_t *gpu = (gpu_t *)runner;
    if (gpu->eager.event && enter(gpu) == cudaSuccess) {
        cudaEventDestroy(gpu->eager.event);
        leave(gpu, gpu->captured.event ? cudaEventDestroy(gpu->captured.event) : cudaSuccess);
    }
    if (gpu->context)
        gpu->release(gpu->device);
    if (gpu->driver)
        dlclose(gpu->driver);
    free(gpu);
}

template <typename function_t> static bool find(gpu_t *gpu, const char *name, function_t *function)
{
    *function = (function_t)dlsym(gpu->driver, name);
    return *function != NULL;
}

static cudaError_t retain_context(gpu_t *gpu, int device)
{
    CUresult (*get)(CUdevice *device, int ordinal);
    CUresult (*retain)(CUcontext *context, CUdevice device);
    gpu->driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!gpu->driver || !find(gpu, "cuDeviceGet", &get) ||
        !find(gpu, "cuDevicePrimaryCtxRetain", &retain) ||
        !find(gpu, "cuDevicePrimaryCtxRelease_v2", &gpu->release) ||
        !find(gpu, "cuCtxPushCurrent_v2", &gpu->push) ||
        !find(gpu, "cuCtxPopCurrent_v2", &gpu->pop))
        return cudaErrorInsufficientDriver;
    if (get(&gpu->device, device) != CUDA_SUCCESS ||
        retain(&gpu->context, gpu->device) != CUDA_SUCCESS)
        return cudaErrorInvalidDevice;
    return cudaSuccess;
}

static cudaError_t load(gpu_t *gpu, int device)
{
    int multiprocessors = 0;
    cudaError_t error =
        cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    gpu->runner.resident_blocks = (uint32_t)multiprocessors;
    cudaFuncAttributes attributes;
    for (int i = 0; i < CC_COLL_KERNELS && error == cudaSuccess; i++)
        error = cudaFuncGetAttributes(&attributes, cc_coll_kernel((cc_coll_kernel_t)i));
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->eager.event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->captured.event, cudaEventDisableTiming);
    return error;
}

ccomm_status_t cc_coll_open_gpu_runner(int device, cc_coll_runner_t **runner)
{
    gpu_t *gpu = (gpu_t *)calloc(1, sizeof *gpu);
    if (!gpu)
        return cc_coll_fail_no_memory();
    gpu->runner = {perform, transfer, drain, close_gpu, 0};
    cudaError_t error = retain_context(gpu, device);
    if (error == cudaSuccess)
        error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(gpu, load(gpu, device));
    if (error == cudaSuccess)
        *runner = &gpu->runner;
    else
        close_gpu(&gpu->runner);
    return check(error, "load the collectives' kernels",
                 "build with this GPU in CMAKE_CUDA_ARCHITECTURES, or update the driver");
}
