/*
 * Kernels of any grid that send one way, and take one sample. Each is made from two functions
 *
 *     void pass(const bench_job_t *job, uint32_t round)      every thread: sends its share once
 *     void settle(const bench_job_t *job, uint32_t rounds)   one thread: awaits that many passes
 *
 * The clock starts after settle(0), which wakes a proxy, and stops after the last settle.
 */
#ifndef BENCH_KERNEL_STREAM_H
#define BENCH_KERNEL_STREAM_H

#include "kernel/define.h"
#include "kernel/pattern.h"

/* Returns true in the grid's first thread alone, once there have been `arrivals` in all. */
CCOMM_INLINE bool bench_gather_blocks(const bench_job_t *job, uint32_t arrivals)
{
    bench_sync_block();
    if (bench_thread() == 0)
        bench_count_release(&job->report->arrivals);
    if (bench_grid_thread(job) != 0)
        return false;
    bench_await(&job->report->arrivals, arrivals);
    return true;
}

CCOMM_INLINE void bench_start_together(const bench_job_t *job)
{
    if (bench_grid_thread(job) == 0) {
        job->report->stamps[0] = bench_clock();
        bench_count_release(&job->report->arrivals);
    }
    if (bench_thread() == 0)
        bench_await(&job->report->arrivals, job->blocks + 1);
    bench_sync_block();
}

#define BENCH_STREAM(name, pass, settle)                         \
    CCOMM_INLINE void name##_body(const bench_job_t *job)        \
    {                                                            \
        if (bench_gather_blocks(job, job->blocks))               \
            settle(job, 0);                                      \
        bench_start_together(job);                               \
        BENCH_NO_UNROLL                                          \
        for (uint32_t round = 0; round < job->rounds; round++) { \
            pass(job, round);                                    \
            /* Keeps the compiler from dropping equal passes. */ \
            __asm__ volatile("" : : : "memory");                 \
        }                                                        \
        if (bench_gather_blocks(job, 2 * job->blocks + 1)) {     \
            settle(job, job->rounds);                            \
            job->report->stamps[1] = bench_clock();              \
        }                                                        \
    }                                                            \
    BENCH_KERNEL(name, name##_body, BENCH_UP_TO(256))

CCOMM_INLINE void bench_do_nothing(const bench_job_t *job, uint32_t round)
{
    (void)job;
    (void)round;
}

#endif
