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

    /* The control thread's. */
    pthread_t thread;
    cc_poller_t poller;
    cc_rendezvous_t rendezvous;  /* Of a child, only the listeners. */
    cc_split_request_t *request; /* A child's, until it has formed. */
};

/* Whether messages can be exchanged: the ranks have met, and this one has not stopped. */
ccomm_status_t cc_bootstrap_check_usable(cc_bootstrap_t *bootstrap);

ccomm_status_t cc_check_message_bytes(size_t bytes);

/* Frees a peer's messages for collectives before the one with this tag. */
void cc_bootstrap_discard_stale(cc_bootstrap_t *bootstrap, int peer, uint32_t tag);

#endif
