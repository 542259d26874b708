/* Registered buffers, windows, and ncclMemAlloc(). */
#ifndef CC_NCCL_BUFFERS_H
#define CC_NCCL_BUFFERS_H

#include "comm.h"

/* Call it once the communicator is closed and its collectives are destroyed. */
void cc_nccl_free_buffers(cc_nccl_comm_t *comm);

#endif
