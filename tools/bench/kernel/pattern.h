/* Random data that any thread can compute from a key, and where a layout's pieces lie. */
#ifndef BENCH_KERNEL_PATTERN_H
#define BENCH_KERNEL_PATTERN_H

#include "kernel/machine.h"

#define BENCH_WORD_BYTES 8u

/* Follows the data, and must never change. */
#define BENCH_GUARD_BYTES 64u

/* A scattered piece starts up to this far into its cell. */
#define BENCH_SCATTER_BYTES 2048u

/* SplitMix64. */
CCOMM_INLINE uint64_t bench_random(uint64_t key, uint64_t index)
{
    uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

CCOMM_INLINE uint64_t bench_round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* Selects as much of a word as `bytes` covers. */
CCOMM_INLINE uint64_t bench_leading_bytes(uint64_t bytes)
{
    return bytes >= BENCH_WORD_BYTES ? ~(uint64_t)0 : ((uint64_t)1 << bytes * 8) - 1;
}

CCOMM_INLINE void bench_count_wrong(const bench_job_t *job, uint64_t difference)
{
    BENCH_NO_UNROLL
    for (; difference != 0; difference >>= 8)
        if (difference & 0xff)
            bench_add(&job->report->wrong, 1);
}

CCOMM_INLINE uint64_t bench_start_in_cell(bench_layout_t layout, uint64_t cell)
{
    return layout.scattered ? bench_random(0, cell) % (BENCH_SCATTER_BYTES / 16) * 16 : 0;
}

CCOMM_INLINE uint64_t bench_piece_offset(bench_layout_t layout, uint32_t piece)
{
    uint64_t cell = layout.scattered ? layout.count - 1 - piece : piece;
    return cell * layout.pitch + bench_start_in_cell(layout, cell);
}

/* All cells and the guard, in whole words. */
CCOMM_INLINE uint64_t bench_span(bench_layout_t layout)
{
    return bench_round_up(layout.count * layout.pitch, BENCH_WORD_BYTES) + BENCH_GUARD_BYTES;
}

#endif
