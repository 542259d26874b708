/*
 * The harness measures a case, which is one row of results. It opens a fixture of memory and
 * channels, checks the data, picks the fastest candidate kernel for the library and for the floor,
 * and then times those two in alternating trials. A trial is one launch on every rank.
 */
#ifndef BENCH_HARNESS_HARNESS_H
#define BENCH_HARNESS_HARNESS_H

#include <ccomm/collectives.h>

#include "bench.h"

/* A benchmark describes each of its rows as a case. */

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

/* One way to do a case's work: a kernel and the shape of its grid. */
typedef struct bench_candidate {
    const bench_kernel_t *kernel;
    uint32_t blocks;
    uint32_t threads;
    bool moves_no_data;
    /*
     * If the floor has a host thread, its function for each link. A link without one gets no floor.
     */
    bench_serve_fn *const *serve;
    /* The same for the receiving rank of a stream, on the links where that rank has work too. */
    bench_serve_fn *const *receive;
} bench_candidate_t;

/* The harness tries them all, and measures the fastest. */
typedef struct bench_candidates {
    bench_candidate_t each[BENCH_MAX_CANDIDATES];
    int count;
} bench_candidates_t;

typedef enum bench_traffic {
    BENCH_LATENCY,   /* Kernels of ping_pong.h. */
    BENCH_BANDWIDTH, /* Kernels of stream.h, in bytes a second. */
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
    ccomm_counters_t counters; /* BENCH_COUNTERS of them, or zeros. */

    bench_candidates_t library;
    bench_candidates_t floor;
    const bench_kernel_t *checker; /* A latency case's BENCH_CHECKED_PING_PONG. */
} bench_case_t;

/* Measures, checks and prints one row. All ranks call it with the same case. */
void bench_measure(bench_rank_t *rank, const bench_case_t *spec);

/*
 * Measures a row for each number of blocks, doubling from 1. It sets each `blocks`, and puts their
 * number before any `variant`.
 */
void bench_measure_by_blocks(bench_rank_t *rank, bench_case_t spec);

/* A bare socket cannot reach GPU memory, so with `--link tcp` a GPU gets a row of host memory too.
 */
void bench_measure_host_buffers(bench_rank_t *rank, bench_case_t spec, const char *variant);

/* On a GPU, measures a further row with a slice for each warp, if each slice is whole KiB. */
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

/*
 * A fixture is the memory and the channels of one case. A flag's latency depends on where its
 * address falls in the GPU's cache, so a fixture has several placements of them, and the library
 * and the floor use each in turn.
 */

enum {
    BENCH_MAX_PLACEMENTS = 32,
    /*
     * Placements lie a page and a line apart, so that they differ in both. A channel's semaphore
     * takes a line, and so does a counter.
     */
    BENCH_PLACEMENT_LINES = 33,
    BENCH_COUNTERS = BENCH_MAX_PLACEMENTS * BENCH_PLACEMENT_LINES,
};

/* A region on each rank of the pair, divided among the placements. */
typedef struct bench_region {
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
    uint64_t stride;
} bench_region_t;

typedef struct bench_fixture {
    bench_rank_t *rank;
    const bench_case_t *spec;
    uint32_t placements;
    bench_region_t data;
    bench_region_t wire;
    ccomm_memory_t *report;
    ccomm_memory_t *pinned;
    ccomm_channel_set_t *channels;
    ccomm_packet_buffer_t *packets[BENCH_MAX_PLACEMENTS];
    ccomm_pipe_set_t *pipes; /* A stream for each placement. */
    ccomm_link_t link;       /* CCOMM_LINK_AUTO for memory channels. */
    uint32_t messages;       /* How many the ping-pongs have sent. */
    bool on_host;            /* The CPU can reach the data and the flags. */
    int socket;              /* For the tcp link's floor, or -1. */
} bench_fixture_t;

/* Returns false on all ranks, with nothing open, if a pair cannot have memory channels. */
bool bench_fixture_open(bench_rank_t *rank, const bench_case_t *spec, bench_fixture_t *fixture);
void bench_fixture_close(bench_fixture_t *fixture);

/* Makes a job with the handles and addresses of one placement. */
bench_job_t bench_fixture_job(const bench_fixture_t *fixture, uint32_t placement);

bench_service_t bench_fixture_service(const bench_fixture_t *fixture, uint32_t placement,
                                      const bench_job_t *job);

/* The data before and after a launch. */

/* Clears the report, and fills the local data with random bytes that differ from the peer's. */
void bench_fill_data(const bench_rank_t *rank, bench_job_t job);

/*
 * Adds the wrong bytes to the report. The pieces must be the leader's if `moved`, and all other
 * bytes as they were.
 */
void bench_verify_data(const bench_rank_t *rank, bench_job_t job, bool moved);

/* One launch on every rank, from new data to its check. */

typedef struct bench_plan {
    const bench_candidate_t *candidate;
    uint32_t rounds; /* In each sample. */
    uint32_t samples;
} bench_plan_t;

/*
 * Runs a trial, and adds the wrong bytes of all ranks to the rank's count. `turn` chooses the
 * placement and which rank leads. It gives the nanoseconds that a round took in each sample, or
 * zeros if this rank launched nothing.
 */
void bench_run_trial(bench_fixture_t *fixture, bench_plan_t plan, uint32_t turn, double *round_ns);

/* The tcp link's floor: a TCP socket between the ranks of a pair, with no frames and no checks. */

/* Both spin until all the bytes have moved, as a proxy would. */
void bench_socket_send(int socket, const void *data, uint64_t bytes);
void bench_socket_receive(int socket, void *data, uint64_t bytes);

/* The benchmarks' checked traffic, with no timing. Wrong bytes are added to the rank's count. */

/* Each is a BENCH_CHECKED_PING_PONG. */
extern const bench_kernel_t *const bench_checked_put;
extern const bench_kernel_t *const bench_checked_get;
extern const bench_kernel_t *const bench_checked_port_put;
extern const bench_kernel_t *const bench_checked_packets;
extern const bench_kernel_t *const bench_checked_pipe;

/* The host puts the pieces of the fixture's layout, as one list of pages. */
void bench_check_host_put(const bench_fixture_t *fixture, bool on_stream);

/*
 * Makes a few calls on new buffers. If `coll` is null, it creates one, and registers the buffers
 * with it.
 */
void bench_check_collective(bench_rank_t *rank, ccomm_coll_t *coll, ccomm_collective_t collective,
                            uint64_t bytes);

#endif
