/* The ends of a communicator. */
#ifndef CC_NCCL_CLOSE_H
#define CC_NCCL_CLOSE_H

#include "comm.h"

/* How long a call that must be prompt waits for a job, which may be behind a stuck kernel. */
#define CC_NCCL_BRIEF_WAIT_MS 200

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

/* Ends this rank's waits and tells the peers, but leaves it fit to be split or shrunk. */
void cc_nccl_revoke(cc_nccl_comm_t *comm);

/* Ends its handle and its waits. A job frees it, and this waits for that only briefly. */
ncclResult_t cc_nccl_abort(cc_nccl_comm_t *comm);

/* The same without waiting at all, which one of its own jobs cannot. */
void cc_nccl_abort_without_waiting(cc_nccl_comm_t *comm);

#endif
