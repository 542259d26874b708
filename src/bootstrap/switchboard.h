/* The control thread's work once the ranks have met: the sockets between this rank and peers. */
#ifndef CC_BOOTSTRAP_CONTROL_LOOP_H
#define CC_BOOTSTRAP_CONTROL_LOOP_H

#include "bootstrap/desk.h"
#include "bootstrap/lobby.h"

typedef struct cc_control_loop {
    const cc_group_t *group;
    cc_message_queues_t *queues;
    cc_poller_t *poller;
    cc_bootstrap_callbacks_t callbacks;
    unsigned char hello_key[CC_KEY_BYTES];
    cc_acceptor_t acceptors[CC_LISTENER_COUNT];
    cc_list_t active; /* Peers that have a socket, or need one. */
    cc_split_server_t split_server;
    bool warned;

    /* The mailbox's, as they were at the start of this round. */
    bool stopped;
    cc_departure_t how;
    uint64_t closing_since; /* Or 0. */
} cc_control_loop_t;

/* Takes over the listeners, and sets them to -1. */
void cc_control_loop_init(cc_control_loop_t *loop, const cc_group_t *group,
                          cc_message_queues_t *queues, cc_poller_t *poller,
                          const cc_bootstrap_callbacks_t *callbacks,
                          int listeners[CC_LISTENER_COUNT]);

/* Serves until the mailbox is closing and queued messages have left, then closes every socket. */
void cc_control_loop_run(cc_control_loop_t *loop);

#endif
