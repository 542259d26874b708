/*
 * A workload is a run of calls of one collective, on sums and out of place, with its buffers. The
 * calls take turns among several pairs of buffers, so that they do not all find their input in
 * cache. Kernels fill and check the buffers, since the host would take longer than the calls do.
 */
#ifndef BENCH_HARNESS_WORKLOAD_H
#define BENCH_HARNESS_WORKLOAD_H

#include <ccomm/collectives.h>

#include "harness/floats.h"
#include "harness/replay.h"

enum {
    BENCH_CALLS = 20, /* In a run that is timed. */
    BENCH_PERIOD = 4093,
    BENCH_BF16_PERIOD = 251, /* bf16 tells whole numbers apart up to 256. */
    BENCH_RANK_STEP = 7,
};

#define BENCH_ROOT 0u

CCOMM_INLINE bool bench_sums(ccomm_collective_t collective)
{
    return collective == CCOMM_ALL_REDUCE || collective == CCOMM_REDUCE_SCATTER ||
           collective == CCOMM_REDUCE;
}

CCOMM_INLINE bool bench_sends_parts(ccomm_collective_t collective)
{
    return collective == CCOMM_REDUCE_SCATTER || collective == CCOMM_SCATTER ||
           collective == CCOMM_ALL_TO_ALL || collective == CCOMM_ALL_TO_ALL_V;
}

CCOMM_INLINE bool bench_receives_parts(ccomm_collective_t collective)
{
    return collective == CCOMM_ALL_GATHER || collective == CCOMM_GATHER ||
           collective == CCOMM_ALL_TO_ALL || collective == CCOMM_ALL_TO_ALL_V;
}

CCOMM_INLINE bool bench_starts_at_root(ccomm_collective_t collective)
{
    return collective == CCOMM_BROADCAST || collective == CCOMM_SCATTER;
}

CCOMM_INLINE bool bench_ends_at_root(ccomm_collective_t collective)
{
    return collective == CCOMM_REDUCE || collective == CCOMM_GATHER;
}

/* What kernels know of a workload. Its addresses lie at the same offsets of all ranks' regions. */
typedef struct bench_buffers {
    ccomm_collective_t collective;
    ccomm_type_t type;
    uint32_t rank;
    uint32_t ranks;
    uint32_t send_parts;
    uint32_t receive_parts;
    uint64_t elements; /* In one part. */
    uint64_t pitch;    /* In elements, from one pair of buffers to the next. */
    uint64_t pairs;
    uint64_t seed;
    char *send;
    char *receive;
    uint32_t *counts; /* Of an all-to-all-v, whose rows are elements: those sent, then received. */
    uint64_t *wrong;  /* A check adds the wrong bytes here. */
} bench_buffers_t;

/* Inputs differ by rank, index and run. They are whole numbers, so sums are exact in any order. */
CCOMM_INLINE float bench_input(const bench_buffers_t *job, uint32_t rank, uint64_t at)
{
    uint64_t step = (uint64_t)rank * BENCH_RANK_STEP;
    if (job->type == CCOMM_BFLOAT16)
        return (float)(uint32_t)((at + job->seed + step) % BENCH_BF16_PERIOD + 1);
    return (float)(uint32_t)((at + job->seed) % BENCH_PERIOD + 1 + step);
}

CCOMM_INLINE float bench_sum_of_inputs(const bench_buffers_t *job, uint64_t at)
{
    float total = 0;
    BENCH_NO_UNROLL
    for (uint32_t rank = 0; rank < job->ranks; rank++)
        total += bench_input(job, rank, at);
    return total;
}

#ifndef __CUDACC__
typedef struct bench_workload {
    bench_rank_t *rank;
    bench_buffers_t buffers;
    ccomm_memory_t *region;
    char *base; /* Of the region. */
    uint32_t calls;
} bench_workload_t;

/* `bytes` is one part. It holds elements of `type`, or uint8 if it is no multiple of those. */
bench_workload_t bench_workload_open(bench_rank_t *rank, ccomm_collective_t collective,
                                     ccomm_type_t type, uint64_t bytes, uint32_t calls);
void bench_workload_close(const bench_workload_t *work);

static inline uint64_t bench_part_bytes(const bench_workload_t *work)
{
    return work->buffers.elements * bench_element_bytes(work->buffers.type);
}

/* The call with this index in the run. */
ccomm_coll_call_t bench_workload_call(const bench_workload_t *work, uint32_t index);

/* Writes inputs that differ from the last ones, and clears the outputs. */
void bench_workload_fill(bench_workload_t *work);

/* Gives the wrong bytes of all ranks, which it adds to the rank's count. All ranks call it. */
uint64_t bench_workload_check(const bench_workload_t *work);

/* The same for the bytes that a check of the caller's own has counted. */
uint64_t bench_workload_tally(const bench_workload_t *work);

/* A caller is one way to make a workload's calls: with the library, or as a floor. */
typedef struct bench_caller {
    void (*call)(const void *data, const ccomm_coll_call_t *call, void *stream);
    const void *data;
} bench_caller_t;

bench_caller_t bench_library_caller(ccomm_coll_t *coll);

/* Gives the time of one call, and neither fills nor checks. All ranks call it. */
double bench_replay_calls(const bench_workload_t *work, bench_caller_t caller);

typedef struct bench_timing {
    double call_us;
    uint64_t wrong;
    bench_link_load_t busiest_link; /* Zeros where it was not counted. */
} bench_timing_t;

/* Fills the buffers, times a caller, and checks its results. All ranks call it. */
typedef bench_timing_t bench_time_fn(bench_workload_t *work, bench_caller_t caller);

bench_time_fn bench_time_calls;

/* How the library would run the calls. It is zero-copy if it is on any rank. All ranks call it. */
ccomm_plan_t bench_workload_plan(const bench_workload_t *work, ccomm_coll_t *coll);

/* A row with the figures of the library's calls, of which `plan` is one. */
bench_row_t bench_workload_row(const bench_workload_t *work, const char *variant,
                               const ccomm_plan_t *plan, bench_timing_t timing);

/* The most blocks that a call on the object can use. */
uint32_t bench_most_blocks(ccomm_coll_t *coll);

/* Under --types and --replay-order, a benchmark measures each size in several conditions. */
typedef struct bench_conditions {
    ccomm_type_t type;
    ccomm_graph_mixing_t mixing;
} bench_conditions_t;

/* Adds the unusual conditions to a variant, each after a comma. */
bench_cell_t bench_variant_in(const char *variant, bench_conditions_t conditions);

/* Lists the types that --types asks for, as far as they differ at this size. Gives their number. */
int bench_list_types(const bench_rank_t *rank, uint64_t bytes, ccomm_type_t *types);

/* Lists the values of `graph_mixing` that --replay-order asks for. Gives their number. */
int bench_list_mixings(const bench_rank_t *rank, ccomm_graph_mixing_t *mixings);
#endif

#endif
