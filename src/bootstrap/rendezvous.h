/*
 * One address serves many communicators. A rank's meetings there take turns, in the order in which
 * they were started, and count the attempts that failed since the last success. A rank that missed
 * a failed meeting has a lower count than the others, which is how a straggler is known. Success
 * resets the count, so new processes can join a later group.
 */
/*
 * How a rank finds its root. The place may have several addresses and ports, at which other
 * programs and jobs may listen, so the rank starts a handshake with each until one succeeds.
 */
/* One rank's part in a meeting, from finding the root to knowing every member. */
/* Turns a config, the settings and the launcher's variables into a rank, a size and a place. */
#ifndef CC_BOOTSTRAP_RENDEZVOUS_H
#define CC_BOOTSTRAP_RENDEZVOUS_H

#include <pthread.h>

#include "base/list.h"
#include "base/socket.h"
#include "bootstrap/group.h"
#include "bootstrap/handshake.h"
#include "bootstrap/rendezvous_address.h"
#include "bootstrap/root.h"

/* Starts zeroed. */
typedef struct cc_turn {
    cc_list_t node;
    struct cc_turn_queue *queue;
    const cc_poller_t *poller; /* Woken when the turn comes. */
} cc_turn_t;

/* The caller sets the first three, and may resolve the addresses itself. The rest starts zeroed. */
typedef struct cc_root_search {
    cc_rendezvous_address_t *root_address;
    cc_hello_t *hello; /* The search gives it its nonce. */
    uint64_t started_at;

    cc_address_t addresses[CC_MAX_ROOT_ADDRESSES];
    size_t address_count;
    cc_handshake_t *dials; /* One for each address and port, until the root has been found. */
    size_t dials_started;  /* At a one-off place, where each address is dialled once. */
    uint64_t dialled_at;
    char dial_error[CC_MESSAGE_BYTES / 2]; /* Why the latest dial failed. */
    cc_failure_t refusal; /* The latest, from a listener that may or may not be the root. */
    uint64_t refusal_counts_at;
    bool was_refused; /* The search has failed because the root refused this rank. */
} cc_root_search_t;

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

/* Starts the clock and asks for a turn, once the place is known. */
ccomm_status_t cc_rendezvous_begin(cc_rendezvous_t *rendezvous, const cc_poller_t *poller);

/* Does what can be done without waiting. After CCOMM_PENDING, watch, wait, and step again. */
ccomm_status_t cc_rendezvous_step(cc_rendezvous_t *rendezvous);
void cc_rendezvous_watch(cc_rendezvous_t *rendezvous, cc_poller_t *poller);

/* Closes all that it still holds, and lets the rank's next meeting start. */
void cc_rendezvous_end(cc_rendezvous_t *rendezvous);

/* Checks the config, and fills in all of the group that is known before the meeting. */
ccomm_status_t cc_group_configure(const cc_bootstrap_params_t *params, cc_group_t *group);

/* Sets the meeting's place. It calls the config's all-gather, if there is one. */
ccomm_status_t cc_rendezvous_configure(const ccomm_comm_config_t *config,
                                       cc_rendezvous_t *rendezvous);

#endif
