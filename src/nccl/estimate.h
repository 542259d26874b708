#ifndef CC_NCCL_ESTIMATE_H
#define CC_NCCL_ESTIMATE_H

#include "launch.h"

/* How long the slowest of a list of queues would take on nominal links. */
float cc_nccl_estimate_microseconds(const cc_nccl_queue_t *queues);

#endif
