/* One call, from its seeded input to a check of every byte in and around its buffers. */
#ifndef TESTS_COLLECTIVES_TRIAL_H
#define TESTS_COLLECTIVES_TRIAL_H

#include "collectives/player.h"

typedef struct trial {
    ccomm_coll_call_t call; /* All but its pointers. */
    uint64_t seed;
    bool in_place;
    size_t send_skew; /* These two may differ by rank. */
    size_t receive_skew;
    uint32_t excess; /* Rows over the capacity that rank 0 sends to rank 1. */
    ccomm_algorithm_t chosen;
    uint64_t scalar;
} trial_t;

trial_t plain_trial(ccomm_collective_t collective, size_t count, uint64_t seed);

/* Sets the pointers and writes the input. False if the algorithm cannot serve the call. */
bool trial_prepare(const player_t *player, trial_t *trial);

void trial_check(const player_t *player, const trial_t *trial);

/* All of it, with the call between. */
bool trial_run(const player_t *player, trial_t trial);

/* Calls of every kind, with parts of up to `most_bytes`. */
void run_random_trials(const player_t *player, uint64_t seed, unsigned count, size_t most_bytes);

#endif
