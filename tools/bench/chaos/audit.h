/* Looks for leaks, by comparing what a process holds each time that it has no communicator. */
#ifndef BENCH_CHAOS_AUDIT_H
#define BENCH_CHAOS_AUDIT_H

#include "chaos/orders.h"
#include "program/rank.h"

/* Starts zeroed. The first reading of each gauge is its baseline. */
typedef struct chaos_audit {
    bool known[CHAOS_GAUGES];
    int64_t baseline[CHAOS_GAUGES];
} chaos_audit_t;

/* Fills in the report's growth and leaks. */
void chaos_audit(chaos_audit_t *audit, const bench_rank_t *rank, bool alone,
                 chaos_report_t *report);

#endif
