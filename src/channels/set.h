/*
 * A set is one end of a run of channels to one peer. A channel set is nothing more. A packet buffer
 * or a pipe is a set with a receive buffer, which the peer writes to, and which lives as long as
 * the channels do. set_lifecycle.c opens and closes all three.
 *
 * Each channel's signals form a counting semaphore. The sender keeps the number that it has sent in
 * its own state, and stores each new count in the receiver's inbox. The receiver waits until its
 * inbox has passed the number that it has taken.
 */
#ifndef CC_CHANNELS_SET_H
#define CC_CHANNELS_SET_H

#include <ccomm/channel.h>

#include "base/handle.h"
#include "channels/port.h"
#include "core/region.h"
#include "core/setup.h"

/* A chunk of an arena that has a key, so that transfers can name it. */
typedef struct cc_keyed_chunk {
    cc_arena_chunk_t chunk;
    cc_region_t region;
} cc_keyed_chunk_t;

/* Tells a channel set, a packet buffer and a pipe apart. */
typedef struct cc_set_type {
    cc_kind_t kind;
    const cc_request_ops_t *request_ops;
    const char *name;
} cc_set_type_t;

typedef struct cc_set_arguments {
    const cc_set_type_t *type;
    const ccomm_channel_config_t *config;
    size_t bytes; /* The capacity that the user asked for. */
    /* Checks `bytes`, and gives each channel's `buffer_bytes`. Null for a plain channel set. */
    ccomm_status_t (*measure)(size_t bytes, int count, size_t *buffer_bytes);
    void *output;           /* Points to the user's handle. */
    bool count_is_required; /* A count of 0 is a mistake, and does not mean the default. */
} cc_set_arguments_t;

typedef struct cc_set {
    cc_request_t request;
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    cc_set_arguments_t arguments;
    ccomm_channel_config_t config; /* With its defaults filled in. */
    size_t buffer_bytes;           /* The size of each channel's receive buffer, or 0. */
    uint32_t remote_owner;         /* The number that refs to the peer's memory carry. */
    uint32_t peer_number;          /* The peer's number for the first channel. */

    cc_channel_states_t states;
    /* The counts of the signals that have arrived, and the mailboxes. */
    cc_keyed_chunk_t inboxes;
    cc_region_t peer_inboxes;
    cc_keyed_chunk_t receive_buffer;
    cc_region_t peer_buffer;      /* The peer's receive buffer. */
    cc_keyed_chunk_t send_buffer; /* Where kernels stage what a port copies to `peer_buffer`. */
    cc_arena_chunk_t fifos;
    cc_port_set_t *ports; /* Null for memory channels, and once closed. */
    /* The work that host-issued operations and closed ports have left pending. */
    _Atomic cc_usage_t usage;
    atomic_bool has_dropped_work; /* Closing has ended a host operation that had not finished. */

    struct cc_op_queue **queues; /* Each channel's immediate operations, made on first use. */

    pthread_mutex_t handlers_lock; /* Guards `handlers`. It is taken before a pause of the proxy. */
    struct cc_handler **handlers;  /* Each port's, or null. The array is made on first use too. */
} cc_set_t;

static inline bool cc_set_is_port(const cc_set_t *set)
{
    return set->config.kind == CCOMM_CHANNEL_PORT;
}

/* Gives the kernels' handle to the set's first channel. */
static inline ccomm_channel_t cc_set_channel(const cc_set_t *set)
{
    return (ccomm_channel_t){
        .state = set->states.device,
        .inbox = (void *)set->inboxes.chunk.address,
        .outbox = (void *)(cc_set_is_port(set) ? set->fifos.address : set->peer_inboxes.address),
        .local_owner = set->comm->context->owner,
        .remote_owner = set->remote_owner,
        .peer = set->states.identity.peer,
        .count = (uint32_t)set->config.count,
        .kind = set->config.kind,
        .ring_depth = cc_set_is_port(set) ? (uint32_t)set->config.ring_depth : 0,
    };
}

static inline ccomm_status_t cc_set_check_index(const cc_set_t *set, int index)
{
    if (index < 0 || index >= set->config.count)
        return cc_fail(CCOMM_ERR_RANGE, "index %d is out of range: the set has channels 0 to %d",
                       index, set->config.count - 1);
    return CCOMM_OK;
}

/* Makes the request for a channel set, for a mesh to embed. The request starts a cc_set_t. */
ccomm_status_t cc_set_make_channels(cc_comm_t *comm, const ccomm_channel_config_t *config,
                                    ccomm_channel_set_t **output, cc_request_t **request);

#endif
