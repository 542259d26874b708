/* The bootstrap's own struct, and what messages.c offers to collectives.c. */
#ifndef CC_BOOTSTRAP_STATE_H
#define CC_BOOTSTRAP_STATE_H

#include <stdatomic.h>

#include "bootstrap/message_queues.h"
#include "bootstrap/rendezvous.h"
#include "bootstrap/split.h"

struct cc_bootstrap {
    cc_group_t group;
    cc_bootstrap_callbacks_t callbacks;
    cc_message_queues_t queues;
    atomic_uint collective_count;

    /* Only the control thread uses these, once it has started. */
    pthread_t thread;
    cc_poller_t poller;
    cc_rendezvous_t rendezvous;  /* A child uses only its listeners. */
    cc_split_request_t *request; /* A child's request to its parent, until the child has formed. */
};

/* Checks that messages can be exchanged: the communicator has formed, and has not been stopped. */
ccomm_status_t cc_bootstrap_check_usable(cc_bootstrap_t *bootstrap);

ccomm_status_t cc_check_message_bytes(size_t bytes);

/* Frees the peer's leftover messages from collectives that came before the one with this tag. */
void cc_bootstrap_discard_stale(cc_bootstrap_t *bootstrap, int peer, uint32_t tag);

#endif
