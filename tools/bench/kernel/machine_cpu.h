/* On a CPU, a block is one thread. Include "kernel/machine.h". */
#ifndef BENCH_KERNEL_MACHINE_CPU_H
#define BENCH_KERNEL_MACHINE_CPU_H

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

CCOMM_INLINE void bench_count_release(uint64_t *counter)
{
    __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
}

#endif
