/*
 * What stands behind an ncclComm_t, and the jobs that run on it.
 *
 * One global lock guards all that changes in every communicator and job. Nobody calls CUDA or waits
 * for a peer while holding it, so an abort can always take it.
 */
#ifndef CC_NCCL_COMM_H
#define CC_NCCL_COMM_H

#include <ccomm/collectives.h>
#include <ccomm/mesh.h>
#include <stdatomic.h>
#include <time.h>

#include "../base/atfork.h"
#include "device.h"

typedef enum cc_nccl_phase {
    CC_NCCL_FORMING, /* Also if it has failed to. */
    CC_NCCL_READY,
    CC_NCCL_REVOKED, /* It can still be split and shrunk, and has no error to report. */
    CC_NCCL_FINALIZED,
    CC_NCCL_CLOSED, /* Its handle is no longer valid. */
} cc_nccl_phase_t;

typedef struct cc_nccl_options {
    bool is_blocking;
    int max_blocks; /* 0 leaves it to the collectives. */
    int contexts;   /* Of the one-sided calls. */
    int signals;    /* In each context. */
} cc_nccl_options_t;

typedef struct cc_nccl_window {
    struct cc_nccl_window *next;
    ncclWindow_t handle;
    ccomm_memory_t *memory;
    char *address;
    size_t bytes;
    ccomm_mesh_t *mesh; /* Null if this rank and a peer on its node could not map each other's. */
} cc_nccl_window_t;

/* A communicator has this from its first window or one-sided call on. */
typedef struct cc_nccl_one_sided {
    ccomm_mesh_t *channels;    /* One to each rank for each signal of each context. */
    cc_nccl_window_t *windows; /* Guarded by the lock. */
    cc_nccl_gpu_t gpu;         /* Its own hold on the GPU, since the events outlive the device. */
    /* A channel takes one signaller and one waiter at a time, whatever streams the calls use. */
    cc_nccl_launch_order_t sends;
    cc_nccl_launch_order_t waits;
} cc_nccl_one_sided_t;

typedef struct cc_nccl_comm {
    struct cc_nccl_comm *next;
    ncclComm_t handle;
    cc_nccl_options_t options;
    cc_nccl_device_t *device; /* Valid for a call or a job, which the teardown follows. */
    int ordinal;
    bool is_on_gpu;

    /* ccomm refuses these handles once they are stale, so any thread may use them. */
    _Atomic(ccomm_comm_t *) core;
    ccomm_context_t *context;
    _Atomic(ccomm_coll_t *)
        coll; /* With the rank and size, it is set before the phase leaves FORMING. */
    int rank;
    int size;
    uint64_t hash; /* Random, and the same on all ranks. */

    cc_nccl_phase_t phase;
    bool was_revoked_by_user; /* By ncclCommRevoke(), and not just by a shrink. */
    bool is_suspended;        /* If so, `coll` may be null. */
    bool has_grow_id;
    ccomm_id_t grow_id; /* From ncclCommGetUniqueId(), until ncclCommGrow() takes it. */
    cc_nccl_failure_t failure;
    atomic_bool has_logged_failure;
    unsigned references;
    unsigned calls;           /* Threads that are launching on it. */
    unsigned in_progress;     /* Jobs whose callers got ncclInProgress. */
    unsigned shrinks;         /* Of this parent, under way. */
    unsigned closing_windows; /* Deregistered, but still known to the collectives. */
    atomic_bool was_captured;
    atomic_bool has_one_sided_calls;
    atomic_bool is_abort_scheduled;
    atomic_int_least64_t
        send_balance; /* Its sends less its receives. The ranks' sum is what is in flight. */
    struct cc_nccl_job *jobs; /* The first is running. */
    struct cc_nccl_operator *operators;
    struct cc_nccl_buffer *buffers;
    cc_nccl_one_sided_t *_Atomic one_sided;
} cc_nccl_comm_t;

void cc_nccl_lock(void);

/* Also wakes all that wait for a change. */
void cc_nccl_unlock(void);

/* Waits, with the lock held, for another thread to unlock. False once a deadline has passed. */
bool cc_nccl_await_change(const struct timespec *deadline);

struct timespec cc_nccl_deadline_after(long milliseconds);

/* Whether the handle came through fork(). Closing it, or what it owns, then does nothing. */
bool cc_nccl_is_inherited(ncclComm_t handle);

/* Gives a communicator that has a handle, and a reference for the caller. */
ncclResult_t cc_nccl_comm_open(int ordinal, cc_nccl_options_t options, cc_nccl_comm_t **opened);

/* Gives a reference to what a handle names. */
ncclResult_t cc_nccl_comm_find(ncclComm_t handle, cc_nccl_comm_t **found);

/* Drops a reference, and passes `result` on. */
ncclResult_t cc_nccl_comm_release(cc_nccl_comm_t *comm, ncclResult_t result);

/* Bracket the launches on a communicator that is ready for them. */
ncclResult_t cc_nccl_comm_enter(cc_nccl_comm_t *comm);
void cc_nccl_comm_leave(cc_nccl_comm_t *comm);

/* Sets `coll`. It waits for all ranks, so only a job calls it. */
ncclResult_t cc_nccl_open_collectives(cc_nccl_comm_t *comm);

/*
 * NCCL divides the ranks into equal runs that can load and store each other's memory, and calls
 * each an LSA team. This gives their length, for a communicator that has formed.
 */
int cc_nccl_lsa_size(const cc_nccl_comm_t *comm);

/*
 * Records a new failure, if there is one. As with NCCL, a rank that has gone is no failure until a
 * call needs it, and ranks that do not need the failed one go on.
 */
void cc_nccl_poll_failure(cc_nccl_comm_t *comm);

/*
 * Soon aborts a communicator that has failed, which ends all waits for this rank. It is for a
 * refused call whose peers would not hear otherwise: a registration, a suspension or a one-sided
 * call.
 */
void cc_nccl_abort_soon_if_failed(cc_nccl_comm_t *comm);

/* These need the lock. */

/* The first communicator that has a handle; `next` gives the others. */
cc_nccl_comm_t *cc_nccl_comms(void);

/* Ends the handle, and drops its reference. The caller holds another. */
void cc_nccl_comm_close_handle(cc_nccl_comm_t *comm);

/* Says why the communicator cannot take operations now. */
ncclResult_t cc_nccl_comm_check_ready(const cc_nccl_comm_t *comm);

/* The same, and it must not be suspended either. A suspended one can still be finalized. */
ncclResult_t cc_nccl_comm_check_active(const cc_nccl_comm_t *comm);

/* The same for a parent, which may be revoked or have failed. */
ncclResult_t cc_nccl_comm_check_formed(const cc_nccl_comm_t *comm);

/*
 * A job is work that waits for peers or for the GPU, like NCCL's asynchronous jobs. Each
 * communicator runs its jobs in order, on a worker thread that exists while there are any. So one
 * caller can drive several ranks, and a non-blocking communicator's caller need not wait at all.
 */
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

/* How long a call that must be prompt waits for a job, which may be behind a stuck kernel. */
#define CC_NCCL_BRIEF_WAIT_MS 200

#endif
