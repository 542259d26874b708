/*
 * A batch's exchange with its peers. With each it trades an offer, and then a verdict on the
 * other's offer. Both are sent and read whatever has failed, so the next batch starts in step.
 * A request can ask for one more such exchange.
 *
 * Every function needs the set-up lock.
 */
#ifndef CC_CORE_BATCH_H
#define CC_CORE_BATCH_H

#include "core/setup.h"

typedef struct cc_batch {
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    uint32_t tag;
    const char *function; /* That which runs the batch, or null for a batch of the user's. */
    bool started;
    uint64_t deadline;
    cc_list_t partners;
    size_t unfinished; /* Partners, once it has started. */
    cc_failure_t failure;
} cc_batch_t;

/* Refuses more than a batch may carry to or from one peer. */
ccomm_status_t cc_check_payload_bytes(size_t bytes);

/* Takes over the request, also when it fails. */
ccomm_status_t cc_batch_add(cc_batch_t *batch, int peer, cc_request_t *request);

/* A batch that has already failed says nothing to its peers, so a corrected one can follow. */
void cc_batch_start(cc_batch_t *batch);

/* Advances all started batches. Returns when to call it again, if no message comes first. */
uint64_t cc_batches_advance(cc_comm_t *comm);

/* Fails the batch, and for good the peers that it still awaits. */
void cc_batch_abandon(cc_batch_t *batch);

/* Commits or discards the requests, by the batch's result, which it returns. */
ccomm_status_t cc_batch_conclude(cc_batch_t *batch);

#endif
