/* One rank's part in a meeting, from finding the root to knowing every member. */
#ifndef CC_BOOTSTRAP_RENDEZVOUS_H
#define CC_BOOTSTRAP_RENDEZVOUS_H

#include <pthread.h>

#include "bootstrap/group.h"
#include "bootstrap/place.h"
#include "bootstrap/root.h"
#include "bootstrap/search.h"
#include "bootstrap/turn.h"

typedef enum cc_rendezvous_stage {
    CC_RENDEZVOUS_QUEUED,
    CC_RENDEZVOUS_DIALLING,
    CC_RENDEZVOUS_JOINED,
    CC_RENDEZVOUS_LOCATED,
} cc_rendezvous_stage_t;

typedef struct cc_rendezvous {
    cc_group_t *group;
    cc_rendezvous_address_t root_address;
    bool alone; /* One rank, and no root to tell. */
    cc_turn_t turn;
    cc_rendezvous_stage_t stage;
    cc_hello_t hello;
    uint32_t next_attempt;
    uint64_t deadline;

    cc_root_t *root; /* Rank 0's, unless the ranks meet by id. */
    pthread_t root_thread;

    cc_root_search_t search;
    cc_framed_socket_t *sock;
    cc_session_t session;
    bool may_move; /* It is on the root's host, and its interface was left to ccomm. */

    int host_probe;
    int listeners[CC_LISTENER_COUNT]; /* The caller takes these after a success. */
} cc_rendezvous_t;

/* After this, cc_rendezvous_end() is safe. */
void cc_rendezvous_init(cc_rendezvous_t *rendezvous, cc_group_t *group);

/* As rank 0, serves the meeting from a new thread. Takes over `listener` whatever the result. */
ccomm_status_t cc_rendezvous_start_root(cc_rendezvous_t *rendezvous, int listener);

/* Starts the clock and asks for a turn, once the place is known. */
ccomm_status_t cc_rendezvous_begin(cc_rendezvous_t *rendezvous, const cc_poller_t *poller);

/* Does what can be done without waiting. After CCOMM_PENDING, watch, wait, and step again. */
ccomm_status_t cc_rendezvous_step(cc_rendezvous_t *rendezvous);
void cc_rendezvous_watch(cc_rendezvous_t *rendezvous, cc_poller_t *poller);

/* Closes all that it still holds, and lets the rank's next meeting start. */
void cc_rendezvous_end(cc_rendezvous_t *rendezvous);

#endif
