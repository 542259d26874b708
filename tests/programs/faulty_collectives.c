/*
 * Linked into a second ccomm-bench, it breaks the library's collectives or the bench's own kernels
 * in the way that the variable FAULT names. The benchmarks must notice.
 */
#include <stdlib.h>
#include <string.h>

#include <ccomm/collectives/moe.h>

#include "harness/workload.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names. */
__typeof__(ccomm_coll_run) __real_ccomm_coll_run, __wrap_ccomm_coll_run;
__typeof__(ccomm_all_reduce_rms_norm) __real_ccomm_all_reduce_rms_norm,
    __wrap_ccomm_all_reduce_rms_norm;
__typeof__(ccomm_moe_dispatch) __real_ccomm_moe_dispatch, __wrap_ccomm_moe_dispatch;
bench_time_fn __real_bench_time_calls, __wrap_bench_time_calls;
__typeof__(bench_enqueue) __real_bench_enqueue, __wrap_bench_enqueue;

static bool is_fault(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

ccomm_status_t __wrap_ccomm_coll_run(ccomm_coll_t *coll, const ccomm_coll_call_t *call,
                                     void *stream)
{
    static _Thread_local unsigned calls;
    if (is_fault("one call lost") && ++calls == 2)
        return CCOMM_OK;
    ccomm_coll_call_t changed = *call;
    changed.count -= is_fault("short calls");
    changed.count += is_fault("long calls");
    return __real_ccomm_coll_run(coll, &changed, stream);
}

/*
 * Invents times, so that no test of `tune` depends on a clock. Packets are the built-in choice.
 * Two-phase is slightly faster for 64 bytes, and clearly for more, but has one bad round. Direct
 * has one lucky round. Zero-copy wins only for 256 bytes.
 */
bench_timing_t __wrap_bench_time_calls(bench_workload_t *work, bench_caller_t caller)
{
    static _Thread_local unsigned turns[CCOMM_ALGORITHM_HIERARCHICAL + 1];
    if (!is_fault("invented times"))
        return __real_bench_time_calls(work, caller);
    bench_timing_t timing = {0};
    ccomm_algorithm_t algorithm = bench_workload_plan(work, (ccomm_coll_t *)caller.data).algorithm;
    bool is_odd_one = turns[algorithm]++ % 3 == 0;
    uint64_t bytes = bench_part_bytes(work);
    timing.call_us = 100;
    if (algorithm == CCOMM_ALGORITHM_TWO_PHASE)
        timing.call_us = is_odd_one ? 500 : bytes == 64 ? 99 : 80;
    if (algorithm == CCOMM_ALGORITHM_DIRECT)
        timing.call_us = is_odd_one ? 70 : 120;
    if (algorithm == CCOMM_ALGORITHM_ZERO_COPY)
        timing.call_us = bytes > 128 && bytes <= 256 ? 60 : 150;
    return timing;
}

ccomm_status_t __wrap_ccomm_all_reduce_rms_norm(ccomm_coll_t *coll, const ccomm_rms_norm_t *call,
                                                void *stream)
{
    ccomm_rms_norm_t changed = *call;
    if (is_fault("weights off by a hundredth"))
        changed.weight_offset = 0.01F;
    if (is_fault("no residual"))
        changed.residual = NULL;
    return __real_ccomm_all_reduce_rms_norm(coll, &changed, stream);
}

ccomm_status_t __wrap_ccomm_moe_dispatch(ccomm_moe_t *moe, const ccomm_moe_dispatch_t *call,
                                         void *stream)
{
    ccomm_moe_dispatch_t changed = *call;
    changed.transposes_scales = is_fault("misplaced scales");
    return __real_ccomm_moe_dispatch(moe, &changed, stream);
}

/* FAULT is the start of the name of the kernels that do nothing. */
void __wrap_bench_enqueue(const bench_rank_t *rank, bench_launch_t launch, const void *job,
                          void *stream)
{
    const char *fault = getenv("FAULT");
    if (!fault || !*fault || strncmp(launch.kernel->name, fault, strlen(fault)) != 0)
        __real_bench_enqueue(rank, launch, job, stream);
}
/* NOLINTEND(bugprone-reserved-identifier) */
