/*
 * What the proxy knows of each port. proxy.c serves ports, and port.c opens and closes them.
 *
 * A port's ring of requests is its FIFO: kernels push requests at the head, and the proxy takes
 * them from the tail. Each word of a request carries the lap of the ring, so it proves its own
 * arrival, and the proxy never has to clear a slot. <ccomm/device/impl/layout.h> has the format.
 */
#ifndef CC_CHANNELS_PROXY_H
#define CC_CHANNELS_PROXY_H

#include <ccomm/device/impl/layout.h>

#include "channels/handler_queue.h"
#include "channels/host_batch.h"
#include "core/channel_states.h"
#include "core/connection.h"

static inline size_t cc_fifo_bytes(uint32_t depth)
{
    return depth * sizeof(ccomm_impl_request_t);
}

/* Turns zeroed memory into an empty FIFO whose first request will have the position `start`. */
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
        /*
         * Without this, reading the slot after a lone request would miss the cache, and delay that
         * request.
         */
        __builtin_prefetch(fifo + ((position + 1) & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS);
        return false;
    }
    request->local = __atomic_load_n(&slot[2], __ATOMIC_ACQUIRE) ^ lap;
    request->remote = __atomic_load_n(&slot[1], __ATOMIC_ACQUIRE) ^ lap;
    request->command = __atomic_load_n(&slot[0], __ATOMIC_ACQUIRE) ^ lap;
    return !((request->local | request->remote | request->command) & CCOMM_IMPL_LAP_BIT);
}

/* Changes the command and the value of a request that the tail has not passed. */
static inline void cc_fifo_rewrite(const uint64_t *fifo, uint32_t depth, uint64_t position,
                                   const ccomm_impl_request_t *request)
{
    uint64_t *slot = (uint64_t *)fifo + (position & (depth - 1)) * CCOMM_IMPL_REQUEST_WORDS;
    uint64_t lap = CCOMM_IMPL_LAP(position, depth);
    __atomic_store_n(&slot[0], request->command | lap, __ATOMIC_RELAXED);
    __atomic_store_n(&slot[2], request->local | lap, __ATOMIC_RELAXED);
}

/* Gives the position after the last request that has arrived, even if it lies behind a gap. */
static inline uint64_t cc_fifo_end(const uint64_t *fifo, uint32_t depth, uint64_t tail)
{
    uint64_t end = tail + depth;
    for (ccomm_impl_request_t last; end != tail && !cc_fifo_read(fifo, depth, end - 1, &last);)
        end--;
    return end;
}

/* Everything that these point to outlives the set of ports. */
typedef struct cc_port_set_params {
    cc_connection_t *connection;
    cc_channel_states_t *states;
    uint64_t *fifos; /* Zeroed memory for the FIFOs, one after another. */
    uint32_t ring_depth;
    bool own_queues;
    uint64_t start; /* The first value of every position and count. */
} cc_port_set_params_t;

/*
 * A flush that has been taken but not answered. The requests before `position` have finished once
 * the port's queues have completed `posted`.
 */
typedef struct cc_pending_flush {
    uint64_t position;
    uint64_t posted;
} cc_pending_flush_t;

/* What the proxy keeps for a port that has a handler. */
typedef struct cc_handover {
    cc_handler_queue_t *queue;
    bool is_active; /* The handler has a request, and the port is serving the handler's FIFO. */
    /* The FIFO that the port is not serving. */
    const uint64_t *other_fifo;
    uint64_t other_tail;
    uint32_t track; /* The handler's track in the trace. */
    uint64_t since; /* When it got its request, if the context is traced. */
} cc_handover_t;

typedef struct cc_port {
    const uint64_t *fifo;
    /* The position of the first request that no link has accepted. */
    uint64_t tail;
    uint64_t backoff_until; /* The FIFO is not read before this time. Usually 0. */
    bool in_flight;         /* Something posted is not known to have completed. */
    bool stopped;
    bool traced_in_flight; /* The trace has an open "in flight" span. */
    uint8_t route;         /* The route of the last transfer. */
    uint32_t window;       /* How many transfers to decode at once. */
    uint64_t bytes_taken;  /* How much of the tail's request a link has accepted. */
    /* The count that the last signal stored in the peer's inbox. */
    uint64_t signals;
    cc_batch_queue_t batches;
    /* Puts and gets since the last request that anyone could await. */
    uint64_t copy_run;
    ccomm_impl_host_state_t *host_state;
    /* Where the producers of `fifo` learn how far it has been taken, and has finished. */
    uint64_t *published_tail;
    uint64_t *published_completed;
    /* Only the one at `route` has unfinished work. */
    cc_link_queue_t *queues[CC_ROUTES];
    uint32_t track; /* The port's track in the trace. */
    int flush_count;
    cc_pending_flush_t flushes[2]; /* The oldest and the newest pending flush. */
    /* A bit, modulo 64, for each key that unfinished transfers name. */
    uint64_t key_mask;
    uint64_t revocation;        /* The last revocation that had to wait for this port. */
    uint64_t revocation_posted; /* What the queues had posted when that began. */
    uint64_t direct_signals;    /* Those of the host state's that `signals` includes. */
    cc_handover_t *handover;    /* Null unless the port has a handler's thread. */
} cc_port_t;

static inline bool cc_port_is_handed_over(const cc_port_t *port)
{
    return port->handover && port->handover->is_active;
}

/*
 * Turns a port from the kernels' FIFO to its handler's, or back. Both use the same queues and count
 * of signals, which keeps their transfers in order. It forgets the flushes of the FIFO that it
 * leaves.
 */
static inline void cc_port_switch_fifo(cc_port_t *port)
{
    cc_handover_t *handover = port->handover;
    const uint64_t *fifo = port->fifo;
    uint64_t tail = port->tail;
    port->fifo = handover->other_fifo;
    port->tail = handover->other_tail;
    handover->other_fifo = fifo;
    handover->other_tail = tail;
    handover->is_active = !handover->is_active;
    port->published_tail = handover->is_active ? &handover->queue->tail : &port->host_state->tail;
    port->published_completed =
        handover->is_active ? &handover->queue->completed : &port->host_state->completed;
    port->flush_count = 0;
    port->copy_run = 0;
}

/* The request that a transfer came from. */
typedef struct cc_origin {
    uint32_t request; /* Its distance from the tail. */
    bool is_signal;
} cc_origin_t;

/* Holds transfers on their way from a FIFO to a link. All ports of a context use one in turn. */
typedef struct cc_port_scratch {
    cc_transfer_t transfers[CC_MAX_POSTED];
    cc_origin_t origins[CC_MAX_POSTED];
} cc_port_scratch_t;

/* The ports of one set, which all lead to one peer, and are one task of the progress thread. */
typedef struct cc_port_set {
    cc_task_t task;
    cc_port_set_params_t params;
    cc_region_t *inboxes; /* The peer's inboxes, or null until the set has started. */
    cc_port_scratch_t *scratch;
    cc_trace_t *trace;            /* Null unless the context is traced. */
    uint8_t link_bits[CC_ROUTES]; /* The cc_link_bit() of each route. */
    bool is_undrained;            /* Its handlers were detached before it had drained. */
    /* Until this is set, the proxy need not read a cache line that waiting kernels write. */
    atomic_bool has_direct_signals;
    uint32_t count;
    cc_port_t ports[];
} cc_port_set_t;

extern const cc_task_ops_t cc_proxy_task_ops;

#endif
