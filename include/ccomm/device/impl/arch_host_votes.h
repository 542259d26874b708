/* A CPU thread is a warp of one lane. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HOST_VOTES_H
#define CCOMM_DEVICE_IMPL_ARCH_HOST_VOTES_H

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
