/* The bare instructions behind floors and timing, for a GPU and for a CPU. None uses the library.
 */
#ifndef BENCH_KERNEL_MACHINE_H
#define BENCH_KERNEL_MACHINE_H

#include <ccomm/device.h>

#include "kernel/job.h"

CCOMM_BEGIN_DECLS

uint64_t bench_now(void);

/* Yields when that helps, and ends the program once a wait has lasted too long. */
void bench_cpu_pause(uint32_t pauses);

CCOMM_END_DECLS

typedef struct __attribute__((aligned(16))) bench_vector {
    uint64_t low;
    uint64_t high;
} bench_vector_t;

#ifdef __CUDA_ARCH__
#include "kernel/machine_cuda.h"
#else
#include "kernel/machine_cpu.h"
#endif

CCOMM_INLINE void bench_await(const uint64_t *counter, uint64_t target)
{
    uint32_t polls = 0;
    BENCH_NO_UNROLL
    while (bench_load_acquire(counter) < target)
        bench_pause(++polls);
}

/* The calling thread's number among all threads of the launch. */
CCOMM_INLINE uint32_t bench_grid_thread(const bench_job_t *job)
{
    return bench_block(job) * bench_threads() + bench_thread();
}

CCOMM_INLINE uint32_t bench_grid_threads(const bench_job_t *job)
{
    return job->blocks * bench_threads();
}

#endif
