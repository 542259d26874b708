/* Runs a kernel on the GPU, on a stream of its own with nothing queued behind it. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "support/gpu.h"
#include "support/runner.h"

enum {
    LANES = 8
};

typedef struct pinned {
    kernel_failure_t failure;
    unsigned char args[LAUNCH_MAX_ARGS_BYTES];
} pinned_t;

typedef struct lane {
    atomic_bool taken;
    cudaStream_t stream;
    cudaGraphExec_t graph;
    pinned_t *pinned;
    void *args;
} lane_t;

static lane_t lanes[LANES];

void check_cuda_at(cudaError_t error, const char *text, const char *file, int line)
{
    if (error != cudaSuccess)
        check_failed(file, line, "%s: %s", text, cudaGetErrorString(error));
}

static void create_lanes(void)
{
    for (lane_t *lane = lanes; lane < lanes + LANES; lane++) {
        check_cuda(cudaStreamCreateWithFlags(&lane->stream, cudaStreamNonBlocking));
        check_cuda(cudaHostAlloc((void **)&lane->pinned, sizeof(pinned_t), cudaHostAllocMapped));
        check_cuda(cudaMalloc(&lane->args, LAUNCH_MAX_ARGS_BYTES));
    }
}

void gpu_prepare(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    check_cuda(cudaSetDevice(0));
    pthread_once(&once, create_lanes);
}

cudaStream_t gpu_stream_of(const launch_t *launch)
{
    return ((const lane_t *)launch->state)->stream;
}

static void open_lane(launch_t *launch, const void *args, size_t bytes)
{
    gpu_prepare();
    lane_t *lane = lanes;
    while (atomic_exchange(&lane->taken, true))
        check(++lane < lanes + LANES);
    launch->state = lane;
    launch->failure = &lane->pinned->failure;
    memset(launch->failure, 0, sizeof *launch->failure);
    memcpy(lane->pinned->args, args, bytes);
    check_cuda(cudaMemcpyAsync(lane->args, lane->pinned->args, bytes, cudaMemcpyHostToDevice,
                               lane->stream));
    /* A kernel that waited for this copy would hold up whatever shares its work queue. */
    check_cuda(cudaStreamSynchronize(lane->stream));
}

static void enqueue(launch_t *launch)
{
    lane_t *lane = launch->state;
    const uint32_t *threads = launch->shape.threads;
    dim3 grid = {launch->shape.blocks, 1, 1};
    dim3 block = {threads[0], threads[1], threads[2]};
    void *parameters[] = {&lane->args, &launch->failure};
    check_cuda(cudaLaunchKernel(launch->kernel->on_gpu, grid, block, parameters, 0, lane->stream));
}

static void capture(launch_t *launch)
{
    lane_t *lane = launch->state;
    cudaGraph_t graph;
    check_cuda(cudaStreamBeginCapture(lane->stream, cudaStreamCaptureModeThreadLocal));
    enqueue(launch);
    check_cuda(cudaStreamEndCapture(lane->stream, &graph));
    check_cuda(cudaGraphInstantiateWithFlags(&lane->graph, graph, 0));
    check_cuda(cudaGraphDestroy(graph));
    check_cuda(cudaGraphUpload(lane->graph, lane->stream));
    check_cuda(cudaStreamSynchronize(lane->stream));
}

static void start_lane(launch_t *launch, bool from_graph)
{
    lane_t *lane = launch->state;
    if (from_graph)
        check_cuda(cudaGraphLaunch(lane->graph, lane->stream));
    else
        enqueue(launch);
}

static bool lane_is_running(launch_t *launch)
{
    lane_t *lane = launch->state;
    cudaError_t kernel_result = cudaStreamQuery(lane->stream);
    if (kernel_result == cudaErrorNotReady)
        return true;
    check_cuda(kernel_result);
    return false;
}

static void close_lane(launch_t *launch)
{
    lane_t *lane = launch->state;
    if (lane->graph)
        check_cuda(cudaGraphExecDestroy(lane->graph));
    lane->graph = NULL;
    lane->taken = false;
}

const runner_t gpu_runner = {open_lane, capture, start_lane, lane_is_running, NULL, close_lane};
