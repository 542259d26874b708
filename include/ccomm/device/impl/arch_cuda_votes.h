/* Votes among all the lanes of a warp. They order no memory. */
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

#endif
