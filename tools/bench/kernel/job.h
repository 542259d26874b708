/* What the host hands to a kernel, and what it gets back. */
#ifndef BENCH_KERNEL_JOB_H
#define BENCH_KERNEL_JOB_H

#include <ccomm/types.h>

enum {
    BENCH_MAX_SAMPLES = 64,
    /* The first round trip waits for the peer's launch, and wakes the proxies. */
    BENCH_WARM_UP_ROUNDS = 2,
    BENCH_RING_DEPTH = 8192,
    BENCH_REQUEST_WORDS = 4,
    BENCH_LINE_WORDS = 16,
    BENCH_SLICED_WARPS = 16,
};

/* The data is `count` pieces, each in a cell of `pitch` bytes, at equal offsets on both ranks. */
typedef struct bench_layout {
    uint64_t bytes; /* Of one piece. */
    uint64_t pitch; /* Equal to `bytes`, or a multiple of 16. */
    uint32_t count;
    uint32_t scattered; /* Pieces go last to first, at irregular places in their cells. */
} bench_layout_t;

/* In the device's memory, because a store across PCIe would delay the next release. */
typedef struct bench_report {
    uint64_t wrong;
    uint64_t arrivals;
    uint64_t stamps[BENCH_MAX_SAMPLES + 1];
    uint64_t ring_head[BENCH_LINE_WORDS];
    uint64_t known_tail[BENCH_LINE_WORDS];
} bench_report_t;

/* In pinned memory, between a floor's kernel and its host thread. Each counter has a cache line. */
typedef struct bench_pinned {
    uint64_t asked[BENCH_LINE_WORDS];
    uint64_t done[BENCH_LINE_WORDS];
    uint64_t ring[BENCH_RING_DEPTH * BENCH_REQUEST_WORDS];
} bench_pinned_t;

typedef struct bench_job {
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_pipe_t pipe;
    ccomm_ref_t local;
    ccomm_ref_t remote;
    bench_layout_t layout;

    /* What a floor has in place of a channel: its flag or its packets at each end. */
    uint64_t *wire_in;
    uint64_t *wire_out;
    bench_pinned_t *pinned;

    bench_report_t *report;
    uint64_t key;    /* New for every launch, and the same on both ranks. */
    uint32_t leads;  /* This rank has the data, and sends first. */
    uint32_t rounds; /* Round trips, or passes over the layout, in one sample. */
    /* A ping-pong's messages are numbered from `before` + 1 to `last`, and no number recurs. */
    uint32_t before;
    uint32_t last;
    uint32_t blocks;
    uint32_t shared_bytes; /* For each block. A launch lowers it to what the GPU has. */
    uint32_t cpu_block;
    ccomm_trace_t trace;
} bench_job_t;

typedef struct bench_kernel {
    const char *name;
    void (*on_cpu)(const bench_job_t *job);
    const void *(*gpu_entry)(void); /* Null in a build without CUDA. */
} bench_kernel_t;

#endif
