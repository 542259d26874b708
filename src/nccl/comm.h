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
    CC_NCCL_FORMING, /* It stays so if its creation fails. */
    CC_NCCL_READY,
    CC_NCCL_REVOKED, /* It can still be split and shrunk, and has no error to report. */
    CC_NCCL_FINALIZED,
    CC_NCCL_CLOSED, /* Its handle is no longer valid. */
} cc_nccl_phase_t;

typedef struct cc_nccl_options {
    bool is_blocking;
    int max_blocks; /* 0 leaves it to the collectives. */
    int contexts;   /* NCCL's numRmaCtx, for the one-sided calls. */
    int signals;    /* NCCL's numRmaSig: the signals in each context. */
} cc_nccl_options_t;

typedef struct cc_nccl_window {
    struct cc_nccl_window *next;
    ncclWindow_t handle;
    ccomm_memory_t *memory;
    char *address;
    size_t bytes;
    /* Null if this rank and a peer on its node could not map each other's memory. */
    ccomm_mesh_t *mesh;
} cc_nccl_window_t;

/*
 * The state of the one-sided calls, which is created with the first window or the first such call.
 */
typedef struct cc_nccl_one_sided {
    ccomm_mesh_t *channels;    /* One to each rank for each signal of each context. */
    cc_nccl_window_t *windows; /* Guarded by the lock. */
    /* A reference of its own to the GPU, because the events below outlive the device. */
    cc_nccl_gpu_t gpu;
    /*
     * A channel allows one signaller and one waiter at a time, so each kind of call is serialised.
     */
    cc_nccl_launch_order_t sends;
    cc_nccl_launch_order_t waits;
} cc_nccl_one_sided_t;

typedef struct cc_nccl_comm {
    struct cc_nccl_comm *next;
    ncclComm_t handle;
    cc_nccl_options_t options;
    cc_nccl_device_t *device; /* Calls and jobs may use it, because the teardown waits for them. */
    int ordinal;
    bool is_on_gpu;

    /* ccomm refuses these handles once they are stale, so any thread may use them. */
    _Atomic(ccomm_comm_t *) core;
    ccomm_context_t *context;
    /* This, the rank and the size are set before the phase leaves FORMING. */
    _Atomic(ccomm_coll_t *) coll;
    int rank;
    int size;
    uint64_t hash;             /* Random, and the same on all ranks. */
    bool has_gpu_proxy_thread; /* Some rank is on a GPU, and has no proxy process. */

    cc_nccl_phase_t phase;
    bool was_revoked_by_user; /* By ncclCommRevoke(), and not just by a shrink. */
    bool is_suspended;        /* If so, `coll` may be null. */
    bool has_grow_id;
    ccomm_id_t grow_id; /* From ncclCommGetUniqueId(), until ncclCommGrow() takes it. */
    cc_nccl_failure_t failure;
    atomic_bool has_logged_failure;
    unsigned calls;           /* Threads between cc_nccl_comm_enter() and _leave(). */
    unsigned in_progress;     /* Jobs whose callers got ncclInProgress. */
    unsigned shrinks;         /* Shrinks of this communicator that are under way. */
    unsigned closing_windows; /* Deregistered, but still known to the collectives. */
    atomic_bool was_captured;
    atomic_bool has_one_sided_calls;
    atomic_bool is_abort_scheduled;
    /* This rank's sends minus its receives. The sum over all ranks is what is in flight. */
    atomic_int_least64_t send_balance;
    struct cc_nccl_job *jobs; /* The first is running. */
    struct cc_nccl_operator *operators;
    struct cc_nccl_buffer *buffers;
    cc_nccl_one_sided_t *_Atomic one_sided;
} cc_nccl_comm_t;

void cc_nccl_lock(void);

/* Also wakes every thread in cc_nccl_await_change(). */
void cc_nccl_unlock(void);

/*
 * Call it with the lock held. It waits until another thread unlocks, and gives false if the
 * deadline, which may be null, passes first.
 */
bool cc_nccl_await_change(const struct timespec *deadline);

struct timespec cc_nccl_deadline_after(long milliseconds);

/* Whether the handle came through fork(). Closing it, or what it owns, then does nothing. */
bool cc_nccl_is_inherited(ncclComm_t handle);

/* Creates a communicator with its handle, and gives the caller a reference to it. */
ncclResult_t cc_nccl_comm_open(int ordinal, cc_nccl_options_t options, cc_nccl_comm_t **opened);

/* Gives a reference to the communicator that a handle names. */
ncclResult_t cc_nccl_comm_find(ncclComm_t handle, cc_nccl_comm_t **found);

/* Takes a further reference. The caller holds one, or has the communicator from the list. */
void cc_nccl_comm_retain(const cc_nccl_comm_t *comm);

/* Drops a reference, and passes `result` on. The last one frees a closed communicator. */
ncclResult_t cc_nccl_comm_release(cc_nccl_comm_t *comm, ncclResult_t result);

/* Call these around launches. Entering fails unless the communicator is active. */
ncclResult_t cc_nccl_comm_enter(cc_nccl_comm_t *comm);
void cc_nccl_comm_leave(cc_nccl_comm_t *comm);

/* Creates `coll`. That waits for all ranks, so only a job calls it. */
ncclResult_t cc_nccl_open_collectives(cc_nccl_comm_t *comm);

/*
 * NCCL divides the ranks into equal runs that can load and store each other's memory, and calls
 * each an LSA team. This gives their length, for a communicator that has formed.
 */
int cc_nccl_lsa_size(const cc_nccl_comm_t *comm);

/*
 * Asks ccomm for a new failure, and records it. As with NCCL, a rank that has gone is not a failure
 * until a call needs that rank, and ranks that do not need it carry on.
 */
void cc_nccl_poll_failure(cc_nccl_comm_t *comm);

/*
 * If the communicator has failed, aborts it after a short delay, which ends all peers' waits for
 * this rank. Call it after refusing a call of which the peers would not otherwise learn: a
 * registration, a suspension or a one-sided call.
 */
void cc_nccl_abort_soon_if_failed(cc_nccl_comm_t *comm);

/* The functions from here to the jobs need the lock. */

/* The first communicator that has a handle; `next` gives the others. */
cc_nccl_comm_t *cc_nccl_comms(void);

/* Takes the communicator off the list, and ends its handle. The caller must hold a reference. */
void cc_nccl_comm_close_handle(cc_nccl_comm_t *comm);

/*
 * Fails unless the communicator has formed and is idle, and is neither revoked, finalized nor
 * failed.
 */
ncclResult_t cc_nccl_comm_check_ready(const cc_nccl_comm_t *comm);

/* The same, and it must not be suspended either. A suspended one can still be finalized. */
ncclResult_t cc_nccl_comm_check_active(const cc_nccl_comm_t *comm);

/*
 * A weaker check, for the parent of a split or shrink, and for queries: it may be revoked or
 * failed.
 */
ncclResult_t cc_nccl_comm_check_formed(const cc_nccl_comm_t *comm);

/*
 * A job is work that waits for peers or for the GPU, like NCCL's asynchronous jobs. Each
 * communicator runs its jobs in order, on a worker thread that exists while there are any. So one
 * caller can drive several ranks, and a non-blocking communicator's caller need not wait at all.
 */
typedef struct cc_nccl_job cc_nccl_job_t;

/* Only `run` is required. */
typedef struct cc_nccl_job_type {
    /* Runs on the caller's thread, in the order of the calls. It must not wait for a peer. */
    ncclResult_t (*start)(cc_nccl_job_t *job);
    ncclResult_t (*run)(cc_nccl_job_t *job);
    /*
     * Runs on the caller's thread if the group fails, and takes back any handle that the call gave
     * out.
     */
    void (*undo)(cc_nccl_job_t *job);
} cc_nccl_job_type_t;

struct cc_nccl_job {
    const cc_nccl_job_type_t *type;
    cc_nccl_comm_t *comm;
    /* The parent of a split, shrink or grow, or null. It is in progress whenever `comm` is. */
    cc_nccl_comm_t *parent;
    cc_nccl_job_t *next_to_run;
    cc_nccl_job_t *next_in_group;
    bool waits_for_signal;
    bool is_in_progress; /* Its caller does not wait, so a failure becomes the communicator's. */
    bool is_done;
    unsigned references;
    cc_nccl_failure_t failure;
};

/*
 * Allocates a zeroed struct of `bytes` whose first member is a job, or gives null. The job holds
 * references to its communicators.
 */
void *cc_nccl_job_new(const cc_nccl_job_type_t *type, size_t bytes, cc_nccl_comm_t *comm,
                      cc_nccl_comm_t *parent);

void cc_nccl_job_release(cc_nccl_job_t *job);

/* Queues the job on its communicator's worker. The caller keeps its reference. */
ncclResult_t cc_nccl_job_submit(cc_nccl_job_t *job);

/*
 * Waits for the job's result. It gives ncclInProgress if there is a deadline and that passes first.
 */
ncclResult_t cc_nccl_job_await(cc_nccl_job_t *job, const struct timespec *deadline);

/*
 * Makes exit() wait briefly for running jobs. Exit handlers run in reverse order, so call this
 * after CUDA has registered its own.
 */
void cc_nccl_await_jobs_at_exit(void);

/* How long a call that must return promptly waits for its job, which a stuck kernel may hold up. */
#define CC_NCCL_BRIEF_WAIT_MS 200

#endif
