/* A memory channel's signal, against a store and a polling load. */
#include "harness/ping_pong.h"

BENCH_STEP(send_signal, ccomm_mem_signal(ccomm_team_thread(), job->channel))
BENCH_STEP(send_relaxed, ccomm_mem_signal_relaxed(ccomm_team_thread(), job->channel))
BENCH_STEP(await_relaxed, ccomm_wait_relaxed(ccomm_team_thread(), job->channel))

CCOMM_INLINE bool raise_flag_relaxed(const bench_job_t *job, uint32_t message)
{
    bench_store_relaxed(job->wire_out, message);
    return true;
}

CCOMM_INLINE bool await_flag_relaxed(const bench_job_t *job, uint32_t message)
{
    uint32_t polls = 0;
    BENCH_NO_UNROLL
    while (bench_load_relaxed(job->wire_in) < message)
        bench_pause(++polls);
    return true;
}

CCOMM_INLINE bool send_covered_word(const bench_job_t *job, uint32_t message)
{
    (void)message;
    ccomm_team_t block = ccomm_team_block();
    ccomm_mem_put(block, job->channel, job->remote, job->local, job->layout.bytes);
    return ccomm_mem_signal(block, job->channel) == CCOMM_OK;
}

/* A relaxed signal covers no data. If it is miscounted, the data's own signal comes out of step. */
CCOMM_INLINE bool send_both_kinds(const bench_job_t *job, uint32_t message)
{
    return ccomm_mem_signal_relaxed(ccomm_team_block(), job->channel) == CCOMM_OK &&
           send_covered_word(job, message);
}

CCOMM_INLINE bool await_both_kinds(const bench_job_t *job, uint32_t message)
{
    return ccomm_wait_relaxed(ccomm_team_block(), job->channel) == CCOMM_OK &&
           bench_block_waits(job, message);
}

BENCH_PING_PONG(signal_library, send_signal, bench_thread_waits)
BENCH_PING_PONG(signal_floor, bench_raise_flag, bench_await_flag)
BENCH_CHECKED_PING_PONG(signal_checker, send_covered_word, bench_block_waits)

BENCH_PING_PONG(relaxed_library, send_relaxed, await_relaxed)
BENCH_PING_PONG(relaxed_floor, raise_flag_relaxed, await_flag_relaxed)
BENCH_CHECKED_PING_PONG(relaxed_checker, send_both_kinds, await_both_kinds)

#ifndef __CUDACC__
#include "harness/harness.h"

static void measure(bench_rank_t *rank, const char *variant, const bench_kernel_t *library,
                    const bench_kernel_t *floor, const bench_kernel_t *checker)
{
    bench_case_t spec = {.variant = variant,
                         .layout = bench_adjacent(BENCH_WORD_BYTES, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .checker = checker};
    bench_candidate_t lone = {.kernel = library, .blocks = 1, .threads = 1, .moves_no_data = true};
    spec.library = bench_only(lone);
    lone.kernel = floor;
    spec.floor = bench_only(lone);
    bench_measure(rank, &spec);
}

BENCH_DEFINE(bench_signal)
{
    (void)bytes;
    measure(rank, "release", &signal_library, &signal_floor, &signal_checker);
    measure(rank, "relaxed", &relaxed_library, &relaxed_floor, &relaxed_checker);
}
#endif
