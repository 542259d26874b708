/*
 * What the drivers of the device APIs share: two ranks as processes on GPU 0, the cases, the checks
 * and the clock. A driver only says how its library sends, as candidates for the kernels at the end
 * of this file. Each case prints the fastest candidate as a line of JSON. Both ranks make every
 * call.
 */
#ifndef BENCH_PEERS_HARNESS_H
#define BENCH_PEERS_HARNESS_H

#include <cuda_runtime.h>
#include <functional>
#include <string>
#include <vector>

#include "harness/kernel.h"
#include "peers/ranks.h"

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

/* Calls peers_fork(), so it comes before any CUDA call. Returns the rank. */
int peers_start();

void peers_check(cudaError_t status);

/* These take ping-pongs. Messages go in every size up to PEERS_MESSAGE_BYTES. */
void peers_measure_signal(const char *benchmark, const std::string &variant,
                          const peers_candidates_t &candidates);
void peers_measure_messages(const char *benchmark, const peers_candidates_t &candidates);
void peers_measure_port_puts(const std::string &variant, const peers_candidates_t &candidates);

/* These take streams. `remark` follows the name of each row. */
void peers_measure_bandwidth(const peers_candidates_t &candidates);
void peers_measure_ring(const peers_candidate_t &candidate);
void peers_measure_batched_ring(const peers_candidate_t &candidate);
void peers_measure_port_rates(const char *link, const char *remark,
                              const peers_candidate_t &candidate);

/*
 * The two kernels that time every library. Each is given a class that derives from peers_link_t.
 *
 *     A ping-pong, run by one block:  void send(uint32_t message), void receive(uint32_t message)
 *     A stream, run by any grid:      void pass(), void settle()
 *
 * receive() ends with a barrier unless the case says otherwise. pass() sends the job's layout once
 * from rank 0. One thread on each rank then calls settle(), after which the data has arrived.
 */

#define PEERS_DELAY_NS 20000u

template <typename handles_t> struct peers_link_t {
    using end_t = handles_t;
    static constexpr bool one_thread_calls = false;

    const end_t &end;
    const peers_job_t &job;

    __device__ peers_link_t(const end_t &end, const peers_job_t &job) : end(end), job(job)
    {
    }

    __device__ void settle()
    {
    }
};

template <typename handles_t> struct peers_thread_link_t : peers_link_t<handles_t> {
    using peers_link_t<handles_t>::peers_link_t;
    static constexpr bool one_thread_calls = true;
};

template <typename link_t>
constexpr uint32_t peers_most_threads = link_t::one_thread_calls ? PEERS_NARROW_THREADS : 1024;

__device__ inline uint32_t peers_grid_thread()
{
    return blockIdx.x * blockDim.x + threadIdx.x;
}

__device__ inline uint32_t peers_grid_threads()
{
    return gridDim.x * blockDim.x;
}

/* The grid writes a key's random words over the layout's pieces, or compares the two. */
__device__ inline void peers_visit(const peers_job_t &job, uint64_t key, bool write)
{
    uint32_t piece_words = job.layout.bytes / BENCH_WORD_BYTES;
    for (uint32_t i = peers_grid_thread(); i < piece_words * job.layout.count;
         i += peers_grid_threads()) {
        char *piece = job.data + bench_piece_offset(job.layout, i / piece_words);
        uint64_t *word = (uint64_t *)piece + i % piece_words;
        if (write)
            *word = bench_random(key, i);
        else if (*word != bench_random(key, i))
            job.report->wrong = 1;
    }
}

/*
 * Gives every message new data, which the receiver checks at once. The sender delays first, so that
 * a wait that ends early shows even where there is no data.
 */
template <typename link_t> struct peers_checked_t : peers_link_t<typename link_t::end_t> {
    link_t link;
    uint64_t sent_at = 0;

    __device__ peers_checked_t(const typename link_t::end_t &end, const peers_job_t &job)
        : peers_link_t<typename link_t::end_t>(end, job), link(end, job)
    {
    }

    __device__ void send(uint32_t message)
    {
        peers_visit(this->job, bench_random(this->job.key, message), true);
        for (uint64_t since = bench_clock(); bench_clock() - since < PEERS_DELAY_NS;) {
        }
        sent_at = bench_clock();
        __syncthreads();
        if (!link_t::one_thread_calls || threadIdx.x == 0)
            link.send(message);
    }

    __device__ void receive(uint32_t message)
    {
        if (!link_t::one_thread_calls || threadIdx.x == 0)
            link.receive(message);
        __syncthreads();
        /* Only a lone thread can trust the clock: others may read it before a barrier opens. */
        if (blockDim.x == 1 && bench_clock() - sent_at < PEERS_DELAY_NS / 2)
            this->job.report->wrong = 1;
        peers_visit(this->job, bench_random(this->job.key, message), false);
        __syncthreads();
    }
};

/* The clock is read after a send, so that it costs nothing while the message travels. */
template <typename link_t, uint32_t most_threads>
__global__ void __launch_bounds__(most_threads, 1)
    peers_ping_pong_kernel(const __grid_constant__ typename link_t::end_t end,
                           const __grid_constant__ peers_job_t job)
{
    link_t link(end, job);
    uint32_t nanoseconds = 0;
#pragma unroll 1
    for (uint32_t message = job.before + job.rank;; message += 2) {
        if (message != job.before)
            link.receive(message);
        if (message == job.last)
            break;
        link.send(message + 1);
        /* Where messages need no barrier, the first warp could otherwise run ahead. */
        if ((message == job.first_timed || message + 2 == job.last) &&
            __syncthreads_or(threadIdx.x == 0))
            nanoseconds = (uint32_t)bench_clock() - nanoseconds;
        if (message + 1 == job.last)
            break;
    }
    if (threadIdx.x == 0)
        job.report->nanoseconds = nanoseconds;
}

template <typename link_t, uint32_t most_threads>
__global__ void __launch_bounds__(most_threads, 1)
    peers_stream_kernel(const __grid_constant__ typename link_t::end_t end,
                        const __grid_constant__ peers_job_t job)
{
    link_t link(end, job);
#pragma unroll 1
    for (uint32_t round = 0; job.rank == 0 && round < job.rounds; round++) {
        link.pass();
        /* Keeps the compiler from dropping equal passes. */
        asm volatile("" : : : "memory");
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0 && atomicInc(job.finished_blocks, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence_system();
        link.settle();
    }
}

template <typename link_t>
peers_candidate_t peers_contender(const char *setting, void *data,
                                  const std::vector<typename link_t::end_t> &places)
{
    peers_candidate_t candidate = {};
    candidate.setting = setting;
    candidate.data = (char *)data;
    candidate.one_thread_calls = link_t::one_thread_calls;
    candidate.places = places.size();
    candidate.end = [places](uint32_t place) { return &places[place]; };
    return candidate;
}

template <typename link_t>
peers_candidate_t peers_ping_pong(const char *setting, void *data,
                                  const std::vector<typename link_t::end_t> &places)
{
    peers_candidate_t candidate = peers_contender<link_t>(setting, data, places);
    candidate.narrow = (const void *)peers_ping_pong_kernel<link_t, PEERS_NARROW_THREADS>;
    candidate.wide = (const void *)peers_ping_pong_kernel<link_t, peers_most_threads<link_t>>;
    candidate.checked =
        (const void *)peers_ping_pong_kernel<peers_checked_t<link_t>, peers_most_threads<link_t>>;
    candidate.block_sizes = {32, 64, 128, 256, 512, 1024};
    return candidate;
}

template <typename link_t>
peers_candidate_t peers_stream(const char *setting, void *data, const typename link_t::end_t &end)
{
    peers_candidate_t candidate = peers_contender<link_t>(setting, data, {end});
    candidate.narrow = (const void *)peers_stream_kernel<link_t, PEERS_NARROW_THREADS>;
    candidate.wide = (const void *)peers_stream_kernel<link_t, peers_most_threads<link_t>>;
    return candidate;
}

#endif
