/*
 * The collectives, on sums and out of place. A size is one rank's part, which holds fp32 elements,
 * or bytes if it is no multiple of 4. The calls of a run take turns among several pairs of buffers,
 * so that they do not all find their input in cache.
 */
#ifndef __CUDACC__
#include <ccomm/collectives.h>
#include <stdlib.h>

#include "harness/harness.h"

enum {
    CALLS = 20,
    UNTIMED_CALLS = 3,
    SAMPLES = 5,
    ROTATION_BYTES = 64 << 20,
    PITCH_GRAIN = 256,
    PERIOD = 4093,
};

typedef struct workload {
    bench_rank_t *rank;
    ccomm_coll_t *coll;
    ccomm_coll_call_t call; /* On the first pair of buffers. */
    size_t elements;        /* In one part. */
    size_t element_bytes;
    size_t send_parts;
    size_t receive_parts;
    size_t pitch; /* In elements, from one pair of buffers to the next. */
    size_t pairs;
    size_t calls;
    uint64_t seed;
    ccomm_memory_t *send;
    ccomm_memory_t *receive;
    ccomm_memory_t *counts; /* Those sent, then those received. */
} workload_t;

/*
 * Inputs are whole numbers, so that sums are exact in any order. They differ by rank, index and
 * run.
 */
static float input(const workload_t *work, size_t rank, size_t at)
{
    return (float)((at + work->seed) % PERIOD + 1 + rank * 7);
}

/* Gives the rows that one rank sends another: from half of the capacity to all of it. */
static uint32_t rows(const workload_t *work, size_t from, size_t to)
{
    return (uint32_t)(work->call.capacity - work->call.capacity * ((from + 2 * to) % 5) / 8);
}

static float sum(const workload_t *work, size_t at)
{
    size_t size = (size_t)work->rank->start->size;
    size_t steps = size * (size - 1) / 2;
    return (float)size * input(work, 0, at) + (float)(steps * 7);
}

/* What lands in an element of a part, in the pair of buffers at `base`; 0 for nothing. */
static float expected(const workload_t *work, size_t base, size_t part, size_t index)
{
    size_t rank = (size_t)work->rank->number;
    size_t at = base + (work->send_parts > 1 ? rank * work->elements : 0) + index;
    switch (work->call.collective) {
    case CCOMM_ALL_REDUCE:
    case CCOMM_REDUCE_SCATTER:
        return sum(work, at);
    case CCOMM_REDUCE:
        return rank == 0 ? sum(work, at) : 0;
    case CCOMM_ALL_TO_ALL_V:
        return index < rows(work, part, rank) ? input(work, part, at) : 0;
    default:
        return input(work, part, at);
    }
}

/* A byte keeps the low bits of the number, as a sum of bytes does. */
static void store(const workload_t *work, void *data, size_t at, float number)
{
    if (work->call.type == CCOMM_FLOAT32)
        ((float *)data)[at] = number;
    else
        ((uint8_t *)data)[at] = (uint8_t)(uint32_t)number;
}

static bool differs(const workload_t *work, const void *data, size_t at, float number)
{
    if (work->call.type == CCOMM_FLOAT32)
        return ((const float *)data)[at] != number;
    return ((const uint8_t *)data)[at] != (uint8_t)(uint32_t)number;
}

static void fill(workload_t *work)
{
    size_t size = (size_t)work->rank->start->size;
    size_t count = work->pairs * work->pitch;
    work->seed = (work->rank->seed + work->rank->launches++) % PERIOD;
    void *data = bench_allocate(count, work->element_bytes);
    bench_must(ccomm_memory_write(work->receive, 0, data, count * work->element_bytes));
    for (size_t i = 0; i < count; i++)
        store(work, data, i, input(work, (size_t)work->rank->number, i));
    bench_must(ccomm_memory_write(work->send, 0, data, count * work->element_bytes));
    free(data);

    uint32_t *counts = bench_allocate(2 * size, sizeof *counts);
    for (size_t peer = 0; peer < size; peer++)
        counts[peer] = rows(work, (size_t)work->rank->number, peer);
    bench_must(ccomm_memory_write(work->counts, 0, counts, 2 * size * sizeof *counts));
    free(counts);
}

static uint64_t count_wrong_counts(const workload_t *work)
{
    size_t size = (size_t)work->rank->start->size;
    uint64_t wrong = 0;
    for (size_t peer = 0; work->call.collective == CCOMM_ALL_TO_ALL_V && peer < size; peer++) {
        uint32_t count = 0;
        bench_must(
            ccomm_memory_read(work->counts, (size + peer) * sizeof count, &count, sizeof count));
        wrong += count != rows(work, peer, (size_t)work->rank->number);
    }
    return wrong;
}

static uint64_t count_wrong_bytes(const workload_t *work)
{
    size_t count = work->pairs * work->pitch;
    void *data = bench_allocate(count, work->element_bytes);
    bench_must(ccomm_memory_read(work->receive, 0, data, count * work->element_bytes));
    uint64_t wrong = count_wrong_counts(work);
    for (size_t base = 0; base < count; base += work->pitch) {
        size_t at = base;
        for (size_t part = 0; part < work->receive_parts; part++)
            for (size_t i = 0; i < work->elements; i++)
                wrong += differs(work, data, at++, expected(work, base, part, i));
        while (at < base + work->pitch)
            wrong += differs(work, data, at++, 0);
    }
    free(data);
    return wrong * work->element_bytes;
}

static void make_calls(const void *data, void *stream)
{
    const workload_t *work = data;
    for (size_t i = 0; i < work->calls; i++) {
        ccomm_coll_call_t call = work->call;
        size_t offset = i % work->pairs * work->pitch * work->element_bytes;
        call.send = (const char *)call.send + offset;
        call.receive = (char *)call.receive + offset;
        bench_must(ccomm_coll_run(work->coll, &call, stream));
    }
}

static size_t most_parts(const workload_t *work)
{
    return work->send_parts > work->receive_parts ? work->send_parts : work->receive_parts;
}

static void measure(workload_t *work, ccomm_plan_t plan)
{
    bench_rank_t *rank = work->rank;
    double run_us[SAMPLES];
    fill(work);
    bench_replay(rank, make_calls, work, rank->on_gpu ? 5 : 1, SAMPLES, run_us);
    bench_must(ccomm_comm_error(rank->comm, NULL));
    bench_sort(run_us, SAMPLES);

    bench_row_t row = bench_row(ccomm_algorithm_name(plan.algorithm));
    uint64_t slowest_ns = bench_tally(rank, (uint64_t)(run_us[SAMPLES / 2] * 1e3)).most;
    row.bytes = work->elements * work->element_bytes;
    row.median_us = (double)slowest_ns / 1e3 / (double)work->calls;
    row.unit = BENCH_COLLECTIVE_UNIT;
    row.value = row.bytes ? (double)(row.bytes * most_parts(work)) / row.median_us / 1e3 : 0;
    row.blocks = plan.blocks;
    row.threads = rank->on_gpu ? plan.threads : 1;
    row.samples = SAMPLES;
    row.wrong = bench_tally(rank, count_wrong_bytes(work)).sum;
    rank->wrong += row.wrong;
    bench_print_row(rank, &row);
}

static void *allocate(const bench_rank_t *rank, size_t bytes, ccomm_memory_t **memory)
{
    ccomm_ref_t ref = {0};
    bench_must(ccomm_memory_alloc(rank->context, bytes, CCOMM_MEMORY_DEVICE, memory));
    bench_must(ccomm_memory_ref(*memory, &ref));
    return ref.address;
}

static workload_t open_workload(bench_rank_t *rank, ccomm_collective_t collective, uint64_t bytes,
                                size_t calls)
{
    size_t size = (size_t)rank->start->size;
    bool has_rows = collective == CCOMM_ALL_TO_ALL_V;
    bool both = has_rows || collective == CCOMM_ALL_TO_ALL;
    bool in_floats = bytes % sizeof(float) == 0;
    size_t element_bytes = in_floats ? sizeof(float) : 1;
    workload_t work = {.rank = rank,
                       .elements = bytes / element_bytes,
                       .element_bytes = element_bytes,
                       .send_parts = both || collective == CCOMM_REDUCE_SCATTER ? size : 1,
                       .receive_parts = both || collective == CCOMM_ALL_GATHER ? size : 1};
    work.pitch = (work.elements * most_parts(&work) / PITCH_GRAIN + 1) * PITCH_GRAIN;
    work.pairs = ROTATION_BYTES / (work.pitch * element_bytes) + 1;
    work.pairs = work.pairs < calls ? work.pairs : calls;
    work.calls = rank->on_gpu ? calls : work.pairs;

    size_t buffer_bytes = work.pairs * work.pitch * element_bytes;
    uint32_t *counts = allocate(rank, 2 * size * sizeof *counts, &work.counts);
    work.call = (ccomm_coll_call_t){sizeof work.call,
                                    collective,
                                    .send = allocate(rank, buffer_bytes, &work.send),
                                    .receive = allocate(rank, buffer_bytes, &work.receive),
                                    .count = has_rows ? 1 : work.elements,
                                    .type = in_floats ? CCOMM_FLOAT32 : CCOMM_UINT8,
                                    .send_counts = counts,
                                    .receive_counts = counts + size,
                                    .capacity = work.elements};
    return work;
}

static void close_workload(const workload_t *work)
{
    bench_must(ccomm_memory_close(work->send));
    bench_must(ccomm_memory_close(work->receive));
    bench_must(ccomm_memory_close(work->counts));
    bench_must(ccomm_comm_barrier(work->rank->comm));
}

void bench_check_collective(bench_rank_t *rank, ccomm_coll_t *coll, ccomm_collective_t collective,
                            uint64_t bytes)
{
    /* Most random sizes would otherwise test only sums of bytes. */
    bytes = bench_round_up(bytes, sizeof(float));
    workload_t work = open_workload(rank, collective, bytes, UNTIMED_CALLS);
    work.coll = coll;
    if (!coll) {
        bench_must(ccomm_coll_create(rank->comm, NULL, &work.coll));
        bench_must(ccomm_coll_register(work.coll, work.receive));
    }
    fill(&work);
    /* Between these barriers no rank makes a call that could wait for another's kernel. */
    bench_must(ccomm_comm_barrier(rank->comm));
    make_calls(&work, rank->device->copy_stream);
    rank->device->ops->drain(rank->device);
    bench_must(ccomm_comm_error(rank->comm, NULL));
    bench_must(ccomm_comm_barrier(rank->comm));
    rank->wrong += bench_tally(rank, count_wrong_bytes(&work)).sum;
    if (!coll)
        bench_must(ccomm_coll_destroy(work.coll));
    close_workload(&work);
}

static void run(bench_rank_t *rank, ccomm_collective_t collective, uint64_t bytes)
{
    workload_t work = open_workload(rank, collective, bytes, CALLS);
    bench_must(ccomm_coll_create(rank->comm, NULL, &work.coll));
    ccomm_plan_t plain = {0};
    ccomm_plan_t registered = {0};
    bench_must(ccomm_coll_plan(work.coll, &work.call, &plain));
    if (plain.algorithm != CCOMM_ALGORITHM_ZERO_COPY)
        measure(&work, plain);
    bench_must(ccomm_coll_register(work.coll, work.receive));
    bench_must(ccomm_coll_plan(work.coll, &work.call, &registered));
    if (registered.algorithm == CCOMM_ALGORITHM_ZERO_COPY)
        measure(&work, registered);

    bench_must(ccomm_coll_destroy(work.coll));
    close_workload(&work);
}

#define DEFINE(function, collective)  \
    BENCH_DEFINE(function)            \
    {                                 \
        run(rank, collective, bytes); \
    }

DEFINE(bench_all_reduce, CCOMM_ALL_REDUCE)
DEFINE(bench_reduce_scatter, CCOMM_REDUCE_SCATTER)
DEFINE(bench_all_gather, CCOMM_ALL_GATHER)
DEFINE(bench_broadcast, CCOMM_BROADCAST)
DEFINE(bench_reduce, CCOMM_REDUCE)
DEFINE(bench_all_to_all, CCOMM_ALL_TO_ALL)
DEFINE(bench_all_to_all_v, CCOMM_ALL_TO_ALL_V)
#endif
