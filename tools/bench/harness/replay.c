#include "harness/replay.h"

#if BENCH_HAS_CUDA
#include <cuda_runtime_api.h>

#define SAMPLE_TIME (2 * BENCH_MILLISECOND)

enum {
    MOST_RUNS_IN_A_SAMPLE = 8,
    FIRST_WITH_DEPENDENT_LAUNCH = 90,
};

static void must(cudaError_t error)
{
    if (error == cudaErrorLaunchFailure)
        bench_fail("a kernel failed, as a floor does if it waits in vain; check that the kernels "
                   "of all ranks can run at once");
    if (error != cudaSuccess)
        bench_fail("cannot run kernels in a stream: %s", cudaGetErrorString(error));
}

static void enqueue_on_gpu(bench_launch_t launch, const void *job, cudaStream_t stream)
{
    cudaLaunchAttribute dependent = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                     .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {.gridDim = {launch.blocks, 1, 1},
                                 .blockDim = {launch.threads, 1, 1},
                                 .stream = stream,
                                 .attrs = &dependent,
                                 .numAttrs = launch.is_dependent};
    void *arguments[] = {(void *)job};
    must(cudaLaunchKernelExC(&config, launch.kernel->gpu_entry(), arguments));
}

static cudaGraphExec_t capture(bench_calls_fn *calls, const void *data, cudaStream_t stream)
{
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    calls(data, stream);
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiateWithFlags(&instance, graph, 0));
    must(cudaGraphDestroy(graph));
    must(cudaGraphUpload(instance, stream));
    must(cudaStreamSynchronize(stream));
    return instance;
}

/* Replays the graph once, to learn how many replays fill a sample. */
static uint32_t fit_runs(const bench_rank_t *rank, cudaGraphExec_t instance, cudaStream_t stream)
{
    uint64_t start = bench_now();
    must(cudaGraphLaunch(instance, stream));
    must(cudaStreamSynchronize(stream));
    /* The rank that launched last has waited least for the others. */
    uint64_t runs = SAMPLE_TIME / (bench_tally(rank, bench_now() - start).least + 1) + 1;
    return runs < MOST_RUNS_IN_A_SAMPLE ? (uint32_t)runs : MOST_RUNS_IN_A_SAMPLE;
}

/* Whatever might wait for the GPU happens between barriers, while no rank's kernel runs. */
static uint32_t replay_graph(const bench_rank_t *rank, bench_calls_fn *calls, const void *data,
                             double *run_us)
{
    cudaStream_t stream;
    cudaEvent_t events[BENCH_REPLAY_SAMPLES + 1];
    must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    bench_must(ccomm_comm_barrier(rank->comm));
    for (int i = 0; i <= BENCH_REPLAY_SAMPLES; i++)
        must(cudaEventCreate(&events[i]));
    cudaGraphExec_t instance = capture(calls, data, stream);
    bench_must(ccomm_comm_barrier(rank->comm));

    uint32_t runs = fit_runs(rank, instance, stream);
    for (int i = 0; i <= BENCH_REPLAY_SAMPLES; i++) {
        for (uint32_t run = 0; run < runs; run++)
            must(cudaGraphLaunch(instance, stream));
        must(cudaEventRecord(events[i], stream));
    }
    must(cudaStreamSynchronize(stream));
    bench_must(ccomm_comm_barrier(rank->comm));

    for (int i = 0; i < BENCH_REPLAY_SAMPLES; i++) {
        float milliseconds = 0;
        must(cudaEventElapsedTime(&milliseconds, events[i], events[i + 1]));
        run_us[i] = 1e3 * milliseconds / runs;
    }
    for (int i = 0; i <= BENCH_REPLAY_SAMPLES; i++)
        must(cudaEventDestroy(events[i]));
    must(cudaGraphExecDestroy(instance));
    must(cudaStreamDestroy(stream));
    return 1 + runs * (BENCH_REPLAY_SAMPLES + 1);
}
#endif

void bench_enqueue(const bench_rank_t *rank, bench_launch_t launch, const void *job, void *stream)
{
#if BENCH_HAS_CUDA
    if (rank->on_gpu) {
        enqueue_on_gpu(launch, job, stream);
        return;
    }
#else
    (void)rank;
    (void)stream;
#endif
    for (uint32_t block = 0; block < launch.blocks; block++)
        launch.kernel->on_cpu(job, (bench_grid_t){block, launch.blocks});
}

void bench_run_alone(const bench_rank_t *rank, const bench_queued_kernel_t *kernel, const void *job,
                     uint64_t items)
{
    const uint64_t most_blocks = rank->on_gpu ? 512 : 1;
    uint64_t blocks = items / kernel->most_threads + 1;
    bench_launch_t launch = {kernel, (uint32_t)(blocks < most_blocks ? blocks : most_blocks),
                             kernel->most_threads, false};
    bench_enqueue(rank, launch, job, rank->device->copy_stream);
    rank->device->ops->drain(rank->device);
}

bool bench_has_dependent_launch(const bench_rank_t *rank, const bench_queued_kernel_t *kernel)
{
#if BENCH_HAS_CUDA
    if (rank->on_gpu) {
        struct cudaFuncAttributes attributes;
        must(cudaFuncGetAttributes(&attributes, kernel->gpu_entry()));
        return bench_tally(rank, attributes.ptxVersion >= FIRST_WITH_DEPENDENT_LAUNCH).least;
    }
#else
    (void)rank;
    (void)kernel;
#endif
    return false;
}

static uint32_t repeat_calls(bench_calls_fn *calls, const void *data, double *run_us)
{
    bench_expect_threads(1);
    calls(data, NULL);
    for (int i = 0; i < BENCH_REPLAY_SAMPLES; i++) {
        uint64_t start = bench_now();
        calls(data, NULL);
        run_us[i] = (double)(bench_now() - start) / BENCH_MICROSECOND;
    }
    return 1 + BENCH_REPLAY_SAMPLES;
}

bench_replayed_t bench_replay(const bench_rank_t *rank, bench_calls_fn *calls, const void *data)
{
    double run_us[BENCH_REPLAY_SAMPLES];
    bench_must(ccomm_comm_barrier(rank->comm));
#if BENCH_HAS_CUDA
    uint32_t runs =
        rank->on_gpu ? replay_graph(rank, calls, data, run_us) : repeat_calls(calls, data, run_us);
#else
    uint32_t runs = repeat_calls(calls, data, run_us);
#endif
    bench_must(ccomm_comm_error(rank->comm, NULL));
    bench_sort(run_us, BENCH_REPLAY_SAMPLES);
    uint64_t median_ns = (uint64_t)(run_us[BENCH_REPLAY_SAMPLES / 2] * BENCH_MICROSECOND);
    return (bench_replayed_t){(double)bench_tally(rank, median_ns).most / BENCH_MICROSECOND, runs};
}
