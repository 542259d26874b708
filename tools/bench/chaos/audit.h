/* Looks for leaks, by comparing what a process holds each time that it has no communicator. */
#ifndef BENCH_CHAOS_AUDIT_H
#define BENCH_CHAOS_AUDIT_H

#include "chaos/orders.h"
#include "program/rank.h"

/* Starts zeroed. The first reading of each gauge is its baseline. */
typedef struct leak_baseline {
    bool known[CHAOS_GAUGES];
    int64_t baseline[CHAOS_GAUGES];
} leak_baseline_t;

/* Fills in the report's growth and leaks. */
void compare_with_baseline(leak_baseline_t *gauges, const bench_rank_t *rank, bool alone,
                           chaos_report_t *report);

#endif
