/* A context's engine: the library's kernels, and the thread that advances immediate operations. */
#ifndef CC_CHANNELS_HOST_ENGINE_H
#define CC_CHANNELS_HOST_ENGINE_H

#include "channels/host/launch.h"
#include "channels/host/operation.h"

/*
 * Loads the kernels, which can wait for any kernel that is running. So every set calls this before
 * it opens: until the first set is open no kernel can be waiting on a channel, and later calls find
 * the kernels loaded. It also pins the memory that their launches need.
 */
ccomm_status_t cc_engine_prepare(cc_context_t *context);

/* Fails if the context's GPU cannot run the kernels. */
ccomm_status_t cc_engine_launcher(const cc_context_t *context, const cc_launcher_t **launcher);

/*
 * Queues an operation with a copy of its pages, and gives its number. The engine closes the
 * operation when it ends, or at once if this fails.
 */
ccomm_status_t cc_engine_submit(const cc_host_op_t *operation, uint64_t *number);

/*
 * On a GPU, waits briefly until an operation's kernels are queued, unless an earlier operation
 * holds it back. What the caller does in the driver next can then no longer block their launch.
 */
void cc_engine_await_start(cc_set_t *set, int index, uint64_t number);

/* Gives the result of a channel's operation, or CCOMM_PENDING until its deadline at the latest. */
ccomm_status_t cc_engine_result(cc_set_t *set, int index, uint64_t number);

/* Frees the queues of a set whose handle is no longer in use. */
void cc_engine_free_queues(cc_set_t *set);

#endif
