/*
 * Linked into a second ccomm-bench, it breaks the library's collectives or the bench's own kernels
 * in the way that the variable FAULT names. The benchmarks must notice.
 */
#include <stdlib.h>
#include <string.h>

#include "harness/workload.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names. */
__typeof__(ccomm_coll_run) __real_ccomm_coll_run, __wrap_ccomm_coll_run;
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

/* FAULT is the start of the name of the kernels that do nothing. */
void __wrap_bench_enqueue(const bench_rank_t *rank, bench_launch_t launch, const void *job,
                          void *stream)
{
    const char *fault = getenv("FAULT");
    if (!fault || !*fault || strncmp(launch.kernel->name, fault, strlen(fault)) != 0)
        __real_bench_enqueue(rank, launch, job, stream);
}
/* NOLINTEND(bugprone-reserved-identifier) */
