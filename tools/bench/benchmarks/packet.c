/*
 * Packets, against bare words of half data and half flag. The floor needs no barrier, credit or
 * second buffer, because each thread sends back just what it received.
 */
#include "harness/ping_pong.h"

#define MAX_DEPTH 4u
#define ROUND_BYTES ((uint64_t)16 << 20)

BENCH_STEP(send_packets, ccomm_packets_send(ccomm_team_block(), job->packets, job->local.address,
                                            job->layout.bytes))
BENCH_STEP(receive_packets, ccomm_packets_receive(ccomm_team_block(), job->packets,
                                                  job->local.address, job->layout.bytes))

BENCH_PING_PONG(packet_library, send_packets, receive_packets)
BENCH_CHECKED_PING_PONG(packet_checker, send_packets, receive_packets)

BENCH_CURSOR_PING_PONG(packet_cursor, packet, packets)

BENCH_STEP(warp_sends, ccomm_packets_send(bench_warp_slice(), job->packets, job->local.address,
                                          job->layout.bytes))
BENCH_STEP(warp_receives, ccomm_packets_receive(bench_warp_slice(), job->packets,
                                                job->local.address, job->layout.bytes))

BENCH_PING_PONG_BY_WARPS(packet_by_warps, warp_sends, warp_receives)

/* A message that no packet buffer could hold takes several rounds. */
CCOMM_INLINE ccomm_status_t move_rounds(const bench_job_t *job, bool send)
{
    ccomm_status_t status = CCOMM_OK;
    BENCH_NO_UNROLL
    for (uint64_t at = 0; at < job->layout.bytes && status == CCOMM_OK; at += ROUND_BYTES) {
        char *data = (char *)job->local.address + at;
        uint64_t left = job->layout.bytes - at;
        uint64_t bytes = left < ROUND_BYTES ? left : ROUND_BYTES;
        status = send ? ccomm_packets_send(ccomm_team_block(), job->packets, data, bytes)
                      : ccomm_packets_receive(ccomm_team_block(), job->packets, data, bytes);
    }
    return status;
}

BENCH_STEP(send_rounds, move_rounds(job, true))
BENCH_STEP(receive_rounds, move_rounds(job, false))

BENCH_PING_PONG(packet_rounds, send_rounds, receive_rounds)
BENCH_CHECKED_PING_PONG(packet_rounds_checker, send_rounds, receive_rounds)

/* The wire has the vectors' low words, then their high words, then a word for each odd byte. */
CCOMM_INLINE uint64_t *packet_at(uint64_t *wire, uint32_t index)
{
    return wire + (uint64_t)index * 2;
}

CCOMM_INLINE void write_packet(uint64_t *packet, uint64_t payload, uint32_t flag)
{
    uint64_t mark = (uint64_t)flag << 32;
    bench_store_pair(packet, mark | (uint32_t)payload, mark | payload >> 32);
}

CCOMM_INLINE uint32_t flag_difference(bench_vector_t packet, uint32_t flag)
{
    return ((uint32_t)(packet.low >> 32) ^ flag) | ((uint32_t)(packet.high >> 32) ^ flag);
}

CCOMM_INLINE uint64_t payload_of(bench_vector_t packet)
{
    return (uint32_t)packet.low | packet.high << 32;
}

CCOMM_INLINE void pack(const bench_job_t *job, uint32_t flag, uint32_t first, uint32_t depth)
{
    const bench_vector_t *data = (const bench_vector_t *)job->local.address;
    bench_vector_t held[MAX_DEPTH];
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        held[i] = data[first + i * bench_threads()];
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++) {
        uint32_t at = first + i * bench_threads();
        write_packet(packet_at(job->wire_out, at), held[i].low, flag);
        write_packet(packet_at(job->wire_out, bench_count_vectors(job) + at), held[i].high, flag);
    }
}

CCOMM_INLINE void unpack(const bench_job_t *job, uint32_t flag, uint32_t first, uint32_t depth)
{
    bench_vector_t low[MAX_DEPTH];
    bench_vector_t high[MAX_DEPTH];
    BENCH_NO_UNROLL
    for (uint32_t polls = 0;; bench_pause(++polls)) {
        uint32_t missing = 0;
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++) {
            uint32_t at = first + i * bench_threads();
            low[i] = bench_load_pair(packet_at(job->wire_in, at));
            high[i] = bench_load_pair(packet_at(job->wire_in, bench_count_vectors(job) + at));
        }
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            missing |= flag_difference(low[i], flag) | flag_difference(high[i], flag);
        if (!missing)
            break;
    }
    bench_vector_t *data = (bench_vector_t *)job->local.address;
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth; i++) {
        bench_vector_t vector = {payload_of(low[i]), payload_of(high[i])};
        data[first + i * bench_threads()] = vector;
    }
}

CCOMM_INLINE void move_odd_byte(const bench_job_t *job, uint32_t flag, uint32_t index, bool send)
{
    uint32_t vectors = bench_count_vectors(job);
    unsigned char *byte = (unsigned char *)job->local.address + vectors * sizeof(bench_vector_t);
    uint64_t *word = packet_at(send ? job->wire_out : job->wire_in, 2 * vectors) + index;
    if (send) {
        bench_store_relaxed(word, (uint64_t)flag << 32 | byte[index]);
        return;
    }
    uint64_t seen;
    BENCH_NO_UNROLL
    for (uint32_t polls = 0; (seen = bench_load_relaxed(word)) >> 32 != flag;)
        bench_pause(++polls);
    byte[index] = (unsigned char)seen;
}

CCOMM_INLINE void move_step(const bench_job_t *job, uint32_t flag, uint32_t first, uint32_t depth,
                            bool send)
{
    if (send)
        pack(job, flag, first, depth);
    else
        unpack(job, flag, first, depth);
}

/* Whole steps have a kernel of their own, so that the usual sizes pay nothing for the others. */
CCOMM_INLINE bool move(const bench_job_t *job, uint32_t flag, uint32_t depth, bool ragged,
                       bool send)
{
    uint32_t count = bench_count_vectors(job);
    uint32_t at = bench_thread();
    BENCH_NO_UNROLL
    for (; at + (depth - 1) * bench_threads() < count; at += depth * bench_threads())
        move_step(job, flag, at, depth, send);
    if (!ragged)
        return true;
    BENCH_NO_UNROLL
    for (; depth > 1 && at < count; at += bench_threads())
        move_step(job, flag, at, 1, send);
    BENCH_NO_UNROLL
    for (at = bench_thread(); at < job->layout.bytes % sizeof(bench_vector_t);
         at += bench_threads())
        move_odd_byte(job, flag, at, send);
    return true;
}

#define FLOOR(name, depth, ragged)                                             \
    CCOMM_INLINE bool name##_send(const bench_job_t *job, uint32_t message)    \
    {                                                                          \
        return move(job, message, depth, ragged, true);                        \
    }                                                                          \
    CCOMM_INLINE bool name##_receive(const bench_job_t *job, uint32_t message) \
    {                                                                          \
        return move(job, message, depth, ragged, false);                       \
    }                                                                          \
    BENCH_PING_PONG(name, name##_send, name##_receive)

FLOOR(packet_floor_depth_1, 1, false)
FLOOR(packet_floor_depth_2, 2, false)
FLOOR(packet_floor_depth_4, 4, false)
FLOOR(packet_floor_ragged_1, 1, true)
FLOOR(packet_floor_ragged_2, 2, true)
FLOOR(packet_floor_ragged_4, 4, true)

#ifndef __CUDACC__
#include "harness/harness.h"

const bench_kernel_t *const bench_checked_packets = &packet_checker;

static void add_floor(const bench_rank_t *rank, bench_case_t *spec, uint32_t depth,
                      const bench_kernel_t *whole, const bench_kernel_t *ragged)
{
    uint32_t thread_bytes = depth * sizeof(bench_vector_t);
    int first = spec->floor.count;
    /* With no word to wait for, the floor would do nothing. */
    if (spec->layout.bytes == 0)
        return;
    bench_add_block_sizes(rank, &spec->floor, ragged, spec->layout.bytes, thread_bytes, 2);
    for (int i = first; i < spec->floor.count; i++)
        if (spec->layout.bytes % ((uint64_t)spec->floor.each[i].threads * thread_bytes) == 0)
            spec->floor.each[i].kernel = whole;
}

static void measure(bench_rank_t *rank, uint64_t bytes)
{
    bench_case_t spec = {.variant = "whole calls",
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .packet_bytes = bytes ? bytes : 1,
                         .checker = &packet_checker};
    bench_add_block_sizes(rank, &spec.library, &packet_library, bytes, BENCH_WORD_BYTES, 4);
    add_floor(rank, &spec, 1, &packet_floor_depth_1, &packet_floor_ragged_1);
    add_floor(rank, &spec, 2, &packet_floor_depth_2, &packet_floor_ragged_2);
    add_floor(rank, &spec, 4, &packet_floor_depth_4, &packet_floor_ragged_4);
    bench_measure(rank, &spec);
    bench_measure_by_warps(rank, spec, &packet_by_warps, &packet_by_warps_checker);

    spec.variant = "a cursor";
    spec.checker = &packet_cursor_checker;
    spec.library.count = 0;
    bench_add_block_sizes(rank, &spec.library, &packet_cursor, bytes, BENCH_WORD_BYTES, 4);
    bench_measure(rank, &spec);
}

static void measure_in_rounds(bench_rank_t *rank, uint64_t bytes)
{
    bench_case_t spec = {.variant = "16M a round",
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .packet_bytes = ROUND_BYTES,
                         .checker = &packet_rounds_checker};
    bench_add_block_sizes(rank, &spec.library, &packet_rounds, bytes, BENCH_WORD_BYTES, 1);
    bench_measure(rank, &spec);
}

BENCH_DEFINE(bench_packet)
{
    if (bytes <= CCOMM_MAX_PACKET_BYTES)
        measure(rank, bytes);
    else
        measure_in_rounds(rank, bytes);
}
#endif
