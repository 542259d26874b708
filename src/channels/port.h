/* One port, as the progress thread sees it. */
#ifndef CC_CHANNELS_PORT_H
#define CC_CHANNELS_PORT_H

#include "channels/proxy.h"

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

struct cc_port_set {
    cc_task_t task;
    cc_port_set_params_t params;
    cc_region_t *inboxes;
    cc_port_scratch_t *scratch;
    cc_trace_t *trace; /* Usually null. */
    uint8_t link_bits[CC_ROUTES];
    uint32_t count;
    cc_port_t ports[];
};

extern const cc_task_ops_t cc_proxy_task_ops;

#endif
