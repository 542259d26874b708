/* Votes among all the lanes of a warp, which order no memory, and a hint for the compiler. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_CUDA_VOTES_H
#define CCOMM_DEVICE_IMPL_ARCH_CUDA_VOTES_H

CCOMM_INLINE uint32_t ccomm_impl_warp_ballot(bool vote)
{
    return __ballot_sync(0xffffffffu, vote);
}

CCOMM_INLINE bool ccomm_impl_warp_any(bool vote)
{
    return __any_sync(0xffffffffu, vote) != 0;
}

/* Keeps the compiler from working out ahead of a loop, and holding, all that follows from it. */
CCOMM_INLINE uint32_t ccomm_impl_opaque(uint32_t value)
{
    asm volatile("" : "+r"(value));
    return value;
}

#endif
