/*
 * Work that is queued in a stream, as a collective is: kernels that take a job of their own type,
 * and the timing of a run of calls. On a CPU each call is done when it returns.
 */
#ifndef BENCH_HARNESS_REPLAY_H
#define BENCH_HARNESS_REPLAY_H

#include "harness/kernel.h"

/* Where a thread stands in its grid. */
typedef struct bench_grid {
    uint32_t block;
    uint32_t blocks;
} bench_grid_t;

CCOMM_INLINE uint32_t bench_first_index(bench_grid_t grid)
{
    return grid.block * bench_threads() + bench_thread();
}

CCOMM_INLINE uint32_t bench_stride(bench_grid_t grid)
{
    return grid.blocks * bench_threads();
}

/*
 * A kernel with a dependent launch may start before the one ahead of it has finished, so it calls
 * this before it touches memory. The next kernel may then start, and wait in its turn.
 */
CCOMM_INLINE void bench_await_previous_kernel(uint32_t is_dependent)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (is_dependent) {
        asm volatile("griddepcontrol.wait;" : : : "memory");
        asm volatile("griddepcontrol.launch_dependents;");
    }
#else
    (void)is_dependent;
#endif
}

typedef struct bench_queued_kernel {
    const char *name;
    void (*on_cpu)(const void *job, bench_grid_t grid);
    const void *(*gpu_entry)(void); /* Null in a build without CUDA. */
    uint32_t most_threads;
} bench_queued_kernel_t;

/* As BENCH_KERNEL. `call` is a statement that may use `job`, a pointer, and `grid`. */
#ifdef __CUDACC__
#define BENCH_QUEUED_KERNEL(name, job_type, threads, call)       \
    static __global__ void BENCH_UP_TO(threads)                  \
        name##_on_gpu(const __grid_constant__ job_type argument) \
    {                                                            \
        const job_type *job = &argument;                         \
        bench_grid_t grid = {blockIdx.x, gridDim.x};             \
        call;                                                    \
    }                                                            \
    extern "C" const void *name##_gpu_entry(void)                \
    {                                                            \
        return (const void *)name##_on_gpu;                      \
    }
#else
#define BENCH_QUEUED_KERNEL(name, job_type, threads, call)                                  \
    const void *name##_gpu_entry(void);                                                     \
    static void name##_on_cpu(const void *argument, bench_grid_t grid)                      \
    {                                                                                       \
        const job_type *job = argument;                                                     \
        call;                                                                               \
    }                                                                                       \
    static const bench_queued_kernel_t name = {#name, name##_on_cpu, BENCH_GPU_ENTRY(name), \
                                               threads};

#include "bench.h"

typedef struct bench_launch {
    const bench_queued_kernel_t *kernel;
    uint32_t blocks; /* A CPU runs them one after another. */
    uint32_t threads;
    bool is_dependent; /* Programmatic dependent launch, which means nothing on a CPU. */
} bench_launch_t;

void bench_enqueue(const bench_rank_t *rank, bench_launch_t launch, const void *job, void *stream);

/* Runs a kernel that waits for no peer, on a grid that suits `items`, and waits for it. */
void bench_run_alone(const bench_rank_t *rank, const bench_queued_kernel_t *kernel, const void *job,
                     uint64_t items);

/* Whether every rank has a GPU, and a build of the kernel, with dependent launch. All call it. */
bool bench_has_dependent_launch(const bench_rank_t *rank, const bench_queued_kernel_t *kernel);

typedef void bench_calls_fn(const void *data, void *stream);

enum {
    BENCH_REPLAY_SAMPLES = 5
};

/* It is the same on all ranks. */
typedef struct bench_replayed {
    double run_us; /* The slowest rank's median. */
    uint32_t runs; /* All that were made, with those that warmed up. */
} bench_replayed_t;

/* Times a run of calls, which a GPU replays from one captured graph. All ranks call it. */
bench_replayed_t bench_replay(const bench_rank_t *rank, bench_calls_fn *calls, const void *data);
#endif

#endif
