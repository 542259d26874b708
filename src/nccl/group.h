/*
 * Groups, and the launching of operations.
 *
 * Between ncclGroupStart() and the outermost ncclGroupEnd(), a thread's calls are only recorded:
 * collectives, sends and receives in one task list for each communicator, and everything else as
 * jobs. The end launches the tasks, and then runs the jobs. A call outside any group is treated as
 * a group of one.
 */
#ifndef CC_NCCL_GROUP_H
#define CC_NCCL_GROUP_H

#include "comm.h"

typedef struct cc_nccl_collective {
    ccomm_coll_call_t call;
    /* A copy of a host scalar, because its operator may be destroyed before the launch. */
    uint64_t scalar;
    cudaStream_t stream;
} cc_nccl_collective_t;

bool cc_nccl_is_in_group(void);

/*
 * Every exported function that can be part of a group returns through this, which reports its
 * result. Within a group, an error fails the whole group. Outside one, this runs what the function
 * recorded.
 */
ncclResult_t cc_nccl_end_call(const char *function, ncclResult_t result);

ncclResult_t cc_nccl_defer_collective(cc_nccl_comm_t *comm, const cc_nccl_collective_t *collective);
ncclResult_t cc_nccl_defer_transfer(cc_nccl_comm_t *comm, ccomm_coll_transfer_t transfer,
                                    cudaStream_t stream);

/* Adds a job to the thread's group, which takes over the caller's reference. */
void cc_nccl_defer_job(cc_nccl_job_t *job);

/* The same for a put or a signal, which must not be held up by the group's waits for signals. */
void cc_nccl_defer_before_waits(cc_nccl_job_t *job);

/* Adds a job that has no arguments but its communicator. With no type, it only checks the handle.
 */
ncclResult_t cc_nccl_defer_call(const cc_nccl_job_type_t *type, ncclComm_t handle,
                                bool always_blocks);

/* These three need a communicator that the caller has entered. */
void cc_nccl_note_capture(cc_nccl_comm_t *comm, cudaStream_t stream);
ncclResult_t cc_nccl_launch_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective);

/* Checks a collective as cc_nccl_launch_collective() would, without launching it. */
ncclResult_t cc_nccl_check_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective);

#endif
