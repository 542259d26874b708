/*
 * NCCL's one-sided calls and its windows' pointers, over one ccomm mesh for each window. The meshes
 * share their channels, so a signal follows the puts to every window.
 */
#ifndef CC_NCCL_ONE_SIDED_H
#define CC_NCCL_ONE_SIDED_H

#include "comm.h"

/* These three wait for peers or for the GPU, so only a job calls them. */

/* Lets the peers reach a new window. All ranks call it together. */
ncclResult_t cc_nccl_export_window(cc_nccl_comm_t *comm, ncclWindow_t handle,
                                   ccomm_memory_t *memory);

/* Waits for this rank's queued puts, and forgets the window, if it was exposed. */
void cc_nccl_unexport_window(cc_nccl_comm_t *comm, const ccomm_memory_t *memory);

/* Waits for all queued one-sided calls, except a graph's. */
void cc_nccl_await_one_sided(cc_nccl_comm_t *comm);

/* For a communicator that has no more references. Its core has closed the meshes. */
void cc_nccl_free_one_sided(cc_nccl_comm_t *comm);

#endif
