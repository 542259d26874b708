/* A signal with a span around it, against the same signal with no marks. */
#include "harness/ping_pong.h"

CCOMM_INLINE bool send_marked(const bench_job_t *job, uint32_t message)
{
    ccomm_team_t thread = ccomm_team_thread();
    ccomm_mark_begin(thread, job->trace, "signal", message);
    ccomm_status_t status = ccomm_mem_signal(thread, job->channel);
    ccomm_mark_end(thread, job->trace);
    return status == CCOMM_OK;
}

BENCH_STEP(send_unmarked, ccomm_mem_signal(ccomm_team_thread(), job->channel))

BENCH_PING_PONG(marked_signal, send_marked, bench_thread_waits)
BENCH_PING_PONG(unmarked_signal, send_unmarked, bench_thread_waits)

#ifndef __CUDACC__
#include "harness/harness.h"

BENCH_DEFINE(bench_mark)
{
    (void)bytes;
    bench_case_t spec = {.layout = bench_adjacent(BENCH_WORD_BYTES, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY};
    bench_must(ccomm_trace_handle(rank->context, &spec.trace));
    spec.variant = spec.trace.ring ? "trace on" : "trace off";
    bench_candidate_t lone = {
        .kernel = &marked_signal, .blocks = 1, .threads = 1, .moves_no_data = true};
    spec.library = bench_only(lone);
    lone.kernel = &unmarked_signal;
    spec.floor = bench_only(lone);
    bench_measure(rank, &spec);
}
#endif
