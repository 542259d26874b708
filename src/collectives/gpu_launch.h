/* The library's kernels, and how one is launched. gpu.cu orders the launches. */
#ifndef CC_COLLECTIVES_GPU_LAUNCH_H
#define CC_COLLECTIVES_GPU_LAUNCH_H

#include <ccomm/device.h>
#include <cuda_runtime_api.h>

#include "executor.h"

typedef enum cc_coll_kernel {
    CC_COLL_SHORT, /* These take a cc_coll_launch_t, and the first three may start early. */
    CC_COLL_SHORT_WITH_NORM,
    CC_COLL_IN_PACKETS,
    CC_COLL_IN_DENSE_PACKETS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_SLOTS,
    CC_COLL_TRANSFER, /* These take a cc_coll_p2p_t. */
    CC_COLL_SKIP,
    CC_COLL_STORE_ENTRIES, /* Copies the argument's `entries` to its `table`. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

/* The kernels' blocks have one dimension, and to count with three would delay the first load. */
static __device__ __forceinline__ __attribute__((unused)) ccomm_team_t cc_coll_block_team(void)
{
    ccomm_team_t team = ccomm_team_block();
    team.rank = threadIdx.x;
    team.size = blockDim.x;
    return team;
}

/* Each file of kernels gives its own, and null for the others. */
const void *cc_coll_packet_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_zero_copy_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_slot_kernel(cc_coll_kernel_t kernel);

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
