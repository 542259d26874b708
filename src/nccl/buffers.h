/* A communicator's registered buffers and windows. */
#ifndef CC_NCCL_BUFFERS_H
#define CC_NCCL_BUFFERS_H

#include "comm.h"

/* For a closed communicator, whose collectives are destroyed. */
void cc_nccl_free_buffers(cc_nccl_comm_t *comm);

/* Takes the windows in memory that is about to be freed out of use. Their handles stay valid. */
void close_windows_in(const void *address, size_t bytes);

#endif
