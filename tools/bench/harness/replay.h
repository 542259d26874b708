/* Times a run of calls: on a GPU as replays of one captured graph, and on a CPU as they are made.
 */
#ifndef BENCH_HARNESS_REPLAY_H
#define BENCH_HARNESS_REPLAY_H

#include "program/rank.h"

typedef void bench_calls_fn(const void *data, void *stream);

/* All ranks call it. Gives the microseconds that one run took in each sample, after a warm-up. */
void bench_replay(const bench_rank_t *rank, bench_calls_fn *calls, const void *data,
                  uint32_t runs_per_sample, uint32_t samples, double *run_us);

#endif
