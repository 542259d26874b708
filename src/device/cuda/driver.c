/* Starts the CUDA driver, turns its errors into messages, and manages the GPUs' primary contexts.
 */
#include "device/cuda/driver.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/atfork.h"

#define OLDEST_VERSION 12040
#define UPDATE_REMEDY "install NVIDIA driver 550 or later"

static ccomm_status_t check_version(const char *missing_symbol)
{
    int version;
    if (cc_cuda.cuDriverGetVersion && cc_cuda.cuDriverGetVersion(&version) == CUDA_SUCCESS &&
        version < OLDEST_VERSION)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "the driver supports CUDA %d.%d, and ccomm needs 12.4: " UPDATE_REMEDY,
                       version / 1000, version % 1000 / 10);
    if (missing_symbol)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "libcuda.so.1 lacks %s: " UPDATE_REMEDY,
                       missing_symbol);
    return CCOMM_OK;
}

static atomic_bool has_found_no_gpu;
static bool parent_found_no_gpu;

CC_IN_FORKED_CHILD(inherit_answer)
{
    parent_found_no_gpu = has_found_no_gpu;
}

/*
 * cuInit() is called every time, because its answer changes in a forked child and at exit. But if
 * the parent's call has found no GPU, the driver crashes in the child's.
 */
static CUresult initialize(void)
{
    if (parent_found_no_gpu)
        return CUDA_ERROR_NO_DEVICE;
    CUresult result = cc_cuda.cuInit ? cc_cuda.cuInit(0) : CUDA_ERROR_NOT_INITIALIZED;
    has_found_no_gpu = result == CUDA_ERROR_NO_DEVICE;
    return result;
}

ccomm_status_t cc_cuda_start(int *gpu_count)
{
    const char *missing = cc_cuda_load();
    if (cc_cuda_open_error()) {
        cc_describe("no NVIDIA driver was found (%s): " UPDATE_REMEDY, cc_cuda_open_error());
        *gpu_count = 0;
        return CCOMM_OK;
    }

    CUresult result = initialize();
    int count = 0;
    if (result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY) {
        ccomm_status_t status = check_version(missing);
        if (status != CCOMM_OK)
            return status;
        if (result == CUDA_SUCCESS)
            result = cc_cuda.cuDeviceGetCount(&count);
        if (result != CUDA_SUCCESS)
            return cc_cuda_fail(result, "cannot start the CUDA driver");
    }
    if (count == 0)
        cc_describe("the CUDA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES");
    *gpu_count = count;
    return CCOMM_OK;
}

static const char *usual_remedy(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return " (free some memory, or call ccomm_context_trim())";
    case CUDA_ERROR_NOT_INITIALIZED:
        return " (a forked child cannot use CUDA if its parent did: fork first, or exec)";
    case CUDA_ERROR_DEINITIALIZED:
        return " (the process is exiting)";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        return " (another process has it: check the compute mode in `nvidia-smi`)";
    case CUDA_ERROR_OPERATING_SYSTEM:
        return " (check `ulimit -n` and `ulimit -l`)";
    case CUDA_ERROR_CONTEXT_IS_DESTROYED:
        return " (destroy ccomm's contexts before cudaDeviceReset())";
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_FAILED:
        return " (an earlier kernel faulted: find it with compute-sanitizer)";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return " (libcuda and the kernel module differ in version: reboot, or reinstall them)";
    default:
        return "";
    }
}

void cc_cuda_describe(CUresult result, const char *format, ...)
{
    char action[CC_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);

    const char *name;
    if (cc_cuda.cuGetErrorName(result, &name) == CUDA_SUCCESS)
        cc_describe("%s: %s%s", action, name, usual_remedy(result));
    else
        cc_describe("%s: CUDA error %d%s", action, result, usual_remedy(result));
}

/*
 * While any thread captures a graph in global mode, the driver refuses to create or destroy a
 * context, unless the calling thread is in relaxed mode.
 */
static CUresult relax_capture_mode(int *saved)
{
    *saved = CU_STREAM_CAPTURE_MODE_RELAXED;
    return cc_cuda.cuThreadExchangeStreamCaptureMode(saved);
}

static void restore_capture_mode(int saved)
{
    cc_cuda.cuThreadExchangeStreamCaptureMode(&saved);
}

ccomm_status_t cc_cuda_context_retain(CUdevice gpu, cc_cuda_context_t *context)
{
    int saved;
    bool relaxed = relax_capture_mode(&saved) == CUDA_SUCCESS;
    CUresult result = cc_cuda.cuDevicePrimaryCtxRetain(&context->handle, gpu);
    if (relaxed)
        restore_capture_mode(saved);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot use the context of GPU %d", gpu);
    context->gpu = gpu;
    return CCOMM_OK;
}

void cc_cuda_context_release(const cc_cuda_context_t *context)
{
    int saved;
    bool relaxed = relax_capture_mode(&saved) == CUDA_SUCCESS;
    cc_cuda.cuDevicePrimaryCtxRelease_v2(context->gpu);
    if (relaxed)
        restore_capture_mode(saved);
}

CUresult cc_cuda_push(const cc_cuda_context_t *context, int *saved)
{
    CUresult result = cc_cuda.cuCtxPushCurrent_v2(context->handle);
    if (result != CUDA_SUCCESS)
        return result;
    result = relax_capture_mode(saved);
    if (result != CUDA_SUCCESS) {
        CUcontext popped;
        cc_cuda.cuCtxPopCurrent_v2(&popped);
    }
    return result;
}

void cc_cuda_pop(int saved)
{
    CUcontext popped;
    restore_capture_mode(saved);
    cc_cuda.cuCtxPopCurrent_v2(&popped);
}

ccomm_status_t cc_cuda_inspect(const void *address, cc_cuda_pointer_t *pointer)
{
    *pointer = (cc_cuda_pointer_t){0};
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    };
    void *values[] = {
        &pointer->memory_type, &pointer->managed,      &pointer->ipc_capable, &pointer->ordinal,
        &pointer->buffer_id,   (void *)&pointer->pool, &pointer->range_start, &pointer->range_bytes,
    };
    CUresult result = cc_cuda.cuPointerGetAttributes(sizeof names / sizeof *names, names, values,
                                                     (CUdeviceptr)address);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot tell what kind of memory %p is", address);
    return CCOMM_OK;
}
