/* A benchmark describes each of its rows as a case, and the harness does the rest. */
#ifndef BENCH_HARNESS_CASE_H
#define BENCH_HARNESS_CASE_H

#include "program/output.h"
#include "program/rank.h"

enum {
    BENCH_MAX_CANDIDATES = 12
};

/* What a floor's host thread works with, in place of a proxy. */
typedef struct bench_service {
    bench_device_t *device;
    const bench_job_t *job;
    bench_pinned_t *pinned;
    uint64_t *host_wire_out; /* The job's wire_out for this thread, or null in GPU memory. */
    int socket;              /* To the peer, on the tcp link. */
} bench_service_t;

/* Runs beside one launch, and returns when it has served all of it. */
typedef void bench_serve_fn(const bench_service_t *service);

/* One way to do a case's work. */
typedef struct bench_candidate {
    const bench_kernel_t *kernel;
    uint32_t blocks;
    uint32_t threads;
    bool moves_no_data;
    /* For a floor with a host thread, indexed by link. A link that has none gets no floor. */
    bench_serve_fn *const *serve;
    /* The same for the rank that a stream goes to, on the links where it has work too. */
    bench_serve_fn *const *receive;
} bench_candidate_t;

/* The fastest of them is measured. */
typedef struct bench_candidates {
    bench_candidate_t each[BENCH_MAX_CANDIDATES];
    int count;
} bench_candidates_t;

typedef enum bench_traffic {
    BENCH_LATENCY,   /* Kernels of kernel/ping_pong.h. */
    BENCH_BANDWIDTH, /* Kernels of kernel/stream.h, in bytes a second. */
    BENCH_RATE,      /* The same, in pieces a second. */
} bench_traffic_t;

typedef struct bench_case {
    const char *variant;
    bench_traffic_t traffic;
    bench_layout_t layout;
    ccomm_memory_kind_t data_memory;

    ccomm_channel_kind_t channel_kind;
    ccomm_memory_kind_t signal_memory; /* For the floor's flag too. */
    int ring_depth;
    uint64_t packet_bytes;  /* Of one round; 0 for no packet buffer. */
    uint64_t pipe_capacity; /* 0 for no pipe. */
    uint32_t slices;        /* Of the packets or the pipe; 0 for one. */
    uint32_t shared_bytes;
    ccomm_trace_t trace;

    bench_candidates_t library;
    bench_candidates_t floor;
    const bench_kernel_t *checker; /* A latency case's BENCH_CHECKED_PING_PONG. */
} bench_case_t;

/* Measures, checks and prints one row. All ranks call it with the same case. */
void bench_measure(bench_rank_t *rank, const bench_case_t *spec);

/* A row for each number of blocks, doubling from 1. It sets `variant`, and every `blocks`. */
void bench_measure_by_blocks(bench_rank_t *rank, bench_case_t spec);

/* A bare socket cannot reach GPU memory, so with `--link tcp` a GPU gets a row of host memory too.
 */
void bench_measure_host_buffers(bench_rank_t *rank, bench_case_t spec, const char *variant);

/* On a GPU, a further row with a slice for each warp, if that gives each some whole KiB. */
void bench_measure_by_warps(bench_rank_t *rank, bench_case_t spec, const bench_kernel_t *kernel,
                            const bench_kernel_t *checker);

static inline bench_layout_t bench_adjacent(uint64_t bytes, uint32_t count)
{
    return (bench_layout_t){.bytes = bytes, .pitch = bytes, .count = count};
}

static inline bench_candidates_t bench_only(bench_candidate_t candidate)
{
    return (bench_candidates_t){{candidate}, 1};
}

/*
 * Adds up to `count` block sizes for a kernel: the one that gives each thread `thread_bytes` of the
 * data, then half of that, and so on. A CPU has one block size.
 */
void bench_add_block_sizes(const bench_rank_t *rank, bench_candidates_t *candidates,
                           const bench_kernel_t *kernel, uint64_t bytes, uint32_t thread_bytes,
                           int count);

#endif
