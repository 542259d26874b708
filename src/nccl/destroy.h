/* The ways of ending a communicator that its creation needs too. */
#ifndef CC_NCCL_DESTROY_H
#define CC_NCCL_DESTROY_H

#include "comm.h"

/* Ends this rank's waits and tells the peers, but leaves it fit to be split or shrunk. */
void cc_nccl_revoke(cc_nccl_comm_t *comm);

/* Ends its handle and its waits. A job frees it, and this waits for that only briefly. */
ncclResult_t cc_nccl_abort(cc_nccl_comm_t *comm);

/* The same without waiting at all, which one of its own jobs cannot. */
void cc_nccl_abort_without_waiting(cc_nccl_comm_t *comm);

#endif
