/*
 * Atomic operations among the threads of one rank. Include <ccomm/device.h>.
 *
 * A word is aligned, and lies in the memory of the rank's own device, or in shared memory. These
 * are not atomic with what a peer, a link or a GPU's host does to the word.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_ATOMIC_H
#define CCOMM_DEVICE_ATOMIC_H

#include <ccomm/device/team.h>

/*
 * One thread calls each of these. They give the word's earlier value, and order no other memory. A
 * compare-and-swap stores `value` only if the word holds `expected`.
 */
CCOMM_INLINE uint64_t ccomm_atomic_load(const uint64_t *word);
CCOMM_INLINE uint64_t ccomm_atomic_add(uint64_t *word, uint64_t value);
CCOMM_INLINE uint64_t ccomm_atomic_swap(uint64_t *word, uint64_t value);
CCOMM_INLINE uint64_t ccomm_atomic_cas(uint64_t *word, uint64_t expected, uint64_t value);
CCOMM_INLINE uint32_t ccomm_atomic_load32(const uint32_t *word);
CCOMM_INLINE uint32_t ccomm_atomic_add32(uint32_t *word, uint32_t value);
CCOMM_INLINE uint32_t ccomm_atomic_swap32(uint32_t *word, uint32_t value);
CCOMM_INLINE uint32_t ccomm_atomic_cas32(uint32_t *word, uint32_t expected, uint32_t value);

/**
 * Synchronises the team, and gives true to all members of the last of `teams` teams that call it on
 * the word. It never waits for another team. What any of the teams did before its call happens
 * before what the last one does after, so that team's signal, value or put covers the stores of
 * all, and their puts on the same channel.
 *
 * The word starts as 0, and the last team sets it to 0 again. Its next use must come after that, as
 * one does in a later kernel, or after the peer's answer to the last team. If `teams` is 0, or the
 * word starts at `teams` or above, no team is the last.
 */
CCOMM_INLINE bool ccomm_arrive(ccomm_team_t team, uint64_t *word, uint32_t teams);

#endif
