/* Votes and shuffles among all the lanes of a warp. They order no memory. */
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

CCOMM_INLINE uint32_t ccomm_impl_warp_shuffle(uint32_t value, uint32_t lane)
{
    return __shfl_sync(0xffffffffu, value, (int)lane);
}

/* This takes one instruction, where the compiler would spend two. */
CCOMM_INLINE uint32_t ccomm_impl_with_top_bit(uint32_t value, uint32_t donor)
{
    asm("lop3.b32 %0, %0, %1, 0x80000000, 0xd8;" : "+r"(value) : "r"(donor));
    return value;
}

#endif
