/* The floor's copy, between ranges that start at multiples of 16 bytes. */
#ifndef BENCH_KERNEL_BARE_COPY_H
#define BENCH_KERNEL_BARE_COPY_H

#include "kernel/pattern.h"

#define BENCH_MAX_DEPTH 8u

CCOMM_INLINE void bench_copy_own_range(uint32_t member, uint32_t members, char *to,
                                       const char *from, uint64_t bytes)
{
    const uint64_t line_bytes = BENCH_LINE_WORDS * BENCH_WORD_BYTES;
    uint64_t share = members == 1 ? bytes : bench_round_up(bytes / members + 1, line_bytes);
    uint64_t start = share * member;
    if (start < bytes)
        __builtin_memcpy(to + start, from + start, bytes - start < share ? bytes - start : share);
}

/* Sizes are limited so that 32 bits can count vectors. */
CCOMM_INLINE void bench_copy_interleaved(uint32_t member, uint32_t members, bench_vector_t *to,
                                         const bench_vector_t *from, uint32_t count, uint32_t depth)
{
    uint32_t at = member;
    BENCH_NO_UNROLL
    for (; at + (depth - 1) * members < count; at += depth * members) {
        bench_vector_t held[BENCH_MAX_DEPTH];
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            held[i] = from[at + i * members];
        BENCH_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            to[at + i * members] = held[i];
    }
    BENCH_NO_UNROLL
    for (; depth > 1 && at < count; at += members)
        to[at] = from[at];
}

/* One member's part. On a GPU, it keeps `depth` loads of 16 bytes in flight. */
CCOMM_INLINE void bench_copy(uint32_t member, uint32_t members, void *to, const void *from,
                             uint64_t bytes, uint32_t depth)
{
#if BENCH_ON_CPU
    (void)depth;
    bench_copy_own_range(member, members, (char *)to, (const char *)from, bytes);
#else
    bench_copy_interleaved(member, members, (bench_vector_t *)to, (const bench_vector_t *)from,
                           (uint32_t)(bytes / sizeof(bench_vector_t)), depth);
    if (member < bytes % sizeof(bench_vector_t))
        ((char *)to)[bytes - 1 - member] = ((const char *)from)[bytes - 1 - member];
#endif
}

#endif
