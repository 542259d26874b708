#include "harness/replay.h"

#include "harness/host.h"
#include "program/fail.h"

#if BENCH_HAS_CUDA
#include <cuda_runtime_api.h>
#include <stdlib.h>

static void must(cudaError_t error)
{
    if (error != cudaSuccess)
        bench_fail("cannot replay a graph: %s", cudaGetErrorString(error));
}

/* Whatever might wait for the GPU happens between barriers, while no rank's kernel runs. */
static void replay_graph(const bench_rank_t *rank, bench_calls_fn *calls, const void *data,
                         uint32_t runs_per_sample, uint32_t samples, double *run_us)
{
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    cudaEvent_t *events = (cudaEvent_t *)bench_allocate(samples + 1, sizeof(cudaEvent_t));
    bench_must(ccomm_comm_barrier(rank->comm));
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    bench_must(ccomm_comm_barrier(rank->comm));
    for (uint32_t i = 0; i <= samples; i++)
        must(cudaEventCreate(&events[i]));
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    calls(data, stream);
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    must(cudaGraphUpload(instance, stream));
    must(cudaStreamSynchronize(stream));
    bench_must(ccomm_comm_barrier(rank->comm));

    for (uint32_t i = 0; i <= samples; i++) {
        for (uint32_t run = 0; run < runs_per_sample; run++)
            must(cudaGraphLaunch(instance, stream));
        must(cudaEventRecord(events[i], stream));
    }
    must(cudaStreamSynchronize(stream));
    bench_must(ccomm_comm_barrier(rank->comm));

    for (uint32_t i = 0; i < samples; i++) {
        float milliseconds = 0;
        must(cudaEventElapsedTime(&milliseconds, events[i], events[i + 1]));
        run_us[i] = 1e3 * milliseconds / runs_per_sample;
    }
    for (uint32_t i = 0; i <= samples; i++)
        must(cudaEventDestroy(events[i]));
    must(cudaGraphExecDestroy(instance));
    must(cudaGraphDestroy(graph));
    must(cudaStreamDestroy(stream));
    free((void *)events);
}
#endif

void bench_replay(const bench_rank_t *rank, bench_calls_fn *calls, const void *data,
                  uint32_t runs_per_sample, uint32_t samples, double *run_us)
{
#if BENCH_HAS_CUDA
    if (rank->on_gpu) {
        replay_graph(rank, calls, data, runs_per_sample, samples, run_us);
        return;
    }
#endif
    bench_must(ccomm_comm_barrier(rank->comm));
    calls(data, NULL);
    for (uint32_t i = 0; i < samples; i++) {
        uint64_t start = bench_now();
        for (uint32_t run = 0; run < runs_per_sample; run++)
            calls(data, NULL);
        run_us[i] = (double)(bench_now() - start) / BENCH_MICROSECOND / runs_per_sample;
    }
}
