/* The primitives of arch.h for the targets that have no instructions of their own for them. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_FALLBACK_H
#define CCOMM_DEVICE_IMPL_ARCH_FALLBACK_H

#ifndef __CUDA_ARCH__
/* The primitives that plain C can express, given a target's loads and stores of a word. */

CCOMM_INLINE ccomm_impl_pair_t ccomm_impl_load_pair(const uint64_t *words)
{
    ccomm_impl_pair_t pair = {ccomm_impl_load_relaxed(words), ccomm_impl_load_relaxed(words + 1)};
    return pair;
}

CCOMM_INLINE void ccomm_impl_store_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_relaxed(words, first);
    ccomm_impl_store_relaxed(words + 1, second);
}

CCOMM_INLINE void ccomm_impl_load_pair_if(bool condition, const uint64_t *words,
                                          ccomm_impl_pair_t *pair)
{
    if (condition)
        *pair = ccomm_impl_load_pair(words);
}

CCOMM_INLINE void ccomm_impl_store_pair_if(bool condition, uint64_t *words, uint64_t first,
                                           uint64_t second)
{
    if (condition)
        ccomm_impl_store_pair(words, first, second);
}

CCOMM_INLINE uint64_t ccomm_impl_load_cta_if(bool condition, const uint64_t *word,
                                             uint64_t otherwise)
{
    return condition ? ccomm_impl_load_cta(word) : otherwise;
}

CCOMM_INLINE void ccomm_impl_add(uint64_t *counter, uint64_t count)
{
    ccomm_impl_fetch_add(counter, count);
}

CCOMM_INLINE uint32_t ccomm_impl_zero_after_fence(uint32_t zero)
{
    return zero;
}

CCOMM_INLINE void ccomm_impl_compiler_barrier(void)
{
    __asm__ volatile("" : : : "memory");
}

CCOMM_INLINE void ccomm_impl_memcpy(void *to, const void *from, uint64_t bytes)
{
    __builtin_memcpy(to, from, bytes);
}

CCOMM_INLINE uint32_t ccomm_impl_funnel_shift(uint32_t low, uint32_t high, uint32_t shift)
{
    return (uint32_t)(((uint64_t)high << 32 | low) >> shift);
}

CCOMM_INLINE uint32_t ccomm_impl_with_top_bit(uint32_t value, uint32_t donor)
{
    return (value & 0x7fffffffu) | (donor & 0x80000000u);
}
#endif

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ < 900
/* On these targets, a load cannot ask for the cache line beside its own. */
#define ccomm_impl_has_neighbour_loads(address) ((void)(address), false)
#define ccomm_impl_load_with_neighbour(words, global) \
    ccomm_impl_memcpy(&(words), global, sizeof(words))

/* Nor can they add a vector atomically. */
#define ccomm_impl_sums_vectors(reduction) ((void)(reduction), false)
#define ccomm_impl_sum_vector(to, words, reduction) ((void)(to), (void)(words))

/*
 * Asynchronous copies for the CPU, AMD's GPUs and NVIDIA's before sm_90. Here no address qualifies
 * for one, so the team always copies the bytes itself.
 */

/* These say whether an address can be the shared or the global end of an asynchronous copy. */
#define ccomm_impl_async_is_shared(address) ((void)(address), false)
#define ccomm_impl_async_is_global(address) ((void)(address), false)

/* Orders the thread's plain accesses with asynchronous ones. */
#define ccomm_impl_async_fence() ((void)0)

/*
 * Loads report to a barrier in shared memory. Committing them gives the barrier's phase, which ends
 * when they have landed.
 */
#define ccomm_impl_async_init(barrier) ((void)(barrier))
#define ccomm_impl_async_destroy(barrier) ((void)(barrier))
#define ccomm_impl_async_load(shared, global, bytes, barrier) ((void)(barrier))
#define ccomm_impl_async_commit_loads(barrier) ((void)(barrier), 0)
#define ccomm_impl_async_try_wait(barrier, phase) ((phase) == 0)

/*
 * A thread commits its stores in groups. It can wait until their sources have been read, or until
 * they have finished.
 */
#define ccomm_impl_async_store(global, shared, bytes) ((void)(bytes))
#define ccomm_impl_async_reduce(global, shared, bytes, reduction) ((void)(bytes))
#define ccomm_impl_async_commit_stores() ((void)0)
#define ccomm_impl_async_await_reads(pending) ((void)(pending))
#define ccomm_impl_async_await_stores() ((void)0)
#endif

#endif
