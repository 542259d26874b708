/*
 * A trial opens one kind of channel to one peer, and with --check moves data both ways. No step
 * blocks, so all trials run at once, and one pair that is stuck cannot make another miss a
 * deadline.
 */
#ifndef INFO_TRIAL_H
#define INFO_TRIAL_H

#include "rank.h"

/* Starts zeroed, but for the first four. */
typedef struct pair_check {
    info_rank_t *rank;
    int peer;
    ccomm_channel_kind_t kind;
    ccomm_memory_t *mine; /* Of check_region_bytes(), for all of a rank's trials. */

    ccomm_setup_t *setup;
    ccomm_memory_t *theirs;
    ccomm_channel_set_t *channels;
    ccomm_ticket_t ticket;
    bool has_ended;
    bool has_opened;
    cc_failure_t failure;
} pair_check_t;

size_t check_region_bytes(const info_rank_t *rank);

void check_start(pair_check_t *check);

/* Returns true once the trial has ended. */
bool check_advance(pair_check_t *check);

#endif
