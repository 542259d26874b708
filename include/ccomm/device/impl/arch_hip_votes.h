/* Votes and barriers among the 64-lane wavefronts of AMD's GPUs. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HIP_VOTES_H
#define CCOMM_DEVICE_IMPL_ARCH_HIP_VOTES_H

#include <ccomm/device/impl/arch_hip_meeting.h>

/* Gives a bit for each running lane that votes true. 33 is LLVM's code for "not equal". */
CCOMM_INLINE uint64_t ccomm_impl_wavefront_ballot(bool vote)
{
    const int not_equal = 33;
    return __builtin_amdgcn_uicmp(vote, 0, not_equal);
}

/* The wave barrier emits no instruction. It keeps earlier code from moving behind the vote. */
CCOMM_INLINE bool ccomm_impl_lockstep_any(bool vote)
{
    __builtin_amdgcn_wave_barrier();
    return ccomm_impl_wavefront_ballot(vote) != 0;
}

/* Gives the first lane of the caller's half of its wavefront: 0 or 32. */
CCOMM_INLINE uint32_t ccomm_impl_half_start(void)
{
    return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)) & 32;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_ballot(bool vote)
{
    return (uint32_t)(ccomm_impl_wavefront_ballot(vote) >> ccomm_impl_half_start());
}

CCOMM_INLINE bool ccomm_impl_warp_any(bool vote)
{
    return ccomm_impl_warp_ballot(vote) != 0;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_shuffle(uint32_t value, uint32_t lane)
{
    int address = (int)((ccomm_impl_half_start() + lane) * sizeof value);
    return (uint32_t)__builtin_amdgcn_ds_bpermute(address, (int)value);
}

/*
 * A release at the scope of a block does not wait for stores to arrive, and the release to a peer
 * that follows the barrier waits only for its own wavefront's stores. So each wavefront waits for
 * its own before it enters the barrier.
 */
CCOMM_INLINE void ccomm_impl_before_barrier(void)
{
    ccomm_impl_await_stores();
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
}

CCOMM_INLINE void ccomm_impl_block_barrier(void)
{
    ccomm_impl_before_barrier();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

CCOMM_INLINE bool ccomm_impl_block_any(uint32_t size, bool vote)
{
    static __attribute__((shared)) uint32_t votes[CCOMM_IMPL_MAX_WAVEFRONTS];
    uint32_t thread = ccomm_impl_thread_index();
    uint32_t lane = thread % CCOMM_IMPL_WARP_SIZE;
    bool ours = ccomm_impl_lockstep_any(vote);
    if (lane == 0)
        votes[thread / CCOMM_IMPL_WARP_SIZE] = ours;
    ccomm_impl_block_barrier();
    /* Each lane reads all the votes, because the last wavefront may have only one lane. */
    uint32_t any = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t wavefront = 0; wavefront * CCOMM_IMPL_WARP_SIZE < size; wavefront++)
        any |= votes[wavefront];
    ccomm_impl_block_barrier();
    return any != 0;
}

CCOMM_IMPL_COLD bool ccomm_impl_wavefronts_barrier(uint32_t first, uint32_t count, uint32_t self,
                                                   bool vote)
{
    static __attribute__((shared)) uint32_t slots[CCOMM_IMPL_MAX_WAVEFRONTS];
    return ccomm_impl_software_barrier(slots, first, count, self, vote);
}

/* For a team of several wavefronts, `barrier_id` is the number of the first of them. */
CCOMM_INLINE bool ccomm_impl_barrier_any(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                         uint64_t *cpu_barrier, bool vote)
{
    (void)cpu_barrier;
    if (kind != CCOMM_IMPL_WARP && kind != CCOMM_IMPL_WARPS)
        return ccomm_impl_block_any(size, vote);
    if (kind == CCOMM_IMPL_WARP) {
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
        vote = ccomm_impl_lockstep_any(vote);
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
        return vote;
    }
    uint32_t thread = ccomm_impl_thread_index();
    ccomm_impl_before_barrier();
    vote = ccomm_impl_lockstep_any(vote);
    if (thread % CCOMM_IMPL_WARP_SIZE == 0)
        vote = ccomm_impl_wavefronts_barrier(barrier_id, size / CCOMM_IMPL_WARP_SIZE,
                                             thread / CCOMM_IMPL_WARP_SIZE, vote);
    vote = ccomm_impl_lockstep_any(vote);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    return vote;
}

CCOMM_INLINE void ccomm_impl_barrier(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                     uint64_t *cpu_barrier)
{
    if (kind == CCOMM_IMPL_WARP || kind == CCOMM_IMPL_WARPS)
        ccomm_impl_barrier_any(kind, size, barrier_id, cpu_barrier, false);
    else
        ccomm_impl_block_barrier();
}

#endif
