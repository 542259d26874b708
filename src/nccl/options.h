/* What a communicator takes from an ncclConfig_t and from the environment. */
#ifndef CC_NCCL_OPTIONS_H
#define CC_NCCL_OPTIONS_H

#include "comm.h"

/* Comes before anything that opens a descriptor or reads ccomm's settings. */
ncclResult_t cc_nccl_prepare_process(void);

/* With no config, a child has its parent's options, and any other communicator the defaults. */
ncclResult_t read_options(const ncclConfig_t *config, const cc_nccl_comm_t *parent,
                          cc_nccl_options_t *options);

/* For a ccomm config: as in NCCL there is no deadline, unless this variable sets one. */
uint64_t timeout_from(const char *variable);

#endif
