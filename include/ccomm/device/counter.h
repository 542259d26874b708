/*
 * Counters of 64 bits, to which any number of teams and ranks add at once. Include
 * <ccomm/device.h>.
 *
 * Counter i travels on the mesh's channels of index `i % peers.channels`. An add synchronises the
 * team, and covers what a signal on that channel would. Unlike a signal, it need not have arrived
 * when a later signal or value does.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_COUNTER_H
#define CCOMM_DEVICE_COUNTER_H

#include <ccomm/device/team.h>

/** One counter of one rank, as its adders see it. It is valid until the array is closed. */
typedef struct ccomm_counter {
    ccomm_channel_t channel; /**< For the puts that adds are to cover, and for their flush. */
    uint64_t *word;
    uint64_t *total;
    uint64_t offset;
    uint64_t keys;
    uint32_t total_index;
    uint32_t is_native;
} ccomm_counter_t;

/** Looks up counter `index` of a rank, on the terms of ccomm_peer_channel(). */
CCOMM_INLINE ccomm_counter_t ccomm_peer_counter(ccomm_counters_t counters, uint32_t rank,
                                                uint32_t index);

/** Adds `amount`, and never waits for the peer. Of puts, it covers those on `counter.channel`. */
CCOMM_INLINE ccomm_status_t ccomm_counter_add(ccomm_team_t team, ccomm_counter_t counter,
                                              uint64_t amount);

/** Replaces the counter's value. No other rank may ever add to that counter, or set it. */
CCOMM_INLINE ccomm_status_t ccomm_counter_set(ccomm_team_t team, ccomm_counter_t counter,
                                              uint64_t value);

/*
 * ccomm_put() on the counter's channel, and then an add or a set. Each slice adds, even if its
 * range is empty. If the put is refused, the counter is left as it was.
 */
CCOMM_INLINE ccomm_status_t ccomm_put_add(ccomm_team_t team, ccomm_counter_t counter,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                          uint64_t amount);
CCOMM_INLINE ccomm_status_t ccomm_put_set(ccomm_team_t team, ccomm_counter_t counter,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                          uint64_t value);

/**
 * ccomm_arrive(), after which the last of the teams adds its `amount`, for the puts and stores of
 * all. So they share one fence to the system, or one request. The others get CCOMM_OK.
 *
 * All teams must put on `counter.channel`. The add does not cover a put on any other port, such as
 * a team's own, and the peer would read stale data.
 *
 * `word` is this rank's, and starts as 0. If `teams` is 0, or the word has already reached it, the
 * call adds nothing, and fails the channel with CCOMM_ERR_INVALID.
 */
CCOMM_INLINE ccomm_status_t ccomm_counter_arrive(ccomm_team_t team, ccomm_counter_t counter,
                                                 uint64_t *word, uint32_t teams, uint64_t amount);

/** In place of a rank, this says that a wait depends on all ranks of the mesh. */
#define CCOMM_ALL_RANKS (~(uint32_t)0 - 1)

/**
 * Blocks until this rank's counter `index` is at least `target`, and synchronises the team. All
 * that is covered by the adds in the value that it saw is then visible to every member. `seen` gets
 * that value, as in ccomm_wait_value(), and is null in all members or in none. Any number of teams
 * may wait at once.
 *
 * `from` is the rank that is expected to add, and the wait fails as ccomm_wait_until() does on the
 * channel to it. With CCOMM_ALL_RANKS, it ends if any rank dies or aborts, but not if one closes
 * its end. A timeout then poisons this rank's channel to itself, and if the counters have slots, it
 * names the peers that have added least.
 */
CCOMM_INLINE ccomm_status_t ccomm_counter_wait(ccomm_team_t team, ccomm_counters_t counters,
                                               uint32_t index, uint32_t from, uint64_t target,
                                               uint64_t *seen);

#endif
