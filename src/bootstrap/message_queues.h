/*
 * The state that callers share with the control thread, under one lock. A caller puts a message in
 * a peer's outbox and requests service, and the control thread sends it. The control thread puts
 * arriving messages in the peer's inboxes, and notifies the callers that wait.
 */
#ifndef CC_BOOTSTRAP_MESSAGE_QUEUES_H
#define CC_BOOTSTRAP_MESSAGE_QUEUES_H

#include <pthread.h>

#include "bootstrap/group.h"

typedef enum cc_peer_state {
    CC_PEER_PRESENT,
    CC_PEER_DEPARTED, /* The peer has left, but its messages can still be taken. */
    CC_PEER_DROPPED,
} cc_peer_state_t;

/* The tags of CC_SPACE_ACK. */
enum {
    CC_TAG_ACK,
    CC_TAG_ACK_REQUEST,
};

/* A peer is created when it is first named or heard from, and kept until the bootstrap closes. */
typedef struct cc_peer {
    int rank;

    /* The lock guards these. */
    cc_list_t inboxes[CC_SPACE_COUNT];
    cc_list_t outbox;
    cc_list_t request; /* It is in `requests` while the control thread has work to pick up. */
    /* Service was requested at least once, so a socket to the peer exists or is being opened. */
    bool wanted;
    cc_peer_state_t state;
    /* Why the peer is gone. It never changes once it has been set. */
    char reason[CC_MESSAGE_BYTES];

    /*
     * Messages to the peer are numbered from 1. Each of these is the last one to reach some stage.
     * The lock guards them, and the control thread sets the last three.
     */
    uint64_t posted;
    uint64_t latest[CC_SPACE_COUNT]; /* The last one posted in each space. */
    uint64_t written;                /* Written into the socket. */
    uint64_t delivered;              /* Safe even if this process ends now. */
    uint64_t acknowledged;           /* Covered by an ack from the peer. */

    /*
     * Flow control for users' messages. These are running totals, counted as for
     * CCOMM_MAX_UNRECEIVED_BYTES, and the lock guards them.
     */
    uint64_t bytes_sent;     /* What this rank has sent to the peer. */
    uint64_t bytes_credited; /* How much of that the peer's last ack reported as received. */
    uint64_t bytes_received; /* What this rank's application has received from the peer. */
    uint64_t bytes_reported; /* How much of that this rank's last ack reported. */

    /* Only the control thread uses these. control_thread.c explains the two sockets. */
    cc_list_t active;
    cc_framed_socket_t *primary;
    cc_framed_socket_t *secondary;
    uint64_t arrived; /* How many messages have arrived from the peer. */
    bool owes_ack;
    bool said_goodbye;
    bool finished; /* Nothing more will arrive from the peer. */
} cc_peer_t;

typedef struct cc_message_queues {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const cc_poller_t *poller; /* It wakes the control thread. */
    int size;
    uint64_t events;
    cc_peer_t **peers;
    cc_list_t requests;
    bool formed;
    cc_failure_t rendezvous_failure;
    bool stopped;
    cc_departure_t how;
    bool shut; /* The communicator is being destroyed, even if it was aborted first. */
    /* cc_bootstrap_close() waits for the control thread to end. */
    bool closing;

    cc_list_t link_sockets; /* Those that are expected or being dialled. See link_sockets.h. */

    cc_list_t split_requests;
    uint32_t splits;    /* How many splits have been submitted. */
    uint64_t stops;     /* Each stop ends the splits and shrinks that were submitted before it. */
    cc_losses_t losses; /* This needs no lock. */
} cc_message_queues_t;

ccomm_status_t cc_message_queues_init(cc_message_queues_t *queues, int size,
                                      const cc_poller_t *poller);
void cc_message_queues_destroy(cc_message_queues_t *queues);

/*
 * The remaining functions need the lock. This one finds or creates a peer, and returns null if
 * memory ran out.
 */
cc_peer_t *cc_message_queues_peer(cc_message_queues_t *queues, int rank);

/* Raises the event count, and wakes every caller that waits. */
void cc_message_queues_notify(cc_message_queues_t *queues);

/* Asks the control thread to connect to the peer if necessary, and to send its outbox. */
void cc_message_queues_request_service(cc_message_queues_t *queues, cc_peer_t *peer);

/* Returns whether the application has received so much that the peer should get an ack unasked. */
bool cc_peer_ack_is_due(const cc_peer_t *peer);

/* Frees the messages from the peer that nobody has taken. */
void cc_peer_clear_inboxes(cc_peer_t *peer);

/* Records that a peer has departed or was dropped. Returns false if it was already gone. */
bool cc_message_queues_mark_gone(cc_message_queues_t *queues, cc_peer_t *peer,
                                 cc_peer_state_t state, const char *reason);

#endif
