/* A worker's buffer, which it keeps for life, and the checked exchange that runs over it. */
#ifndef BENCH_CHAOS_TRAFFIC_H
#define BENCH_CHAOS_TRAFFIC_H

#include <ccomm/ccomm.h>

#include "chaos/orders.h"
#include "program/rank.h"

typedef struct chaos_traffic {
    bench_rank_t *rank;
    ccomm_memory_t *memory;
    bench_job_t job;
} chaos_traffic_t;

void chaos_traffic_open(chaos_traffic_t *traffic, bench_rank_t *rank);

/* Prepares launches over these meshes. */
void chaos_traffic_plan(chaos_traffic_t *traffic, const chaos_round_t *round,
                        ccomm_mesh_t *const *meshes);

/* Runs one kernel to its end, and adds to the report. Gives the kernel's first error. */
ccomm_status_t chaos_traffic_launch(chaos_traffic_t *traffic, chaos_report_t *report);

/* Whether what was written at the start can still be read. */
bool chaos_traffic_intact(const chaos_traffic_t *traffic);

#endif
