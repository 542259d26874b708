/*
 * What every library's driver shares: two ranks as processes on GPU 0, the cases, the checks and
 * the clock. A driver only says how its library sends, as contenders (see kernels.h). Each case
 * prints the fastest contender as a line of JSON. Both ranks make every call.
 */
#ifndef BENCH_PEERS_HARNESS_H
#define BENCH_PEERS_HARNESS_H

#include <cuda_runtime.h>

#include <functional>
#include <string>
#include <vector>

#include "kernel/pattern.h"

enum : uint64_t {
    PEERS_DATA_BYTES = 64 << 20,
    PEERS_MESSAGE_BYTES = 256 << 10, /* The most that one block sends at once. */
    /* A flag's latency depends on its address. Places lie a page and a line apart. */
    PEERS_PLACES = 32,
    PEERS_PLACE_SKEW = 33 * 128,
    PEERS_NARROW_THREADS = 512,
    PEERS_RING_DEPTH = 8192,
    PEERS_RING_REQUESTS = 8192, /* In one pass. */
};

struct peers_report_t {
    uint64_t nanoseconds;
    uint64_t wrong;
};

struct peers_job_t {
    char *data;      /* This rank's region, moved on by `offset`. */
    uint64_t offset; /* The same on both ranks. */
    bench_layout_t layout;
    uint64_t key;
    int rank;
    uint32_t rounds;
    /* A ping-pong's messages are numbered from `before` + 1 to `last`, and no number recurs. */
    uint32_t before;
    uint32_t first_timed;
    uint32_t last;
    uint32_t *finished_blocks;
    peers_report_t *report;
};

struct peers_candidate_t {
    std::string setting;
    char *data;         /* Null if it moves none. */
    const void *narrow; /* For up to PEERS_NARROW_THREADS, which can each have more registers. */
    const void *wide;
    const void *checked; /* Null for a stream. */
    std::vector<uint32_t> block_sizes;
    uint32_t shared_bytes;
    bool one_thread_calls;
    uint32_t places;
    std::function<const void *(uint32_t place)> end; /* The kernel's first argument. */
};

using peers_candidates_t = std::vector<peers_candidate_t>;

inline uint64_t peers_place_offset(uint32_t place)
{
    return place * (PEERS_MESSAGE_BYTES + PEERS_PLACE_SKEW);
}

/* Forks, so it comes before any CUDA call. Returns the rank. */
int peers_start();

/* Leaves without a library's teardown, which is not measured and can be slow. */
[[noreturn]] void peers_finish();

[[noreturn]] void peers_fail(const std::string &what, const char *why);
void peers_check(cudaError_t status);

/* Copies rank 0's bytes to rank 1. */
void peers_broadcast(void *data, size_t bytes);

/* These take ping-pongs. Messages go in every size up to PEERS_MESSAGE_BYTES. */
void peers_measure_signal(const char *benchmark, const char *variant,
                          const peers_candidates_t &candidates);
void peers_measure_messages(const char *benchmark, const peers_candidates_t &candidates);
void peers_measure_port_puts(const char *link, const peers_candidates_t &candidates);

/* These take streams. A batch has one producer, and `single` has any number. */
void peers_measure_bandwidth(const peers_candidates_t &candidates);
void peers_measure_ring(const peers_candidate_t &batch, const peers_candidate_t &single);
void peers_measure_port_rates(const char *link, const peers_candidates_t &candidates);

#endif
