/*
 * One end of a run of channels to a peer. A channel set is just that. A packet buffer or a pipe is
 * one with a store: memory that the peer writes to, and that lives as long as the channels do.
 */
#ifndef CC_CHANNELS_SET_H
#define CC_CHANNELS_SET_H

#include <ccomm/channel.h>

#include "channels/proxy.h"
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

extern const cc_set_type_t cc_channel_set_type;
extern const cc_set_type_t cc_packet_buffer_type;
extern const cc_set_type_t cc_pipe_set_type;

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

/* A cc_request_maker_t, for cc_set_arguments_t. The request is the start of a cc_set_t. */
ccomm_status_t cc_set_make(cc_comm_t *comm, const void *given, cc_request_t **request);

/* The body of each ccomm_setup_ function that opens a set. */
ccomm_status_t cc_set_post(const char *function, const void *setup, int peer,
                           const cc_set_arguments_t *arguments);

/* Like cc_handle_use(), for the getters of kernels' handles. */
ccomm_status_t cc_set_use_for_kernel(const char *function, const void *handle, cc_kind_t kind,
                                     int layout_version, const void *output, cc_set_t **set);

ccomm_status_t cc_set_check_index(const cc_set_t *set, int index);

/* The handle to the set's first channel. */
ccomm_channel_t cc_set_channel(const cc_set_t *set);

/* The body of each function that closes a set. */
ccomm_status_t cc_set_close(const char *function, const void *handle, cc_kind_t kind);

#endif
