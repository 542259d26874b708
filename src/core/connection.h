/*
 * What two ranks have agreed: whether they can map each other's memory, and which links carry their
 * ports. A connection is made by the first batch that names the peer. All needs the set-up lock.
 */
#ifndef CC_CORE_CONNECTION_H
#define CC_CORE_CONNECTION_H

#include "core/probe.h"

enum {
    /* The link of choice, and one for the regions that it cannot carry. */
    CC_ROUTES = 2
};

typedef struct cc_connection {
    cc_comm_t *comm;
    int peer;
    uint32_t owner;
    bool same_node;
    cc_distance_t distance;
    bool mixed;    /* One rank has a GPU and the other has none, so they meet in host memory. */
    bool mappable; /* Memory channels work. */
    char *why_unmappable;
    cc_endpoint_t *endpoints[CC_ROUTES]; /* Best first. */
    int endpoint_count;
    char *why_no_link;

    int step;
    cc_probe_t probe;
    ccomm_link_t preferred; /* The first candidate, unless a link is forced. */
    ccomm_link_t candidates[CC_ROUTES];
    ccomm_status_t link_status;
    ccomm_status_t failure;
} cc_connection_t;

/*
 * Advances the handshake, and returns CCOMM_PENDING until it is over. `polling` is set if it awaits
 * something other than a message.
 */
ccomm_status_t cc_connection_get(cc_comm_t *comm, int peer, bool *polling,
                                 cc_connection_t **connected);

/* Each says why the pair cannot have that kind of channel, if it cannot. */
ccomm_status_t cc_connection_check_mappable(const cc_connection_t *connection);
ccomm_status_t cc_connection_check_linked(const cc_connection_t *connection);

void cc_connections_close(cc_comm_t *comm);

/* Gives up on a peer for good, and tells it. This thread's error text says why. */
void cc_comm_drop_peer(cc_comm_t *comm, int peer, ccomm_status_t status);

#endif
