/*
 * The kernels of the collectives' floors. They do only what makes the results right. As a library
 * must, they count their calls in memory, since a graph replays the same arguments.
 *
 * `width` is a constant, and at least the number of ranks. Loops up to it are unrolled, so that the
 * loads from all ranks are in flight together.
 */
#ifndef BENCH_HARNESS_FLOOR_KERNELS_H
#define BENCH_HARNESS_FLOOR_KERNELS_H

#include "harness/workload.h"

#define FLOOR_MAX_RANKS 16u
#define FLOOR_MAX_PACKETS 32768u

/* The words of each rank's wire, which is the memory that only the floors use. */
enum {
    WIRE_ARRIVALS = 0, /* For each block, a word that each rank writes. */
    WIRE_BARRIERS = WIRE_ARRIVALS + CCOMM_COLL_MAX_BLOCKS * FLOOR_MAX_RANKS, /* By block. */
    WIRE_CREDITS = WIRE_BARRIERS + CCOMM_COLL_MAX_BLOCKS, /* The calls that each rank has ended. */
    WIRE_CALLS = WIRE_CREDITS + FLOOR_MAX_RANKS,          /* Half a word for each packet. */
    WIRE_PACKETS = WIRE_CALLS + FLOOR_MAX_PACKETS / 2,
};

/* A running sum of 32-bit words, each of which holds one fp32 or two bf16. */
typedef struct word_sum {
    float low;
    float high;
} word_sum_t;

CCOMM_INLINE word_sum_t unpack_word(uint32_t word, bool in_bf16)
{
    word_sum_t sum = {in_bf16 ? bench_from_bf16(word) : bench_float_of(word),
                      bench_float_of(word & 0xffff0000u)};
    return sum;
}

CCOMM_INLINE void add_word(word_sum_t *sum, uint32_t word, bool in_bf16)
{
    word_sum_t term = unpack_word(word, in_bf16);
    sum->low += term.low;
    sum->high += term.high;
}

CCOMM_INLINE uint32_t pack_word(word_sum_t sum, bool in_bf16)
{
    return in_bf16 ? bench_to_bf16_pair(sum.low, sum.high) : bench_bits_of(sum.low);
}

/*
 * One hop of packets. A packet carries 8 bytes in two words, whose upper halves hold a flag: the
 * call's number, or in an all-to-all-v its low bits, and above them the part's count.
 *
 * Calls take turns among the slots. Two suffice between ranks that hear from each other in every
 * call. A rank that only sends could overtake its receiver, and so it waits for credit.
 */

#define FLAG_CALL_BITS 8
#define WARP_PACKETS 32u

typedef struct __attribute__((aligned(8))) payload {
    uint32_t first;
    uint32_t second;
} payload_t;

typedef struct packet_job {
    uint32_t is_dependent;
    uint32_t packets; /* In one part. A GPU has a thread for each. */
    uint32_t rank;
    uint32_t ranks;
    uint32_t in_bf16;
    const payload_t *send;
    payload_t *receive;
    const uint32_t *send_counts; /* In 32-bit words. */
    uint32_t *receive_counts;
    uint64_t *own_wire;
    uint64_t *wires[FLOOR_MAX_RANKS];
} packet_job_t;

/*
 * What a kernel is compiled for. A short call's time follows its number of instructions, so a width
 * below FLOOR_MAX_RANKS is the exact number of ranks.
 */
typedef struct shape {
    ccomm_collective_t collective;
    uint32_t width;
} shape_t;

CCOMM_INLINE bool is_rank(const packet_job_t *job, shape_t shape, uint32_t rank)
{
    return shape.width < FLOOR_MAX_RANKS || rank < job->ranks;
}

/* Whether the sender's data reaches the receiver, which may be the same rank. */
CCOMM_INLINE bool reaches(shape_t shape, uint32_t sender, uint32_t receiver)
{
    return (!bench_starts_at_root(shape.collective) || sender == BENCH_ROOT) &&
           (!bench_ends_at_root(shape.collective) || receiver == BENCH_ROOT);
}

CCOMM_INLINE bool sends_to(const packet_job_t *job, shape_t shape, uint32_t peer)
{
    return is_rank(job, shape, peer) && peer != job->rank && reaches(shape, job->rank, peer);
}

CCOMM_INLINE bool hears_from(const packet_job_t *job, shape_t shape, uint32_t peer)
{
    return is_rank(job, shape, peer) && peer != job->rank && reaches(shape, peer, job->rank);
}

CCOMM_INLINE bool has_root(shape_t shape)
{
    return bench_starts_at_root(shape.collective) || bench_ends_at_root(shape.collective);
}

CCOMM_INLINE uint32_t count_slots(shape_t shape)
{
    return has_root(shape) ? 4 : 2;
}

/* The first sender's word. Those of the others follow at constant distances of a warp's packets. */
CCOMM_INLINE uint32_t packet_word(shape_t shape, uint32_t call, uint32_t packet)
{
    uint32_t slot = packet / WARP_PACKETS * count_slots(shape) + call % count_slots(shape);
    return WIRE_PACKETS + 2 * (slot * shape.width * WARP_PACKETS + packet % WARP_PACKETS);
}

/* Each packet has its own count, so that no thread needs a barrier to advance it. */
CCOMM_INLINE uint32_t *count_of_calls(const packet_job_t *job, uint32_t packet)
{
    return (uint32_t *)(job->own_wire + WIRE_CALLS) + packet;
}

CCOMM_INLINE bench_vector_t packet_for(const packet_job_t *job, shape_t shape, uint32_t receiver,
                                       uint32_t packet, uint32_t call)
{
    uint32_t part = bench_sends_parts(shape.collective) ? receiver : 0;
    payload_t payload = job->send[part * job->packets + packet];
    uint64_t flag = shape.collective == CCOMM_ALL_TO_ALL_V
                        ? job->send_counts[receiver] << FLAG_CALL_BITS | (uint8_t)call
                        : call;
    bench_vector_t made = {flag << 32 | payload.first, flag << 32 | payload.second};
    return made;
}

CCOMM_INLINE void exchange_credits(const packet_job_t *job, shape_t shape, uint32_t packet,
                                   uint32_t call)
{
    BENCH_UNROLL
    for (uint32_t peer = 0; peer < shape.width; peer++)
        if (packet == 0 && hears_from(job, shape, peer))
            bench_store_relaxed(job->wires[peer] + WIRE_CREDITS + job->rank, call - 1);
    BENCH_NO_UNROLL
    for (uint32_t polls = 1;; bench_pause(polls++)) {
        uint32_t ended[FLOOR_MAX_RANKS];
        BENCH_UNROLL
        for (uint32_t peer = 0; peer < shape.width; peer++)
            ended[peer] = sends_to(job, shape, peer)
                              ? (uint32_t)bench_load_relaxed(job->own_wire + WIRE_CREDITS + peer)
                              : UINT32_MAX;
        uint32_t least = UINT32_MAX;
        BENCH_UNROLL
        for (uint32_t peer = 0; peer < shape.width; peer++)
            least = ended[peer] < least ? ended[peer] : least;
        if ((uint64_t)least + count_slots(shape) >= call)
            return;
    }
}

CCOMM_INLINE void send_packet(const packet_job_t *job, shape_t shape, uint32_t packet,
                              uint32_t call)
{
    bench_vector_t made[FLOOR_MAX_RANKS];
    BENCH_UNROLL
    for (uint32_t peer = 0; peer < shape.width; peer++)
        made[peer] = packet_for(job, shape, is_rank(job, shape, peer) ? peer : 0, packet, call);
    if (has_root(shape))
        exchange_credits(job, shape, packet, call);
    uint32_t word = packet_word(shape, call, packet) + 2 * WARP_PACKETS * job->rank;
    BENCH_UNROLL
    for (uint32_t peer = 0; peer < shape.width; peer++)
        if (sends_to(job, shape, peer))
            bench_store_pair(job->wires[peer] + word, made[peer].low, made[peer].high);
}

/* It leaves the entries of this rank, and of ranks that send it nothing, as they are. */
CCOMM_INLINE void await_packets(const packet_job_t *job, shape_t shape, uint32_t packet,
                                uint32_t call, bench_vector_t *arrived)
{
    const uint64_t *first = job->own_wire + packet_word(shape, call, packet);
    BENCH_NO_UNROLL
    for (uint32_t polls = 1;; bench_pause(polls++)) {
        BENCH_UNROLL
        for (uint32_t peer = 0; peer < shape.width; peer++)
            if (hears_from(job, shape, peer))
                arrived[peer] = bench_load_pair(first + (size_t)2 * WARP_PACKETS * peer);
        uint32_t differences = 0;
        BENCH_UNROLL
        for (uint32_t peer = 0; peer < shape.width; peer++)
            differences |= ((uint32_t)(arrived[peer].low >> 32) ^ call) |
                           ((uint32_t)(arrived[peer].high >> 32) ^ call);
        if ((shape.collective == CCOMM_ALL_TO_ALL_V ? (uint8_t)differences : differences) == 0)
            return;
    }
}

CCOMM_INLINE payload_t sum_packets(const packet_job_t *job, shape_t shape,
                                   const bench_vector_t *arrived, bool in_bf16)
{
    word_sum_t first = unpack_word((uint32_t)arrived[0].low, in_bf16);
    word_sum_t second = unpack_word((uint32_t)arrived[0].high, in_bf16);
    BENCH_UNROLL
    for (uint32_t peer = 1; peer < shape.width; peer++) {
        if (is_rank(job, shape, peer)) {
            add_word(&first, (uint32_t)arrived[peer].low, in_bf16);
            add_word(&second, (uint32_t)arrived[peer].high, in_bf16);
        }
    }
    payload_t sum = {pack_word(first, in_bf16), pack_word(second, in_bf16)};
    return sum;
}

CCOMM_INLINE void deliver_packet(const packet_job_t *job, shape_t shape, uint32_t packet,
                                 uint32_t sender, bench_vector_t arrived)
{
    bool is_counted = shape.collective == CCOMM_ALL_TO_ALL_V;
    uint32_t count = (uint32_t)(arrived.low >> (32 + FLAG_CALL_BITS));
    payload_t payload = {(uint32_t)arrived.low, (uint32_t)arrived.high};
    payload_t *to = job->receive + (sender * job->packets + packet);
    if (!is_counted || 2 * packet + 1 < count)
        *to = payload;
    else if (2 * packet < count)
        to->first = payload.first;
    if (is_counted && packet == 0)
        job->receive_counts[sender] = count;
}

CCOMM_INLINE void receive_packet(const packet_job_t *job, shape_t shape, uint32_t packet,
                                 uint32_t call, bench_vector_t own)
{
    *count_of_calls(job, packet) = call;
    bench_vector_t arrived[FLOOR_MAX_RANKS];
    BENCH_UNROLL
    for (uint32_t peer = 0; peer < shape.width; peer++)
        arrived[peer] = own;
    await_packets(job, shape, packet, call, arrived);
    if (!bench_sums(shape.collective)) {
        BENCH_UNROLL
        for (uint32_t peer = 0; peer < shape.width; peer++)
            if (is_rank(job, shape, peer) && reaches(shape, peer, job->rank))
                deliver_packet(job, shape, packet, peer, arrived[peer]);
    } else if (reaches(shape, job->rank, job->rank)) {
        job->receive[packet] = job->in_bf16 ? sum_packets(job, shape, arrived, true)
                                            : sum_packets(job, shape, arrived, false);
    }
}

CCOMM_INLINE void exchange_packets(const packet_job_t *job, bench_grid_t grid,
                                   ccomm_collective_t collective, uint32_t width)
{
    shape_t shape = {collective, width};
    uint32_t first = bench_first_index(grid);
    bench_await_previous_kernel(job->is_dependent);
    if (first >= job->packets)
        return;
    uint32_t call = *count_of_calls(job, first) + 1;
#if BENCH_ON_CPU
    for (uint32_t i = first; i < job->packets; i += bench_stride(grid))
        send_packet(job, shape, i, call);
    for (uint32_t i = first; i < job->packets; i += bench_stride(grid))
        receive_packet(job, shape, i, call, packet_for(job, shape, job->rank, i, call));
#else
    bench_vector_t own = packet_for(job, shape, job->rank, first, call);
    send_packet(job, shape, first, call);
    receive_packet(job, shape, first, call, own);
#endif
}

/* A barrier, loads from and stores to the ranks' own buffers, and a barrier. */

#define VECTOR_WORDS 4u
#define LOADS_IN_FLIGHT 8u

typedef struct __attribute__((aligned(16))) vector {
    uint32_t words[VECTOR_WORDS];
} vector_t;

/* Data that is touched once should be the first to leave the cache. */
CCOMM_INLINE vector_t load_once(const vector_t *from)
{
#if BENCH_ON_CPU
    return *from;
#else
    vector_t vector;
    uint32_t *words = vector.words;
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from)
                 : "memory");
    return vector;
#endif
}

CCOMM_INLINE void store_once(vector_t *to, vector_t vector)
{
#if BENCH_ON_CPU
    *to = vector;
#else
    const uint32_t *words = vector.words;
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
#endif
}

typedef enum movement {
    SUM_SOURCES,   /* Each target gets the sum of the sources. */
    SPREAD_SOURCE, /* Each target gets the first source. */
    COPY_SOURCES,  /* Each target gets the source with its own index. */
} movement_t;

typedef struct direct_job {
    uint32_t is_dependent;
    uint32_t vectors; /* In each source and target. */
    uint32_t rank;
    uint32_t ranks;
    uint32_t targets;
    uint32_t stores_to_peers;
    uint32_t in_bf16;
    /* For an all-to-all-v: the words to copy, and how far from each target its count belongs. */
    const uint32_t *counts;
    int64_t count_distance;
    uint64_t *own_wire;
    uint64_t *wires[FLOOR_MAX_RANKS];
    const vector_t *from[FLOOR_MAX_RANKS];
    vector_t *to[FLOOR_MAX_RANKS];
} direct_job_t;

/*
 * Waits for the same block of every rank. On a GPU it releases only stores that this kernel made to
 * peers: earlier kernels have completed, and so have the loads whose data this block has stored.
 */
CCOMM_INLINE void pass_barrier(const direct_job_t *job, uint32_t block, uint64_t number,
                               bool releases)
{
    uint32_t line = WIRE_ARRIVALS + block * FLOOR_MAX_RANKS;
    BENCH_NO_UNROLL
    for (uint32_t peer = bench_thread(); peer < job->ranks; peer += bench_threads()) {
        if (releases || BENCH_ON_CPU)
            bench_store_release(job->wires[peer] + line + job->rank, number);
        else
            bench_store_relaxed(job->wires[peer] + line + job->rank, number);
    }
    BENCH_NO_UNROLL
    for (uint32_t peer = bench_thread(); peer < job->ranks; peer += bench_threads())
        bench_await(job->own_wire + line + peer, number);
}

CCOMM_INLINE vector_t sum_vectors(const vector_t *terms, uint32_t width, bool in_bf16)
{
    vector_t result;
    BENCH_UNROLL
    for (uint32_t word = 0; word < VECTOR_WORDS; word++) {
        word_sum_t sum = unpack_word(terms[0].words[word], in_bf16);
        BENCH_UNROLL
        for (uint32_t i = 1; i < width; i++)
            add_word(&sum, terms[i].words[word], in_bf16);
        result.words[word] = pack_word(sum, in_bf16);
    }
    return result;
}

CCOMM_INLINE uint32_t depth_for(uint32_t width)
{
    return width < LOADS_IN_FLIGHT ? LOADS_IN_FLIGHT / width : 1;
}

/* Beyond a source's length it gives zeros, which leave a sum as it is. */
CCOMM_INLINE void load_sources(const direct_job_t *job, uint32_t at, uint32_t stride,
                               const uint32_t *lengths, vector_t *held, uint32_t width)
{
    BENCH_UNROLL
    for (uint32_t i = 0; i < depth_for(width) * width; i++) {
        uint32_t index = at + i / width * stride;
        vector_t zeros = {{0, 0, 0, 0}};
        held[i] = index < lengths[i % width] ? load_once(job->from[i % width] + index) : zeros;
    }
}

CCOMM_INLINE void sum_sources(const direct_job_t *job, bench_grid_t grid, uint32_t width,
                              bool in_bf16)
{
    uint32_t stride = bench_stride(grid);
    uint32_t lengths[FLOOR_MAX_RANKS];
    BENCH_UNROLL
    for (uint32_t i = 0; i < width; i++)
        lengths[i] = i < job->ranks ? job->vectors : 0;
    BENCH_NO_UNROLL
    for (uint32_t at = bench_first_index(grid); at < job->vectors;
         at += depth_for(width) * stride) {
        vector_t held[FLOOR_MAX_RANKS];
        load_sources(job, at, stride, lengths, held, width);
        BENCH_UNROLL
        for (uint32_t step = 0; step < depth_for(width); step++) {
            uint32_t index = at + step * stride;
            vector_t sum = sum_vectors(held + (size_t)step * width, width, in_bf16);
            BENCH_UNROLL
            for (uint32_t i = 0; i < width; i++)
                if (i < job->targets && index < job->vectors)
                    store_once(job->to[i] + index, sum);
        }
    }
}

CCOMM_INLINE void spread_source(const direct_job_t *job, bench_grid_t grid)
{
    uint32_t stride = bench_stride(grid);
    BENCH_NO_UNROLL
    for (uint32_t at = bench_first_index(grid); at < job->vectors; at += LOADS_IN_FLIGHT * stride) {
        vector_t held[LOADS_IN_FLIGHT];
        load_sources(job, at, stride, &job->vectors, held, 1);
        BENCH_NO_UNROLL
        for (uint32_t i = 0; i < job->targets; i++) {
            BENCH_UNROLL
            for (uint32_t step = 0; step < LOADS_IN_FLIGHT; step++)
                if (at + step * stride < job->vectors)
                    store_once(job->to[i] + (at + step * stride), held[step]);
        }
    }
}

/* Delivers an all-to-all-v's counts, and the words after each part's last whole vector. */
CCOMM_INLINE void copy_remainders(const direct_job_t *job, bench_grid_t grid)
{
    BENCH_NO_UNROLL
    for (uint32_t i = bench_first_index(grid); i < job->ranks * VECTOR_WORDS;
         i += bench_stride(grid)) {
        uint32_t peer = i / VECTOR_WORDS;
        uint32_t word = i % VECTOR_WORDS;
        uint32_t count = job->counts[peer];
        uint32_t last = count / VECTOR_WORDS;
        if (word < count % VECTOR_WORDS)
            job->to[peer][last].words[word] = job->from[peer][last].words[word];
        if (word == 0)
            *(uint32_t *)(void *)((char *)job->to[peer] + job->count_distance) = count;
    }
}

CCOMM_INLINE void copy_sources(const direct_job_t *job, bench_grid_t grid, uint32_t width)
{
    uint32_t stride = bench_stride(grid);
    uint32_t lengths[FLOOR_MAX_RANKS];
    BENCH_UNROLL
    for (uint32_t i = 0; i < width; i++)
        lengths[i] = i >= job->ranks ? 0
                     : job->counts   ? job->counts[i] / VECTOR_WORDS
                                     : job->vectors;
    if (job->counts)
        copy_remainders(job, grid);
    BENCH_NO_UNROLL
    for (uint32_t at = bench_first_index(grid); at < job->vectors;
         at += depth_for(width) * stride) {
        vector_t held[FLOOR_MAX_RANKS];
        load_sources(job, at, stride, lengths, held, width);
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth_for(width) * width; i++) {
            uint32_t index = at + i / width * stride;
            if (index < lengths[i % width])
                store_once(job->to[i % width] + index, held[i]);
        }
    }
}

CCOMM_INLINE void move_directly(const direct_job_t *job, bench_grid_t grid, uint32_t width,
                                movement_t movement)
{
    bench_await_previous_kernel(job->is_dependent);
    uint64_t *barriers = job->own_wire + WIRE_BARRIERS + grid.block;
    uint64_t passed = *barriers;
    pass_barrier(job, grid.block, passed + 1, false);
    bench_sync_block();
    if (movement == SPREAD_SOURCE)
        spread_source(job, grid);
    else if (movement == COPY_SOURCES)
        copy_sources(job, grid, width);
    else if (job->in_bf16)
        sum_sources(job, grid, width, true);
    else
        sum_sources(job, grid, width, false);
    bench_sync_block();
    if (bench_thread() == 0)
        *barriers = passed + 2;
    pass_barrier(job, grid.block, passed + 2, job->stores_to_peers);
}

#endif
