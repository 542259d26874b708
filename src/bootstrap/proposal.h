/* What ranks say to each other to form a child communicator. See desk.h for the order. */
#ifndef CC_BOOTSTRAP_PROPOSAL_H
#define CC_BOOTSTRAP_PROPOSAL_H

#include "bootstrap/group.h"

/* A shrink is a split among some of the ranks, all of one colour and key. */
typedef struct cc_proposal {
    uint32_t split;   /* Its number among the parent's splits, from 1; or 0 for a shrink. */
    uint32_t shrinks; /* How many the sender has completed. */
    int colour;
    int key;
    cc_peer_info_t member; /* The sender, in the child. */
    int *excluded;         /* Ascending, and owned. */
    int excluded_count;
} cc_proposal_t;

/* A rank that came to a split. */
typedef struct cc_entrant {
    int rank;
    const cc_proposal_t *proposal;
} cc_entrant_t;

/* Copies the ranks, which may be in any order and repeat. */
ccomm_status_t cc_proposal_exclude(cc_proposal_t *proposal, const int *ranks, int count);
void cc_proposal_free(cc_proposal_t *proposal);

bool cc_proposal_includes(const cc_proposal_t *proposal, int rank);
bool cc_proposals_match(const cc_proposal_t *one, const cc_proposal_t *other);

/* The lowest rank that takes part. */
int cc_proposal_leader(const cc_proposal_t *proposal);

/* "split" or "shrink". */
const char *cc_proposal_name(const cc_proposal_t *proposal);

void cc_proposal_write(cc_writer_t *body, const cc_proposal_t *proposal);

/* `size` is the parent's. Free the proposal whatever the result. */
bool cc_proposal_read(cc_reader_t *body, int size, cc_proposal_t *proposal);

/* Sorts by colour, then key, then rank. */
void cc_entrants_sort(cc_entrant_t *entrants, int count);

/* The roster of one child, with the seed of its token. Without a colour, it is empty. */
ccomm_status_t cc_child_roster_write(cc_writer_t *body, const cc_entrant_t *entrants, int count);

/* Fills in the child's rank, size, token and members, which keep the parent's nodes. */
ccomm_status_t cc_child_roster_read(cc_reader_t body, const cc_group_t *parent, cc_group_t *child);

#endif
