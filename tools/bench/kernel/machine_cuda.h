/* Include "kernel/machine.h". */
#ifndef BENCH_KERNEL_MACHINE_CUDA_H
#define BENCH_KERNEL_MACHINE_CUDA_H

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

/* A count and a trap are the cheapest bound that a floor can have. This one is 10 s or more. */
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

CCOMM_INLINE void bench_count_release(uint64_t *counter)
{
    asm volatile("red.release.sys.global.add.u64 [%0], 1;" : : "l"(counter) : "memory");
}

#endif
