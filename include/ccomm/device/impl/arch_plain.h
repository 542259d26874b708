/* The primitives that plain C can express, given a target's loads and stores of a word. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_PLAIN_H
#define CCOMM_DEVICE_IMPL_ARCH_PLAIN_H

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
