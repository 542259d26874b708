/*
 * The two kernels that time every library. Each is given a class that derives from peers_link_t.
 *
 *     A ping-pong, run by one block:  void send(uint32_t message), void receive(uint32_t message)
 *     A stream, run by any grid:      void pass(), void settle()
 *
 * receive() ends with a barrier unless the case says otherwise. pass() sends the job's layout once
 * from rank 0. One thread on each rank then calls settle(), after which the data has arrived.
 */
#ifndef BENCH_PEERS_KERNELS_H
#define BENCH_PEERS_KERNELS_H

#include "peers/harness.h"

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
 * Gives every message new data, which the receiver checks at once. A sender dawdles first, so that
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
