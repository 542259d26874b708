/*
 * Launches kernels in the order of the calls, whatever their streams.
 *
 * One event follows the object's latest eager launch. A graph joins that order through two nodes:
 * its first call waits for the event, and a node that depends on all its calls records it again. So
 * the cost is for each replay, and nothing comes between one captured call and the next.
 */
#include <ccomm/collectives/packets.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "batch.h"
#include "fail.h"
#include "kernels.h"
#include "runner.h"

/* The latest launch, and the stream or capture that it went to. */
typedef struct mark {
    cudaEvent_t event;
    unsigned long long id;
    bool is_set;
} mark_t;

typedef struct gpu {
    cc_coll_runner_t runner;
    mark_t eager;
    mark_t captured;
    bool orders_replays;
    cudaGraphNode_t record_node; /* In the latest capture, once that has a call. */
    cudaGraphNode_t
        latest_node;          /* The call that it depends on, if the next one will follow that. */
    cudaStream_t side_stream; /* For sends and receives that run beside other calls. */
    cudaEvent_t side_event;
    bool must_join;
    /* Through the driver, because restoring a device by cudaSetDevice() would create its context.
     */
    void *driver;
    CUdevice device;
    CUcontext context;
    CUresult (*push)(CUcontext context);
    CUresult (*pop)(CUcontext *context);
    CUresult (*release)(CUdevice device);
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
    return gpu->push(gpu->context) == CUDA_SUCCESS ? cudaSuccess : cudaErrorDeviceUninitialized;
}

static cudaError_t leave(gpu_t *gpu, cudaError_t error)
{
    CUcontext popped;
    gpu->pop(&popped);
    return error;
}

static bool graphs_use_the_event(const gpu_t *gpu)
{
    return gpu->orders_replays && gpu->captured.is_set;
}

/* Where a launch goes: into a stream or a capture, either of which has an id. */
typedef struct target {
    cudaStream_t stream;
    unsigned long long id;
    bool is_eager;
} target_t;

/* Makes the stream wait for the object's earlier calls. */
static cudaError_t follow(gpu_t *gpu, cudaStream_t stream, target_t *target)
{
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    *target = {stream, 0, true};
    cudaError_t error = cudaStreamGetCaptureInfo(stream, &capture, &target->id);
    target->is_eager = capture == cudaStreamCaptureStatusNone;
    if (error == cudaSuccess && target->is_eager)
        error = cudaStreamGetId(stream, &target->id);
    if (error != cudaSuccess)
        return error;
    if (target->is_eager) {
        bool may_overtake =
            graphs_use_the_event(gpu) || (gpu->eager.is_set && gpu->eager.id != target->id);
        return may_overtake ? cudaStreamWaitEvent(stream, gpu->eager.event, 0) : cudaSuccess;
    }
    /* The call may be on another branch of the same capture. */
    if (gpu->captured.is_set && gpu->captured.id == target->id)
        return cudaStreamWaitEvent(stream, gpu->captured.event, 0);
    gpu->record_node = gpu->latest_node = NULL;
    return gpu->orders_replays
               ? cudaStreamWaitEvent(stream, gpu->eager.event, cudaEventWaitExternal)
               : cudaSuccess;
}

/* Makes the object's later calls follow what the stream has now. */
static cudaError_t lead(gpu_t *gpu, target_t target)
{
    mark_t *mark = target.is_eager ? &gpu->eager : &gpu->captured;
    mark->id = target.id;
    mark->is_set = true;
    return cudaEventRecord(mark->event, target.stream);
}

#if CUDART_VERSION >= 13000
#define NO_EDGE_DATA NULL,
#else
#define NO_EDGE_DATA
#endif

/*
 * Makes the graph's record of the event depend on the node that a stream has just captured. Unless
 * that node runs beside later calls, it takes the place of the previous call's, which it follows. A
 * chain of calls thus stays a chain, which CUDA launches faster than a graph with branches.
 */
static cudaError_t record_after_node(gpu_t *gpu, cudaStream_t stream, bool runs_beside)
{
    cudaStreamCaptureStatus capture;
    cudaGraph_t graph = NULL;
    const cudaGraphNode_t *nodes = NULL;
    size_t count = 0;
    cudaError_t error =
        cudaStreamGetCaptureInfo(stream, &capture, NULL, &graph, &nodes, NO_EDGE_DATA & count);
    if (error != cudaSuccess)
        return error;
    cudaGraphNode_t node = nodes[0];
    if (!gpu->record_node)
        error = cudaGraphAddEventRecordNode(&gpu->record_node, graph, &node, 1, gpu->eager.event);
    else
        error = cudaGraphAddDependencies(graph, &node, &gpu->record_node, NO_EDGE_DATA 1);
    if (error == cudaSuccess && gpu->latest_node)
        error = cudaGraphRemoveDependencies(graph, &gpu->latest_node, &gpu->record_node,
                                            NO_EDGE_DATA 1);
    gpu->latest_node = runs_beside ? NULL : node;
    return error;
}

static cudaError_t launch_kernel(cc_coll_kernel_t kernel, uint32_t blocks, uint32_t threads,
                                 void *argument, cudaStream_t stream)
{
    return cudaLaunchKernel(cc_coll_kernel(kernel), blocks, threads, &argument, 0, stream);
}

/* Ends a call whose kernels have gone to `stream`, which is the target's or the side stream. */
static cudaError_t end_call(gpu_t *gpu, target_t target, cudaStream_t stream)
{
    cudaError_t error = !target.is_eager && gpu->orders_replays
                            ? record_after_node(gpu, stream, stream != target.stream)
                            : cudaSuccess;
    return error == cudaSuccess ? lead(gpu, target) : error;
}

static ccomm_status_t check_launch(cudaError_t error)
{
    return check(error, "launch a collective",
                 "check that the stream is the context's GPU's, and that no kernel has crashed");
}

static cudaError_t launch_collective(gpu_t *gpu, cc_coll_launch_t *launch, cudaStream_t stream)
{
    const ccomm_plan_t *plan = &launch->plan;
    cc_coll_kernel_t kernel = CC_COLL_IN_ROUNDS;
    if (plan->algorithm == CCOMM_ALGORITHM_PACKETS)
        kernel = ccoll_is_short_call(plan, plan->threads) ? CC_COLL_SHORT : CC_COLL_IN_PACKETS;
    if (plan->cell_chunk_bytes != 0)
        kernel = plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY ? CC_COLL_WITH_ZERO_COPY
                                                              : CC_COLL_IN_CELLS;
    target_t target;
    cudaError_t error = follow(gpu, stream, &target);
    if (!target.is_eager)
        launch->ticket = CCOLL_TICKET_OF_GRAPH;
    if (error == cudaSuccess)
        error = launch_kernel(kernel, plan->blocks, plan->threads, launch, stream);
    return error == cudaSuccess ? end_call(gpu, target, stream) : error;
}

static ccomm_status_t perform(cc_coll_runner_t *runner, cc_coll_launch_t *launch, void *stream)
{
    gpu_t *gpu = (gpu_t *)runner;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(gpu, launch_collective(gpu, launch, (cudaStream_t)stream));
    return check_launch(error);
}

/* The entries travel as kernels' arguments, which a graph keeps and replays by itself. */
static cudaError_t store_entries(cc_coll_batch_t *batch, const cc_coll_entry_t *entries,
                                 cudaStream_t stream)
{
    cc_coll_entry_t *table = batch->table;
    cudaError_t error = cudaSuccess;
    for (size_t done = 0; done < batch->count && error == cudaSuccess;
         done += CC_COLL_BATCH_ENTRIES) {
        size_t left = batch->count - done;
        uint32_t count =
            left < CC_COLL_BATCH_ENTRIES ? (uint32_t)left : (uint32_t)CC_COLL_BATCH_ENTRIES;
        memcpy(batch->entries, entries + done, count * sizeof *entries);
        batch->table = table + done;
        error = launch_kernel(CC_COLL_STORE_ENTRIES, 1, count, batch, stream);
    }
    batch->table = table;
    return error;
}

static cudaError_t launch_batch(cc_coll_batch_t *batch, const cc_coll_entry_t *entries,
                                cudaStream_t stream)
{
    cudaError_t error = cudaSuccess;
    if (entries == batch->entries)
        batch->table = NULL;
    bool allocates = batch->table && batch->count > batch->table_entries;
    if (allocates)
        error = cudaMallocAsync((void **)&batch->table, batch->count * sizeof *entries, stream);
    if (error != cudaSuccess)
        return error;
    if (batch->table)
        error = store_entries(batch, entries, stream);
    if (error == cudaSuccess)
        error =
            launch_kernel(batch->skips ? CC_COLL_SKIP : CC_COLL_TRANSFER, batch->launch.plan.blocks,
                          batch->skips ? 1 : CC_COLL_THREADS, batch, stream);
    cudaError_t freed = allocates ? cudaFreeAsync(batch->table, stream) : cudaSuccess;
    return error == cudaSuccess ? freed : error;
}

static cudaError_t order_streams(gpu_t *gpu, cudaStream_t earlier, cudaStream_t later)
{
    cudaError_t error = cudaEventRecord(gpu->side_event, earlier);
    return error == cudaSuccess ? cudaStreamWaitEvent(later, gpu->side_event, 0) : error;
}

static cudaError_t launch_transfers(gpu_t *gpu, cc_coll_batch_t *batch,
                                    const cc_coll_entry_t *entries, cudaStream_t stream)
{
    target_t target;
    cudaError_t error = follow(gpu, stream, &target);
    if (!target.is_eager && !batch->skips)
        batch->launch.ticket = CCOLL_TICKET_OF_GRAPH;
    if (error == cudaSuccess && batch->runs_beside) {
        error = order_streams(gpu, stream, gpu->side_stream);
        stream = gpu->side_stream;
        gpu->must_join = error == cudaSuccess;
    }
    if (error == cudaSuccess)
        error = launch_batch(batch, entries, stream);
    return error == cudaSuccess ? end_call(gpu, target, stream) : error;
}

static ccomm_status_t transfer(cc_coll_runner_t *runner, cc_coll_batch_t *batch,
                               const cc_coll_entry_t *entries, void *stream)
{
    gpu_t *gpu = (gpu_t *)runner;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(gpu, launch_transfers(gpu, batch, entries, (cudaStream_t)stream));
    return check_launch(error);
}

static cudaError_t join_side_stream(gpu_t *gpu, cudaStream_t stream)
{
    target_t target;
    cudaError_t error = follow(gpu, stream, &target);
    if (error == cudaSuccess)
        error = order_streams(gpu, gpu->side_stream, stream);
    return error == cudaSuccess ? lead(gpu, target) : error;
}

static ccomm_status_t join(cc_coll_runner_t *runner, void *stream)
{
    gpu_t *gpu = (gpu_t *)runner;
    if (!gpu->must_join)
        return CCOMM_OK;
    gpu->must_join = false;
    cudaError_t error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(gpu, join_side_stream(gpu, (cudaStream_t)stream));
    return check_launch(error);
}

static void drain(cc_coll_runner_t *runner)
{
    gpu_t *gpu = (gpu_t *)runner;
    if (!(gpu->eager.is_set || graphs_use_the_event(gpu)) || enter(gpu) != cudaSuccess)
        return;
    if (gpu->must_join)
        cudaStreamSynchronize(gpu->side_stream);
    leave(gpu, cudaEventSynchronize(gpu->eager.event));
}

static void destroy_events(gpu_t *gpu)
{
    /* A graph may outlive the object, and its replay must not meet a destroyed event. */
    if (!graphs_use_the_event(gpu))
        cudaEventDestroy(gpu->eager.event);
    if (gpu->captured.event)
        cudaEventDestroy(gpu->captured.event);
    if (gpu->side_event)
        cudaEventDestroy(gpu->side_event);
    if (gpu->side_stream)
        cudaStreamDestroy(gpu->side_stream);
}

static void close_gpu(cc_coll_runner_t *runner)
{
    gpu_t *gpu = (gpu_t *)runner;
    if (gpu->eager.event && enter(gpu) == cudaSuccess) {
        destroy_events(gpu);
        leave(gpu, cudaSuccess);
    }
    if (gpu->context)
        gpu->release(gpu->device);
    if (gpu->driver)
        dlclose(gpu->driver);
    free(gpu);
}

template <typename function_t> static bool find(gpu_t *gpu, const char *name, function_t *function)
{
    *function = (function_t)dlsym(gpu->driver, name);
    return *function != NULL;
}

static cudaError_t retain_context(gpu_t *gpu, int device)
{
    CUresult (*get)(CUdevice *device, int ordinal);
    CUresult (*retain)(CUcontext *context, CUdevice device);
    gpu->driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    if (!gpu->driver || !find(gpu, "cuDeviceGet", &get) ||
        !find(gpu, "cuDevicePrimaryCtxRetain", &retain) ||
        !find(gpu, "cuDevicePrimaryCtxRelease_v2", &gpu->release) ||
        !find(gpu, "cuCtxPushCurrent_v2", &gpu->push) ||
        !find(gpu, "cuCtxPopCurrent_v2", &gpu->pop))
        return cudaErrorInsufficientDriver;
    if (get(&gpu->device, device) != CUDA_SUCCESS ||
        retain(&gpu->context, gpu->device) != CUDA_SUCCESS)
        return cudaErrorInvalidDevice;
    return cudaSuccess;
}

static cudaError_t load(gpu_t *gpu, int device)
{
    int multiprocessors = 0;
    cudaError_t error =
        cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
    gpu->runner.resident_blocks = (uint32_t)multiprocessors;
    cudaFuncAttributes attributes;
    for (int i = 0; i < CC_COLL_KERNELS && error == cudaSuccess; i++)
        error = cudaFuncGetAttributes(&attributes, cc_coll_kernel((cc_coll_kernel_t)i));
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->eager.event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->captured.event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaEventCreateWithFlags(&gpu->side_event, cudaEventDisableTiming);
    if (error == cudaSuccess)
        error = cudaStreamCreateWithFlags(&gpu->side_stream, cudaStreamNonBlocking);
    return error;
}

ccomm_status_t cc_coll_open_gpu_runner(int device, bool orders_replays, cc_coll_runner_t **runner)
{
    gpu_t *gpu = (gpu_t *)calloc(1, sizeof *gpu);
    if (!gpu)
        return cc_coll_fail_no_memory();
    gpu->runner = {perform, transfer, join, drain, close_gpu, 0};
    gpu->orders_replays = orders_replays;
    cudaError_t error = retain_context(gpu, device);
    if (error == cudaSuccess)
        error = enter(gpu);
    if (error == cudaSuccess)
        error = leave(gpu, load(gpu, device));
    if (error == cudaSuccess)
        *runner = &gpu->runner;
    else
        close_gpu(&gpu->runner);
    return check(error, "load the collectives' kernels",
                 "build with this GPU in CMAKE_CUDA_ARCHITECTURES, or update the driver");
}
