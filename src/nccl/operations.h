/* What other files need of NCCL's data types and reduction operators. */
#ifndef CC_NCCL_OPERATIONS_H
#define CC_NCCL_OPERATIONS_H

#include "comm.h"

ncclResult_t cc_nccl_read_type(ncclDataType_t given, ccomm_type_t *type);

/* Call it once the communicator is closed. */
void cc_nccl_free_operators(cc_nccl_comm_t *comm);

#endif
