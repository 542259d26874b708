/*
 * NCCL's one-sided calls, and pointers into its windows. Each window is a ccomm mesh. All meshes of
 * a communicator share one set of channels, so a signal is ordered after the earlier puts to every
 * window.
 */
#ifndef CC_NCCL_ONE_SIDED_H
#define CC_NCCL_ONE_SIDED_H

#include "comm.h"

/* These three wait for peers or for the GPU, so only a job calls them. */

/* Lets the peers reach a new window. All ranks call it together. */
ncclResult_t cc_nccl_export_window(cc_nccl_comm_t *comm, ncclWindow_t handle,
                                   ccomm_memory_t *memory);

/* Waits for this rank's queued puts, and forgets the window, if it was exported. */
void cc_nccl_unexport_window(cc_nccl_comm_t *comm, const ccomm_memory_t *memory);

/* Waits for all queued one-sided calls, except a graph's. */
void cc_nccl_await_one_sided(cc_nccl_comm_t *comm);

#endif
