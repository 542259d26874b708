/* A thread's group, which defers calls until its outermost end. A lone call is a group of one. */
#ifndef CC_NCCL_GROUP_H
#define CC_NCCL_GROUP_H

#include "job.h"
#include "launch.h"

bool cc_nccl_is_in_group(void);

/*
 * Ends an exported function that adds to the group, and reports its result. Within a group, an
 * error fails the whole of it. Outside one, this carries out what the function added.
 */
ncclResult_t cc_nccl_end_call(const char *function, ncclResult_t result);

ncclResult_t cc_nccl_defer_collective(cc_nccl_comm_t *comm, const cc_nccl_collective_t *collective);
ncclResult_t cc_nccl_defer_transfer(cc_nccl_comm_t *comm, ccomm_coll_transfer_t transfer,
                                    cudaStream_t stream);

/* Takes over the caller's reference. */
void cc_nccl_defer_job(cc_nccl_job_t *job);

/* The same for a put or a signal, which must not be held up by the group's waits for signals. */
void cc_nccl_defer_before_waits(cc_nccl_job_t *job);

#endif
