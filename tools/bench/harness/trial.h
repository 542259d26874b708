/* One launch on every rank, from new data to its check. */
#ifndef BENCH_HARNESS_TRIAL_H
#define BENCH_HARNESS_TRIAL_H

#include "harness/fixture.h"

typedef struct bench_plan {
    const bench_candidate_t *candidate;
    uint32_t rounds; /* In each sample. */
    uint32_t samples;
} bench_plan_t;

/*
 * Adds the wrong bytes of all ranks to the rank's count. `turn` chooses the place and the leader.
 * Gives the nanoseconds that a round took in each sample, or zeros if this rank launched nothing.
 */
void bench_run_trial(bench_fixture_t *fixture, bench_plan_t plan, uint32_t turn, double *round_ns);

#endif
