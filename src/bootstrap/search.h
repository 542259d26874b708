/*
 * How a rank finds its root. The place may have several addresses and ports, at which other
 * programs and jobs may listen, so the rank starts a handshake with each until one succeeds.
 */
#ifndef CC_BOOTSTRAP_SEARCH_H
#define CC_BOOTSTRAP_SEARCH_H

#include "bootstrap/handshake.h"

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

/*
 * Returns CCOMM_PENDING until a root has welcomed this rank, and has no deadline. It then gives the
 * line, which the caller owns, its session, and the address that was dialled.
 */
ccomm_status_t cc_root_search_step(cc_root_search_t *search, cc_framed_socket_t **sock,
                                   cc_session_t *session, cc_address_t *root);

void cc_root_search_watch(cc_root_search_t *search, cc_poller_t *poller);

/* Closes the dials that are still open. May be called again. */
void cc_root_search_end(cc_root_search_t *search);

#endif
