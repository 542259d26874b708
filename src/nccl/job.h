/*
 * Work that waits for peers or for the GPU. Each communicator runs its jobs in order, on a thread
 * that lives while there are any. So one caller can drive several ranks, and need not wait at all.
 */
#ifndef CC_NCCL_JOB_H
#define CC_NCCL_JOB_H

#include "comm.h"

typedef struct cc_nccl_job cc_nccl_job_t;

/* Only `run` is required. */
typedef struct cc_nccl_job_type {
    /* On the caller's thread, in the order of the calls. It waits for no peer. */
    ncclResult_t (*start)(cc_nccl_job_t *job);
    ncclResult_t (*run)(cc_nccl_job_t *job);
    /* On the caller's thread: takes back what the call gave out, if it returns an error. */
    void (*undo)(cc_nccl_job_t *job);
} cc_nccl_job_type_t;

struct cc_nccl_job {
    const cc_nccl_job_type_t *type;
    cc_nccl_comm_t *comm;
    cc_nccl_comm_t *parent; /* Of a split or shrink. It is in progress whenever `comm` is. */
    cc_nccl_job_t *next_to_run;
    cc_nccl_job_t *next_in_group;
    bool waits_for_signal;
    bool is_in_progress; /* Its caller does not wait, so a failure becomes the communicator's. */
    bool is_done;
    unsigned references;
    cc_nccl_failure_t failure;
};

/* Gives a zeroed struct that starts with a job, which holds its communicators; or null. */
void *cc_nccl_job_new(const cc_nccl_job_type_t *type, size_t bytes, cc_nccl_comm_t *comm,
                      cc_nccl_comm_t *parent);

void cc_nccl_job_release(cc_nccl_job_t *job);

/* Queues it to run. The caller still releases it. */
ncclResult_t cc_nccl_job_submit(cc_nccl_job_t *job);

/* Gives its result, or ncclInProgress if there is a deadline and it passes. */
ncclResult_t cc_nccl_job_await(cc_nccl_job_t *job, const struct timespec *deadline);

/* Exit handlers run in reverse, so call this once CUDA has registered its own. */
void cc_nccl_await_jobs_at_exit(void);

#endif
