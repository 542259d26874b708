/* This rank's part in one split or shrink. See desk.h. */
#ifndef CC_BOOTSTRAP_ATTEMPT_H
#define CC_BOOTSTRAP_ATTEMPT_H

#include "bootstrap/desk.h"

/* A rank that this one deals with: the leader, or for the leader every rank. */
typedef struct cc_contact {
    cc_line_t *call;
    bool welcomed; /* Its desk has answered `call`. */
    cc_visit_t *visit;
    const cc_writer_t *roster; /* Of its child, once the leader has decided. */
} cc_contact_t;

typedef struct cc_attempt {
    cc_list_t node;
    cc_desk_t *desk;
    cc_petition_t *petition;
    int leader;
    bool begun;
    bool decided; /* The leader has queued every roster, and waits for them to leave. */
    bool must_redial;
    cc_failure_t failure; /* What a visit has shown. */
    int contact_count;
    cc_contact_t contacts[];
} cc_attempt_t;

/* Fails if a rank that the proposal includes is known to be unable to take part. */
ccomm_status_t cc_attempt_check_ranks(const cc_desk_t *desk, const cc_proposal_t *proposal);

/* Adds it to the desk, or without memory answers the petition. */
void cc_attempt_open(cc_desk_t *desk, cc_petition_t *petition);

/* Takes in a visit with a matching proposal, if this rank leads. */
void cc_attempt_seat(cc_attempt_t *attempt, cc_visit_t *visit);

/* Unless it `may_begin`, it only checks its deadline. Returns false if it has ended and is gone. */
bool cc_attempt_step(cc_attempt_t *attempt, bool may_begin, const cc_poller_t *poller);

void cc_attempt_watch(cc_attempt_t *attempt, cc_poller_t *poller);

#endif
