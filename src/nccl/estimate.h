#ifndef CC_NCCL_ESTIMATE_H
#define CC_NCCL_ESTIMATE_H

#include "launch.h"

/* How long the slowest of a list of queues would take on nominal links. */
float estimate_microseconds(const task_list_t *task_lists);

#endif
