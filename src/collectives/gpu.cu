/*
 * The executor of a GPU rank. It launches kernels in the order of the calls, whatever their
 * streams.
 *
 * One event is recorded after each of the object's eager launches, and a launch in another stream
 * waits for it. A graph joins that order through two nodes: its first call waits for the event, and
 * a node that depends on all its calls records the event again. So the ordering is paid for once in
 * each replay, and nothing comes between one captured call and the next.
 */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

#include "../device/cuda/loader.h"
#include "fail.h"
#include "gpu_launch.h"

enum {
    /* CUDA does not say when a capture ends, so the object remembers this many of the latest. */
    REMEMBERED_CAPTURES = 256
};

/* The object's calls in one capture. `record` depends on each of the other three nodes. */
typedef struct capture {
    unsigned long long id;
    cudaStream_t stream; /* The stream that already depends on `latest` and `joined`. */
    cudaGraphNode_t latest;
    cudaGraphNode_t beside; /* A group of transfers that runs beside the calls after it. */
    cudaGraphNode_t joined; /* That group once it has been joined, until the next call. */
    cudaGraphNode_t record;
} capture_t;

typedef struct gpu {
    cc_coll_executor_t executor;
    cc_coll_launcher_t launcher;
    cudaEvent_t event;
    bool has_eager_launch;
    unsigned long long eager_stream_id; /* The stream of the latest eager launch. */
    bool orders_replays;
    uint64_t capture_count; /* Atomic, because has_queued_replay() holds no lock. */
    capture_t captures[REMEMBERED_CAPTURES];
    cudaStream_t side_stream; /* For eager sends and receives that run beside other calls. */
    cudaEvent_t side_event;
    bool must_join_side_stream;
    unsigned captures_to_join;
    /* Through the driver, because restoring a device by cudaSetDevice() would create its context.
     */
    CUdevice device;
    CUcontext context;
} gpu_t;

static ccomm_status_t check(cudaError_t error, const char *action, const char *remedy)
{
    if (error == cudaSuccess)
        return CCOMM_OK;
    cudaGetLastError();
    return cc_coll_fail(CCOMM_ERR_DEVICE, "cannot %s: %s: %s", action, cudaGetErrorString(error),
                        remedy);
}

static cudaError_t enter(gpu_t *gpu)
{
    return cc_cuda.cuCtxPushCurrent_v2(gpu->context) == CUDA_SUCCESS ? cudaSuccess
                                                                     : cudaErrorDeviceUninitialized;
}

static cudaError_t leave(cudaError_t error)
{
    CUcontext popped;
    cc_cuda.cuCtxPopCurrent_v2(&popped);
    return error;
}

static bool graphs_use_the_event(const gpu_t *gpu)
{
    return gpu->orders_replays && __atomic_load_n(&gpu->capture_count, __ATOMIC_RELAXED) != 0;
}

/* Where a launch goes: into a stream or a capture, either of which has an id. */
typedef struct target {
    cudaStream_t stream;
    unsigned long long id;
    capture_t *capture; /* Null for an eager launch. */
} target_t;

static cc_coll_destination_t destination_of(const gpu_t *gpu, target_t target)
{
    return {target.stream, target.capture != NULL, target.id, gpu->executor.room};
}

static cudaError_t depend_on(cudaStream_t stream, cudaGraphNode_t node)
{
    cc_coll_dependencies_t dependencies;
    cudaError_t error = cc_coll_get_dependencies(stream, &dependencies);
    for (size_t i = 0; i < dependencies.count; i++)
        node = dependencies.nodes[i] == node ? NULL : node;
    if (error != cudaSuccess || !node)
        return error;
    return cudaStreamUpdateCaptureDependencies(stream, &node, NO_EDGE_DATA 1,
                                               cudaStreamAddCaptureDependencies);
}

static capture_t *find_capture(gpu_t *gpu, unsigned long long id, bool *is_new)
{
    uint64_t count = gpu->capture_count;
    for (uint64_t age = 1; age <= count && age <= REMEMBERED_CAPTURES; age++)
        if (gpu->captures[(count - age) % REMEMBERED_CAPTURES].id == id)
            return &gpu->captures[(count - age) % REMEMBERED_CAPTURES];
    *is_new = true;
    capture_t *capture = &gpu->captures[count % REMEMBERED_CAPTURES];
    *capture = {id, NULL, NULL, NULL, NULL, NULL};
    __atomic_store_n(&gpu->capture_count, count + 1, __ATOMIC_RELAXED);
    return capture;
}

static cudaError_t order_in_capture(gpu_t *gpu, target_t *target)
{
    bool is_new = false;
    cudaStream_t stream = target->stream;
    capture_t *capture = target->capture = find_capture(gpu, target->id, &is_new);
    if (!is_new && capture->stream == stream)
        return cudaSuccess;
    capture->stream = stream;
    cudaError_t error = cudaSuccess;
    if (capture->latest)
        error = depend_on(stream, capture->latest);
    else if (gpu->orders_replays)
        error = cudaStreamWaitEvent(stream, gpu->event, cudaEventWaitExternal);
    return error == cudaSuccess ? depend_on(stream, capture->joined) : error;
}

/* Makes the stream wait for the object's earlier calls. */
static cudaError_t order_after_earlier_calls(gpu_t *gpu, cudaStream_t stream, target_t *target)
{
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    *target = {stream, 0, NULL};
    cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, &target->id);
    if (error == cudaSuccess && status != cudaStreamCaptureStatusNone)
        return order_in_capture(gpu, target);
    if (error == cudaSuccess)
        error = cudaStreamGetId(stream, &target->id);
    bool may_overtake =
        graphs_use_the_event(gpu) || (gpu->has_eager_launch && gpu->eager_stream_id != target->id);
    return error == cudaSuccess && may_overtake ? cudaStreamWaitEvent(stream, gpu->event, 0)
                                                : error;
}

/*
 * Records the node that a stream has just captured, and makes the record node depend on it. Unless
 * it runs beside later calls, the record node no longer needs to depend on the nodes before it. A
 * chain of calls thus stays a chain, which CUDA runs faster than a graph with branches.
 */
static cudaError_t record_in_capture(gpu_t *gpu, target_t target, bool runs_beside)
{
    capture_t *capture = target.capture;
    cc_coll_dependencies_t dependencies;
    cudaError_t error = cc_coll_get_dependencies(target.stream, &dependencies);
    if (error != cudaSuccess)
        return error;
    cudaGraphNode_t node = dependencies.nodes[0];
    if (capture->record)
        error =
            cudaGraphAddDependencies(dependencies.graph, &node, &capture->record, NO_EDGE_DATA 1);
    else if (gpu->orders_replays)
        error =
            cudaGraphAddEventRecordNode(&capture->record, dependencies.graph, &node, 1, gpu->event);
    if (runs_beside) {
        capture->beside = node;
        gpu->captures_to_join++;
        return error;
    }
    const cudaGraphNode_t followed[] = {capture->latest, capture->joined};
    for (int i = 0; i < 2 && capture->record && error == cudaSuccess; i++)
        if (followed[i])
            error = cudaGraphRemoveDependencies(dependencies.graph, &followed[i], &capture->record,
                                                NO_EDGE_DATA 1);
    capture->latest = node;
    capture->joined = NULL;
    return error;
}

/* Makes the object's later calls wait for the work that is now in the stream. */
static cudaError_t record_call(gpu_t *gpu, target_t target)
{
    if (target.capture)
        return record_in_capture(gpu, target, false);
    gpu->eager_stream_id = target.id;
    gpu->has_eager_launch = true;
    return cudaEventRecord(gpu->event, target.stream);
}

static ccomm_status_t check_launch(cudaError_t error)
{
    return check(error, "launch a collective",
                 "check that the stream is the context's GPU's, and that no kernel has crashed");
}

static cudaError_t launch_collective(gpu_t *gpu, cc_coll_launch_t *launch, cudaStream_t stream)
{
    target_t target;
    cudaError_t error = order_after_earlier_calls(gpu, stream, &target);
    if (target.capture)
        launch->generation = CCOLL_GENERATION_OF_GRAPH;
    if (error == cudaSuccess)
        error = cc_coll_launch_collective(&gpu->launcher, launch, destination_of(gpu, target));
    return error == cudaSuccess ? record_call(gpu, target) : error;
}

static ccomm_status_t perform(cc_coll_executor_t *executor, cc_coll_launch_t *launch, void *stream)
{
    gpu_t *gpu = (gpu_t *)executor;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(launch_collective(gpu, launch, (cudaStream_t)stream));
    return check_launch(error);
}

/*
 * Copies a long list of entries to `p2p->table`. They travel as the arguments of small kernels,
 * because a graph keeps its own copy of those.
 */
static cudaError_t store_entries(gpu_t *gpu, cc_coll_p2p_t *p2p, const cc_coll_entry_t *entries,
                                 cc_coll_destination_t to)
{
    cc_coll_entry_t *table = p2p->table;
    cudaError_t error = cudaSuccess;
    for (size_t done = 0; done < p2p->count && error == cudaSuccess; done += CC_COLL_P2P_ENTRIES) {
        size_t left = p2p->count - done;
        uint32_t count =
            left < CC_COLL_P2P_ENTRIES ? (uint32_t)left : (uint32_t)CC_COLL_P2P_ENTRIES;
        memcpy(p2p->entries, entries + done, count * sizeof *entries);
        p2p->table = table + done;
        error = cc_coll_launch_kernel(&gpu->launcher, CC_COLL_STORE_ENTRIES, 1, count, p2p, to);
    }
    p2p->table = table;
    return error;
}

static cudaError_t launch_p2p(gpu_t *gpu, cc_coll_p2p_t *p2p, const cc_coll_entry_t *entries,
                              target_t target)
{
    cudaStream_t stream = target.stream;
    cc_coll_destination_t to = destination_of(gpu, target);
    cudaError_t error = cudaSuccess;
    if (entries == p2p->entries)
        p2p->table = NULL;
    bool allocates = p2p->table && p2p->count > p2p->table_entries;
    if (allocates)
        error = cudaMallocAsync((void **)&p2p->table, p2p->count * sizeof *entries, stream);
    if (error != cudaSuccess)
        return error;
    if (p2p->table)
        error = store_entries(gpu, p2p, entries, to);
    if (error == cudaSuccess)
        error = cc_coll_launch_kernel(&gpu->launcher, p2p->skips ? CC_COLL_SKIP : CC_COLL_TRANSFER,
                                      p2p->blocks, p2p->skips ? 1 : CC_COLL_THREADS, p2p, to);
    cudaError_t freed = allocates ? cudaFreeAsync(p2p->table, stream) : cudaSuccess;
    return error == cudaSuccess ? freed : error;
}

static cudaError_t order_streams(gpu_t *gpu, cudaStream_t earlier, cudaStream_t later)
{
    cudaError_t error = cudaEventRecord(gpu->side_event, earlier);
    return error == cudaSuccess ? cudaStreamWaitEvent(later, gpu->side_event, 0) : error;
}

static cudaError_t launch_on_side_stream(gpu_t *gpu, target_t target, cc_coll_p2p_t *p2p,
                                         const cc_coll_entry_t *entries)
{
    cudaError_t error = order_streams(gpu, target.stream, gpu->side_stream);
    gpu->must_join_side_stream = error == cudaSuccess;
    if (error == cudaSuccess)
        error = launch_p2p(gpu, p2p, entries, {gpu->side_stream, 0, NULL});
    return error == cudaSuccess ? record_call(gpu, target) : error;
}

/*
 * Captures a group as a branch of the graph, by restoring the stream's dependencies afterwards. It
 * does not use the side stream, which would stay in this capture until its end, and could serve no
 * other meanwhile.
 */
static cudaError_t capture_branch(gpu_t *gpu, target_t target, cc_coll_p2p_t *p2p,
                                  const cc_coll_entry_t *entries)
{
    cc_coll_dependencies_t dependencies;
    cudaError_t error = cc_coll_get_dependencies(target.stream, &dependencies);
    cudaGraphNode_t *before =
        (cudaGraphNode_t *)calloc(dependencies.count + 1, sizeof(cudaGraphNode_t));
    if (!before)
        return cudaErrorMemoryAllocation;
    for (size_t i = 0; i < dependencies.count; i++)
        before[i] = dependencies.nodes[i];
    if (error == cudaSuccess)
        error = launch_p2p(gpu, p2p, entries, target);
    if (error == cudaSuccess)
        error = record_in_capture(gpu, target, true);
    if (error == cudaSuccess)
        error = cudaStreamUpdateCaptureDependencies(target.stream, before,
                                                    NO_EDGE_DATA dependencies.count,
                                                    cudaStreamSetCaptureDependencies);
    free((void *)before);
    return error;
}

static cudaError_t launch_transfers(gpu_t *gpu, cc_coll_p2p_t *p2p, const cc_coll_entry_t *entries,
                                    cudaStream_t stream)
{
    target_t target;
    cudaError_t error = order_after_earlier_calls(gpu, stream, &target);
    if (error != cudaSuccess)
        return error;
    if (target.capture && !p2p->skips)
        p2p->launch.generation = CCOLL_GENERATION_OF_GRAPH;
    if (p2p->runs_beside)
        return (target.capture ? capture_branch : launch_on_side_stream)(gpu, target, p2p, entries);
    error = launch_p2p(gpu, p2p, entries, target);
    return error == cudaSuccess ? record_call(gpu, target) : error;
}

static ccomm_status_t transfer(cc_coll_executor_t *executor, cc_coll_p2p_t *p2p,
                               const cc_coll_entry_t *entries, void *stream)
{
    gpu_t *gpu = (gpu_t *)executor;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(launch_transfers(gpu, p2p, entries, (cudaStream_t)stream));
    return check_launch(error);
}

static cudaError_t join_transfers(gpu_t *gpu, cudaStream_t stream)
{
    target_t target;
    cudaError_t error = order_after_earlier_calls(gpu, stream, &target);
    capture_t *capture = target.capture;
    if (error != cudaSuccess || !(capture ? capture->beside != NULL : gpu->must_join_side_stream))
        return error;
    if (capture) {
        gpu->captures_to_join--;
        /*
         * This group depends on any that was joined before it, so later calls need depend only on
         * this one.
         */
        capture->joined = capture->beside;
        capture->beside = NULL;
        return depend_on(stream, capture->joined);
    }
    gpu->must_join_side_stream = false;
    error = order_streams(gpu, gpu->side_stream, stream);
    return error == cudaSuccess ? record_call(gpu, target) : error;
}

static ccomm_status_t join(cc_coll_executor_t *executor, void *stream)
{
    gpu_t *gpu = (gpu_t *)executor;
    if (!gpu->must_join_side_stream && gpu->captures_to_join == 0)
        return CCOMM_OK;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(join_transfers(gpu, (cudaStream_t)stream));
    return check_launch(error);
}

static cudaError_t launch_moe(gpu_t *gpu, cc_moe_launch_t *launch, cudaStream_t stream)
{
    target_t target;
    cudaError_t error = order_after_earlier_calls(gpu, stream, &target);
    for (int half = launch->first_half; half <= launch->last_half && error == cudaSuccess; half++)
        error = cc_coll_launch_kernel(&gpu->launcher, (cc_coll_kernel_t)(CC_COLL_MOE + half),
                                      launch->blocks, CC_MOE_THREADS, launch,
                                      destination_of(gpu, target));
    return error == cudaSuccess ? record_call(gpu, target) : error;
}

static ccomm_status_t run_moe(cc_coll_executor_t *executor, cc_moe_launch_t *launch, void *stream)
{
    gpu_t *gpu = (gpu_t *)executor;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(launch_moe(gpu, launch, (cudaStream_t)stream));
    return check_launch(error);
}

static ccomm_status_t drain(cc_coll_executor_t *executor)
{
    gpu_t *gpu = (gpu_t *)executor;
    if (!gpu->has_eager_launch && !graphs_use_the_event(gpu))
        return CCOMM_OK;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess && gpu->must_join_side_stream)
        cudaStreamSynchronize(gpu->side_stream);
    if (error == cudaSuccess)
        error = leave(cudaEventSynchronize(gpu->event));
    return check(error, "wait for the queued calls",
                 "check that every buffer is memory that the GPU can reach, and is large enough");
}

/* In the default capture mode, the query would invalidate another thread's capture. */
static bool has_queued_replay(cc_coll_executor_t *executor)
{
    gpu_t *gpu = (gpu_t *)executor;
    if (!graphs_use_the_event(gpu) || enter(gpu) != cudaSuccess)
        return false;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t state = cudaEventQuery(gpu->event);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return leave(state) == cudaErrorNotReady;
}

static void destroy_events(gpu_t *gpu)
{
    /* A graph may outlive the object, and its replay must not use a destroyed event. */
    if (!graphs_use_the_event(gpu))
        cudaEventDestroy(gpu->event);
    if (gpu->side_event)
        cudaEventDestroy(gpu->side_event);
    if (gpu->side_stream)
        cudaStreamDestroy(gpu->side_stream);
}

static void close_gpu(cc_coll_executor_t *executor)
{
    gpu_t *gpu = (gpu_t *)executor;
    if (gpu->event && enter(gpu) == cudaSuccess) {
        destroy_events(gpu);
        leave(cudaSuccess);
    }
    if (gpu->context)
        cc_cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    free(gpu);
}

static cudaError_t retain_context(gpu_t *gpu, int device)
{
    if (cc_cuda_load() != NULL)
        return cudaErrorInsufficientDriver;
    if (cc_cuda.cuDeviceGet(&gpu->device, device) != CUDA_SUCCESS ||
        cc_cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device) != CUDA_SUCCESS)
        return cudaErrorInvalidDevice;
    return cudaSuccess;
}

static cudaError_t load(gpu_t *gpu, int device, const ccomm_coll_config_t *config)
{
    int multiprocessors = 0;
    cudaError_t error =
        cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    gpu->executor.resident_blocks = (uint32_t)multiprocessors;
    if (error == cudaSuccess)
        error = cc_coll_load_kernels(&gpu->launcher, device, config);
    gpu->executor.has_clusters = gpu->launcher.has_clusters;
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->side_event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaStreamCreateWithFlags(&gpu->side_stream, cudaStreamNonBlocking);
    gpu->executor.own_stream = gpu->side_stream;
    return error;
}

ccomm_status_t cc_coll_open_gpu_executor(int device, const ccomm_coll_config_t *config,
                                         cc_coll_executor_t **executor)
{
    gpu_t *gpu = (gpu_t *)calloc(1, sizeof *gpu);
    if (!gpu)
        return cc_coll_fail_no_memory();
    gpu->executor = {perform,   transfer, join, run_moe, drain, has_queued_replay,
                     close_gpu, 0,        0,    false,   NULL};
    gpu->orders_replays = config->graph_mixing == CCOMM_GRAPH_MIXING_ON;
    cudaError_t error = retain_context(gpu, device);
    if (error == cudaSuccess)
        error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(load(gpu, device, config));
    if (error == cudaSuccess)
        *executor = &gpu->executor;
    else
        close_gpu(&gpu->executor);
    return check(error, "load the collectives' kernels",
                 "build with this GPU in CMAKE_CUDA_ARCHITECTURES, or update the driver");
}
