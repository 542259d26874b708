/* The ends of a communicator. */
#ifndef CC_NCCL_CLOSE_H
#define CC_NCCL_CLOSE_H

#include "comm.h"

/* How long a call that must be prompt waits for a job, which may be behind a stuck kernel. */
#define CC_NCCL_PATIENCE_MS 200

/*
 * Records a new failure, if there is one, and this rank then soon ends all waits for it. As with
 * NCCL, a rank that has gone is no failure until a call needs it.
 */
void cc_nccl_notice_failure(cc_nccl_comm_t *comm);

/* Ends this rank's waits and tells the peers, but leaves it fit to be split or shrunk. */
void cc_nccl_revoke(cc_nccl_comm_t *comm);

/* Ends its handle and its waits. A job frees it, and this waits for that only briefly. */
ncclResult_t cc_nccl_abort(cc_nccl_comm_t *comm);

/* The same without waiting at all, which one of its own jobs cannot. */
void cc_nccl_abandon(cc_nccl_comm_t *comm);

#endif
