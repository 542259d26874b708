/* The control thread's work once the ranks have met: the sockets between this rank and peers. */
#ifndef CC_BOOTSTRAP_SWITCHBOARD_H
#define CC_BOOTSTRAP_SWITCHBOARD_H

#include "bootstrap/desk.h"
#include "bootstrap/lobby.h"

typedef struct cc_switchboard {
    const cc_group_t *group;
    cc_mailbox_t *mailbox;
    cc_poller_t *poller;
    cc_bootstrap_callbacks_t callbacks;
    unsigned char hello_key[CC_KEY_BYTES];
    cc_lobby_t lobbies[CC_LISTENER_COUNT];
    cc_list_t active; /* Peers that have a socket, or need one. */
    cc_desk_t desk;
    bool warned;

    /* The mailbox's, as they were at the start of this round. */
    bool stopped;
    cc_departure_t how;
    uint64_t closing_since; /* Or 0. */
} cc_switchboard_t;

/* Takes over the listeners, and sets them to -1. */
void cc_switchboard_init(cc_switchboard_t *board, const cc_group_t *group, cc_mailbox_t *mailbox,
                         cc_poller_t *poller, const cc_bootstrap_callbacks_t *callbacks,
                         int listeners[CC_LISTENER_COUNT]);

/* Serves until the mailbox is closing and queued messages have left, then closes every socket. */
void cc_switchboard_run(cc_switchboard_t *board);

#endif
