/* The ways of ending a communicator that its creation needs too. */
#ifndef CC_NCCL_DESTROY_H
#define CC_NCCL_DESTROY_H

#include "comm.h"

/* Ends this rank's waits and tells the peers. The communicator can still be split or shrunk. */
void cc_nccl_revoke(cc_nccl_comm_t *comm);

/*
 * Closes the handle and ends the communicator's waits. A job frees it, for which this waits
 * briefly.
 */
ncclResult_t cc_nccl_abort(cc_nccl_comm_t *comm);

/* The same for one of the communicator's own jobs, which cannot wait for a later job. */
void cc_nccl_abort_without_waiting(cc_nccl_comm_t *comm);

#endif
