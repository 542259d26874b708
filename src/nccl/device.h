/* One ccomm context for each device, which this process's communicators and allocations share. */
#ifndef CC_NCCL_DEVICE_H
#define CC_NCCL_DEVICE_H

#include <ccomm/collectives.h>

#include "gpu.h"

typedef struct cc_nccl_device {
    struct cc_nccl_device *next;
    unsigned users;
    int ordinal;
    ccomm_context_t *context;
    cc_nccl_gpu_t gpu;
    struct cc_nccl_deferred_coll *deferred;
    unsigned deferred_count;
} cc_nccl_device_t;

/* Where there is no GPU at all, it gives the CPU. */
ncclResult_t cc_nccl_device_acquire(int ordinal, cc_nccl_device_t **acquired);

/* Closing the context waits for the GPU, so without `may_wait` it stays for the next user. */
void cc_nccl_device_release(cc_nccl_device_t *device, bool may_wait);

/* Waits for all that is queued on the GPU. */
void cc_nccl_device_synchronize(const cc_nccl_device_t *device);

/*
 * Takes over aborted collectives whose scratch a queued replay may still touch. CUDA's user objects
 * could tell when the last graph is gone, but they add microseconds to each of its launches.
 */
void cc_nccl_device_defer_destroy(cc_nccl_device_t *device, ccomm_coll_t *coll);

/* If several have gathered, drains the GPU and destroys them. Closing the context does so too. */
void cc_nccl_device_trim(cc_nccl_device_t *device);

static inline bool cc_nccl_is_gpu(const cc_nccl_device_t *device)
{
    return device->gpu.context != NULL;
}

#endif
