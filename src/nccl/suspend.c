/*
 * ncclCommSuspend(), ncclCommResume() and ncclCommMemStats().
 *
 * Suspending a communicator destroys its collectives, which frees their scratch, and resuming
 * creates them again. But graphs and registrations refer to the collectives, and a send that has
 * not been received yet lies in the scratch. While any rank has one of those, all ranks keep their
 * memory.
 */
#include <stdlib.h>

#include "../collectives/nccl_support.h"
#include "group.h"

/*
 * What still refers to a rank's collectives. The ranks add these up to decide whether to free them.
 */
typedef struct scratch_uses {
    int64_t references;
    int64_t send_balance;
} scratch_uses_t;

/* Needs the lock. */
static bool must_keep_memory(const cc_nccl_comm_t *comm)
{
    return comm->was_captured || comm->buffers;
}

static ncclResult_t change_state(cc_nccl_comm_t *comm, bool suspends)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_ready(comm);
    if (result == ncclSuccess && comm->is_suspended == suspends)
        result = cc_nccl_fail(ncclInvalidUsage, "the communicator is %s",
                              suspends ? "suspended already" : "not suspended");
    if (result == ncclSuccess && suspends)
        comm->is_suspended = true;
    cc_nccl_unlock();
    cc_nccl_abort_soon_if_failed(comm);
    return result;
}

static ncclResult_t start_suspend(cc_nccl_job_t *job)
{
    return change_state(job->comm, true);
}

static ncclResult_t start_resume(cc_nccl_job_t *job)
{
    return change_state(job->comm, false);
}

/* The peers' waits may have no deadline, so a rank that cannot go on aborts the communicator. */
static ncclResult_t abort_on_error(cc_nccl_comm_t *comm, ncclResult_t result)
{
    if (result == ncclSuccess)
        return result;
    cc_nccl_lock();
    cc_nccl_failure_keep(&comm->failure, result);
    if (comm->phase == CC_NCCL_READY)
        ccomm_comm_abort(comm->core);
    cc_nccl_unlock();
    return result;
}

static ncclResult_t run_suspend(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    cc_nccl_lock();
    while (comm->calls != 0)
        cc_nccl_await_change(NULL);
    scratch_uses_t own = {must_keep_memory(comm), comm->send_balance};
    cc_nccl_unlock();
    scratch_uses_t *all = calloc((size_t)comm->size, sizeof *all);
    if (!all)
        return abort_on_error(comm, cc_nccl_fail_no_memory());

    /* Once all ranks are past the all-gather, no kernel of any of them uses the scratch. */
    cc_nccl_device_synchronize(comm->device);
    ccomm_status_t status = ccomm_comm_all_gather(comm->core, &own, all, sizeof own);
    scratch_uses_t total = {0};
    for (int rank = 0; rank < comm->size; rank++) {
        total.references += all[rank].references;
        total.send_balance += all[rank].send_balance;
    }
    if (status == CCOMM_OK && total.references == 0 && total.send_balance == 0) {
        comm->send_balance = 0;
        ccomm_coll_destroy(atomic_exchange(&comm->coll, NULL));
        /* A rank's scratch is free only once its peers have unmapped it. */
        ccomm_context_trim(comm->context);
        status = ccomm_comm_barrier(comm->core);
    }
    free(all);
    return abort_on_error(comm, cc_nccl_check(status));
}

static ncclResult_t run_resume(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    ncclResult_t result = comm->coll ? ncclSuccess : cc_nccl_open_collectives(comm);
    cc_nccl_lock();
    comm->is_suspended = false;
    cc_nccl_failure_keep(&comm->failure, result);
    cc_nccl_unlock();
    return abort_on_error(comm, result);
}

/* As in NCCL, it does nothing without NCCL_SUSPEND_MEM. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    static const cc_nccl_job_type_t type = {.start = start_suspend, .run = run_suspend};
    return cc_nccl_end_call(
        __func__, cc_nccl_defer_call(flags & NCCL_SUSPEND_MEM ? &type : NULL, comm, false));
}
CC_NCCL_PROFILING_NAME(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm)
{
    static const cc_nccl_job_type_t type = {.start = start_resume, .run = run_resume};
    return cc_nccl_end_call(__func__, cc_nccl_defer_call(&type, comm, false));
}
CC_NCCL_PROFILING_NAME(ncclCommResume);

/* Needs the lock. As in NCCL, the sizes stay as they are while the memory is released. */
static ncclResult_t read_statistic(const cc_nccl_comm_t *comm, ncclCommMemStat_t statistic,
                                   uint64_t *value)
{
    size_t bytes = 0;
    cc_coll_read_scratch(&bytes);
    bool persists = must_keep_memory(comm) || (comm->is_suspended && comm->coll);
    switch (statistic) {
    case ncclStatGpuMemSuspend:
        *value = persists ? 0 : bytes;
        return ncclSuccess;
    case ncclStatGpuMemSuspended:
        *value = comm->is_suspended;
        return ncclSuccess;
    case ncclStatGpuMemPersist:
        *value = persists ? bytes : 0;
        return ncclSuccess;
    case ncclStatGpuMemTotal:
        *value = bytes;
        return ncclSuccess;
    }
    return cc_nccl_fail(ncclInvalidArgument, "%d is not an ncclCommMemStat_t", (int)statistic);
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t statistic, uint64_t *value)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = value ? cc_nccl_comm_find(comm, &found) : cc_nccl_fail_null("value");
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    cc_nccl_lock();
    result = cc_nccl_comm_check_formed(found);
    if (result == ncclSuccess)
        result = read_statistic(found, statistic, value);
    cc_nccl_unlock();
    return cc_nccl_report(__func__, cc_nccl_comm_release(found, result));
}
CC_NCCL_PROFILING_NAME(ncclCommMemStats);
