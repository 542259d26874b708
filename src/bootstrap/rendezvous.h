/*
 * One rank's part in a rendezvous, by which ranks that know only a rendezvous address come to know
 * each other. The control thread takes it through four stages, and root.h is the other side.
 *
 *   QUEUED    It waits for this rank's earlier rendezvous at the same address to end.
 *   DIALLING  Rank 0 starts the root if none is running yet. The other ranks search for it.
 *   JOINED    The rank has sent its JOIN, and waits for the RANK_TABLE.
 *   LOCATED   The rank has reported the lowest rank on its host, and waits for NODES.
 *
 * A fixed address serves many communicators, so a rank's rendezvous there take turns, in the order
 * in which they were started. The rank also counts the attempts that have failed since the last
 * success. A straggler that missed a failed attempt has a lower count than the others, which is how
 * the root recognises it. A success resets the count, so that new processes can join a later group.
 */
#ifndef CC_BOOTSTRAP_RENDEZVOUS_H
#define CC_BOOTSTRAP_RENDEZVOUS_H

#include <pthread.h>

#include "base/list.h"
#include "base/socket.h"
#include "bootstrap/group.h"
#include "bootstrap/handshake.h"
#include "bootstrap/rendezvous_address.h"
#include "bootstrap/root.h"

/* A position in the queue of a rank's rendezvous at one address. It starts zeroed. */
typedef struct cc_turn {
    cc_list_t node;
    struct cc_turn_queue *queue;
    const cc_poller_t *poller; /* It is woken when the turn comes. */
} cc_turn_t;

/*
 * The search for the root. A rendezvous address may have several IP addresses and ports, at which
 * other programs and jobs may listen. So the rank starts a handshake with each, until one succeeds.
 * The owner sets the first three fields, and may resolve the addresses itself. The rest start
 * zeroed.
 */
typedef struct cc_root_search {
    cc_rendezvous_address_t *root_address;
    cc_hello_t *hello; /* The search fills in its nonce. */
    uint64_t started_at;

    cc_address_t addresses[CC_MAX_ROOT_ADDRESSES];
    size_t address_count;
    cc_handshake_t *dials; /* One for each address and port, until the root has been found. */
    size_t dials_started; /* Used at a single-use address, where each IP address is dialled once. */
    uint64_t dialled_at;
    char dial_error[CC_MESSAGE_BYTES / 2]; /* Why the latest dial failed. */
    cc_failure_t refusal; /* The latest refusal, from a listener that may or may not be the root. */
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
    bool alone; /* There is one rank, and no root that expects it. */
    cc_turn_t turn;
    cc_rendezvous_stage_t stage;
    cc_hello_t hello;
    uint32_t next_attempt;
    uint64_t deadline;

    cc_root_t *root; /* The root that rank 0 runs, unless the ranks meet by an id. */
    pthread_t root_thread;

    cc_root_search_t search;
    cc_framed_socket_t *sock;
    cc_session_t session;
    bool may_move; /* This rank is on the root's host, and no setting names its interface. */

    int host_probe;
    int listeners[CC_LISTENER_COUNT]; /* The control loop takes these after a success. */
} cc_rendezvous_t;

/* After this call, cc_rendezvous_end() is always safe. */
void cc_rendezvous_init(cc_rendezvous_t *rendezvous, cc_group_t *group);

/* Starts the timeout and requests a turn. The rendezvous address must be known. */
ccomm_status_t cc_rendezvous_begin(cc_rendezvous_t *rendezvous, const cc_poller_t *poller);

/* Does all that can be done without waiting. After CCOMM_PENDING, watch, wait, and step again. */
ccomm_status_t cc_rendezvous_step(cc_rendezvous_t *rendezvous);
void cc_rendezvous_watch(cc_rendezvous_t *rendezvous, cc_poller_t *poller);

/* Closes all that the rendezvous still holds, and lets the rank's next one start. */
void cc_rendezvous_end(cc_rendezvous_t *rendezvous);

/* Checks the config, and fills in the parts of the group that are known before the rendezvous. */
ccomm_status_t cc_group_configure(const cc_bootstrap_params_t *params, cc_group_t *group);

/* Works out the rendezvous address. It calls the config's all-gather, if there is one. */
ccomm_status_t cc_rendezvous_configure(const ccomm_comm_config_t *config,
                                       cc_rendezvous_t *rendezvous);

#endif
