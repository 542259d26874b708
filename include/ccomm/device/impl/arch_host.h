/*
 * The primitives of arch.h for CPU ranks. Every ordering is an acquire or a release on the word
 * itself, never a bare fence, because ThreadSanitizer understands nothing else.
 */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HOST_H
#define CCOMM_DEVICE_IMPL_ARCH_HOST_H

#define CCOMM_IMPL_ON_CPU 1
#define CCOMM_IMPL_WARP_SIZE 1u
#define CCOMM_IMPL_UNROLL
#define CCOMM_IMPL_NO_UNROLL

/* This is low, because a wait's check for a stop is also where it yields its core. */
#define CCOMM_IMPL_POLLS_PER_CHECK 64u

#define CCOMM_IMPL_DEFINE_LOAD(name, order)          \
    CCOMM_INLINE uint64_t name(const uint64_t *word) \
    {                                                \
        return __atomic_load_n(word, order);         \
    }

#define CCOMM_IMPL_DEFINE_STORE(name, order)               \
    CCOMM_INLINE void name(uint64_t *word, uint64_t value) \
    {                                                      \
        __atomic_store_n(word, value, order);              \
    }

CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_relaxed, __ATOMIC_RELAXED)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_acquire, __ATOMIC_ACQUIRE)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_cta, __ATOMIC_RELAXED)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_gpu, __ATOMIC_ACQUIRE)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_relaxed, __ATOMIC_RELAXED)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_release, __ATOMIC_RELEASE)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_cta, __ATOMIC_RELAXED)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_gpu, __ATOMIC_RELEASE)

CCOMM_INLINE uint32_t ccomm_impl_load_acquire32(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

CCOMM_INLINE void ccomm_impl_store_release32(uint32_t *word, uint32_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

/* The fence is empty, because on the CPU the stores that follow it are releases themselves. */
CCOMM_INLINE void ccomm_impl_fence(void)
{
}

CCOMM_INLINE void ccomm_impl_publish_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_release(words, first);
    ccomm_impl_store_release(words + 1, second);
}

CCOMM_INLINE void ccomm_impl_publish_add_if(bool condition, uint64_t *word, uint64_t amount)
{
    if (condition)
        __atomic_fetch_add(word, amount, __ATOMIC_RELEASE);
}

#define ccomm_impl_load_before_fence(word) ccomm_impl_load_acquire(word)
#define ccomm_impl_acquire_fence() ((void)0)

CCOMM_INLINE void ccomm_impl_semaphore_store_if(bool condition, uint64_t *semaphore, uint64_t *sent,
                                                uint64_t count, bool release)
{
    if (!condition)
        return;
    if (release)
        ccomm_impl_store_release(semaphore, count);
    else
        ccomm_impl_store_relaxed(semaphore, count);
    ccomm_impl_store_cta(sent, count);
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_add(uint64_t *counter, uint64_t count)
{
    return __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_inc_release(uint64_t *counter)
{
    return __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
}

CCOMM_INLINE uint64_t ccomm_impl_cas_zero(uint64_t *word, uint64_t value)
{
    uint64_t before = 0;
    __atomic_compare_exchange_n(word, &before, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return before;
}

#define CCOMM_IMPL_ATOMIC_LOAD(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define CCOMM_IMPL_ATOMIC_ADD(word, value) __atomic_fetch_add(word, value, __ATOMIC_RELAXED)
#define CCOMM_IMPL_ATOMIC_SWAP(word, value) __atomic_exchange_n(word, value, __ATOMIC_RELAXED)
#define CCOMM_IMPL_ATOMIC_CAS(word, expected, value) \
    __atomic_compare_exchange_n(word, expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)

CCOMM_INLINE uint64_t ccomm_impl_fetch_add_acq_rel(uint64_t *word, uint64_t count)
{
    return __atomic_fetch_add(word, count, __ATOMIC_ACQ_REL);
}

CCOMM_INLINE bool ccomm_impl_sum_natively(void *to, uint64_t bits, ccomm_reduction_t reduction)
{
    if (reduction == CCOMM_SUM_INT32)
        __atomic_fetch_add((uint32_t *)to, (uint32_t)bits, __ATOMIC_RELAXED);
    if (reduction == CCOMM_SUM_INT64)
        __atomic_fetch_add((uint64_t *)to, bits, __ATOMIC_RELAXED);
    return reduction == CCOMM_SUM_INT32 || reduction == CCOMM_SUM_INT64;
}

CCOMM_INLINE uint32_t ccomm_impl_cas_system(void *to, uint32_t bytes, uint32_t expected,
                                            uint32_t value)
{
    uint16_t narrow = (uint16_t)expected;
    if (bytes == sizeof narrow)
        CCOMM_IMPL_ATOMIC_CAS((uint16_t *)to, &narrow, (uint16_t)value);
    else
        CCOMM_IMPL_ATOMIC_CAS((uint32_t *)to, &expected, value);
    return bytes == sizeof narrow ? narrow : expected;
}

CCOMM_INLINE uint64_t ccomm_impl_clock(void)
{
    return ccomm_impl_cpu_clock();
}

CCOMM_INLINE void ccomm_impl_idle(uint64_t waited_ns)
{
    ccomm_impl_cpu_idle(waited_ns);
}

/* Such a pause is too short for a CPU to sleep. Its waits yield in ccomm_impl_idle(). */
CCOMM_INLINE void ccomm_impl_nanosleep(uint32_t nanoseconds)
{
    (void)nanoseconds;
}

/* Hiding the pointer also keeps GCC from warning about the stores that a step leaves out. */
#define CCOMM_IMPL_KEEP_POINTER(pointer) __asm__("" : "+r"(pointer))
#define CCOMM_IMPL_KEEP_NUMBER(number) (void)(number)

CCOMM_INLINE uint32_t ccomm_impl_block_index(void)
{
    return ccomm_impl_cpu_thread();
}

CCOMM_INLINE uint32_t ccomm_impl_thread_index(void)
{
    return 0;
}

CCOMM_INLINE uint32_t ccomm_impl_thread_count(void)
{
    return 1;
}

/*
 * The barrier of a team of CPU threads, which gives them the sum of their terms. cpu_barrier[0]
 * counts arrivals in its low half, and cpu_barrier[1] counts finished barriers there. Their high
 * halves hold the sum so far, and that of the latest barrier.
 */
CCOMM_INLINE uint32_t ccomm_impl_barrier_sum(uint32_t size, uint64_t *cpu_barrier, uint32_t term)
{
    uint64_t before = ccomm_impl_load_relaxed(&cpu_barrier[1]);
    uint64_t tally =
        __atomic_add_fetch(&cpu_barrier[0], (uint64_t)term << 32 | 1, __ATOMIC_ACQ_REL);
    if ((uint32_t)tally == size) {
        ccomm_impl_store_relaxed(&cpu_barrier[0], 0);
        ccomm_impl_store_release(&cpu_barrier[1], tally >> 32 << 32 | (uint32_t)(before + 1));
        return (uint32_t)(tally >> 32);
    }
    for (uint64_t since = ccomm_impl_clock();; ccomm_impl_idle(ccomm_impl_clock() - since)) {
        uint64_t after = ccomm_impl_load_acquire(&cpu_barrier[1]);
        if (after != before)
            return (uint32_t)(after >> 32);
    }
}

CCOMM_INLINE bool ccomm_impl_barrier_any(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                         uint64_t *cpu_barrier, bool vote)
{
    (void)barrier_id;
    if (kind != CCOMM_IMPL_CPU_THREADS)
        return vote;
    return ccomm_impl_barrier_sum(size, cpu_barrier, vote) != 0;
}

CCOMM_INLINE void ccomm_impl_barrier(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                     uint64_t *cpu_barrier)
{
    ccomm_impl_barrier_any(kind, size, barrier_id, cpu_barrier, false);
}

CCOMM_INLINE uint64_t ccomm_impl_broadcast(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                           uint64_t *cpu_barrier, bool is_first, uint64_t value)
{
    (void)barrier_id;
    if (kind != CCOMM_IMPL_CPU_THREADS)
        return value;
    uint64_t term = is_first ? value : 0;
    uint64_t high = ccomm_impl_barrier_sum(size, cpu_barrier, (uint32_t)(term >> 32));
    return high << 32 | ccomm_impl_barrier_sum(size, cpu_barrier, (uint32_t)term);
}

/* A CPU thread is a warp of one lane. */

CCOMM_INLINE uint32_t ccomm_impl_warp_ballot(bool vote)
{
    return vote;
}

CCOMM_INLINE bool ccomm_impl_warp_any(bool vote)
{
    return vote;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_shuffle(uint32_t value, uint32_t lane)
{
    (void)lane;
    return value;
}

#endif
