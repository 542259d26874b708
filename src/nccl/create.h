/* The part of a communicator's creation that resuming it repeats. */
#ifndef CC_NCCL_CREATE_H
#define CC_NCCL_CREATE_H

#include "comm.h"

/* Sets `coll`. It waits for all ranks, so only a job calls it. */
ncclResult_t cc_nccl_open_collectives(cc_nccl_comm_t *comm);

#endif
