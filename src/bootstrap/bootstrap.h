/*
 * The bootstrap brings the ranks of one communicator together, and carries host messages between
 * them. This header is its interface to the core.
 *
 * Each bootstrap has a control thread, which does all the socket work and never calls a GPU driver.
 * The thread first forms the communicator, by a rendezvous (rendezvous.h) or by splitting a parent
 * (split.h). It then serves the sockets to the other ranks (control_thread.c). A link gets sockets
 * of its own through link_sockets.h.
 *
 * Every function may be called from any thread.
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

/* Each kind of traffic has its own space of tags, so tags in different spaces never match. */
typedef enum cc_space {
    CC_SPACE_USER,
    CC_SPACE_COLLECTIVE, /* The bootstrap's own all-gather and barrier. */
    CC_SPACE_CONNECTION,
    CC_SPACE_SETUP,
    CC_SPACE_OWN_SETUP, /* Set-up batches that the library runs within a user's call. */
    CC_SPACE_NOTICE,    /* These messages go to on_notice(), and are not queued. */
    CC_SPACE_ACK,       /* Acknowledgements between control threads. */
    CC_SPACE_COUNT,
} cc_space_t;

typedef enum cc_departure {
    CC_PEER_CLOSED,  /* It destroyed its communicator. */
    CC_PEER_ABORTED, /* It aborted, or gave up on this rank. */
    CC_PEER_DIED,    /* Its socket broke without a goodbye. */
} cc_departure_t;

/* The control thread calls these with no bootstrap lock held, and never after the close returns. */
typedef struct cc_bootstrap_callbacks {
    void *data;
    /* Called once for a peer, after all its messages were delivered. `reason` is a sentence. */
    void (*on_departure)(void *data, int peer, cc_departure_t how, const char *reason);
    /* It may take over the contents of `body`, by leaving it as zeros. */
    void (*on_notice)(void *data, int peer, uint32_t tag, cc_writer_t *body);
    /*
     * Called for a child, before cc_bootstrap_test() succeeds. A rank that gave no color gets rank
     * -1 and size 0.
     */
    void (*on_formed)(void *data, int rank, int size);
} cc_bootstrap_callbacks_t;

/* The arguments of a split or a shrink, which the caller has checked. */
typedef struct cc_split_params {
    cc_bootstrap_t *parent; /* It must have formed. */
    bool is_split;
    int color;
    int key;
    const int *excluded;
    int excluded_count;
} cc_split_params_t;

typedef struct cc_bootstrap_params {
    /* The user's config, with setup_timeout_ns and ranks_per_node resolved. */
    const ccomm_comm_config_t *config;
    const cc_settings_t *settings; /* This and the logger outlive the bootstrap. */
    const cc_logger_t *logger;
    cc_bootstrap_callbacks_t callbacks;
    unsigned char
        /* Opaque bytes about this rank, which every other rank learns. */
        peer_info[CC_PEER_INFO_BYTES];
} cc_bootstrap_params_t;

/*
 * Checks the config, and starts the rendezvous. It blocks only in the config's all-gather, if there
 * is one.
 */
ccomm_status_t cc_bootstrap_start(const cc_bootstrap_params_t *params, cc_bootstrap_t **bootstrap);

/*
 * Starts to form a child communicator through its parent, which may be closed at any time
 * afterwards. Only setup_timeout_ns is read from the config.
 */
ccomm_status_t cc_bootstrap_split(const cc_bootstrap_params_t *params,
                                  const cc_split_params_t *split, cc_bootstrap_t **bootstrap);

/*
 * Returns CCOMM_PENDING until the communicator has formed or failed, and then always that result.
 */
ccomm_status_t cc_bootstrap_test(cc_bootstrap_t *bootstrap);

/*
 * The rank and the size are known from the start, except in a child. Everything else is known once
 * the communicator has formed.
 */
int cc_bootstrap_rank(const cc_bootstrap_t *bootstrap);
int cc_bootstrap_size(const cc_bootstrap_t *bootstrap);
const unsigned char *cc_bootstrap_peer_info(const cc_bootstrap_t *bootstrap, int rank);

/* Returns how a rank was lost, as one ccomm_loss_t, or 0 if it is not known to be lost. */
unsigned cc_bootstrap_loss(const cc_bootstrap_t *bootstrap, int rank);

/*
 * Returns a rank's node, on which all ranks agree. Two ranks share a node if they reach each
 * other's Unix sockets and ranks_per_node does not separate them. Only such ranks can pass
 * descriptors.
 */
int cc_bootstrap_node(const cc_bootstrap_t *bootstrap, int rank);

/* Returns the IP address at which a rank listens, with port 0. */
cc_address_t cc_bootstrap_address(const cc_bootstrap_t *bootstrap, int rank);

/*
 * Queues a message without blocking, and takes over its contents whatever the result. The message
 * may hold any number of descriptors. A writer that has failed is refused.
 */
ccomm_status_t cc_bootstrap_post(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message);

/*
 * Returns CCOMM_PENDING while the end of this process could still lose a message that was posted to
 * the peer in this space. A public call must not report success before then. It also returns
 * CCOMM_OK if the peer has left, which cc_bootstrap_poll() reports. Delivery does not depend on any
 * call that the peer makes.
 */
ccomm_status_t cc_bootstrap_test_delivery(cc_bootstrap_t *bootstrap, int peer, cc_space_t space);

/*
 * Takes the oldest matching message, which the caller frees with cc_writer_free(), or returns
 * CCOMM_PENDING. Returns CCOMM_ERR_PEER_LOST if no such message can come any more. Polling also
 * opens a socket to the peer, so that its death will be noticed.
 */
ccomm_status_t cc_bootstrap_poll(cc_bootstrap_t *bootstrap, int peer, cc_space_t space,
                                 uint32_t tag, cc_writer_t *message);

/*
 * To sleep without missing an event, read the event count, then poll, and then wait with that
 * count. The count rises when forming ends, when a message arrives or is delivered, when a peer
 * departs, and on a stop or a wake.
 */
uint64_t cc_bootstrap_events(cc_bootstrap_t *bootstrap);
void cc_bootstrap_wait(cc_bootstrap_t *bootstrap, uint64_t events, uint64_t deadline);
void cc_bootstrap_wake(cc_bootstrap_t *bootstrap);

/* These implement ccomm_comm_send() and its relatives, and check every argument but the first. */
ccomm_status_t cc_bootstrap_send(cc_bootstrap_t *bootstrap, int peer, uint32_t tag,
                                 const void *data, size_t bytes);
ccomm_status_t cc_bootstrap_receive(cc_bootstrap_t *bootstrap, int peer, uint32_t tag, void *data,
                                    size_t bytes);
ccomm_status_t cc_bootstrap_all_gather(cc_bootstrap_t *bootstrap, const void *mine, void *all,
                                       size_t bytes);
ccomm_status_t cc_bootstrap_barrier(cc_bootstrap_t *bootstrap);

/*
 * Gives up on one peer for good. Later calls that name it return CCOMM_ERR_PEER_LOST with `reason`,
 * and the peer sees CC_PEER_ABORTED with the same reason. This rank's on_departure() is not called.
 */
void cc_bootstrap_drop(cc_bootstrap_t *bootstrap, int peer, const char *reason);

/*
 * Makes running and later calls return CCOMM_ERR_ABORTED, and does not block. Peers get the
 * messages that were already queued, and then see `how`, which is CC_PEER_CLOSED or
 * CC_PEER_ABORTED. Only the first call's `how` counts.
 */
void cc_bootstrap_stop(cc_bootstrap_t *bootstrap, cc_departure_t how);

/*
 * Stops as CC_PEER_CLOSED, gives queued messages a short and bounded time to leave, and frees
 * everything. No other call may be running.
 */
void cc_bootstrap_close(cc_bootstrap_t *bootstrap);

#endif
