/* NCCL's types and operators in the collectives' terms. */
#ifndef CC_NCCL_OPERATORS_H
#define CC_NCCL_OPERATORS_H

#include "launch.h"

ncclResult_t cc_nccl_read_type(ncclDataType_t given, ccomm_type_t *type);

/* Sets the operator and any scalar of a collective that has its type. */
ncclResult_t read_operator(cc_nccl_comm_t *comm, ncclRedOp_t op, cc_nccl_collective_t *collective);

/* For a closed communicator. */
void cc_nccl_free_operators(cc_nccl_comm_t *comm);

#endif
