/* One host-issued operation: the checks of its arguments, and the choice of how it runs. */
#ifndef CC_CHANNELS_HOST_OPERATION_H
#define CC_CHANNELS_HOST_OPERATION_H

#include "channels/host/job.h"
#include "channels/set.h"
#include "core/memory.h"

/* The arguments of a ccomm_host_ or ccomm_stream_ call. */
typedef struct cc_call {
    const char *function;
    cc_opcode_t opcode;
    ccomm_channel_set_t *set;
    int index;
    ccomm_memory_t *remote;
    ccomm_memory_t *local;
    const ccomm_page_t *pages;
    size_t count;
    uint64_t offset;
    uint64_t value;
    bool is_immediate;
} cc_call_t;

/*
 * An operation uses the handles of its set and regions until it is closed, so closing any of those
 * waits for it.
 */
typedef struct cc_host_op {
    cc_call_t call;
    cc_set_t *set;
    cc_memory_t *remote;
    cc_memory_t *local;
} cc_host_op_t;

/* Checks every argument and every page. */
ccomm_status_t cc_host_op_open(const cc_call_t *call, cc_host_op_t *operation);
void cc_host_op_close(const cc_host_op_t *operation);

/* Whether another thread is closing its set or one of its regions. */
bool cc_host_op_blocks_close(const cc_host_op_t *operation);

/* Adds to the usage of its set and regions, for kernels that may run after it is closed. */
void cc_host_op_add_usage(const cc_host_op_t *operation, cc_usage_t usage);

/* Whether it is a put or a get that a kernel does with its own loads and stores. */
bool cc_host_op_is_mapped_copy(const cc_host_op_t *operation);

/*
 * Whether it is a put, a get or a value that a kernel does itself although the channel is a port.
 * That port must be idle first, to keep the order.
 */
bool cc_host_op_bypasses_port(const cc_host_op_t *operation);

/* Whether its immediate form goes to the proxy as a host batch, and needs no kernel. */
bool cc_host_op_is_batched(const cc_host_op_t *operation);

/* Gives the requests of such an operation, or null if memory ran out. */
cc_host_batch_t *cc_host_op_make_batch(const cc_host_op_t *operation);

/* Fills in everything of a job but its pages. */
void cc_host_op_job(const cc_host_op_t *operation, cc_job_t *job);

/* Describes the failure of an operation on the channel, with what the communicator knows of it. */
ccomm_status_t cc_fail_on_channel(cc_set_t *set, int index, ccomm_status_t status);

#endif
