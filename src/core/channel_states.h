/*
 * The host's view of the state of a run of channels, such as those of one set. Each channel has two
 * structs, which <ccomm/device/impl/layout.h> defines:
 *
 *   - Its state lies in the device's memory. It holds the poison and the counts of signals sent
 *     and taken, which with the inbox make up the channel's semaphore.
 *   - Its host state lies in pinned memory, so the host reaches it with no call to the driver. It
 *     holds the timeout, the port's positions, and the stop words by which the host ends a wait.
 *
 * Opening and closing need the set-up lock. errors.h decides when channels must stop.
 */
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

/*
 * Names a channel. Kernels carry it as one opaque word, and copy it into a fault, so the host can
 * describe a failure even after the channel has been closed.
 */
typedef struct cc_identity {
    uint32_t number;
    uint16_t peer;
    uint8_t type; /* A cc_channel_type_t. */
    uint8_t link; /* A ccomm_link_t, which is CCOMM_LINK_AUTO unless this is a port. */
} cc_identity_t;

typedef struct cc_identity_text {
    char text[64];
} cc_identity_text_t;

/* Gives a name such as "port channel 7 (tcp)". */
cc_identity_text_t cc_identity_text(cc_identity_t identity);

/* It starts zeroed, and must not move. */
typedef struct cc_channel_states {
    cc_list_t node;
    cc_comm_t *comm;
    cc_identity_t identity; /* That of the first channel. The others count up from it. */
    uint32_t count;
    uint64_t start; /* The first value of every counter. */
    cc_arena_chunk_t device_chunk;
    cc_arena_chunk_t host_chunk;
    cc_fork_hook_t fork_hook;
    ccomm_impl_state_t *device;       /* An array, at the address that kernels use. */
    ccomm_impl_host_state_t *host;    /* An array, at the address that the CPU uses. */
    bool is_poisoned;                 /* The device's states say that the channels are closed. */
    atomic_uint_least64_t healthy_at; /* When the proxy last saw that no kernel had failed. */
    /* The communicator's lock guards the rest. */
    /* The user has closed this end, which is kept until the peer has closed too. */
    bool closed;
    bool peer_closed;
    char *loss; /* How a link lost the peer, or null. */
} cc_channel_states_t;

/* Numbers the channels, and starts all their counters at `start`. */
ccomm_status_t cc_states_open(cc_comm_t *comm, cc_identity_t identity, uint32_t count,
                              uint64_t start, cc_channel_states_t *states);

/* Frees the states, or quarantines them if they are poisoned. Ignores ones that never opened. */
void cc_states_close(cc_channel_states_t *states, cc_usage_t usage);

/*
 * Notes that the user has closed the channels. If they are idle it also poisons them, so that a
 * kernel with a stale handle gets an error.
 */
void cc_states_mark_closed(cc_channel_states_t *states, cc_usage_t usage);

/* Whether the peer has closed its end, after which it writes to this one no more. */
bool cc_states_peer_closed(cc_channel_states_t *states);

/*
 * Tells the peer that this end is closed. `peer_number` is the peer's number for the first channel.
 * With `may_write`, queued work may still write to the peer, which then ends its waits but keeps
 * its memory.
 */
void cc_states_announce_close(const cc_channel_states_t *states, uint32_t peer_number,
                              bool may_write);
/* The control thread calls this when such a notice arrives. */
void cc_states_note_closed(cc_comm_t *comm, int peer, uint32_t number, bool may_write);

/* Ends the waits for the peer with CCOMM_ERR_ABORTED. With `ports`, the proxy's work ends too. */
void cc_states_stop(cc_channel_states_t *states, bool ports);

/* Like cc_states_stop(), for all of a communicator's channels. The caller holds its lock. */
void cc_states_stop_all(cc_comm_t *comm, bool ports);

/* Gives the address by which kernels reach a word of the host states. */
uint64_t *cc_states_device_address(const cc_channel_states_t *states, const uint64_t *word);

/*
 * Notes the time, if no kernel has failed yet. The proxy calls it when it is idle. A kernel cannot
 * read the host's clock, so this is the only way to date a failure.
 */
void cc_states_note_health(cc_channel_states_t *states);

/* Gives a time before which no wait on the channel had failed. It needs the communicator's lock. */
uint64_t cc_states_healthy_at(const cc_comm_t *comm, cc_identity_t identity);

/*
 * Whether a port's handler has had a request from `*position` on, or with null one that is still
 * unfinished. It needs the communicator's lock.
 */
bool cc_states_awaited_handler(const cc_comm_t *comm, cc_identity_t identity,
                               const uint64_t *position);

/*
 * Says why a channel's peer is gone, or gives null if the peer has only closed its end. It needs
 * the communicator's lock.
 */
const char *cc_states_loss(const cc_comm_t *comm, cc_identity_t identity);

/* Stops one port. For CCOMM_ERR_PEER_LOST, it keeps this thread's error text as the reason. */
void cc_states_stop_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status);

/* Stops the channels to a peer that has left, and any that are opened to it later. */
void cc_states_note_departure(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason);

void cc_comm_free_departures(cc_comm_t *comm);

/* Reads only the host state, so it works while kernels run and calls no driver. */
ccomm_channel_info_t cc_states_inspect(const cc_channel_states_t *states, uint32_t index);

#endif
