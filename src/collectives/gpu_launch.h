/* How the library's kernels are launched. gpu.cu orders the launches. */
#ifndef CC_COLLECTIVES_GPU_LAUNCH_H
#define CC_COLLECTIVES_GPU_LAUNCH_H

#include <cuda_runtime_api.h>

#include "kernels.h"
#include "p2p_kernel.h"

#if CUDART_VERSION >= 13000
#define NO_EDGE_DATA NULL,
#else
#define NO_EDGE_DATA
#endif

/* Only a short call with a norm has clusters and dynamic shared memory. */
typedef struct cc_coll_shape {
    cc_coll_kernel_t kernel;
    uint32_t blocks;
    uint32_t threads;
    uint32_t cluster;
    uint32_t shared_bytes;
} cc_coll_shape_t;

typedef struct cc_coll_launcher {
    const void *kernels[CC_COLL_KERNELS];
    bool has_domains; /* The GPU has memory synchronisation domains. */
    bool has_clusters;
    bool starts_early;
    /* The latest kernel that was captured. */
    struct {
        unsigned long long capture_id;
        cudaGraphNode_t node;
        bool may_overlap; /* Without this, the rest is not set. */
        cc_coll_shape_t shape;
        cc_coll_p2p_t argument; /* A collective's is the first member. */
    } latest;
} cc_coll_launcher_t;

/* Where a kernel goes. */
typedef struct cc_coll_destination {
    cudaStream_t stream;
    bool is_captured;
    unsigned long long capture_id;
    uint32_t room; /* The executor's. */
} cc_coll_destination_t;

/*
 * The nodes on which a capturing stream's next node will depend. The array is valid only until the
 * next CUDA call on that stream.
 */
typedef struct cc_coll_dependencies {
    cudaGraph_t graph;
    const cudaGraphNode_t *nodes;
    size_t count;
} cc_coll_dependencies_t;

cudaError_t cc_coll_get_dependencies(cudaStream_t stream, cc_coll_dependencies_t *dependencies);

/* Loads the kernels into the current context. */
cudaError_t cc_coll_load_kernels(cc_coll_launcher_t *launcher, int device,
                                 const ccomm_coll_config_t *config);

cudaError_t cc_coll_launch_kernel(cc_coll_launcher_t *launcher, cc_coll_kernel_t kernel,
                                  uint32_t blocks, uint32_t threads, void *argument,
                                  cc_coll_destination_t to);

cudaError_t cc_coll_launch_collective(cc_coll_launcher_t *launcher, cc_coll_launch_t *launch,
                                      cc_coll_destination_t to);

#endif
