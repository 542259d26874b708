/* Communicators' handles and phases, their jobs, and what follows when one of them fails. */
#include "comm.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../base/handle.h"
#include "../base/parse.h"
#include "../base/thread.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static cc_nccl_comm_t *comms;

CC_IN_FORKED_CHILD(disown_comms)
{
    cc_fork_reset_lock(&lock);
    pthread_cond_init(&changed, NULL);
    comms = NULL;
}

void cc_nccl_lock(void)
{
    pthread_mutex_lock(&lock);
}

void cc_nccl_unlock(void)
{
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

bool cc_nccl_await_change(const struct timespec *deadline)
{
    return (deadline ? pthread_cond_timedwait(&changed, &lock, deadline)
                     : pthread_cond_wait(&changed, &lock)) == 0;
}

struct timespec cc_nccl_deadline_after(long milliseconds)
{
    const long second = 1000000000;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long nanoseconds = now.tv_nsec + milliseconds * 1000000;
    return (struct timespec){now.tv_sec + nanoseconds / second, nanoseconds % second};
}

bool cc_nccl_is_inherited(ncclComm_t handle)
{
    return cc_handle_is_inherited(handle, CC_KIND_NCCL_COMM);
}

ncclResult_t cc_nccl_comm_open(int ordinal, cc_nccl_options_t options, cc_nccl_comm_t **opened)
{
    cc_nccl_comm_t *comm = calloc(1, sizeof *comm);
    if (!comm)
        return cc_nccl_fail_no_memory();
    void *handle = NULL;
    ncclResult_t result = cc_nccl_device_acquire(ordinal, &comm->device);
    if (result == ncclSuccess)
        result = cc_nccl_check(cc_handle_open(CC_KIND_NCCL_COMM, NULL, comm, &handle));
    if (result != ncclSuccess) {
        if (comm->device)
            cc_nccl_device_release(comm->device, false);
        free(comm);
        return result;
    }
    comm->context = comm->device->context;
    comm->options = options;
    comm->ordinal = ordinal;
    comm->is_on_gpu = cc_nccl_is_gpu(comm->device);
    comm->handle = handle;
    cc_nccl_comm_retain(comm);
    cc_nccl_lock();
    comm->next = comms;
    comms = comm;
    cc_nccl_unlock();
    *opened = comm;
    return ncclSuccess;
}

cc_nccl_comm_t *cc_nccl_comms(void)
{
    return comms;
}

ncclResult_t cc_nccl_comm_find(ncclComm_t handle, cc_nccl_comm_t **found)
{
    if (cc_nccl_is_inherited(handle))
        return cc_nccl_fail(ncclInvalidArgument,
                            "the communicator belongs to the process that forked this one: use it "
                            "there, or create a new one in this process");
    cc_nccl_comm_t *comm = cc_handle_try_use(handle, CC_KIND_NCCL_COMM);
    if (!comm)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator %s",
                            handle ? "was destroyed or aborted, or is not from this library"
                                   : "is null");
    *found = comm;
    return ncclSuccess;
}

void cc_nccl_comm_retain(const cc_nccl_comm_t *comm)
{
    cc_handle_retain(comm->handle);
}

/* The ccomm communicator has closed the meshes already. */
static void free_one_sided(cc_nccl_comm_t *comm)
{
    cc_nccl_one_sided_t *one_sided = comm->one_sided;
    if (!one_sided)
        return;
    while (one_sided->windows) {
        cc_nccl_window_t *window = one_sided->windows;
        one_sided->windows = window->next;
        free(window);
    }
    cc_nccl_launch_order_destroy(&one_sided->sends);
    cc_nccl_launch_order_destroy(&one_sided->waits);
    cc_nccl_gpu_release(&one_sided->gpu);
    free(one_sided);
}

ncclResult_t cc_nccl_comm_release(cc_nccl_comm_t *comm, ncclResult_t result)
{
    if (cc_handle_release(comm->handle)) {
        free_one_sided(comm);
        free(comm);
    }
    return result;
}

void cc_nccl_comm_close_handle(cc_nccl_comm_t *comm)
{
    cc_nccl_comm_t **entry = &comms;
    while (*entry != comm)
        entry = &(*entry)->next;
    *entry = comm->next;
    comm->phase = CC_NCCL_CLOSED;
    cc_handle_claim(comm->handle);
}

ncclResult_t cc_nccl_comm_check_formed(const cc_nccl_comm_t *comm)
{
    if (comm->phase == CC_NCCL_CLOSED)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator was destroyed or aborted");
    if (comm->in_progress != 0)
        return cc_nccl_fail(ncclInvalidArgument,
                            "an earlier call on the communicator is in progress: poll "
                            "ncclCommGetAsyncError() until it gives ncclSuccess");
    if (comm->phase == CC_NCCL_FORMING && comm->failure.result != ncclSuccess)
        return cc_nccl_failure_raise(&comm->failure);
    if (comm->phase == CC_NCCL_FORMING)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the communicator has not formed yet: end the group that creates it");
    if (comm->phase == CC_NCCL_FINALIZED)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator is finalized: destroy it");
    return ncclSuccess;
}

ncclResult_t cc_nccl_comm_check_ready(const cc_nccl_comm_t *comm)
{
    ncclResult_t result = cc_nccl_comm_check_formed(comm);
    if (result != ncclSuccess)
        return result;
    if (comm->phase == CC_NCCL_REVOKED)
        return cc_nccl_fail(ncclInvalidUsage,
                            "the communicator is revoked: split, shrink or destroy it");
    return cc_nccl_failure_raise(&comm->failure);
}

ncclResult_t cc_nccl_comm_check_active(const cc_nccl_comm_t *comm)
{
    ncclResult_t result = cc_nccl_comm_check_ready(comm);
    if (result == ncclSuccess && comm->is_suspended)
        return cc_nccl_fail(ncclInvalidUsage,
                            "the communicator is suspended: call ncclCommResume() first");
    return result;
}

ncclResult_t cc_nccl_comm_enter(cc_nccl_comm_t *comm)
{
    pthread_mutex_lock(&lock);
    /*
     * A new buffer may lie where a deregistered window was, and peers must not write to the old
     * one.
     */
    while (comm->closing_windows != 0 && comm->phase == CC_NCCL_READY)
        cc_nccl_await_change(NULL);
    ncclResult_t result = cc_nccl_comm_check_active(comm);
    comm->calls += result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    return result;
}

void cc_nccl_comm_leave(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    comm->calls--;
    cc_nccl_unlock();
}

ncclResult_t cc_nccl_open_collectives(cc_nccl_comm_t *comm)
{
    cc_nccl_device_trim(comm->device);
    ccomm_coll_config_t config = CCOMM_COLL_CONFIG_INIT;
    config.max_blocks = comm->options.max_blocks;
    ccomm_coll_t *coll = NULL;
    ccomm_status_t status = ccomm_coll_create(comm->core, &config, &coll);
    comm->coll = coll;
    return cc_nccl_check(status);
}

static int node_of(const cc_nccl_comm_t *comm, int rank)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_comm_rank_info(comm->core, rank, &info);
    return info.node;
}

static int greatest_common_divisor(int one, int other)
{
    while (other != 0) {
        int remainder = one % other;
        one = other;
        other = remainder;
    }
    return one;
}

int cc_nccl_lsa_size(const cc_nccl_comm_t *comm)
{
    const char *peer_access = cc_getenv("CCOMM_PEER_ACCESS");
    if (peer_access && cc_spells(peer_access, CC_NO_SPELLINGS))
        return 1;
    int size = comm->size;
    for (int rank = 1; rank < comm->size; rank++)
        if (node_of(comm, rank) != node_of(comm, rank - 1))
            size = greatest_common_divisor(size, rank);
    return size;
}

enum {
    EXIT_WAIT_MS = 1000
};

static unsigned workers;

CC_IN_FORKED_CHILD(forget_workers)
{
    workers = 0;
}

void *cc_nccl_job_new(const cc_nccl_job_type_t *type, size_t bytes, cc_nccl_comm_t *comm,
                      cc_nccl_comm_t *parent)
{
    cc_nccl_job_t *job = calloc(1, bytes);
    if (!job)
        return NULL;
    job->type = type;
    job->comm = comm;
    job->parent = parent;
    job->references = 1;
    cc_nccl_comm_retain(comm);
    if (parent)
        cc_nccl_comm_retain(parent);
    return job;
}

void cc_nccl_job_release(cc_nccl_job_t *job)
{
    cc_nccl_lock();
    bool was_last = --job->references == 0;
    cc_nccl_unlock();
    if (!was_last)
        return;
    if (job->parent)
        cc_nccl_comm_release(job->parent, ncclSuccess);
    cc_nccl_comm_release(job->comm, ncclSuccess);
    free(job);
}

static void count_in_progress(const cc_nccl_job_t *job, int change)
{
    if (!job->is_in_progress)
        return;
    job->comm->in_progress += (unsigned)change;
    if (job->parent)
        job->parent->in_progress += (unsigned)change;
}

/* Records a job's result, and gives the communicator's next job. */
static cc_nccl_job_t *finish_job(cc_nccl_job_t *job, ncclResult_t result)
{
    cc_nccl_lock();
    cc_nccl_failure_keep(&job->failure, result);
    if (job->is_in_progress)
        cc_nccl_failure_keep(&job->comm->failure, result);
    count_in_progress(job, -1);
    job->is_done = true;
    cc_nccl_job_t *next = job->comm->jobs = job->next_to_run;
    cc_nccl_unlock();
    cc_nccl_job_release(job);
    return next;
}

static void *run_worker(void *first)
{
    cc_nccl_job_t *job = first;
    if (job->comm->is_on_gpu)
        cc_nccl_relax_capture_mode();
    while (job)
        job = finish_job(job, job->type->run(job));
    cc_nccl_lock();
    workers--;
    cc_nccl_unlock();
    return NULL;
}

/* Runs at exit. A job that an abort left running must not be inside CUDA while CUDA shuts down. */
static void await_workers(void)
{
    struct timespec deadline = cc_nccl_deadline_after(EXIT_WAIT_MS);
    cc_nccl_lock();
    while (workers != 0 && cc_nccl_await_change(&deadline))
        continue;
    cc_nccl_unlock();
}

static ncclResult_t start_worker(cc_nccl_job_t *job)
{
    pthread_t thread;
    ncclResult_t result = cc_nccl_check(cc_thread_start("ccomm-nccl", run_worker, job, &thread));
    if (result != ncclSuccess)
        return result;
    pthread_detach(thread);
    workers++;
    return ncclSuccess;
}

void cc_nccl_await_jobs_at_exit(void)
{
    static atomic_bool is_registered;
    if (!atomic_exchange(&is_registered, true))
        atexit(await_workers);
}

ncclResult_t cc_nccl_job_submit(cc_nccl_job_t *job)
{
    cc_nccl_lock();
    cc_nccl_job_t **entry = &job->comm->jobs;
    ncclResult_t result = *entry ? ncclSuccess : start_worker(job);
    if (result == ncclSuccess) {
        while (*entry)
            entry = &(*entry)->next_to_run;
        *entry = job;
        job->references++;
        count_in_progress(job, 1);
    }
    cc_nccl_unlock();
    return result;
}

ncclResult_t cc_nccl_job_await(cc_nccl_job_t *job, const struct timespec *deadline)
{
    cc_nccl_lock();
    while (!job->is_done && cc_nccl_await_change(deadline))
        continue;
    ncclResult_t result = job->is_done ? cc_nccl_failure_raise(&job->failure) : ncclInProgress;
    cc_nccl_unlock();
    return result;
}

enum {
    /*
     * A failed rank waits this long before it aborts. If a rank has died, the peers then learn of
     * that before they learn of this abort, and their errors name the real cause.
     */
    ABORT_DELAY_MS = 500
};

static ncclResult_t run_delayed_abort(cc_nccl_job_t *job)
{
    cc_nccl_comm_t *comm = job->comm;
    struct timespec deadline = cc_nccl_deadline_after(ABORT_DELAY_MS);
    cc_nccl_lock();
    while (comm->phase == CC_NCCL_READY && cc_nccl_await_change(&deadline))
        continue;
    while (comm->phase == CC_NCCL_READY && comm->shrinks != 0)
        cc_nccl_await_change(NULL);
    /*
     * The abort is made under the lock, or it could end a shrink that starts at this moment. A
     * revoked communicator has been aborted already.
     */
    if (comm->phase != CC_NCCL_REVOKED)
        ccomm_comm_abort(comm->core);
    cc_nccl_unlock();
    return ncclSuccess;
}

/* A suspended communicator may have no collectives, or be destroying them. */
static ccomm_status_t error_of(const cc_nccl_comm_t *comm, bool is_suspended)
{
    ccomm_coll_t *coll = comm->coll;
    return coll && !is_suspended ? ccomm_coll_error(coll) : ccomm_comm_error(comm->core, NULL);
}

void cc_nccl_abort_soon_if_failed(cc_nccl_comm_t *comm)
{
    static const cc_nccl_job_type_t type = {.run = run_delayed_abort};
    cc_nccl_lock();
    bool has_failed = comm->phase == CC_NCCL_READY && comm->failure.result != ncclSuccess;
    cc_nccl_unlock();
    if (!has_failed || atomic_exchange(&comm->is_abort_scheduled, true))
        return;
    cc_nccl_job_t *job = cc_nccl_job_new(&type, sizeof *job, comm, NULL);
    if (!job)
        return;
    if (cc_nccl_job_submit(job) != ncclSuccess)
        run_delayed_abort(job);
    cc_nccl_job_release(job);
}

void cc_nccl_poll_failure(cc_nccl_comm_t *comm)
{
    ccomm_status_t status = error_of(comm, false);
    if (status == CCOMM_OK)
        return;
    cc_nccl_lock();
    /* In any other phase, the error may only be the result of this rank's own abort. */
    if (comm->phase == CC_NCCL_READY && comm->failure.result == ncclSuccess)
        cc_nccl_failure_keep(&comm->failure, cc_nccl_check(error_of(comm, comm->is_suspended)));
    cc_nccl_unlock();
    /*
     * A collective that fails in one of these ways notifies the ranks that wait for it. One-sided
     * calls and other failures do not, so only an abort ends those ranks' waits.
     */
    bool peers_are_notified =
        !comm->has_one_sided_calls && (status == CCOMM_ERR_PEER_LOST ||
                                       status == CCOMM_ERR_TIMEOUT || status == CCOMM_ERR_MISMATCH);
    if (!peers_are_notified)
        cc_nccl_abort_soon_if_failed(comm);
}
