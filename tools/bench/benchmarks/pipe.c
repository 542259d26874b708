/*
 * A pipe, against bare words that each give one bit to the lap. The floor has no ring, credit,
 * length or barrier, because each thread sends back just what it received. It takes the best of 1
 * to 8 vectors for each word of displaced bits.
 */
#include "harness/ping_pong.h"

#define MAX_DEPTH 8u

BENCH_STEP(send_to_pipe,
           ccomm_pipe_send(ccomm_team_block(), job->pipe, job->local.address, job->layout.bytes))
BENCH_STEP(receive_from_pipe,
           ccomm_pipe_receive(ccomm_team_block(), job->pipe, job->local.address, job->layout.bytes))

BENCH_PING_PONG(pipe_library, send_to_pipe, receive_from_pipe)
BENCH_CHECKED_PING_PONG(pipe_checker, send_to_pipe, receive_from_pipe)

BENCH_CURSOR_PING_PONG(pipe_cursor, pipe, pipe)

BENCH_STEP(warp_sends,
           ccomm_pipe_send(bench_warp_slice(), job->pipe, job->local.address, job->layout.bytes))
BENCH_STEP(warp_receives,
           ccomm_pipe_receive(bench_warp_slice(), job->pipe, job->local.address, job->layout.bytes))

BENCH_PING_PONG_BY_WARPS(pipe_by_warps, warp_sends, warp_receives)

/* The wire has the vectors, and then a word for each thread's step. */
CCOMM_INLINE uint64_t *vector_at(uint64_t *wire, uint32_t index)
{
    return wire + (uint64_t)index * 2;
}

CCOMM_INLINE uint64_t with_low_bit(uint64_t word, uint32_t bit)
{
    return (word & ~(uint64_t)1) | (bit & 1);
}

CCOMM_INLINE void pack(const bench_job_t *job, uint32_t lap, uint32_t first, uint32_t step,
                       uint32_t depth)
{
    const bench_vector_t *data = (const bench_vector_t *)job->local.address;
    bench_vector_t held[MAX_DEPTH];
    uint32_t bits = lap;
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        held[i] = data[first + i * bench_threads()];
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++) {
        bench_store_pair(vector_at(job->wire_out, first + i * bench_threads()),
                         with_low_bit(held[i].low, lap), with_low_bit(held[i].high, lap));
        bits |= ((uint32_t)held[i].low & 1) << (2 * i + 1) | ((uint32_t)held[i].high & 1)
                                                                 << (2 * i + 2);
    }
    bench_store_relaxed(vector_at(job->wire_out, bench_count_vectors(job)) + step, bits);
}

CCOMM_INLINE void unpack(const bench_job_t *job, uint32_t lap, uint32_t first, uint32_t step,
                         uint32_t depth)
{
    bench_vector_t held[MAX_DEPTH];
    uint32_t bits;
    BENCH_NO_UNROLL
    for (uint32_t polls = 0;; bench_pause(++polls)) {
        bits =
            (uint32_t)bench_load_relaxed(vector_at(job->wire_in, bench_count_vectors(job)) + step);
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            held[i] = bench_load_pair(vector_at(job->wire_in, first + i * bench_threads()));
        uint32_t stale = bits ^ lap;
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            stale |= ((uint32_t)held[i].low ^ lap) | ((uint32_t)held[i].high ^ lap);
        if (!(stale & 1))
            break;
    }
    bench_vector_t *data = (bench_vector_t *)job->local.address;
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++) {
        bench_vector_t vector = {with_low_bit(held[i].low, bits >> (2 * i + 1)),
                                 with_low_bit(held[i].high, bits >> (2 * i + 2))};
        data[first + i * bench_threads()] = vector;
    }
}

CCOMM_INLINE bool move(const bench_job_t *job, uint32_t message, uint32_t depth, bool send)
{
    uint32_t lap = (message - job->before + 1) / 2 % 2;
    uint32_t step = bench_thread();
    BENCH_NO_UNROLL
    for (uint32_t at = step; at < bench_count_vectors(job); at += depth * bench_threads()) {
        if (send)
            pack(job, lap, at, step, depth);
        else
            unpack(job, lap, at, step, depth);
        step += bench_threads();
    }
    return true;
}

/* The next launch starts with the first lap again. */
CCOMM_INLINE void clear_wire(const bench_job_t *job)
{
    bench_sync_block();
    for (uint32_t i = bench_thread(); i < 3 * bench_count_vectors(job); i += bench_threads())
        bench_store_relaxed(job->wire_in + i, 0);
}

#define FLOOR(name, depth)                                                     \
    CCOMM_INLINE bool name##_send(const bench_job_t *job, uint32_t message)    \
    {                                                                          \
        return move(job, message, depth, true);                                \
    }                                                                          \
    CCOMM_INLINE bool name##_receive(const bench_job_t *job, uint32_t message) \
    {                                                                          \
        return move(job, message, depth, false);                               \
    }                                                                          \
    BENCH_PING_PONG_BODY(name##_rounds, name##_send, name##_receive)           \
    CCOMM_INLINE void name##_body(const bench_job_t *job)                      \
    {                                                                          \
        name##_rounds(job);                                                    \
        clear_wire(job);                                                       \
    }                                                                          \
    BENCH_KERNEL(name, name##_body, BENCH_UP_TO(1024))

FLOOR(pipe_floor_depth_1, 1)
FLOOR(pipe_floor_depth_2, 2)
FLOOR(pipe_floor_depth_4, 4)
FLOOR(pipe_floor_depth_8, 8)

#ifndef __CUDACC__
#include "harness/harness.h"

const bench_kernel_t *const bench_checked_pipe = &pipe_checker;

enum {
    LEAST_CAPACITY = 64 << 10,
    MOST_CAPACITY = 1 << 20,
};

/*
 * The floor moves only whole steps, so only sizes that are positive multiples of 16 bytes have one.
 */
static void add_floor(const bench_rank_t *rank, bench_case_t *spec, uint32_t depth,
                      const bench_kernel_t *kernel)
{
    uint64_t bytes = spec->layout.bytes;
    uint32_t thread_bytes = depth * sizeof(bench_vector_t);
    bench_candidates_t sizes = {0};
    bench_add_block_sizes(rank, &sizes, kernel, bytes, thread_bytes, 2);
    for (int i = 0; i < sizes.count; i++) {
        uint64_t step_bytes = (uint64_t)(depth == 1 ? 1 : sizes.each[i].threads) * thread_bytes;
        if (bytes != 0 && bytes % step_bytes == 0)
            spec->floor.each[spec->floor.count++] = sizes.each[i];
    }
}

BENCH_DEFINE(bench_pipe)
{
    uint64_t capacity = bytes < LEAST_CAPACITY ? LEAST_CAPACITY : bytes;
    bench_case_t spec = {.variant = "unpacked",
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .pipe_capacity = capacity < MOST_CAPACITY ? capacity : MOST_CAPACITY,
                         .checker = &pipe_checker};
    bench_add_block_sizes(rank, &spec.library, &pipe_library, bytes, sizeof(bench_vector_t), 4);
    add_floor(rank, &spec, 1, &pipe_floor_depth_1);
    add_floor(rank, &spec, 2, &pipe_floor_depth_2);
    add_floor(rank, &spec, 4, &pipe_floor_depth_4);
    add_floor(rank, &spec, 8, &pipe_floor_depth_8);
    bench_measure(rank, &spec);
    bench_measure_by_warps(rank, spec, &pipe_by_warps, &pipe_by_warps_checker);

    spec.variant = "a cursor";
    spec.checker = &pipe_cursor_checker;
    spec.library.count = 0;
    bench_add_block_sizes(rank, &spec.library, &pipe_cursor, bytes, sizeof(bench_vector_t), 4);
    bench_measure(rank, &spec);
}
#endif
