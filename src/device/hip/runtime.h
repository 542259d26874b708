/* The HIP runtime, loaded when it is first needed and never unloaded. */
#ifndef CC_DEVICE_HIP_RUNTIME_H
#define CC_DEVICE_HIP_RUNTIME_H

#include "base/status.h"
#include "device/hip/runtime_types.h"

#define CC_HIP_MEMBER(result, symbol, ...) result (*(symbol))(__VA_ARGS__);
typedef struct cc_hip_runtime {
    CC_HIP_CALLS(CC_HIP_MEMBER)
} cc_hip_runtime_t;

/* Usable once cc_hip_start() has counted a GPU. */
extern cc_hip_runtime_t cc_hip;

/* True if the machine has no AMD driver and the process no runtime. It loads nothing. */
bool cc_hip_is_absent(void);

/*
 * Loads the runtime, and counts the GPUs. A machine without a runtime or a GPU counts 0, and the
 * error text then says which it lacks.
 */
ccomm_status_t cc_hip_start(int *gpu_count);

/*
 * The application shares the runtime, and would get the library's failures from hipGetLastError().
 * This clears a failure and returns `result`. Pass every result through it, or to
 * cc_hip_describe().
 */
hipError_t cc_hip_clear_error(hipError_t result);

/* Sets the error text, followed by the result's name, and its remedy if it has a usual one. */
void cc_hip_describe(hipError_t result, const char *format, ...) CC_PRINTF(2);

/* Describes the failure, and gives its status. It evaluates `result` twice. */
#define cc_hip_fail(result, ...)           \
    (cc_hip_describe(result, __VA_ARGS__), \
     (result) == hipErrorOutOfMemory ? CCOMM_ERR_NO_MEMORY : CCOMM_ERR_DEVICE)

/* The same for a failure to map or share memory, which a caller survives by copying instead. */
#define cc_hip_fail_unsupported(result, ...) \
    (cc_hip_describe(result, __VA_ARGS__),   \
     (result) == hipErrorOutOfMemory ? CCOMM_ERR_NO_MEMORY : CCOMM_ERR_UNSUPPORTED)

/* Makes the GPU current, in relaxed capture mode. It sets no error text, so cleanup can use it. */
hipError_t cc_hip_push(int gpu, int *saved);
void cc_hip_pop(int saved);

/* What the runtime knows about an address. All zeros for plain host memory. */
typedef struct cc_hip_pointer {
    bool on_gpu; /* Managed memory too. */
    bool managed;
    int gpu;
    char *base;
    size_t bytes;
} cc_hip_pointer_t;

ccomm_status_t cc_hip_inspect(void *address, cc_hip_pointer_t *pointer);

#endif
