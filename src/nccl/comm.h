/*
 * What stands behind an ncclComm_t. One lock guards all that changes in every communicator and job.
 * Nobody calls CUDA or waits for a peer while holding it, so an abort always gets it.
 */
#ifndef CC_NCCL_COMM_H
#define CC_NCCL_COMM_H

#include <ccomm/collectives.h>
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
    struct cc_nccl_one_sided *_Atomic one_sided;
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

#endif
