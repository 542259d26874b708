/* What ranks say to each other to form a child communicator. See desk.h for the order. */
#ifndef CC_BOOTSTRAP_PROPOSAL_H
#define CC_BOOTSTRAP_PROPOSAL_H

#include "bootstrap/group.h"

/* A shrink is a split among some of the ranks, all of one colour and key. */
typedef struct cc_split_args {
    uint32_t split;   /* Its number among the parent's splits, from 1; or 0 for a shrink. */
    uint32_t shrinks; /* How many the sender has completed. */
    int color;
    int key;
    cc_group_member_t member; /* The sender, in the child. */
    int *excluded;            /* Ascending, and owned. */
    int excluded_count;
} cc_split_args_t;

/* A rank that came to a split. */
typedef struct cc_split_participant {
    int rank;
    const cc_split_args_t *args;
} cc_split_participant_t;

/* Copies the ranks, which may be in any order and repeat. */
ccomm_status_t cc_split_args_exclude(cc_split_args_t *args, const int *ranks, int count);
void cc_split_args_free(cc_split_args_t *args);

bool cc_split_args_includes(const cc_split_args_t *args, int rank);
bool cc_split_args_match(const cc_split_args_t *one, const cc_split_args_t *other);

/* The lowest rank that takes part. */
int cc_split_args_leader(const cc_split_args_t *args);

/* "split" or "shrink". */
const char *cc_split_args_name(const cc_split_args_t *args);

void cc_split_args_write(cc_writer_t *body, const cc_split_args_t *args);

/* `size` is the parent's. Free the proposal whatever the result. */
bool cc_split_args_read(cc_reader_t *body, int size, cc_split_args_t *args);

/* Sorts by colour, then key, then rank. */
void cc_split_participants_sort(cc_split_participant_t *participants, int count);

/* The roster of one child, with the seed of its token. Without a colour, it is empty. */
ccomm_status_t cc_child_rank_table_write(cc_writer_t *body,
                                         const cc_split_participant_t *participants, int count);

/* Fills in the child's rank, size, token and members, which keep the parent's nodes. */
ccomm_status_t cc_child_rank_table_read(cc_reader_t body, const cc_group_t *parent,
                                        cc_group_t *child);

#endif
