/* A context's kernels, and the thread that advances its immediate operations. */
#ifndef CC_CHANNELS_HOST_ENGINE_H
#define CC_CHANNELS_HOST_ENGINE_H

#include "channels/host/launch.h"
#include "channels/host/operation.h"

/*
 * Loads the kernels, which can wait for those that run. Every set calls it before it opens: until
 * the first has, no kernel can be waiting on a channel, and later ones find the kernels loaded.
 */
ccomm_status_t cc_engine_prepare(cc_context_t *context);

/* Fails if the context's GPU cannot run the kernels. */
ccomm_status_t cc_engine_launcher(const cc_context_t *context, const cc_launcher_t **launcher);

/* Queues an operation with a copy of its pages, and closes it when it ends, or now on failure. */
ccomm_status_t cc_engine_submit(const cc_host_op_t *operation, uint64_t *number);

/* What has become of a channel's operation, or CCOMM_PENDING until its deadline at the latest. */
ccomm_status_t cc_engine_result(cc_set_t *set, int index, uint64_t number);

/* Frees the queues of a set whose handle nothing uses. */
void cc_engine_free_queues(cc_set_t *set);

#endif
