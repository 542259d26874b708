/* How the library's kernels are launched. gpu.cu orders the launches. */
#ifndef CC_COLLECTIVES_GPU_LAUNCH_H
#define CC_COLLECTIVES_GPU_LAUNCH_H

#include <cuda_runtime_api.h>

#include "kernels.h"

typedef struct cc_coll_launcher {
    const void *kernels[CC_COLL_KERNELS];
    bool has_domains; /* The GPU has memory synchronisation domains. */
    bool has_clusters;
    bool starts_early;
    /* The latest collective that was captured, if it is a short call. Otherwise `node` is null. */
    struct {
        unsigned long long capture_id;
        cudaGraphNode_t node;
        cc_coll_launch_t launch;
    } latest;
} cc_coll_launcher_t;

/* Loads the kernels into the current context. */
cudaError_t cc_coll_load_kernels(cc_coll_launcher_t *launcher, int device,
                                 const ccomm_coll_config_t *config);

cudaError_t cc_coll_launch_kernel(const cc_coll_launcher_t *launcher, cc_coll_kernel_t kernel,
                                  uint32_t blocks, uint32_t threads, void *argument,
                                  cudaStream_t stream);

cudaError_t cc_coll_launch_collective(const cc_coll_launcher_t *launcher, cc_coll_launch_t *launch,
                                      cudaStream_t stream);

/*
 * Notes that a collective has been captured as `node`. `before` is the one node on which it
 * depends, or null. `room` is the executor's.
 */
cudaError_t cc_coll_note_captured(cc_coll_launcher_t *launcher, const cc_coll_launch_t *launch,
                                  unsigned long long capture_id, cudaGraphNode_t before,
                                  cudaGraphNode_t node, uint32_t room);

#endif
