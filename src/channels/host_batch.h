/*
 * A host batch holds the requests of one immediate operation, which the host gives to a port's
 * proxy directly. The port's FIFO cannot take them, because its head lies in the GPU's memory,
 * where only a kernel could move it.
 *
 * The proxy posts a port's batches in order, each after the requests that were in the FIFO when it
 * first saw the batch. It never skips one, so nothing follows a batch that has been abandoned.
 */
#ifndef CC_CHANNELS_HOST_BATCH_H
#define CC_CHANNELS_HOST_BATCH_H

#include <ccomm/device/impl/layout.h>

#include <stdatomic.h>
#include <stdlib.h>

typedef enum cc_batch_state {
    CC_BATCH_PENDING,
    CC_BATCH_FINISHED, /* Its transfers have completed, and the proxy has let go of it. */
    CC_BATCH_ABANDONED,
} cc_batch_state_t;

typedef struct cc_host_batch {
    struct cc_host_batch *next;
    _Atomic cc_batch_state_t state;
    atomic_size_t taken; /* How many of its requests a link has accepted. */

    /* Only the proxy uses these three. */
    uint64_t after;       /* The position that the FIFO's tail must reach first. */
    uint64_t bytes_taken; /* How much of the next request a link has accepted. */
    uint64_t posted;      /* What the port's queues must complete, once all are accepted. */

    size_t count;
    ccomm_impl_request_t requests[]; /* Any number of transfers, or one signal. */
} cc_host_batch_t;

/* A port's batches. It starts zeroed. */
typedef struct cc_batch_queue {
    cc_host_batch_t *_Atomic submitted; /* Those that the proxy has not seen, the newest first. */

    /* The proxy owns the rest: a list from the oldest, and the first that is not wholly posted. */
    cc_host_batch_t *first;
    cc_host_batch_t *last;
    cc_host_batch_t *unposted;
} cc_batch_queue_t;

/* Any thread may call this. */
static inline void cc_batch_submit(cc_batch_queue_t *queue, cc_host_batch_t *batch)
{
    batch->next = atomic_load(&queue->submitted);
    while (!atomic_compare_exchange_weak(&queue->submitted, &batch->next, batch))
        continue;
}

/* The proxy and the submitter each call this once for a batch, and the second frees it. */
static inline void cc_batch_release(cc_host_batch_t *batch, cc_batch_state_t state)
{
    if (atomic_exchange(&batch->state, state) != CC_BATCH_PENDING)
        free(batch);
}

static inline bool cc_batch_queue_is_empty(const cc_batch_queue_t *queue)
{
    return !queue->first && !atomic_load_explicit(&queue->submitted, memory_order_relaxed);
}

/* Takes the submitted batches, and gives them with the oldest first. */
static inline cc_host_batch_t *cc_batch_queue_take(cc_batch_queue_t *queue)
{
    cc_host_batch_t *oldest = NULL;
    for (cc_host_batch_t *rest = atomic_exchange(&queue->submitted, NULL); rest;) {
        cc_host_batch_t *batch = rest;
        rest = batch->next;
        batch->next = oldest;
        oldest = batch;
    }
    return oldest;
}

#endif
