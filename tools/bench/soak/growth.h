/* Whether what the ranks' processes hold stays flat. All ranks make each call, with no kernel
 * running. */
#ifndef BENCH_SOAK_GROWTH_H
#define BENCH_SOAK_GROWTH_H

#include "harness/gauges.h"
#include "program/rank.h"

/* Starts zeroed. The first sample is the baseline. */
typedef struct soak_growth {
    int64_t first[BENCH_GAUGES];
    int64_t last[BENCH_GAUGES];
    uint32_t samples;
    uint32_t gpu_rises;
} soak_growth_t;

/* Prints the readings on standard error. */
void soak_growth_sample(soak_growth_t *growth, const bench_rank_t *rank, uint64_t elapsed);

/* Prints a row for each gauge, and returns whether any rank has leaked. */
bool soak_growth_judge(const soak_growth_t *growth, const bench_rank_t *rank, uint64_t largest);

#endif
