/* What other files need of the operations: checks of their arguments, and their operators' end. */
#ifndef CC_NCCL_OPERATIONS_H
#define CC_NCCL_OPERATIONS_H

#include "comm.h"

ncclResult_t cc_nccl_read_type(ncclDataType_t given, ccomm_type_t *type);
ncclResult_t cc_nccl_check_peer(const cc_nccl_comm_t *comm, int peer);

/* Call it once the communicator is closed. */
void cc_nccl_free_operators(cc_nccl_comm_t *comm);

#endif
