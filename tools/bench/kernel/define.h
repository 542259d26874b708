/*
 * A file with kernels is compiled twice: as C11, and by nvcc, which skips its host code.
 * BENCH_KERNEL(name, body, bounds) makes the bench_kernel_t `name` from an inline function of the
 * job. Names are shared by the whole program.
 */
#ifndef BENCH_KERNEL_DEFINE_H
#define BENCH_KERNEL_DEFINE_H

#include "kernel/machine.h"

#define BENCH_UP_TO(threads) __launch_bounds__(threads, 1)
#define BENCH_UNBOUNDED

#ifdef __CUDACC__

#define BENCH_KERNEL(name, body, bounds)                         \
    static __global__ void bounds name##_on_gpu(bench_job_t job) \
    {                                                            \
        body(&job);                                              \
    }                                                            \
    extern "C" const void *name##_gpu_entry(void)                \
    {                                                            \
        return (const void *)name##_on_gpu;                      \
    }

#else

#if BENCH_HAS_CUDA
#define BENCH_GPU_ENTRY(name) name##_gpu_entry
#else
#define BENCH_GPU_ENTRY(name) NULL
#endif

#define BENCH_KERNEL(name, body, bounds)              \
    const void *name##_gpu_entry(void);               \
    static void name##_on_cpu(const bench_job_t *job) \
    {                                                 \
        body(job);                                    \
    }                                                 \
    static const bench_kernel_t name = {#name, name##_on_cpu, BENCH_GPU_ENTRY(name)};

#endif

#endif
