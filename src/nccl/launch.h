/* Hands operations to the collectives: one at once, or those that a group has queued. */
#ifndef CC_NCCL_LAUNCH_H
#define CC_NCCL_LAUNCH_H

#include "comm.h"

typedef struct cc_nccl_collective {
    ccomm_coll_call_t call;
    uint64_t scalar; /* A copy of one on the host, because its operator may be destroyed first. */
    cudaStream_t stream;
} cc_nccl_collective_t;

/* A group's operations on one communicator, to which it holds a reference. */
typedef struct task_list {
    struct task_list *next;
    cc_nccl_comm_t *comm;
    cc_nccl_collective_t *collectives;
    ccomm_coll_transfer_t *transfers;
    cudaStream_t *streams; /* The transfers', once each. */
    size_t collective_count;
    size_t transfer_count;
    size_t stream_count;
    size_t launched; /* Of the collectives. */
    bool has_started_transfers;
    bool must_join_transfers;
} task_list_t;

/* These need a communicator that the caller has entered. */
void cc_nccl_note_capture(cc_nccl_comm_t *comm, cudaStream_t stream);
ncclResult_t cc_nccl_launch_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective);

/* Gives what cc_nccl_launch_collective() would refuse it with. */
ncclResult_t cc_nccl_check_collective(cc_nccl_comm_t *comm, cc_nccl_collective_t *collective);

/* Launches a list of queues. If any communicator is not ready, it launches nothing. */
ncclResult_t launch_task_lists(task_list_t *task_lists);

/* Tells the peers of all that a failed group has left unlaunched, so that they do not wait for it.
 */
void skip_task_lists(const task_list_t *task_lists);

#endif
