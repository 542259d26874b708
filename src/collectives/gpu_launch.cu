/*
 * Launches the library's kernels, with two features of Hopper and later GPUs.
 *
 * All of them run in the remote memory synchronisation domain, as NCCL's do. The fences of the
 * user's kernels then do not wait for stores that are on their way to peers.
 *
 * The kernels of packets use programmatic dependent launch, so that their launch overlaps the end
 * of the kernel before. They in turn let the next kernel start only once their peers' blocks are
 * running. Otherwise a large kernel could fill the GPU while it waits for the call to end, and keep
 * out a block that the call waits for: another rank's, or another communicator's. The exception is
 * a graph in which the next kernel is a short call too, and the rank has room for both.
 */
#include "gpu_launch.h"

#include <ccomm/collectives/offers.h>

enum {
    HOPPER = 90
};

static const void *find_kernel(cc_coll_kernel_t kernel)
{
    const void *function = cc_coll_packet_kernel(kernel);
    function = function ? function : cc_coll_dense_kernel(kernel);
    function = function ? function : cc_coll_zero_copy_kernel(kernel);
    function = function ? function : cc_coll_moe_kernel(kernel);
    return function ? function : cc_coll_slot_kernel(kernel);
}

static cudaLaunchAttribute cluster_of(uint32_t blocks)
{
    cudaLaunchAttribute attribute = {};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {blocks, 1, 1};
    return attribute;
}

/* A small partition of a GPU may have no room for the largest cluster. */
static bool fits_largest_cluster(const cc_coll_launcher_t *launcher)
{
    cudaLaunchAttribute cluster = cluster_of(CC_COLL_LARGEST_CLUSTER);
    cudaLaunchConfig_t config = {dim3(CC_COLL_LARGEST_CLUSTER),
                                 dim3(CC_COLL_THREADS),
                                 CC_COLL_STAGE_BYTES,
                                 NULL,
                                 &cluster,
                                 1};
    int count = 0;
    if (cudaOccupancyMaxActiveClusters(&count, launcher->kernels[CC_COLL_SHORT_WITH_NORM],
                                       &config) != cudaSuccess)
        cudaGetLastError();
    return count > 0;
}

cudaError_t cc_coll_load_kernels(cc_coll_launcher_t *launcher, int device,
                                 const ccomm_coll_config_t *config)
{
    int domains = 0;
    cudaError_t error = cudaDeviceGetAttribute(&domains, cudaDevAttrMemSyncDomainCount, device);
    launcher->has_domains = domains > 1;
    cudaFuncAttributes attributes = {};
    for (int i = 0; i < CC_COLL_KERNELS && error == cudaSuccess; i++) {
        launcher->kernels[i] = find_kernel((cc_coll_kernel_t)i);
        error = cudaFuncGetAttributes(&attributes, launcher->kernels[i]);
    }
    /* Code for an older GPU, which the driver has compiled for this one, lacks the instructions. */
    bool is_for_hopper = error == cudaSuccess && attributes.ptxVersion >= HOPPER;
    launcher->starts_early = is_for_hopper && config->dependent_launch == CCOMM_DEPENDENT_LAUNCH_ON;
    launcher->has_clusters = is_for_hopper && fits_largest_cluster(launcher);
    return error;
}

/* Only a short call with a norm has clusters and dynamic shared memory. */
typedef struct shape {
    uint32_t blocks;
    uint32_t threads;
    uint32_t cluster;
    uint32_t shared_bytes;
} shape_t;

static cudaError_t launch_with_shape(const cc_coll_launcher_t *launcher, cc_coll_kernel_t kernel,
                                     shape_t shape, void *argument, cudaStream_t stream)
{
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {
        dim3(shape.blocks), dim3(shape.threads), shape.shared_bytes, stream, attributes, 0};
    if (launcher->has_domains) {
        attributes[config.numAttrs].id = cudaLaunchAttributeMemSyncDomain;
        attributes[config.numAttrs++].val.memSyncDomain = cudaLaunchMemSyncDomainRemote;
    }
    if (launcher->starts_early && kernel <= CC_COLL_IN_PACKETS) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1)
        attributes[config.numAttrs++] = cluster_of(shape.cluster);
    return cudaLaunchKernelExC(&config, launcher->kernels[kernel], &argument);
}

cudaError_t cc_coll_launch_kernel(const cc_coll_launcher_t *launcher, cc_coll_kernel_t kernel,
                                  uint32_t blocks, uint32_t threads, void *argument,
                                  cudaStream_t stream)
{
    return launch_with_shape(launcher, kernel, {blocks, threads, 1, 0}, argument, stream);
}

static cc_coll_kernel_t kernel_for(const cc_coll_launch_t *launch)
{
    const ccomm_plan_t *plan = &launch->plan;
    ccomm_algorithm_t staged = ccoll_staged_algorithm(plan->description);
    if (ccoll_offers(plan))
        return CC_COLL_WITH_ZERO_COPY;
    if (plan->short_threads != 0)
        return launch->norm.row_bytes != 0 ? CC_COLL_SHORT_WITH_NORM : CC_COLL_SHORT;
    if (staged == CCOMM_ALGORITHM_PACKETS)
        return CC_COLL_IN_PACKETS;
    return staged == CCOMM_ALGORITHM_DENSE_PACKETS ? CC_COLL_IN_DENSE_PACKETS : CC_COLL_IN_SLOTS;
}

static shape_t shape_for(const cc_coll_launch_t *launch)
{
    const ccomm_plan_t *plan = &launch->plan;
    if (kernel_for(launch) != CC_COLL_SHORT_WITH_NORM)
        return {plan->blocks, plan->threads, 1, 0};
    return {plan->blocks, plan->threads, launch->norm.cluster, (uint32_t)plan->block_bytes};
}

cudaError_t cc_coll_launch_collective(const cc_coll_launcher_t *launcher, cc_coll_launch_t *launch,
                                      cudaStream_t stream)
{
    return launch_with_shape(launcher, kernel_for(launch), shape_for(launch), launch, stream);
}

static cudaError_t let_next_start_early(cc_coll_launcher_t *launcher)
{
    cc_coll_launch_t *launch = &launcher->latest.launch;
    void *argument = launch;
    launch->launches_next_early = true;
    shape_t shape = shape_for(launch);
    cudaKernelNodeParams parameters = {(void *)launcher->kernels[kernel_for(launch)],
                                       dim3(shape.blocks),
                                       dim3(shape.threads),
                                       shape.shared_bytes,
                                       &argument,
                                       NULL};
    cudaError_t error = cudaGraphKernelNodeSetParams(launcher->latest.node, &parameters);
    if (error != cudaSuccess || shape.cluster == 1)
        return error;
    /* CUDA does not say that a node keeps its attributes, and the kernel needs this one. */
    cudaLaunchAttribute cluster = cluster_of(shape.cluster);
    return cudaGraphKernelNodeSetAttribute(launcher->latest.node, cluster.id, &cluster.val);
}

cudaError_t cc_coll_note_captured(cc_coll_launcher_t *launcher, const cc_coll_launch_t *launch,
                                  unsigned long long capture_id, cudaGraphNode_t before,
                                  cudaGraphNode_t node, uint32_t room)
{
    bool is_short = launcher->starts_early && launch->plan.short_threads != 0;
    bool follows_short_call =
        before && before == launcher->latest.node && capture_id == launcher->latest.capture_id;
    cudaError_t error = cudaSuccess;
    if (is_short && follows_short_call &&
        launcher->latest.launch.plan.blocks + launch->plan.blocks <= room)
        error = let_next_start_early(launcher);
    launcher->latest = {capture_id, is_short ? node : NULL, *launch};
    return error;
}
