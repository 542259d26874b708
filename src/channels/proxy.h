#ifndef CC_CHANNELS_PROXY_H
#define CC_CHANNELS_PROXY_H

#include <ccomm/device/impl/layout.h>

#include "core/channel_states.h"
#include "core/connection.h"

static inline size_t cc_fifo_bytes(uint32_t depth)
{
    return depth * sizeof(ccomm_impl_request_t);
}

/* Turns zeroed memory into an empty ring whose first request will have the position `start`. */
static inline void cc_fifo_init(uint64_t *fifo, uint32_t depth, uint64_t start)
{
    for (uint64_t position = start; position != start + depth; position++)
        for (size_t word = 0; word < CCOMM_IMPL_REQUEST_WORDS; word++)
            if (!CCOMM_IMPL_LAP(position, depth))
                fifo[(position & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS + word] =
                    CCOMM_IMPL_LAP_BIT;
}

/* Returns false unless every word of the request at `position` has arrived. */
static inline bool cc_fifo_read(const uint64_t *fifo, uint32_t depth, uint64_t position,
                                ccomm_impl_request_t *request)
{
    const uint64_t *slot = fifo + (position & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS;
    uint64_t lap = CCOMM_IMPL_LAP(position, depth);
    /* Acquire: pairs with the producer's release, which covers the data that the request names. */
    request->keys = __atomic_load_n(&slot[3], __ATOMIC_ACQUIRE) ^ lap;
    if (request->keys & CCOMM_IMPL_LAP_BIT) {
        /* The look for a second request would otherwise miss the cache, and delay the first. */
        __builtin_prefetch(fifo + ((position + 1) & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS);
        return false;
    }
    request->local = __atomic_load_n(&slot[2], __ATOMIC_ACQUIRE) ^ lap;
    request->remote = __atomic_load_n(&slot[1], __ATOMIC_ACQUIRE) ^ lap;
    request->command = __atomic_load_n(&slot[0], __ATOMIC_ACQUIRE) ^ lap;
    return !((request->local | request->remote | request->command) & CCOMM_IMPL_LAP_BIT);
}

/* All that these point to outlives the proxy. */
typedef struct cc_port_set_params {
    cc_connection_t *connection;
    cc_channel_states_t *states;
    uint64_t *fifos; /* Zeroed, one after another. */
    uint32_t ring_depth;
    bool own_queues;
    uint64_t start;
} cc_port_set_params_t;

/* The requests before `position` are finished once the queues have completed `posted`. */
typedef struct cc_pending_flush {
    uint64_t position;
    uint64_t posted;
} cc_pending_flush_t;

typedef struct cc_port {
    const uint64_t *fifo;
    uint64_t tail;
    uint64_t backoff_until; /* Or 0. */
    bool in_flight;         /* Something posted is not known to have completed. */
    bool stopped;
    bool traced_in_flight; /* In the trace. */
    uint8_t route;
    uint32_t window;      /* How many transfers to decode at once. */
    uint64_t bytes_taken; /* Of the request at the tail. */
    uint64_t signals;
    uint64_t copy_run; /* Plain copies since the last request that anyone could be waiting for. */
    ccomm_impl_host_state_t *host_state;
    cc_link_queue_t *queues[CC_ROUTES]; /* Only the one at `route` has unfinished work. */
    uint32_t track;                     /* In the trace. */
    int flush_count;
    cc_pending_flush_t flushes[2]; /* The oldest and the newest. */
    uint64_t touched;              /* A bit for the keys that unfinished transfers name. */
    uint64_t epoch;
    uint64_t epoch_posted;
} cc_port_t;

/* The request that a transfer came from. */
typedef struct cc_origin {
    uint32_t request; /* From the tail. */
    bool is_signal;
} cc_origin_t;

/* Transfers on their way from a ring to a link. One serves all ports of a context in turn. */
typedef struct cc_port_scratch {
    cc_transfer_t transfers[CC_MAX_POSTED];
    cc_origin_t origins[CC_MAX_POSTED];
} cc_port_scratch_t;

typedef struct cc_port_set {
    cc_task_t task;
    cc_port_set_params_t params;
    cc_region_t *inboxes;
    cc_port_scratch_t *scratch;
    cc_trace_t *trace; /* Usually null. */
    uint8_t link_bits[CC_ROUTES];
    uint32_t count;
    cc_port_t ports[];
} cc_port_set_t;

extern const cc_task_ops_t cc_proxy_task_ops;

#endif
