#ifndef CC_CORE_CHANNEL_STATES_H
#define CC_CORE_CHANNEL_STATES_H

#include <ccomm/channel.h>

#include "base/fork.h"
#include "core/comm.h"

/* What error messages call a channel. */
typedef enum cc_channel_type {
    CC_TYPE_MEMORY,
    CC_TYPE_PORT,
    CC_TYPE_PACKETS,
    CC_TYPE_PIPE,
    CC_TYPE_BARRIER,
} cc_channel_type_t;

/* Fits the 64 bits that kernels carry for the host, so it outlives the channel in a fault. */
typedef struct cc_identity {
    uint32_t number;
    uint16_t peer;
    uint8_t type;
    uint8_t link;
} cc_identity_t;

typedef struct cc_identity_text {
    char text[64];
} cc_identity_text_t;

/* Such as "port channel 7 (tcp)". */
cc_identity_text_t cc_identity_text(cc_identity_t identity);

/* Starts zeroed. */
typedef struct cc_channel_states {
    cc_list_t node;
    cc_comm_t *comm;
    cc_identity_t identity; /* The first channel's. */
    uint32_t count;
    uint64_t start; /* Of its counters. */
    cc_arena_chunk_t device_chunk;
    cc_arena_chunk_t host_chunk;
    cc_fork_hook_t fork_hook;
    ccomm_impl_state_t *device;       /* Only kernels can reach these. */
    ccomm_impl_host_state_t *host;    /* At the CPU's address. */
    bool is_poisoned;                 /* Its states say that it is closed. */
    atomic_uint_least64_t healthy_at; /* When its proxy last saw that no kernel had failed. */
    /* Guarded by the communicator's lock. */
    bool closed; /* It is kept only until the peer has closed too. */
    bool peer_closed;
    char *loss; /* How a link lost the peer, or null. */
} cc_channel_states_t;

/* Numbers the channels, and starts all their counters at `start`. */
ccomm_status_t cc_states_open(cc_comm_t *comm, cc_identity_t identity, uint32_t count,
                              uint64_t start, cc_channel_states_t *states);

/* Ignores a watch that was never opened. `usage` is as for cc_arena_free(). */
void cc_states_close(cc_channel_states_t *states, cc_usage_t usage);

/* Its user has closed it. Unless kernels may still be queued, later calls on the channels fail. */
void cc_states_mark_closed(cc_channel_states_t *states, cc_usage_t usage);

/* Whether the peer has closed its end, after which it writes to this one no more. */
bool cc_states_peer_closed(cc_channel_states_t *states);

/*
 * Tells the peer that this end of its channels numbered `peer_number` is closed. If it `may_write`
 * all the same, the peer ends its waits but does not count it as closed.
 */
void cc_states_announce_close(const cc_channel_states_t *states, uint32_t peer_number,
                              bool may_write);
void cc_states_note_closed(cc_comm_t *comm, int peer, uint32_t number, bool may_write);

/* cc_states_stop_all() for one watch. */
void cc_states_stop(cc_channel_states_t *states, bool ports);

/* Ends waits for peers with CCOMM_ERR_ABORTED. With `ports`, the proxy's work ends too. */
void cc_states_stop_all(cc_comm_t *comm, bool ports);

/* The kernels' address of a word in the watch's monitors. */
uint64_t *cc_states_device_address(const cc_channel_states_t *states, const uint64_t *word);

/* For the proxy to call when it is idle. A kernel that fails does not know the host's time. */
void cc_states_note_health(cc_channel_states_t *states);

/* With the communicator's lock: a time before which no wait on the channel had failed. */
uint64_t cc_states_healthy_at(const cc_comm_t *comm, cc_identity_t identity);

/* With the communicator's lock: why a channel's peer is gone, or null if it only closed its end. */
const char *cc_states_loss(const cc_comm_t *comm, cc_identity_t identity);

void cc_states_stop_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status);

void cc_states_note_departure(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason);

void cc_comm_free_departures(cc_comm_t *comm);

ccomm_channel_info_t cc_states_inspect(const cc_channel_states_t *states, uint32_t index);

#endif
