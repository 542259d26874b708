/*
 * How the ranks of one communicator meet and exchange host messages. A control thread does all the
 * socket work, and never calls a GPU driver. Every function may be called from any thread.
 */
#ifndef CC_BOOTSTRAP_H
#define CC_BOOTSTRAP_H

#include <ccomm/comm.h>

#include "base/address.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/wire.h"

typedef struct cc_bootstrap cc_bootstrap_t;

enum {
    CC_PEER_INFO_BYTES = 64,
};

/* Tags in different spaces never match. */
typedef enum cc_space {
    CC_SPACE_USER,
    CC_SPACE_COLLECTIVE, /* The bootstrap's own. */
    CC_SPACE_CONNECTION,
    CC_SPACE_SETUP,
    CC_SPACE_OWN_SETUP, /* Batches that the library runs for a call of the user's. */
    CC_SPACE_NOTICE,    /* Given to on_notice() instead of being queued. */
    CC_SPACE_ACK,       /* The control threads' own: see switchboard.c. */
    CC_SPACE_COUNT,
} cc_space_t;

typedef enum cc_departure {
    CC_PEER_CLOSED,  /* It destroyed its communicator. */
    CC_PEER_ABORTED, /* It aborted, or gave up on this rank. */
    CC_PEER_DIED,    /* Its socket broke without a goodbye. */
} cc_departure_t;

/* The control thread calls these with no bootstrap lock held, and none after close returns. */
typedef struct cc_bootstrap_callbacks {
    void *data;
    /* Once for a peer, after every message that it sent was delivered. `reason` is a sentence. */
    void (*on_departure)(void *data, int peer, cc_departure_t how, const char *reason);
    void (*on_notice)(void *data, int peer, uint32_t tag, cc_reader_t body);
    /* For a child, before cc_bootstrap_test() succeeds. Without a colour, -1 and 0. */
    void (*on_formed)(void *data, int rank, int size);
} cc_bootstrap_callbacks_t;

/* A split or a shrink, with checked arguments. */
typedef struct cc_split_params {
    cc_bootstrap_t *parent; /* Its ranks have met. */
    bool is_split;
    int color;
    int key;
    const int *excluded;
    int excluded_count;
} cc_split_params_t;

typedef struct cc_bootstrap_params {
    /* As the user gave it, but with setup_timeout_ns and ranks_per_node resolved. */
    const ccomm_comm_config_t *config;
    const cc_settings_t *settings; /* This and the logger outlive the bootstrap. */
    const cc_logger_t *logger;
    cc_bootstrap_callbacks_t callbacks;
    unsigned char
        peer_info[CC_PEER_INFO_BYTES]; /* What every rank learns about this one as they meet. */
} cc_bootstrap_params_t;

/* Checks the config and starts to meet the other ranks. Only the user's all-gather can block it. */
ccomm_status_t cc_bootstrap_start(const cc_bootstrap_params_t *params, cc_bootstrap_t **bootstrap);

/*
 * Starts to form a child through its parent, which may be closed at any time afterwards. Of the
 * config, only setup_timeout_ns counts.
 */
ccomm_status_t cc_bootstrap_split(const cc_bootstrap_params_t *params,
                                  const cc_split_params_t *split, cc_bootstrap_t **bootstrap);

/* CCOMM_PENDING until the ranks have met, and then always the same result. */
ccomm_status_t cc_bootstrap_test(cc_bootstrap_t *bootstrap);

/* These two are known from the start, except in a child; the rest once the ranks have met. */
int cc_bootstrap_rank(const cc_bootstrap_t *bootstrap);
int cc_bootstrap_size(const cc_bootstrap_t *bootstrap);
const unsigned char *cc_bootstrap_peer_info(const cc_bootstrap_t *bootstrap, int rank);

/* One ccomm_loss_t, or 0. */
unsigned cc_bootstrap_loss(const cc_bootstrap_t *bootstrap, int rank);

/*
 * Every rank gets the same answer. Two ranks are on one node if they reach each other's Unix
 * sockets and ranks_per_node does not part them. Only such ranks can pass descriptors.
 */
int cc_bootstrap_node(const cc_bootstrap_t *bootstrap, int rank);

/*
 * The IP address, with port 0, at which a rank is reached; known once the ranks have met. A link
 * listens at this rank's, and connects to a peer's.
 */
cc_address_t cc_bootstrap_address(const cc_bootstrap_t *bootstrap, int rank);

/*
 * Queues a message without blocking, and takes over its contents whatever the result. It may hold
 * any number of descriptors. A writer that has failed is refused.
 */
ccomm_status_t cc_bootstrap_post(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message);

/*
 * CCOMM_PENDING while a message that was posted to the peer in this space would be lost if this
 * process ended. A call must not report success before then. It gives CCOMM_OK too if the peer has
 * left, which cc_bootstrap_poll() reports. Delivery does not depend on any call of the peer's.
 */
ccomm_status_t cc_bootstrap_test_delivery(cc_bootstrap_t *bootstrap, int peer, cc_space_t space);

/*
 * Takes the oldest matching message, to be freed with cc_writer_free(), or returns CCOMM_PENDING.
 * Returns CCOMM_ERR_PEER_LOST if none can come. Asking opens the socket that reveals a death.
 */
ccomm_status_t cc_bootstrap_poll(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message);

/*
 * Sleeping without missing anything: read the event count, poll, then wait with that count. It
 * rises when the meeting ends, a message arrives or is delivered, a peer departs, and on abort or
 * wake.
 */
uint64_t cc_bootstrap_events(cc_bootstrap_t *bootstrap);
void cc_bootstrap_wait(cc_bootstrap_t *bootstrap, uint64_t events, uint64_t deadline);
void cc_bootstrap_wake(cc_bootstrap_t *bootstrap);

/* The bodies of ccomm_comm_send() and its like. They check every argument but the first. */
ccomm_status_t cc_bootstrap_send(cc_bootstrap_t *bootstrap, int peer, uint32_t tag,
                                 const void *data, size_t bytes);
ccomm_status_t cc_bootstrap_receive(cc_bootstrap_t *bootstrap, int peer, uint32_t tag, void *data,
                                    size_t bytes);
ccomm_status_t cc_bootstrap_all_gather(cc_bootstrap_t *bootstrap, const void *mine, void *all,
                                       size_t bytes);
ccomm_status_t cc_bootstrap_barrier(cc_bootstrap_t *bootstrap);

/*
 * Gives up on one peer for good. Later calls that name it return CCOMM_ERR_PEER_LOST with `reason`,
 * and the peer sees CC_PEER_ABORTED with it. This rank's on_departure() is not called.
 */
void cc_bootstrap_drop(cc_bootstrap_t *bootstrap, int peer, const char *reason);

/*
 * Makes running and later calls return CCOMM_ERR_ABORTED, without blocking. Peers get what was
 * already queued, and then see `how`, which is CC_PEER_CLOSED or CC_PEER_ABORTED. The first call
 * decides.
 */
void cc_bootstrap_stop(cc_bootstrap_t *bootstrap, cc_departure_t how);

/*
 * Stops as CC_PEER_CLOSED, gives queued messages a short and bounded time to leave, and frees
 * everything. No other call may be running.
 */
void cc_bootstrap_close(cc_bootstrap_t *bootstrap);

#endif
