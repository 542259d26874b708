/* Atomic operations among one rank's threads, and finding the last of several teams. */
#ifndef CCOMM_DEVICE_IMPL_ATOMIC_H
#define CCOMM_DEVICE_IMPL_ATOMIC_H

#include <ccomm/device/atomic.h>
#include <ccomm/device/impl/team.h>

CCOMM_INLINE uint64_t ccomm_atomic_load(const uint64_t *word)
{
    return CCOMM_IMPL_ATOMIC_LOAD(word);
}

CCOMM_INLINE uint64_t ccomm_atomic_add(uint64_t *word, uint64_t value)
{
    return CCOMM_IMPL_ATOMIC_ADD(word, value);
}

CCOMM_INLINE uint64_t ccomm_atomic_swap(uint64_t *word, uint64_t value)
{
    return CCOMM_IMPL_ATOMIC_SWAP(word, value);
}

CCOMM_INLINE uint64_t ccomm_atomic_cas(uint64_t *word, uint64_t expected, uint64_t value)
{
    CCOMM_IMPL_ATOMIC_CAS(word, &expected, value);
    return expected;
}

CCOMM_INLINE uint32_t ccomm_atomic_load32(const uint32_t *word)
{
    return CCOMM_IMPL_ATOMIC_LOAD(word);
}

CCOMM_INLINE uint32_t ccomm_atomic_add32(uint32_t *word, uint32_t value)
{
    return CCOMM_IMPL_ATOMIC_ADD(word, value);
}

CCOMM_INLINE uint32_t ccomm_atomic_swap32(uint32_t *word, uint32_t value)
{
    return CCOMM_IMPL_ATOMIC_SWAP(word, value);
}

CCOMM_INLINE uint32_t ccomm_atomic_cas32(uint32_t *word, uint32_t expected, uint32_t value)
{
    CCOMM_IMPL_ATOMIC_CAS(word, &expected, value);
    return expected;
}

/*
 * Gives how many teams have arrived earlier.
 *
 * The teams release only to this device, which costs far less than a release to the system. That is
 * enough for their stores to a peer too, because the last team's release to the system covers
 * whatever happens before it, in whichever scope that order was made.
 */
CCOMM_INLINE uint64_t ccomm_impl_count_arrival(uint64_t *word, uint32_t teams)
{
    uint64_t earlier = ccomm_impl_fetch_add_acq_rel(word, 1);
    if (earlier + 1 == teams)
        ccomm_atomic_swap(word, 0);
    return earlier;
}

CCOMM_INLINE bool ccomm_arrive(ccomm_team_t team, uint64_t *word, uint32_t teams)
{
    bool is_last = false;
    ccomm_team_sync(team);
    if (team.rank == 0)
        is_last = ccomm_impl_count_arrival(word, teams) + 1 == teams;
    return ccomm_impl_team_any(team, is_last);
}

#endif
