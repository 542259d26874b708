/*
 * The process's GPUs. Each has one ccomm context, which all communicators and allocations on it
 * share. What ccomm's API leaves to its caller, such as ordering streams, is done here through the
 * CUDA driver.
 */
#ifndef CC_NCCL_DEVICE_H
#define CC_NCCL_DEVICE_H

#include <ccomm/collectives.h>

#include "errors.h"

/* Call it before anything that opens a descriptor or reads ccomm's settings. */
ncclResult_t cc_nccl_prepare_process(void);

typedef struct cc_nccl_gpu {
    int device;
    struct CUctx_st *context; /* The primary context, or null for CPU ranks. */
} cc_nccl_gpu_t;

/* What cudaGetDevice() would give, or 0 without a driver. */
int cc_nccl_current_gpu(void);

/* Keeps this thread's CUDA calls from breaking another thread's graph capture. */
void cc_nccl_relax_capture_mode(void);

ncclResult_t cc_nccl_gpu_retain(int ordinal, cc_nccl_gpu_t *gpu);
void cc_nccl_gpu_release(cc_nccl_gpu_t *gpu);

/* Makes work that is queued on `later` from now on wait for the work that `earlier` has now. */
ncclResult_t cc_nccl_order_streams(const cc_nccl_gpu_t *gpu, cudaStream_t earlier,
                                   cudaStream_t later);

ncclResult_t cc_nccl_record_event(const cc_nccl_gpu_t *gpu, cudaEvent_t event, cudaStream_t stream);

/* Makes launches run one after another, whatever their streams. It starts zeroed. */
typedef struct cc_nccl_launch_order {
    _Atomic(cudaEvent_t) end; /* Recorded after the latest launch. */
} cc_nccl_launch_order_t;

/* Call these before and after a launch, on a stream that is not being captured. */
ncclResult_t cc_nccl_launch_order_wait(const cc_nccl_gpu_t *gpu,
                                       const cc_nccl_launch_order_t *order, cudaStream_t stream);
ncclResult_t cc_nccl_launch_order_record(const cc_nccl_gpu_t *gpu, cc_nccl_launch_order_t *order,
                                         cudaStream_t stream);

/* Blocks until the recorded launches have finished. */
void cc_nccl_launch_order_synchronize(const cc_nccl_gpu_t *gpu,
                                      const cc_nccl_launch_order_t *order);

void cc_nccl_launch_order_destroy(cc_nccl_launch_order_t *order);

bool cc_nccl_is_capturing(cudaStream_t stream);

/*
 * Whether the address is in GPU memory that peers can map and unmap without waiting for their
 * kernels. Memory from cudaMalloc() is not, and counts only with `takes_legacy_memory`.
 */
bool cc_nccl_is_shareable(const void *address, bool takes_legacy_memory);

typedef struct cc_nccl_device {
    struct cc_nccl_device *next;
    unsigned users;
    int ordinal;
    ccomm_context_t *context;
    cc_nccl_gpu_t gpu;
    struct cc_nccl_deferred_coll *deferred;
    unsigned deferred_count;
} cc_nccl_device_t;

/* Gives a reference to a GPU's device, or to the CPU if the machine has no GPU at all. */
ncclResult_t cc_nccl_device_acquire(int ordinal, cc_nccl_device_t **acquired);

/*
 * The last release closes the context, which waits for the GPU. Without `may_wait`, the context
 * stays open for the next user instead.
 */
void cc_nccl_device_release(cc_nccl_device_t *device, bool may_wait);

/* Waits for all that is queued on the GPU. */
void cc_nccl_device_synchronize(const cc_nccl_device_t *device);

/*
 * Takes over an aborted communicator's collectives, whose scratch a queued replay of a graph may
 * still touch, and destroys them later. CUDA's user objects could tell when the last graph is gone,
 * but they add microseconds to each of its launches.
 */
void cc_nccl_device_defer_destroy(cc_nccl_device_t *device, ccomm_coll_t *coll);

/*
 * If several deferred collectives have piled up, waits for the GPU and destroys them. Closing the
 * context destroys them too.
 */
void cc_nccl_device_trim(cc_nccl_device_t *device);

static inline bool cc_nccl_is_gpu(const cc_nccl_device_t *device)
{
    return device->gpu.context != NULL;
}

#endif
