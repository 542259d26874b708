/*
 * A barrier with a vote for some of a block's wavefronts, which AMD's hardware lacks. It is plain
 * C, so that a test can run it on CPU threads, and it orders no memory.
 *
 * The team's first wavefront is the leader, and the others are followers. Each follower announces
 * itself in its slot, a word of shared memory, and the leader answers there once all have arrived.
 * A slot starts as garbage, and nobody can clear it beforehand. So a follower keeps changing its
 * slot while it waits (a heartbeat), and the leader believes a slot only once it has seen it
 * change.
 */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HIP_BARRIER_H
#define CCOMM_DEVICE_IMPL_ARCH_HIP_BARRIER_H

#define CCOMM_IMPL_MAX_WAVEFRONTS 16u

/* A slot's lowest bits hold the number of the leader that its wavefront waits for. */
enum ccomm_impl_barrier_slot {
    CCOMM_IMPL_SLOT_WAITING = CCOMM_IMPL_MAX_WAVEFRONTS,
    CCOMM_IMPL_SLOT_VOTE = 2 * CCOMM_IMPL_SLOT_WAITING,
    CCOMM_IMPL_SLOT_HEARTBEAT = 2 * CCOMM_IMPL_SLOT_VOTE,
};

CCOMM_INLINE bool ccomm_impl_await_follower(const uint32_t *slot, uint32_t leader)
{
    uint32_t before = __atomic_load_n(slot, __ATOMIC_RELAXED);
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        uint32_t now = __atomic_load_n(slot, __ATOMIC_RELAXED);
        if (now != before && now % CCOMM_IMPL_SLOT_VOTE == (CCOMM_IMPL_SLOT_WAITING | leader))
            return (now & CCOMM_IMPL_SLOT_VOTE) != 0;
        ccomm_impl_nanosleep(0);
    }
}

CCOMM_INLINE bool ccomm_impl_await_leader(uint32_t *slot, uint32_t leader, bool vote)
{
    uint32_t now = CCOMM_IMPL_SLOT_WAITING | leader | (vote ? CCOMM_IMPL_SLOT_VOTE : 0);
    __atomic_store_n(slot, now, __ATOMIC_RELAXED);
    CCOMM_IMPL_NO_UNROLL
    while (now & CCOMM_IMPL_SLOT_WAITING) {
        ccomm_impl_nanosleep(0);
        now = __atomic_add_fetch(slot, CCOMM_IMPL_SLOT_HEARTBEAT, __ATOMIC_RELAXED);
    }
    return (now & CCOMM_IMPL_SLOT_VOTE) != 0;
}

/*
 * One lane of each of the `count` wavefronts from `first` calls this, with its wavefront's number
 * in `self`. It returns whether any of them voted true.
 */
CCOMM_INLINE bool ccomm_impl_software_barrier(uint32_t *slots, uint32_t first, uint32_t count,
                                              uint32_t self, bool vote)
{
    if (self != first)
        return ccomm_impl_await_leader(&slots[self], first, vote);
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t follower = first + 1; follower < first + count; follower++)
        vote |= ccomm_impl_await_follower(&slots[follower], first);
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t follower = first + 1; follower < first + count; follower++)
        __atomic_store_n(&slots[follower], vote ? CCOMM_IMPL_SLOT_VOTE : 0, __ATOMIC_RELAXED);
    return vote;
}

#endif
