#include "gpu.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

enum {
    EVENT_DISABLE_TIMING = 2,
    CAPTURE_MODE_RELAXED = 2,
    CAPTURE_STATUS_NONE = 0,
};

/* Each returns 0 on success. */
#define DRIVER_CALLS(X)                                               \
    X(cuGetErrorName, int, const char **)                             \
    X(cuDeviceGet, int *, int)                                        \
    X(cuDevicePrimaryCtxRetain, struct CUctx_st **, int)              \
    X(cuDevicePrimaryCtxRelease_v2, int)                              \
    X(cuCtxGetDevice, int *)                                          \
    X(cuCtxPushCurrent_v2, struct CUctx_st *)                         \
    X(cuCtxPopCurrent_v2, struct CUctx_st **)                         \
    X(cuThreadExchangeStreamCaptureMode, int *)                       \
    X(cuEventCreate, struct CUevent_st **, unsigned)                  \
    X(cuEventRecord, struct CUevent_st *, cudaStream_t)               \
    X(cuEventSynchronize, struct CUevent_st *)                        \
    X(cuEventDestroy_v2, struct CUevent_st *)                         \
    X(cuStreamWaitEvent, cudaStream_t, struct CUevent_st *, unsigned) \
    X(cuStreamIsCapturing, cudaStream_t, int *)

struct CUevent_st;

#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);
static struct {
    DRIVER_CALLS(DECLARE)
} cuda;

static const char *missing; /* The first thing that could not be loaded. */

static void resolve(void *library, const char *name, void *function)
{
    void *symbol = dlsym(library, name);
    memcpy(function, (const void *)&symbol, sizeof symbol);
    if (!symbol && !missing)
        missing = name;
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!library) {
        missing = "libcuda.so.1";
        return;
    }
#define FIND(name, ...) resolve(library, #name, (void *)&cuda.name);
    DRIVER_CALLS(FIND)
    dlclose(library);
}

static bool has_driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return !missing;
}

static ncclResult_t check_cuda(int error, const char *action)
{
    if (error == 0)
        return ncclSuccess;
    const char *name = NULL;
    cuda.cuGetErrorName(error, &name);
    return cc_nccl_fail(ncclUnhandledCudaError, "cannot %s: %s", action,
                        name ? name : "an unknown CUDA error");
}

int cc_nccl_current_gpu(void)
{
    int device;
    return has_driver() && cuda.cuCtxGetDevice(&device) == 0 ? device : 0;
}

void cc_nccl_relax_capture_mode(void)
{
    int mode = CAPTURE_MODE_RELAXED;
    if (has_driver())
        cuda.cuThreadExchangeStreamCaptureMode(&mode);
}

ncclResult_t cc_nccl_gpu_retain(int ordinal, cc_nccl_gpu_t *gpu)
{
    if (!has_driver())
        return cc_nccl_fail(ncclUnhandledCudaError, "cannot load %s: update the CUDA driver",
                            missing);
    int error = cuda.cuDeviceGet(&gpu->device, ordinal);
    if (error == 0)
        error = cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);
    return check_cuda(error, "open the GPU");
}

void cc_nccl_gpu_release(cc_nccl_gpu_t *gpu)
{
    if (gpu->context)
        cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
}

static int pop_context(int error)
{
    struct CUctx_st *popped;
    cuda.cuCtxPopCurrent_v2(&popped);
    return error;
}

static int order_streams(cudaStream_t earlier, cudaStream_t later)
{
    struct CUevent_st *event;
    int error = cuda.cuEventCreate(&event, EVENT_DISABLE_TIMING);
    if (error != 0)
        return error;
    error = cuda.cuEventRecord(event, earlier);
    if (error == 0)
        error = cuda.cuStreamWaitEvent(later, event, 0);
    cuda.cuEventDestroy_v2(event);
    return error;
}

ncclResult_t cc_nccl_order_streams(const cc_nccl_gpu_t *gpu, cudaStream_t earlier,
                                   cudaStream_t later)
{
    int error = cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(order_streams(earlier, later));
    return check_cuda(error,
                      "join the group's streams, which must be the communicator's GPU's, and "
                      "all in one capture or none");
}

ncclResult_t cc_nccl_record_event(const cc_nccl_gpu_t *gpu, cudaEvent_t event, cudaStream_t stream)
{
    int error = cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(cuda.cuEventRecord(event, stream));
    return check_cuda(error,
                      "record the event, which like the stream must be the communicator's GPU's");
}

ncclResult_t cc_nccl_launch_order_wait(const cc_nccl_gpu_t *gpu,
                                       const cc_nccl_launch_order_t *order, cudaStream_t stream)
{
    if (!order->end)
        return ncclSuccess;
    int error = cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(cuda.cuStreamWaitEvent(stream, order->end, 0));
    return check_cuda(error, "order the stream, which must be the communicator's GPU's");
}

ncclResult_t cc_nccl_launch_order_record(const cc_nccl_gpu_t *gpu, cc_nccl_launch_order_t *order,
                                         cudaStream_t stream)
{
    if (!order->end) {
        cudaEvent_t event = NULL;
        int error = cuda.cuCtxPushCurrent_v2(gpu->context);
        if (error == 0)
            error = pop_context(cuda.cuEventCreate(&event, EVENT_DISABLE_TIMING));
        if (error != 0)
            return check_cuda(error, "create an event");
        order->end = event;
    }
    return cc_nccl_record_event(gpu, order->end, stream);
}

void cc_nccl_launch_order_synchronize(const cc_nccl_gpu_t *gpu, const cc_nccl_launch_order_t *order)
{
    if (order->end && cuda.cuCtxPushCurrent_v2(gpu->context) == 0)
        pop_context(cuda.cuEventSynchronize(order->end));
}

void cc_nccl_launch_order_destroy(cc_nccl_launch_order_t *order)
{
    if (order->end)
        cuda.cuEventDestroy_v2(order->end);
}

bool cc_nccl_is_capturing(cudaStream_t stream)
{
    int status = CAPTURE_STATUS_NONE;
    return cuda.cuStreamIsCapturing(stream, &status) == 0 && status != CAPTURE_STATUS_NONE;
}
