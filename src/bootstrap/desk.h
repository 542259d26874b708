/*
 * Where a communicator's ranks form children, by split or shrink. It is part of the control thread,
 * but has sockets of its own, so it works after an abort and between ranks that gave up on each
 * other.
 *
 * The lowest rank that takes part leads. The others call it, and it calls those that have yet to
 * come, to see deaths and disagreement. To the rank that is called, a call is a visit:
 *
 *   caller: HELLO, PROPOSAL    desk: WELCOME at once, and later VETO or, from the leader, ROSTER
 *
 * A proposal stands only while its socket is open. So a failed shrink leaves nothing behind, and
 * ranks need not agree on how often they have tried. Proposals and vetoes carry the sender's
 * losses, by which ranks that try again come to the same list.
 */
#ifndef CC_BOOTSTRAP_DESK_H
#define CC_BOOTSTRAP_DESK_H

#include "bootstrap/petition.h"

typedef struct cc_visit {
    cc_list_t node;
    int rank;
    cc_line_t *line;
    cc_frame_t *frame; /* The proposal, once it has come. */
    cc_proposal_t proposal;
    cc_reader_t losses;     /* In `frame`. */
    unsigned known_version; /* Of this rank's losses, when they last left it possible. */
    struct cc_visit **seat; /* In the attempt that this rank leads, or null. */
    bool answered;
} cc_visit_t;

typedef struct cc_desk {
    const cc_group_t *group;
    cc_mailbox_t *mailbox;
    cc_list_t visits;
    cc_list_t attempts; /* Oldest first. */
    cc_list_t rosters;  /* Frames whose bodies are lent to visits. */
    uint32_t shrinks;

    /* The mailbox's, as they were at the start of this round. */
    uint32_t splits;
    uint64_t stops;
    bool stopped;
} cc_desk_t;

void cc_desk_init(cc_desk_t *desk, const cc_group_t *group, cc_mailbox_t *mailbox);

void cc_desk_serve(cc_desk_t *desk, const cc_poller_t *poller);
void cc_desk_watch(cc_desk_t *desk, cc_poller_t *poller);

/* Whether an answer has yet to leave. */
bool cc_desk_sending(const cc_desk_t *desk);

/* After a round in which the mailbox was closing, which has ended every attempt. */
void cc_desk_close(cc_desk_t *desk);

#endif
