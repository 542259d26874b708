/* Ways for threads to post a layout's pieces to a port. The host learns of a failure by itself. */
#ifndef BENCH_KERNEL_PORT_STREAM_H
#define BENCH_KERNEL_PORT_STREAM_H

#include "kernel/stream.h"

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
