/* What a benchmark's kernels are written with. The same source runs on a GPU and on a CPU. */
#ifndef BENCH_HARNESS_KERNEL_H
#define BENCH_HARNESS_KERNEL_H

#include <ccomm/device.h>

#include "harness/host.h"

/* What the host hands to a kernel, and what it gets back. */

enum {
    BENCH_MAX_SAMPLES = 64,
    /* The first round trip waits for the peer's launch, and wakes the proxies. */
    BENCH_WARM_UP_ROUNDS = 2,
    BENCH_RING_DEPTH = 8192,
    BENCH_REQUEST_WORDS = 4,
    BENCH_LINE_WORDS = 16,
    BENCH_SLICED_WARPS = 16,
};

/* The data is `count` pieces, each in a cell of `pitch` bytes, at equal offsets on both ranks. */
typedef struct bench_layout {
    uint64_t bytes; /* Of one piece. */
    uint64_t pitch; /* Equal to `bytes`, or a multiple of 16. */
    uint32_t count;
    uint32_t scattered; /* Pieces go last to first, at irregular places in their cells. */
} bench_layout_t;

/*
 * What a kernel reports. It lies in the device's memory, because a store across PCIe would delay
 * the kernel's next release.
 */
typedef struct bench_report {
    uint64_t wrong;
    uint64_t arrivals;
    uint64_t stamps[BENCH_MAX_SAMPLES + 1];
    uint64_t ring_head[BENCH_LINE_WORDS];
    uint64_t known_tail[BENCH_LINE_WORDS];
} bench_report_t;

/*
 * The pinned memory through which a floor's kernel and its host thread talk. Each counter has a
 * cache line.
 */
typedef struct bench_pinned {
    uint64_t asked[BENCH_LINE_WORDS];
    uint64_t done[BENCH_LINE_WORDS];
    uint64_t ring[BENCH_RING_DEPTH * BENCH_REQUEST_WORDS];
} bench_pinned_t;

typedef struct bench_job {
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_pipe_t pipe;
    ccomm_ref_t local;
    ccomm_ref_t remote;
    bench_layout_t layout;

    /*
     * A floor has these in place of a channel: its flag or its packets, at this end and at the
     * peer's.
     */
    uint64_t *wire_in;
    uint64_t *wire_out;
    bench_pinned_t *pinned;

    bench_report_t *report;
    /* The key of the random data. It is new for every launch, and the same on both ranks. */
    uint64_t key;
    uint32_t leads;  /* This rank has the data, and sends first. */
    uint32_t rounds; /* Round trips, or passes over the layout, in one sample. */
    /* A ping-pong's messages are numbered from `before` + 1 to `last`, and no number recurs. */
    uint32_t before;
    uint32_t last;
    uint32_t blocks;
    uint32_t shared_bytes; /* For each block. A launch lowers it to what the GPU has. */
    uint32_t cpu_block;
    ccomm_trace_t trace;
    ccomm_counters_t counters;
    uint32_t counter; /* The index of this placement's. */
} bench_job_t;

typedef struct bench_kernel {
    const char *name;
    void (*on_cpu)(const bench_job_t *job);
    const void *(*gpu_entry)(void); /* Null in a build without CUDA. */
} bench_kernel_t;

/* The bare instructions behind floors and timing, for a GPU and for a CPU. None uses the library.
 */

typedef struct __attribute__((aligned(16))) bench_vector {
    uint64_t low;
    uint64_t high;
} bench_vector_t;

CCOMM_INLINE uint32_t bench_count_vectors(const bench_job_t *job)
{
    return (uint32_t)(job->layout.bytes / sizeof(bench_vector_t));
}

#ifdef __CUDA_ARCH__
#define BENCH_ON_CPU 0
#define BENCH_UNROLL _Pragma("unroll")
#define BENCH_NO_UNROLL _Pragma("unroll 1")

CCOMM_INLINE uint32_t bench_block(const bench_job_t *job)
{
    (void)job;
    return blockIdx.x;
}

CCOMM_INLINE uint32_t bench_thread(void)
{
    return threadIdx.x;
}

CCOMM_INLINE uint32_t bench_threads(void)
{
    return blockDim.x;
}

CCOMM_INLINE void bench_sync_block(void)
{
    __syncthreads();
}

CCOMM_INLINE uint64_t bench_clock(void)
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds) : : "memory");
    return nanoseconds;
}

/*
 * A floor's wait traps after a number of polls, which is the cheapest bound. This one is 10 s or
 * more.
 */
CCOMM_INLINE void bench_pause(uint32_t polls)
{
    if (polls == 1u << 26)
        __trap();
}

CCOMM_INLINE uint64_t bench_load_relaxed(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

CCOMM_INLINE uint64_t bench_load_acquire(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

CCOMM_INLINE void bench_store_relaxed(uint64_t *word, uint64_t value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

CCOMM_INLINE void bench_store_release(uint64_t *word, uint64_t value)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}

CCOMM_INLINE bench_vector_t bench_load_pair(const uint64_t *words)
{
    bench_vector_t pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.low), "=l"(pair.high)
                 : "l"(words));
    return pair;
}

CCOMM_INLINE void bench_store_pair(uint64_t *words, uint64_t low, uint64_t high)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(words), "l"(low), "l"(high));
}

CCOMM_INLINE void bench_release_pair(uint64_t *words, uint64_t low, uint64_t high)
{
    asm volatile("st.release.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(words), "l"(low), "l"(high)
                 : "memory");
}

CCOMM_INLINE uint64_t bench_add(uint64_t *counter, uint64_t amount)
{
    return atomicAdd((unsigned long long *)counter, (unsigned long long)amount);
}

CCOMM_INLINE void bench_add_release(uint64_t *counter, uint64_t amount)
{
    asm volatile("red.release.sys.global.add.u64 [%0], %1;"
                 :
                 : "l"(counter), "l"(amount)
                 : "memory");
}
#else
/* On a CPU, a block is one thread. */
#define BENCH_ON_CPU 1
#define BENCH_UNROLL
#define BENCH_NO_UNROLL

CCOMM_INLINE uint32_t bench_block(const bench_job_t *job)
{
    return job->cpu_block;
}

CCOMM_INLINE uint32_t bench_thread(void)
{
    return 0;
}

CCOMM_INLINE uint32_t bench_threads(void)
{
    return 1;
}

CCOMM_INLINE void bench_sync_block(void)
{
}

CCOMM_INLINE uint64_t bench_clock(void)
{
    return bench_now();
}

CCOMM_INLINE void bench_pause(uint32_t polls)
{
    const uint32_t polls_per_pause = 256;
    if (polls % polls_per_pause == 0)
        bench_cpu_pause(polls / polls_per_pause);
}

CCOMM_INLINE uint64_t bench_load_relaxed(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

CCOMM_INLINE uint64_t bench_load_acquire(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

CCOMM_INLINE void bench_store_relaxed(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

CCOMM_INLINE void bench_store_release(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

CCOMM_INLINE bench_vector_t bench_load_pair(const uint64_t *words)
{
    bench_vector_t pair = {bench_load_relaxed(words), bench_load_relaxed(words + 1)};
    return pair;
}

CCOMM_INLINE void bench_store_pair(uint64_t *words, uint64_t low, uint64_t high)
{
    bench_store_relaxed(words, low);
    bench_store_relaxed(words + 1, high);
}

CCOMM_INLINE void bench_release_pair(uint64_t *words, uint64_t low, uint64_t high)
{
    bench_store_release(words, low);
    bench_store_relaxed(words + 1, high);
}

CCOMM_INLINE uint64_t bench_add(uint64_t *counter, uint64_t amount)
{
    return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

CCOMM_INLINE void bench_add_release(uint64_t *counter, uint64_t amount)
{
    __atomic_fetch_add(counter, amount, __ATOMIC_RELEASE);
}
#endif

CCOMM_INLINE void bench_count_release(uint64_t *counter)
{
    bench_add_release(counter, 1);
}

CCOMM_INLINE void bench_await(const uint64_t *counter, uint64_t target)
{
    uint32_t polls = 0;
    BENCH_NO_UNROLL
    while (bench_load_acquire(counter) < target)
        bench_pause(++polls);
}

/* The calling thread's number among all threads of the launch. */
CCOMM_INLINE uint32_t bench_grid_thread(const bench_job_t *job)
{
    return bench_block(job) * bench_threads() + bench_thread();
}

CCOMM_INLINE uint32_t bench_grid_threads(const bench_job_t *job)
{
    return job->blocks * bench_threads();
}

/*
 * A file with kernels is compiled twice: as C11, and by nvcc, which skips its host code.
 * BENCH_KERNEL(name, body, bounds) makes the bench_kernel_t `name` from an inline function of the
 * job. Names are shared by the whole program.
 */

#define BENCH_UP_TO(threads) __launch_bounds__(threads, 1)
#define BENCH_UNBOUNDED

#ifdef __CUDACC__

#define BENCH_KERNEL(name, body, bounds)                         \
    static __global__ void bounds name##_on_gpu(bench_job_t job) \
    {                                                            \
        body(&job);                                              \
    }                                                            \
    extern "C" const void *name##_gpu_entry(void)                \
    {                                                            \
        return (const void *)name##_on_gpu;                      \
    }

#else

#if BENCH_HAS_CUDA
#define BENCH_GPU_ENTRY(name) name##_gpu_entry
#else
#define BENCH_GPU_ENTRY(name) NULL
#endif

#define BENCH_KERNEL(name, body, bounds)              \
    const void *name##_gpu_entry(void);               \
    static void name##_on_cpu(const bench_job_t *job) \
    {                                                 \
        body(job);                                    \
    }                                                 \
    static const bench_kernel_t name = {#name, name##_on_cpu, BENCH_GPU_ENTRY(name)};

#endif

/* Random data that any thread can compute from a key, and where a layout's pieces lie. */

#define BENCH_WORD_BYTES 8u

/* A guard of this size follows the data, and must never change. */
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

/* Gives the bytes of all cells and the guard, rounded up to whole words. */
CCOMM_INLINE uint64_t bench_span(bench_layout_t layout)
{
    return bench_round_up(layout.count * layout.pitch, BENCH_WORD_BYTES) + BENCH_GUARD_BYTES;
}

/* The floor's copy, between ranges that start at multiples of 16 bytes. */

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

/* Sizes are limited, so that 32 bits can count the vectors. */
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

/* Copies one member's part. On a GPU, it keeps `depth` loads of 16 bytes in flight. */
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
