/* A block's put or get with a signal, against a bare copy, a barrier and a flag. */
#include "harness/ping_pong.h"

BENCH_STEP(put_and_signal, ccomm_mem_put_signal(ccomm_team_block(), job->channel, job->remote,
                                                job->local, job->layout.bytes))
BENCH_STEP(signal_ready, ccomm_mem_signal(ccomm_team_block(), job->channel))

CCOMM_INLINE bool wait_and_get(const bench_job_t *job, uint32_t message)
{
    return bench_block_waits(job, message) &&
           ccomm_mem_get(ccomm_team_block(), job->channel, job->local, job->remote,
                         job->layout.bytes) == CCOMM_OK;
}

BENCH_PING_PONG(put_library, put_and_signal, bench_block_waits)
BENCH_CHECKED_PING_PONG(put_checker, put_and_signal, bench_block_waits)
BENCH_PING_PONG(get_library, signal_ready, wait_and_get)
BENCH_CHECKED_PING_PONG(get_checker, signal_ready, wait_and_get)

CCOMM_INLINE bool block_raises_flag(const bench_job_t *job, uint32_t message)
{
    bench_sync_block();
    if (bench_thread() == 0)
        bench_raise_flag(job, message);
    return true;
}

CCOMM_INLINE bool block_awaits_flag(const bench_job_t *job, uint32_t message)
{
    if (bench_thread() == 0)
        bench_await_flag(job, message);
    bench_sync_block();
    return true;
}

#define FLOORS_OF_DEPTH(depth)                                                               \
    CCOMM_INLINE bool push_##depth(const bench_job_t *job, uint32_t message)                 \
    {                                                                                        \
        bench_copy(bench_thread(), bench_threads(), job->remote.address, job->local.address, \
                   job->layout.bytes, depth);                                                \
        return block_raises_flag(job, message);                                              \
    }                                                                                        \
    CCOMM_INLINE bool pull_##depth(const bench_job_t *job, uint32_t message)                 \
    {                                                                                        \
        block_awaits_flag(job, message);                                                     \
        bench_copy(bench_thread(), bench_threads(), job->local.address, job->remote.address, \
                   job->layout.bytes, depth);                                                \
        return true;                                                                         \
    }                                                                                        \
    BENCH_PING_PONG(put_floor_depth_##depth, push_##depth, block_awaits_flag)                \
    BENCH_PING_PONG(get_floor_depth_##depth, block_raises_flag, pull_##depth)

FLOORS_OF_DEPTH(1)
FLOORS_OF_DEPTH(2)
FLOORS_OF_DEPTH(4)
FLOORS_OF_DEPTH(8)

#ifndef __CUDACC__
#include "harness/harness.h"

const bench_kernel_t *const bench_checked_put = &put_checker;
const bench_kernel_t *const bench_checked_get = &get_checker;

enum {
    DEPTHS = 4
};

static void measure(bench_rank_t *rank, uint64_t bytes, const bench_kernel_t *library,
                    const bench_kernel_t *checker, const bench_kernel_t *const floors[DEPTHS])
{
    bench_case_t spec = {.variant = "with signal",
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .checker = checker};
    bench_add_block_sizes(rank, &spec.library, library, bytes, sizeof(bench_vector_t), 4);
    for (int i = 0; i < (rank->on_gpu ? DEPTHS : 1); i++)
        bench_add_block_sizes(rank, &spec.floor, floors[i], bytes, sizeof(bench_vector_t) << i, 2);
    bench_measure(rank, &spec);
}

BENCH_DEFINE(bench_put)
{
    static const bench_kernel_t *const floors[] = {&put_floor_depth_1, &put_floor_depth_2,
                                                   &put_floor_depth_4, &put_floor_depth_8};
    measure(rank, bytes, &put_library, &put_checker, floors);
}

BENCH_DEFINE(bench_get)
{
    static const bench_kernel_t *const floors[] = {&get_floor_depth_1, &get_floor_depth_2,
                                                   &get_floor_depth_4, &get_floor_depth_8};
    measure(rank, bytes, &get_library, &get_checker, floors);
}
#endif
