/* GPU 0 as every rank's device. */
#include <cuda_runtime.h>

#include "peers/collectives/data.h"

namespace
{

constexpr uint32_t MOST_BLOCKS = 512;
constexpr uint32_t THREADS = 256;

cudaStream_t stream;
cudaEvent_t marks[PEERS_MAX_MARKS];
bool *is_wrong; /* In pinned memory. */

void must(cudaError_t status, const char *action)
{
    if (status != cudaSuccess)
        peers_fail(action, cudaGetErrorString(status));
}

/* One kernel fills and checks, so that none has to be loaded while a collective is running. */
__global__ void visit_kernel(peers_call_t call, uint64_t key, bool fills, bool *wrong)
{
    if (!peers_visit_buffers(&call, key, fills, blockIdx.x * blockDim.x + threadIdx.x,
                             gridDim.x * blockDim.x))
        *wrong = true;
}

void visit(peers_call_t call, uint64_t key, bool fills)
{
    uint64_t blocks = call.bytes / sizeof(uint64_t) / THREADS + 1;
    void *arguments[] = {&call, &key, &fills, &is_wrong};
    must(cudaLaunchKernel((const void *)visit_kernel,
                          blocks < MOST_BLOCKS ? (uint32_t)blocks : MOST_BLOCKS, THREADS, arguments,
                          0, stream),
         "launching the kernel that fills and checks");
}

} // namespace

void *peers_device_open(void)
{
    must(cudaSetDevice(0), "choosing GPU 0");
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    for (cudaEvent_t &mark : marks)
        must(cudaEventCreate(&mark), "creating an event");
    must(cudaMallocHost(&is_wrong, sizeof *is_wrong), "allocating pinned memory");
    *is_wrong = false;
    return stream;
}

void peers_device_fill(const peers_call_t *call, uint64_t key)
{
    visit(*call, key, true);
}

void peers_device_check(const peers_call_t *call, uint64_t key)
{
    visit(*call, key, false);
}

bool peers_device_wait(void)
{
    must(cudaStreamSynchronize(stream), "waiting for the stream");
    bool passed = !*is_wrong;
    *is_wrong = false;
    return passed;
}

peers_graph_t *peers_device_capture(peers_queue_fn *queue, const peers_call_t *call)
{
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "beginning a capture");
    queue(call);
    must(cudaStreamEndCapture(stream, &graph), "ending a capture");
    must(cudaGraphInstantiateWithFlags(&instance, graph, 0), "instantiating a graph");
    must(cudaGraphDestroy(graph), "destroying a graph");
    return (peers_graph_t *)instance;
}

void peers_device_replay(peers_graph_t *graph)
{
    must(cudaGraphLaunch((cudaGraphExec_t)graph, stream), "launching a graph");
}

void peers_device_discard(peers_graph_t *graph)
{
    must(cudaGraphExecDestroy((cudaGraphExec_t)graph), "destroying a graph's instance");
}

void peers_device_mark(int mark)
{
    must(cudaEventRecord(marks[mark], stream), "recording an event");
}

double peers_device_interval(int mark)
{
    float milliseconds;
    must(cudaEventElapsedTime(&milliseconds, marks[mark], marks[mark + 1]), "reading the events");
    return milliseconds * 1e3;
}
