/* What a communicator can do. Clients ask this before they use NCCL's optional features. */
#ifndef CC_NCCL_PROPERTIES_H
#define CC_NCCL_PROPERTIES_H

#include "comm.h"

/*
 * NCCL divides the ranks into equal runs that can load and store each other's memory, and calls
 * each an LSA team. This gives their length, for a communicator that has formed.
 */
int cc_nccl_lsa_size(const cc_nccl_comm_t *comm);

#endif
