/* One rank's life, and what its benchmarks share. */
#ifndef BENCH_PROGRAM_RANK_H
#define BENCH_PROGRAM_RANK_H

#include <ccomm/ccomm.h>

#include "harness/device.h"
#include "program/options.h"
#include "program/table.h"

typedef struct bench_start {
    const bench_options_t *options;
    const char *started_as; /* "threads", "processes" or the launcher's name. */
    const ccomm_id_t *id;   /* Null under a launcher. */
    int rank;
    int local_rank;
    int size;
} bench_start_t;

typedef struct bench_rank {
    const bench_start_t *start;
    const bench_benchmark_t *benchmark; /* The one that is running. */
    bench_device_t *device;
    ccomm_context_t *context;
    ccomm_context_info_t context_info;
    ccomm_comm_t *comm;
    int number;
    int peer; /* The last of an odd number of ranks has itself, and launches nothing. */
    int ranks_on_device;
    bool on_gpu;
    bool left_out; /* Something that was asked for gave no row. Only rank 0 knows. */

    /* These stay equal on all ranks, so all take the same steps. */
    int cores;
    uint64_t seed;
    uint64_t launches;
    uint64_t wrong;
    bool leaked;
} bench_rank_t;

static inline int bench_peer_of(int rank, int size)
{
    return (rank ^ 1) < size ? rank ^ 1 : rank;
}

/* For --nodes. All nodes but the last are equal, and 0 leaves the ranks where they are. */
int bench_ranks_per_node(const bench_start_t *start);

/* Runs the chosen benchmarks, and returns an exit status. */
int bench_run_rank(const bench_start_t *start);

typedef struct bench_tally {
    uint64_t sum;
    uint64_t least;
    uint64_t most;
} bench_tally_t;

/* Combines a value from every rank. */
bench_tally_t bench_tally(const bench_rank_t *rank, uint64_t value);

/* Gives the rank its device and its context. */
void bench_open_device(bench_rank_t *rank);

/* A new context on the rank's device. */
ccomm_context_t *bench_create_context(const bench_rank_t *rank);

/* The most heap that the GPU's driver needs for the addresses which the rank has in quarantine. */
int64_t bench_quarantine_heap(const bench_rank_t *rank);

#endif
