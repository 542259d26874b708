/*
 * Abort, finalize, revoke and destroy. Whatever must wait for the GPU or for other threads' calls
 * runs as a job.
 */
#include "destroy.h"

#include "buffers.h"
#include "group.h"
#include "one_sided.h"
#include "operations.h"

/*
 * Waits for the threads that are launching. No new launch can begin once the phase has left READY.
 */
static void await_calls(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    while (comm->calls != 0)
        cc_nccl_await_change(NULL);
    cc_nccl_unlock();
}

/* Waits for launches in progress, for one-sided calls, and for any graph's replays. */
static void quiesce(cc_nccl_comm_t *comm)
{
    await_calls(comm);
    cc_nccl_await_one_sided(comm);
    /* This is done only once, because by a second time an abort may have released the device. */
    if (atomic_exchange(&comm->was_captured, false))
        cc_nccl_device_synchronize(comm->device);
}

static void free_resources(cc_nccl_comm_t *comm, bool may_wait)
{
    ccomm_comm_destroy(comm->core);
    cc_nccl_free_buffers(comm);
    cc_nccl_free_operators(comm);
    cc_nccl_device_release(comm->device, may_wait);
}

static ncclResult_t run_abort(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    await_calls(comm);
    /* This comes first, because it may be what ends the kernels' waits. */
    ccomm_comm_destroy(comm->core);
    if (atomic_exchange(&comm->was_captured, false))
        cc_nccl_device_defer_destroy(comm->device, atomic_exchange(&comm->coll, NULL));
    ccomm_coll_destroy(comm->coll);
    free_resources(comm, false);
    return ncclSuccess;
}

/*
 * PyTorch and others call ncclCommAbort() at every exit, while their peers still poll for the last
 * operation's errors. So this destroys the ccomm communicator, and aborts it only if it is busy or
 * slow to go. Destroying ends the GPU's waits too, but a peer sees an error only if it goes on to
 * wait for this rank.
 */
static ncclResult_t abort_within(cc_nccl_comm_t *comm, long wait_ms)
{
    static const cc_nccl_job_type_t type = {.run = run_abort};
    cc_nccl_lock();
    bool was_closed = comm->phase == CC_NCCL_CLOSED;
    bool is_busy = comm->calls != 0 || comm->jobs;
    if (!was_closed)
        cc_nccl_comm_close_handle(comm);
    cc_nccl_unlock();
    if (was_closed)
        return ncclSuccess;
    /*
     * Reading the error marks it as seen, so that it does not fail later calls on other
     * communicators.
     */
    ccomm_coll_error(comm->coll);
    if (wait_ms != 0 && is_busy)
        ccomm_comm_abort(comm->core);

    cc_nccl_job_t *job = cc_nccl_job_new(&type, sizeof *job, comm, NULL);
    ncclResult_t result = job ? cc_nccl_job_submit(job) : cc_nccl_fail_no_memory();
    struct timespec deadline = cc_nccl_deadline_after(wait_ms);
    /* Another thread may have queued a job ahead of this one since `is_busy` was read. */
    if (result != ncclSuccess ||
        (cc_nccl_job_await(job, &deadline) == ncclInProgress && wait_ms != 0))
        ccomm_comm_abort(comm->core);
    if (job)
        cc_nccl_job_release(job);
    return result;
}

ncclResult_t cc_nccl_abort(cc_nccl_comm_t *comm)
{
    return abort_within(comm, CC_NCCL_BRIEF_WAIT_MS);
}

void cc_nccl_abort_without_waiting(cc_nccl_comm_t *comm)
{
    abort_within(comm, 0);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    if (!comm || cc_nccl_is_inherited(comm))
        return ncclSuccess;
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, cc_nccl_abort(found));
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommAbort);

/* Ending a null or an inherited communicator succeeds and does nothing. */
static ncclResult_t defer_end(const cc_nccl_job_type_t *type, ncclComm_t handle, bool always_blocks)
{
    if (!handle || cc_nccl_is_inherited(handle))
        return ncclSuccess;
    return cc_nccl_defer_call(type, handle, always_blocks);
}

/* PyTorch finalizes the parent of a shrink, which NCCL allows. Such a parent stays revoked. */
static ncclResult_t start_finalize(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    cc_nccl_lock();
    bool was_shrunk = comm->phase == CC_NCCL_REVOKED && !comm->was_revoked_by_user;
    ncclResult_t result =
        was_shrunk ? cc_nccl_comm_check_formed(comm) : cc_nccl_comm_check_ready(comm);
    if (result == ncclSuccess && !was_shrunk)
        comm->phase = CC_NCCL_FINALIZED;
    cc_nccl_unlock();
    return result;
}

static ncclResult_t run_finalize(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    quiesce(comm);
    ncclResult_t result = cc_nccl_check(comm->coll ? ccomm_coll_synchronize(comm->coll)
                                                   : ccomm_comm_error(comm->core, NULL));
    ccomm_coll_destroy(comm->coll);
    cc_nccl_lock();
    if (comm->phase == CC_NCCL_REVOKED)
        result = ncclSuccess;
    cc_nccl_failure_keep(&comm->failure, result);
    cc_nccl_unlock();
    return result;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    static const cc_nccl_job_type_t type = {.start = start_finalize, .run = run_finalize};
    return cc_nccl_end_call(__func__, defer_end(&type, comm, false));
}
CC_NCCL_PROFILING_NAME(ncclCommFinalize);

void cc_nccl_revoke(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    bool was_ready = comm->phase == CC_NCCL_READY;
    if (was_ready)
        comm->phase = CC_NCCL_REVOKED;
    cc_nccl_unlock();
    /* A second abort would end any shrink that is under way. */
    if (was_ready)
        ccomm_comm_abort(comm->core);
}

static ncclResult_t start_revoke(cc_nccl_job_t *job)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_formed(job->comm);
    job->comm->was_revoked_by_user |= result == ncclSuccess;
    cc_nccl_unlock();
    if (result == ncclSuccess)
        cc_nccl_revoke(job->comm);
    return result;
}

/*
 * The collectives are kept if a graph uses them. Waiting for its replays would mean waiting for the
 * whole GPU, on which some other kernel may be stuck.
 */
static ncclResult_t run_revoke(cc_nccl_job_t *job)
{
    await_calls(job->comm);
    if (!job->comm->was_captured)
        ccomm_coll_destroy(job->comm->coll);
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    static const cc_nccl_job_type_t type = {.start = start_revoke, .run = run_revoke};
    ncclResult_t result = ncclSuccess;
    if (flags != 0)
        result =
            cc_nccl_fail(ncclInvalidArgument, "the flags are %d: give NCCL_REVOKE_DEFAULT", flags);
    else
        result = defer_end(&type, comm, false);
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommRevoke);

static ncclResult_t start_destroy(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    /*
     * Unless a failure is passed on first, this rank's kernels could wait for a peer that is itself
     * waiting in ncclCommDestroy().
     */
    cc_nccl_poll_failure(comm);
    cc_nccl_lock();
    bool is_forming = comm->phase == CC_NCCL_FORMING;
    ncclResult_t result = ncclSuccess;
    if (comm->phase == CC_NCCL_CLOSED)
        result = cc_nccl_comm_check_ready(comm);
    else
        cc_nccl_comm_close_handle(comm);
    cc_nccl_unlock();
    if (is_forming)
        ccomm_comm_abort(comm->core);
    return result;
}

static ncclResult_t run_destroy(cc_nccl_job_t *job)
{
    quiesce(job->comm);
    ccomm_coll_destroy(job->comm->coll);
    free_resources(job->comm, true);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    static const cc_nccl_job_type_t type = {.start = start_destroy, .run = run_destroy};
    return cc_nccl_end_call(__func__, defer_end(&type, comm, true));
}
CC_NCCL_PROFILING_NAME(ncclCommDestroy);

/* Marks one communicator that no thread is using as finalized, and gives its ccomm communicator. */
static ccomm_comm_t *take_idle_core(void)
{
    ccomm_comm_t *core = NULL;
    cc_nccl_lock();
    for (cc_nccl_comm_t *comm = cc_nccl_comms(); comm && !core; comm = comm->next)
        if (comm->phase == CC_NCCL_READY && comm->calls == 0 && !comm->jobs) {
            comm->phase = CC_NCCL_FINALIZED;
            core = comm->core;
        }
    cc_nccl_unlock();
    return core;
}

/*
 * With NCCL, a rank may exit without destroying anything. This closes its connections in an orderly
 * way, so that its peers do not report it as dead.
 */
__attribute__((destructor)) static void destroy_idle_cores_at_exit(void)
{
    for (ccomm_comm_t *core; (core = take_idle_core());)
        ccomm_comm_destroy(core);
}
