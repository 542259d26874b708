/*
 * One address serves many communicators. A rank's meetings there take turns, in the order in which
 * they were started, and count the attempts that failed since the last success. A rank that missed
 * a failed meeting has a lower count than the others, which is how a straggler is known. Success
 * resets the count, so new processes can join a later group.
 */
#ifndef CC_BOOTSTRAP_TURN_H
#define CC_BOOTSTRAP_TURN_H

#include "base/list.h"
#include "base/socket.h"
#include "bootstrap/place.h"

/* Starts zeroed. */
typedef struct cc_turn {
    cc_list_t node;
    struct cc_turn_queue *queue;
    const cc_poller_t *poller; /* Woken when the turn comes. */
} cc_turn_t;

ccomm_status_t cc_turn_request(cc_turn_t *turn, const cc_rendezvous_address_t *root_address,
                               int rank, int size, const cc_poller_t *poller);

/* True at once, with attempt 0, for a turn that was never requested. */
bool cc_turn_has_come(const cc_turn_t *turn, uint32_t *attempt);

/* `next_attempt` is 0 after a success. It counts only if the turn had come. May be called again. */
void cc_turn_end(cc_turn_t *turn, uint32_t next_attempt);

#endif
