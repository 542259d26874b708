/*
 * One large put, sliced among blocks, against a bare copy by the same grid. It goes through the
 * threads' registers, and then through shared memory as a bulk put.
 */
#include "harness/stream.h"

CCOMM_INLINE void put_slice(const bench_job_t *job, uint32_t round)
{
    (void)round;
    ccomm_team_t team = ccomm_team_slice(ccomm_team_block(), bench_block(job), job->blocks);
    ccomm_mem_put(team, job->channel, job->remote, job->local, job->layout.bytes);
}

CCOMM_INLINE void put_slice_in_bulk(const bench_job_t *job, uint32_t round)
{
    (void)round;
    ccomm_team_t team = ccomm_team_slice(ccomm_team_block(), bench_block(job), job->blocks);
    ccomm_bulk_put(team, job->channel, job->remote, job->local, job->layout.bytes,
                   bench_shared_memory(), job->shared_bytes);
}

CCOMM_INLINE void copy_share(const bench_job_t *job, uint32_t round)
{
    (void)round;
    bench_copy(bench_grid_thread(job), bench_grid_threads(job), job->remote.address,
               job->local.address, job->layout.bytes, BENCH_MAX_DEPTH);
}

/* The release by which each block reports its end already waits for its stores. */
BENCH_STREAM(bandwidth_library, put_slice, bench_do_nothing)
BENCH_STREAM(bandwidth_in_bulk, put_slice_in_bulk, bench_do_nothing)
BENCH_STREAM(bandwidth_floor, copy_share, bench_do_nothing)

#ifndef __CUDACC__
#include "harness/harness.h"

enum {
    THREADS = 256
};

BENCH_DEFINE(bench_put_bandwidth)
{
    bench_case_t spec = {.traffic = BENCH_BANDWIDTH,
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY};
    spec.library =
        bench_only((bench_candidate_t){.kernel = &bandwidth_library, .threads = THREADS});
    spec.floor = bench_only((bench_candidate_t){.kernel = &bandwidth_floor, .threads = THREADS});
    bench_measure_by_blocks(rank, spec);

    spec.variant = "bulk";
    spec.shared_bytes = BENCH_SHARED_BYTES;
    spec.library.each[0].kernel = &bandwidth_in_bulk;
    bench_measure_by_blocks(rank, spec);
}
#endif
