/*
 * Kernels of any grid that send one way, and take one sample. Each is made from two functions
 *
 *     void pass(const bench_job_t *job, uint32_t round)      every thread: sends its share once
 *     void settle(const bench_job_t *job, uint32_t rounds)   one thread: awaits that many passes
 *
 * The clock starts after settle(0), which wakes a proxy, and stops after the last settle.
 */
#ifndef BENCH_HARNESS_STREAM_H
#define BENCH_HARNESS_STREAM_H

#include "harness/kernel.h"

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

/* A block's shared memory, of which a case asks for this much at most. */
#define BENCH_SHARED_BYTES (128u + (192u << 10))

CCOMM_INLINE char *bench_shared_memory(void)
{
#ifdef __CUDA_ARCH__
    extern __shared__ __align__(128) char memory[];
#elif defined(__CUDACC__)
    char *memory = NULL;
#else
    static _Thread_local _Alignas(128) char memory[BENCH_SHARED_BYTES];
#endif
    return memory;
}

/* Ways for threads to post a layout's pieces to a port. The host learns of a failure by itself. */

/* The threads take pieces in turn, and post each by itself. */
CCOMM_INLINE void bench_post_each(const bench_job_t *job, uint32_t round)
{
    (void)round;
    BENCH_NO_UNROLL
    for (uint32_t i = bench_grid_thread(job); i < job->layout.count; i += bench_grid_threads(job)) {
        uint64_t offset = bench_piece_offset(job->layout, i);
        if (ccomm_port_put(ccomm_team_thread(), job->channel, ccomm_ref_at(job->remote, offset),
                           ccomm_ref_at(job->local, offset), job->layout.bytes) != CCOMM_OK)
            return;
    }
}

/* Each thread posts its own run of evenly spaced pieces, as one batch. */
CCOMM_INLINE void bench_post_run(const bench_job_t *job, uint32_t round)
{
    (void)round;
    uint32_t count = job->layout.count / bench_grid_threads(job);
    uint64_t offset = bench_piece_offset(job->layout, bench_grid_thread(job) * count);
    ccomm_port_batch_t batch = ccomm_port_batch_begin(job->channel, count);
    for (uint32_t i = 0; i < count; i++, offset += job->layout.pitch)
        ccomm_port_batch_put(&batch, ccomm_ref_at(job->remote, offset),
                             ccomm_ref_at(job->local, offset), job->layout.bytes);
    ccomm_port_batch_end(&batch);
}

CCOMM_INLINE void bench_flush_port(const bench_job_t *job, uint32_t rounds)
{
    (void)rounds;
    ccomm_port_flush(ccomm_team_thread(), job->channel);
}

#endif
