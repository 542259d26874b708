#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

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
    cc_nccl_lock();
    comm->references++;
    if (parent)
        parent->references++;
    cc_nccl_unlock();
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

/* Gives the communicator's next job. */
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

/* An abort may have left a job behind, which must not be in CUDA while CUDA shuts down. */
static void await_workers(void)
{
    struct timespec deadline = cc_nccl_deadline_after(EXIT_WAIT_MS);
    cc_nccl_lock();
    while (workers != 0 && cc_nccl_await_change(&deadline))
        continue;
    cc_nccl_unlock();
}

/* The application's signals are not for this thread, nor for those that it starts. */
static int start_worker(cc_nccl_job_t *job)
{
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_worker, job);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error != 0)
        return error;
    pthread_detach(thread);
    workers++;
    return 0;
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
    int error = *entry ? 0 : start_worker(job);
    if (error == 0) {
        while (*entry)
            entry = &(*entry)->next_to_run;
        *entry = job;
        job->references++;
        count_in_progress(job, 1);
    }
    cc_nccl_unlock();
    return error == 0
               ? ncclSuccess
               : cc_nccl_fail(ncclSystemError, "cannot start a thread: %s (raise `ulimit -u`)",
                              strerror(error));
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
