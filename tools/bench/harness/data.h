/* The data before and after a launch. */
#ifndef BENCH_HARNESS_DATA_H
#define BENCH_HARNESS_DATA_H

#include "program/rank.h"

/* Clears the report, and fills the local data with random bytes that differ from the peer's. */
void bench_fill_data(const bench_rank_t *rank, bench_job_t job);

/*
 * Adds the wrong bytes to the report. The pieces must be the leader's if `moved`, and all other
 * bytes as they were.
 */
void bench_verify_data(const bench_rank_t *rank, bench_job_t job, bool moved);

#endif
