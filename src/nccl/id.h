/* An ncclUniqueId holds a ccomm id, or else the address that NCCL_COMM_ID gives. */
#ifndef CC_NCCL_ID_H
#define CC_NCCL_ID_H

#include <ccomm/comm.h>

#include "errors.h"

/* Gives the address that an id holds, or null if it is a ccomm id. */
const char *address_in_id(const ccomm_id_t *id);

#endif
