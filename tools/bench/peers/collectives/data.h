/*
 * The data of a call, which any thread can compute from a key. The elements of a reduction are
 * random whole numbers, so small that every partial sum is exact. All libraries must therefore give
 * the same bits, in whatever order and precision they add.
 */
#ifndef BENCH_PEERS_COLLECTIVES_DATA_H
#define BENCH_PEERS_COLLECTIVES_DATA_H

#include <string.h>

#include "harness/kernel.h"
#include "peers/collectives/driver.h"

/* As either type this is NaN, which no sum gives. */
#define PEERS_BLANK_WORD (~(uint64_t)0)

CCOMM_INLINE uint64_t peers_random_word(uint64_t key, int rank, uint64_t word)
{
    return bench_random(key, word * PEERS_MAX_RANKS + (uint64_t)rank);
}

/* Gives one word of the sum of the inputs of `count` ranks, starting at `first`. */
CCOMM_INLINE uint64_t peers_sum_word(bool is_bf16, uint64_t key, int first, int count,
                                     uint64_t word)
{
    /*
     * Each term is from 1 to 32 for bf16, and to 2^21 for fp32, whose significands have 8 and 24
     * bits. So the sums fit the elements' widths, and one addition serves all of a word's elements.
     */
    uint64_t ones = is_bf16 ? 0x0001000100010001u : 0x0000000100000001u;
    uint64_t mask = ones * (is_bf16 ? 0x1fu : 0x1fffffu);
    uint64_t sums = 0;
    for (int rank = first; rank < first + count; rank++)
        sums += (peers_random_word(key, rank, word) & mask) + ones;

    uint32_t width = is_bf16 ? 16 : 32;
    uint64_t elements = 0;
    for (uint32_t shift = 0; shift < 64; shift += width) {
        float sum = (float)((uint32_t)(sums >> shift) & UINT32_MAX >> (32 - width));
        uint32_t bits;
        memcpy(&bits, &sum, sizeof bits);
        elements |= (uint64_t)(bits >> (32 - width)) << shift;
    }
    return elements;
}

CCOMM_INLINE uint64_t peers_input_word(const peers_call_t *call, uint64_t key, uint64_t word)
{
    if (call->collective == PEERS_ALL_REDUCE || call->collective == PEERS_REDUCE_SCATTER)
        return peers_sum_word(call->is_bf16, key, call->rank, 1, word);
    return peers_random_word(key, call->rank, word);
}

/* `part` counts the words of one rank's part of the larger buffer. */
CCOMM_INLINE uint64_t peers_output_word(const peers_call_t *call, uint64_t key, uint32_t part,
                                        uint32_t word)
{
    uint32_t own_part = part * (uint32_t)call->rank;
    switch (call->collective) {
    case PEERS_ALL_REDUCE:
        return peers_sum_word(call->is_bf16, key, 0, call->ranks, word);
    case PEERS_REDUCE_SCATTER:
        return peers_sum_word(call->is_bf16, key, 0, call->ranks, own_part + word);
    case PEERS_ALL_GATHER:
        return peers_random_word(key, (int)(word / part), word % part);
    case PEERS_BROADCAST:
        return peers_random_word(key, 0, word);
    default:
        return peers_random_word(key, (int)(word / part), own_part + word % part);
    }
}

/*
 * Does one thread's share of peers_device_fill(), or else of peers_device_check(). Returns false if
 * it found a wrong word.
 */
CCOMM_INLINE bool peers_visit_buffers(const peers_call_t *call, uint64_t key, bool fills,
                                      uint32_t thread, uint32_t threads)
{
    uint32_t whole = (uint32_t)(call->bytes / sizeof(uint64_t));
    uint32_t part = whole / (uint32_t)call->ranks;
    uint32_t inputs = call->collective == PEERS_ALL_GATHER ? part : whole;
    uint32_t outputs = call->collective == PEERS_REDUCE_SCATTER ? part : whole;
    uint64_t *input = (uint64_t *)call->input;
    uint64_t *output = (uint64_t *)call->output;
    uint64_t difference = 0;
    for (uint32_t i = thread; i < outputs + PEERS_GUARD_BYTES / sizeof(uint64_t); i += threads) {
        if (fills)
            output[i] = PEERS_BLANK_WORD;
        else if (i < outputs)
            difference |= output[i] ^ peers_output_word(call, key, part, i);
        else
            difference |= output[i] ^ PEERS_BLANK_WORD;
    }
    for (uint32_t i = thread; i < inputs; i += threads) {
        if (fills)
            input[i] = peers_input_word(call, key, i);
        else
            difference |= input[i] ^ peers_input_word(call, key, i);
    }
    return difference == 0;
}

#endif
