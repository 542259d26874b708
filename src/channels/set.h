#ifndef CC_CHANNELS_SET_H
#define CC_CHANNELS_SET_H

#include <ccomm/channel.h>

#include "channels/port.h"
#include "core/handle.h"
#include "core/region.h"
#include "core/setup.h"

/* A piece of an arena that transfers can name. */
typedef struct cc_keyed_chunk {
    cc_arena_chunk_t chunk;
    cc_region_t region;
} cc_keyed_chunk_t;

/* What a set is for. */
typedef struct cc_set_type {
    cc_kind_t kind;
    const cc_request_ops_t *request_ops;
    const char *name;
} cc_set_type_t;

typedef struct cc_set_arguments {
    const cc_set_type_t *type;
    const ccomm_channel_config_t *config;
    size_t bytes; /* What the store must carry, as the user said it. */
    /* Checks `bytes`, and gives the store's size for each channel. Null if there is no store. */
    ccomm_status_t (*measure)(size_t bytes, int count, size_t *buffer_bytes);
    void *output;           /* Points to the user's handle. */
    bool count_is_required; /* So that a count of 0 is a mistake, and not the default. */
} cc_set_arguments_t;

typedef struct cc_set {
    cc_request_t request;
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    cc_set_arguments_t arguments;
    ccomm_channel_config_t config; /* With its defaults filled in. */
    size_t buffer_bytes;           /* For each channel. */
    uint32_t remote_owner;
    uint32_t peer_number;

    cc_channel_states_t states;
    cc_keyed_chunk_t inboxes;
    cc_region_t peer_inboxes;
    cc_keyed_chunk_t receive_buffer;
    cc_region_t peer_buffer;
    cc_keyed_chunk_t send_buffer; /* A port's copy of what goes to the peer's store. */
    cc_arena_chunk_t fifos;
    cc_port_set_t *ports;
    _Atomic cc_usage_t
        usage; /* What host-issued operations and its closed ports have left on it. */
    atomic_bool has_dropped_work; /* Closing it has ended transfers that had not finished. */

    struct cc_op_queue **queues; /* Of immediate operations, by channel. Made on first use. */
} cc_set_t;

static inline bool cc_set_is_port(const cc_set_t *set)
{
    return set->config.kind == CCOMM_CHANNEL_PORT;
}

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

ccomm_status_t cc_set_make_channels(cc_comm_t *comm, const ccomm_channel_config_t *config,
                                    ccomm_channel_set_t **output, cc_request_t **request);

#endif
