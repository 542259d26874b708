/* The traffic of a soak. Every rank makes the same draws, so all take the same steps. */
#ifndef BENCH_SOAK_TRAFFIC_H
#define BENCH_SOAK_TRAFFIC_H

#include "benchmarks/checked.h"

enum {
    SOAK_KINDS = 13
};

/* A fixture whose layout changes with each step. */
typedef struct soak_pair {
    bench_case_t spec;
    bench_fixture_t fixture;
} soak_pair_t;

typedef struct soak_traffic {
    bench_rank_t *rank;
    uint64_t largest;
    uint64_t draws;
    /* These last for the whole run. */
    soak_pair_t memory;
    soak_pair_t port;
    ccomm_coll_t *coll;
    bool has_memory; /* Every pair can map each other's. */

    uint64_t cycles;
    uint64_t steps[SOAK_KINDS];
    uint64_t wrong[SOAK_KINDS];
    bool failed;
} soak_traffic_t;

/* It must not move while it is open. */
void soak_traffic_open(soak_traffic_t *traffic, bench_rank_t *rank, uint64_t largest);

/*
 * Takes steps on the lasting channels, on new ones, and on a new communicator, and closes what it
 * opened. The first cycle takes every kind of step at the largest size, to fill the pools. No step
 * follows one with a wrong byte.
 */
void soak_traffic_cycle(soak_traffic_t *traffic);

/* Prints a row for each kind of step that was taken. */
void soak_traffic_print(const soak_traffic_t *traffic);

void soak_traffic_close(soak_traffic_t *traffic);

#endif
