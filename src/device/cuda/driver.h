/* The CUDA driver as the back end uses it: its start, its errors and its contexts. */
#ifndef CC_DEVICE_CUDA_DRIVER_H
#define CC_DEVICE_CUDA_DRIVER_H

#include "base/status.h"
#include "device/cuda/loader.h"

/*
 * Loads and initialises the driver, and counts the GPUs. A machine without a driver or a GPU counts
 * 0, and the error text then says which it lacks.
 */
ccomm_status_t cc_cuda_start(int *gpu_count);

/* Sets the error text, followed by the result's name, and its remedy if it has a usual one. */
void cc_cuda_describe(CUresult result, const char *format, ...) CC_PRINTF(2);

/* Describes the failure, and gives its status. It evaluates `result` twice. */
#define cc_cuda_fail(result, ...)           \
    (cc_cuda_describe(result, __VA_ARGS__), \
     (result) == CUDA_ERROR_OUT_OF_MEMORY ? CCOMM_ERR_NO_MEMORY : CCOMM_ERR_DEVICE)

/* The same for a failure to map or share memory, which a caller survives by copying instead. */
#define cc_cuda_fail_unsupported(result, ...) \
    (cc_cuda_describe(result, __VA_ARGS__),   \
     (result) == CUDA_ERROR_OUT_OF_MEMORY ? CCOMM_ERR_NO_MEMORY : CCOMM_ERR_UNSUPPORTED)

/* A reference to a GPU's primary context. Whatever can outlive its device holds its own. */
typedef struct cc_cuda_context {
    CUcontext handle;
    CUdevice gpu;
} cc_cuda_context_t;

ccomm_status_t cc_cuda_context_retain(CUdevice gpu, cc_cuda_context_t *context);
void cc_cuda_context_release(const cc_cuda_context_t *context);

/* Makes the context current, in relaxed capture mode. It sets no error text, so cleanup can use it.
 */
CUresult cc_cuda_push(const cc_cuda_context_t *context, int *saved);
void cc_cuda_pop(int saved);

/* What the driver knows about an address. It is all zeros for plain host memory. */
typedef struct cc_cuda_pointer {
    unsigned memory_type;
    unsigned managed;
    unsigned ipc_capable;
    int ordinal;
    unsigned long long buffer_id;
    void *pool;
    CUdeviceptr range_start;
    size_t range_bytes;
} cc_cuda_pointer_t;

ccomm_status_t cc_cuda_inspect(const void *address, cc_cuda_pointer_t *pointer);

#endif
