/* What callers share with the control thread: queues for each peer, under one lock. */
#ifndef CC_BOOTSTRAP_MESSAGE_QUEUES_H
#define CC_BOOTSTRAP_MESSAGE_QUEUES_H

#include <pthread.h>

#include "bootstrap/group.h"

typedef enum cc_peer_state {
    CC_PEER_PRESENT,
    CC_PEER_DEPARTED, /* Its messages can still be taken. */
    CC_PEER_DROPPED,
} cc_peer_state_t;

/* The tags of CC_SPACE_ACK. */
enum {
    CC_TAG_ACK,
    CC_TAG_ACK_REQUEST,
};

/* Made when a rank is first named or heard from, and kept until the bootstrap closes. */
typedef struct cc_peer {
    int rank;

    /* Under the lock. */
    cc_list_t inboxes[CC_SPACE_COUNT];
    cc_list_t outbox;
    cc_list_t request; /* In `requests`, while the control thread has something to look at. */
    bool wanted;
    cc_peer_state_t state;
    char reason[CC_MESSAGE_BYTES]; /* Never changes once the state has left CC_PEER_PRESENT. */

    /* Numbers of messages to the peer, under the lock. The control thread sets the last three. */
    uint64_t posted;
    uint64_t latest[CC_SPACE_COUNT]; /* The last one posted in each space. */
    uint64_t written;                /* Into the socket. */
    uint64_t delivered;              /* So far that the end of this process cannot lose it. */
    uint64_t acknowledged;           /* By a receipt. */

    /* Totals of users' messages, counted as for CCOMM_MAX_UNRECEIVED_BYTES, under the lock. */
    uint64_t bytes_sent;     /* To the peer. */
    uint64_t bytes_credited; /* Those of them that its last receipt gave as received. */
    uint64_t bytes_received; /* From the peer, by this rank's application. */
    uint64_t bytes_reported; /* Those of them that this rank's last receipt gave. */

    /* The control thread's. See switchboard.c. */
    cc_list_t active;
    cc_framed_socket_t *primary;
    cc_framed_socket_t *secondary;
    uint64_t arrived; /* How many messages have come from the peer. */
    bool owes_ack;
    bool said_goodbye;
    bool finished; /* Nothing more will be delivered from it. */
} cc_peer_t;

typedef struct cc_message_queues {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const cc_poller_t *poller; /* The control thread's. */
    int size;
    uint64_t events;
    cc_peer_t **peers;
    cc_list_t requests;
    bool formed;
    cc_failure_t rendezvous_failure;
    bool stopped;
    cc_departure_t how;
    bool shut; /* The communicator is being destroyed, even if it was aborted first. */
    bool closing;

    cc_list_t link_sockets; /* Those that are expected or being dialled. See link_sockets.h. */

    cc_list_t split_requests;
    uint32_t splits;    /* How many were filed. */
    uint64_t stops;     /* Each one ends the splits and shrinks that were filed before it. */
    cc_losses_t losses; /* Needs no lock. */
} cc_message_queues_t;

ccomm_status_t cc_message_queues_init(cc_message_queues_t *queues, int size,
                                      const cc_poller_t *poller);
void cc_message_queues_destroy(cc_message_queues_t *queues);

/* The rest need the lock. The first gives null if memory ran out. */
cc_peer_t *cc_message_queues_peer(cc_message_queues_t *queues, int rank);
void cc_message_queues_notify(cc_message_queues_t *queues);
void cc_message_queues_request_service(cc_message_queues_t *queues, cc_peer_t *peer);

/* Whether the application has received so much that the peer should be told without asking. */
bool cc_peer_ack_is_due(const cc_peer_t *peer);

/* Frees the messages from the peer that nobody has taken. */
void cc_peer_clear_inboxes(cc_peer_t *peer);

/* Returns false if the peer had already left CC_PEER_PRESENT. */
bool cc_message_queues_mark_gone(cc_message_queues_t *queues, cc_peer_t *peer,
                                 cc_peer_state_t state, const char *reason);

#endif
