/*
 * Launches the library's kernels, with two features of Hopper and later GPUs.
 *
 * All of them run in the remote memory synchronisation domain, as NCCL's do. The fences of the
 * user's kernels then do not wait for stores that are on their way to peers.
 *
 * Those that move data use programmatic dependent launch, so that their launch overlaps the end of
 * the kernel before. They in turn let the next kernel start only once their peers' blocks are
 * running. Otherwise a large kernel could fill the GPU while it waits for the call to end, and keep
 * out a block that the call waits for: another rank's, or another communicator's. The exception is
 * a graph in which the next kernel is the same object's, and the rank has room for both.
 */
#include "gpu_launch.h"

#include <ccomm/collectives/offers.h>
#include <string.h>

#if CUDART_VERSION < 13000
#define cudaGraphNodeGetDependencies cudaGraphNodeGetDependencies_v2
#endif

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

cudaError_t cc_coll_get_dependencies(cudaStream_t stream, cc_coll_dependencies_t *dependencies)
{
    cudaStreamCaptureStatus status;
    *dependencies = {};
    return cudaStreamGetCaptureInfo(stream, &status, NULL, &dependencies->graph,
                                    &dependencies->nodes, NO_EDGE_DATA & dependencies->count);
}

/* Gives null unless the stream's next node will depend on exactly one. */
static cudaError_t get_last_node(cudaStream_t stream, cudaGraphNode_t *node)
{
    cc_coll_dependencies_t dependencies;
    cudaError_t error = cc_coll_get_dependencies(stream, &dependencies);
    *node = dependencies.count == 1 ? dependencies.nodes[0] : NULL;
    return error;
}

static cudaError_t launch_with_shape(const cc_coll_launcher_t *launcher, cc_coll_shape_t shape,
                                     void *argument, cudaStream_t stream, bool gains_from_overlap)
{
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {
        dim3(shape.blocks), dim3(shape.threads), shape.shared_bytes, stream, attributes, 0};
    if (launcher->has_domains) {
        attributes[config.numAttrs].id = cudaLaunchAttributeMemSyncDomain;
        attributes[config.numAttrs++].val.memSyncDomain = cudaLaunchMemSyncDomainRemote;
    }
    if (launcher->starts_early && gains_from_overlap && shape.kernel < CC_COLL_SKIP) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster > 1)
        attributes[config.numAttrs++] = cluster_of(shape.cluster);
    return cudaLaunchKernelExC(&config, launcher->kernels[shape.kernel], &argument);
}

/*
 * Behind a kernel that lets nothing start early, a dependent launch only adds time. A graph does
 * not say what a kernel does, but one that has started early itself usually lets the next do so.
 */
static cudaError_t ask_if_started_early(cudaGraphNode_t node, bool *started_early)
{
    cudaGraphNode_t earlier;
    cudaGraphEdgeData edge = {};
    size_t count = 1;
    cudaError_t error = cudaGraphNodeGetDependencies(node, &earlier, &edge, &count);
    *started_early = count != 0 && edge.type == cudaGraphDependencyTypeProgrammatic;
    return error;
}

/*
 * Whether a kernel may share the GPU with the one before it and the one after it. A proxy's copies
 * may need room too, and a group that runs beside other calls has a second neighbour.
 */
static bool may_overlap(cc_coll_kernel_t kernel, const void *argument)
{
    return kernel <= CC_COLL_TRANSFER &&
           !((const cc_coll_launch_t *)argument)->plan.scopes[CCOLL_ALL].has_ports &&
           !(kernel == CC_COLL_TRANSFER && ((const cc_coll_p2p_t *)argument)->runs_beside);
}

static cudaError_t let_next_start_early(cc_coll_launcher_t *launcher)
{
    cc_coll_shape_t shape = launcher->latest.shape;
    void *argument = &launcher->latest.argument;
    launcher->latest.argument.launch.launches_next_early = true;
    cudaKernelNodeParams parameters = {(void *)launcher->kernels[shape.kernel],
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

static cudaError_t capture(cc_coll_launcher_t *launcher, cc_coll_shape_t shape, void *argument,
                           cc_coll_destination_t to)
{
    cudaGraphNode_t before;
    cudaError_t error = get_last_node(to.stream, &before);
    bool follows_own =
        before && before == launcher->latest.node && to.capture_id == launcher->latest.capture_id;
    bool gains = follows_own;
    if (before && !follows_own)
        error = ask_if_started_early(before, &gains);
    if (error == cudaSuccess)
        error = launch_with_shape(launcher, shape, argument, to.stream, gains);
    if (error != cudaSuccess)
        return error;

    bool overlaps = may_overlap(shape.kernel, argument);
    if (follows_own && overlaps && launcher->latest.may_overlap &&
        launcher->latest.shape.blocks + shape.blocks <= to.room)
        error = let_next_start_early(launcher);
    launcher->latest.capture_id = to.capture_id;
    launcher->latest.may_overlap = overlaps;
    launcher->latest.shape = shape;
    if (overlaps)
        memcpy(&launcher->latest.argument, argument,
               shape.kernel == CC_COLL_TRANSFER ? sizeof(cc_coll_p2p_t) : sizeof(cc_coll_launch_t));
    launcher->latest.node = NULL;
    return error == cudaSuccess ? get_last_node(to.stream, &launcher->latest.node) : error;
}

static cudaError_t launch_or_capture(cc_coll_launcher_t *launcher, cc_coll_shape_t shape,
                                     void *argument, cc_coll_destination_t to)
{
    return to.is_captured && launcher->starts_early
               ? capture(launcher, shape, argument, to)
               : launch_with_shape(launcher, shape, argument, to.stream, true);
}

cudaError_t cc_coll_launch_kernel(cc_coll_launcher_t *launcher, cc_coll_kernel_t kernel,
                                  uint32_t blocks, uint32_t threads, void *argument,
                                  cc_coll_destination_t to)
{
    return launch_or_capture(launcher, {kernel, blocks, threads, 1, 0}, argument, to);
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

cudaError_t cc_coll_launch_collective(cc_coll_launcher_t *launcher, cc_coll_launch_t *launch,
                                      cc_coll_destination_t to)
{
    cc_coll_shape_t shape = {kernel_for(launch), launch->plan.blocks, launch->plan.threads, 1, 0};
    if (shape.kernel == CC_COLL_SHORT_WITH_NORM) {
        shape.cluster = launch->norm.cluster;
        shape.shared_bytes = (uint32_t)launch->plan.block_bytes;
    }
    return launch_or_capture(launcher, shape, launch, to);
}
