/*
 * Waiting for signals, which is the same on both kinds of channel. The first word of a channel's
 * inbox is a semaphore: the peer, or its proxy, stores the number of signals sent so far. A wait
 * adds one to `signals_taken`, and polls until the semaphore reaches that. One member waits for the
 * team.
 */
#ifndef CCOMM_DEVICE_IMPL_WAIT_H
#define CCOMM_DEVICE_IMPL_WAIT_H

#include <ccomm/device/blocks.h>
#include <ccomm/device/channel.h>
#include <ccomm/device/impl/spin.h>
#include <ccomm/device/impl/team.h>

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_semaphore_wait_slowly(ccomm_impl_state_t *state,
                                                                const uint64_t *inbox,
                                                                uint32_t owner)
{
    if (owner >> CCOMM_IMPL_VERSION_SHIFT < CCOMM_LAYOUT_VERSION)
        return ccomm_impl_refuse_version(state, CCOMM_IMPL_NEWER_HEADERS, CCOMM_LAYOUT_VERSION);
    uint64_t expected = ccomm_impl_load_cta(&state->signals_taken);
    ccomm_status_t status = ccomm_impl_check_before_wait(state, ccomm_impl_load_poison(state),
                                                         CCOMM_IMPL_AWAIT_SIGNAL, expected);
    if (status != CCOMM_OK)
        return ccomm_impl_record_if_closed(state, status);
    return ccomm_impl_await_slowly(state, CCOMM_IMPL_AWAIT_SIGNAL, inbox, expected);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_semaphore_wait(ccomm_channel_t channel, bool acquire)
{
    ccomm_impl_state_t *state = channel.state;
    if (CCOMM_IMPL_LIKELY(ccomm_impl_is_compatible(channel))) {
        ccomm_status_t poison = ccomm_impl_load_poison(state);
        uint64_t expected = ccomm_impl_load_cta(&state->signals_taken) + 1;
        /*
         * The signal is counted before it arrives, when that delays nothing. If the wait fails, the
         * channel is poisoned, and the count no longer matters.
         */
        ccomm_impl_store_cta(&state->signals_taken, expected);
        bool fast = (poison == CCOMM_OK) & (expected % CCOMM_IMPL_WAITS_PER_CHECK != 0);
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t polls = fast ? CCOMM_IMPL_POLLS_PER_CHECK : 0; polls != 0; polls--)
            if (ccomm_impl_has_reached(channel.inbox, expected, acquire))
                return CCOMM_OK;
    }
    return ccomm_impl_semaphore_wait_slowly(state, channel.inbox, channel.local_owner);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_wait(ccomm_team_t team, ccomm_channel_t channel,
                                            bool acquire)
{
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_semaphore_wait(channel, acquire)
                                                 : CCOMM_OK);
}

CCOMM_INLINE ccomm_status_t ccomm_wait(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_wait(team, channel, true);
}

CCOMM_INLINE ccomm_status_t ccomm_wait_relaxed(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_wait(team, channel, false);
}

/*
 * The count of fruitless polls is kept in the channel's state, so that a loop of single polls also
 * checks for a stop now and then.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_semaphore_poll(ccomm_channel_t channel, uint64_t waited_ns)
{
    ccomm_impl_state_t *state = channel.state;
    ccomm_status_t poison = ccomm_impl_load_poison(state);
    uint64_t expected = ccomm_impl_load_cta(&state->signals_taken) + 1;
    uint64_t polls = ccomm_impl_load_cta(&state->polls) + 1;
    uint64_t seen = ccomm_impl_load_acquire(channel.inbox);
    if (poison != CCOMM_OK)
        return ccomm_impl_record_if_closed(state, poison);

    if (!ccomm_impl_reached(seen, expected)) {
        ccomm_impl_store_cta(&state->polls, polls);
        if (polls % CCOMM_IMPL_POLLS_PER_CHECK != 0)
            return CCOMM_PENDING;
        ccomm_status_t stop =
            ccomm_impl_check_stall(state, CCOMM_IMPL_AWAIT_POLLED, waited_ns, expected, seen);
        if (stop == CCOMM_OK)
            return CCOMM_PENDING;
        seen = ccomm_impl_load_acquire(channel.inbox);
        if (!ccomm_impl_reached(seen, expected))
            return ccomm_impl_fail(state, stop, CCOMM_IMPL_AWAIT_POLLED, expected, seen);
    }
    ccomm_impl_store_cta(&state->signals_taken, expected);
    return ccomm_impl_check_before_wait(state, CCOMM_OK, CCOMM_IMPL_AWAIT_POLLED, expected);
}

CCOMM_INLINE ccomm_status_t ccomm_poll(ccomm_team_t team, ccomm_channel_t channel)
{
    /*
     * This makes a CPU rank that polls in a loop yield its core, but is too short for it to sleep.
     */
    const uint64_t assumed_wait_ns = 100000;
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    return ccomm_team_agree(
        team, team.rank == 0 ? ccomm_impl_semaphore_poll(channel, assumed_wait_ns) : CCOMM_OK);
}

CCOMM_INLINE bool ccomm_poll_done(ccomm_team_t team, ccomm_channel_t channel,
                                  ccomm_status_t *status)
{
    ccomm_status_t result = ccomm_poll(team, channel);
    if (status)
        *status = result;
    return result != CCOMM_PENDING;
}

CCOMM_INLINE ccomm_status_t ccomm_try_wait(ccomm_team_t team, ccomm_channel_t channel,
                                           uint64_t timeout_ns)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    ccomm_status_t status = CCOMM_OK;
    if (team.rank == 0) {
        uint64_t since = ccomm_impl_clock();
        uint64_t waited_ns = 0;
        while ((status = ccomm_impl_semaphore_poll(channel, waited_ns)) == CCOMM_PENDING &&
               waited_ns < timeout_ns)
            waited_ns = ccomm_impl_clock() - since;
    }
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE bool ccomm_impl_compare(uint64_t seen, ccomm_compare_t compare, uint64_t value)
{
    switch (compare) {
    case CCOMM_CMP_EQ:
        return seen == value;
    case CCOMM_CMP_NE:
        return seen != value;
    case CCOMM_CMP_GE:
        return seen >= value;
    case CCOMM_CMP_GT:
        return seen > value;
    case CCOMM_CMP_LE:
        return seen <= value;
    case CCOMM_CMP_LT:
        break;
    }
    return seen < value;
}

/* Checks a wait's word and comparison. All members agree, since this reads only the arguments. */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_awaited(ccomm_impl_state_t *state, const void *word,
                                                     uint32_t bytes, ccomm_compare_t compare)
{
    uint32_t reason = (uint32_t)compare > CCOMM_CMP_LT ? CCOMM_IMPL_COMPARISON : 0;
    if ((uintptr_t)word & (bytes - 1))
        reason = ccomm_impl_misalignment(bytes);
    if (bytes != sizeof(uint64_t) && bytes != sizeof(uint32_t))
        reason = CCOMM_IMPL_WORD_BYTES;
    if (!word)
        reason = CCOMM_IMPL_NULL_POINTER;
    if (CCOMM_IMPL_LIKELY(!reason))
        return CCOMM_OK;
    ccomm_impl_fail(state, CCOMM_ERR_INVALID, reason,
                    reason == CCOMM_IMPL_WORD_BYTES ? bytes : (uint32_t)compare, 0);
    return CCOMM_ERR_INVALID;
}

CCOMM_INLINE uint64_t ccomm_impl_load_word(const void *word, uint32_t bytes)
{
    return bytes == sizeof(uint32_t) ? ccomm_impl_load_acquire32((const uint32_t *)word)
                                     : ccomm_impl_load_acquire((const uint64_t *)word);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_begin_value_wait(ccomm_impl_state_t *state, uint32_t cause)
{
    /* Teams may overwrite each other's counts here, which only delays the check for an abort. */
    uint64_t waits = ccomm_impl_load_cta(&state->value_waits) + 1;
    ccomm_status_t status =
        ccomm_impl_check_before_wait(state, ccomm_impl_load_poison(state), cause, waits);
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return ccomm_impl_record_if_closed(state, status);
    ccomm_impl_store_cta(&state->value_waits, waits);
    return CCOMM_OK;
}

/* Waits that share a deadline pass the same `since`, which starts as 0. */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_value(ccomm_impl_state_t *state, uint32_t cause,
                                                   const void *word, uint32_t bytes,
                                                   ccomm_compare_t compare, uint64_t value,
                                                   uint64_t *since, uint64_t *seen)
{
    ccomm_status_t status = ccomm_impl_begin_value_wait(state, CCOMM_IMPL_AWAIT_VALUE);
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return status;

    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    spin.since = *since;
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        *seen = ccomm_impl_load_word(word, bytes);
        *since = spin.since;
        if (ccomm_impl_compare(*seen, compare, value))
            return CCOMM_OK;
        if (!ccomm_impl_spin_again(&spin, state, cause, value, *seen))
            return spin.status;
    }
}

/* Only the first member's `seen` is set. */
CCOMM_INLINE ccomm_status_t ccomm_impl_wait_word(ccomm_team_t team, ccomm_channel_t channel,
                                                 const void *word, uint32_t bytes,
                                                 ccomm_compare_t compare, uint64_t value,
                                                 uint64_t *seen)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    ccomm_status_t status = ccomm_impl_check_awaited(channel.state, word, bytes, compare);
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return status;

    uint64_t since = 0;
    if (team.rank == 0)
        status = ccomm_impl_await_value(channel.state, CCOMM_IMPL_AWAIT_VALUE, word, bytes, compare,
                                        value, &since, seen);
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_wait_until(ccomm_team_t team, ccomm_channel_t channel,
                                             const uint64_t *word, ccomm_compare_t compare,
                                             uint64_t value)
{
    uint64_t seen;
    return ccomm_impl_wait_word(team, channel, word, sizeof *word, compare, value, &seen);
}

/* The barrier among a rank's blocks. */

/*
 * The count of arrivals only grows, so nothing has to be reset. Each team polls that count itself
 * until its generation is complete.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_blocks_barrier(ccomm_blocks_t blocks)
{
    ccomm_impl_state_t *state = blocks.state;
    ccomm_status_t poison = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
    if (poison != CCOMM_OK)
        return ccomm_impl_record_if_closed(state, poison);
    uint64_t generation = ccomm_impl_fetch_inc_release(&state->head) / blocks.count + 1;
    ccomm_status_t status =
        ccomm_impl_check_before_wait(state, CCOMM_OK, CCOMM_IMPL_AWAIT_BLOCKS, generation);
    if (status != CCOMM_OK)
        return status;
    return ccomm_impl_await_count(state, CCOMM_IMPL_AWAIT_BLOCKS, &state->head,
                                  generation * blocks.count, true);
}

CCOMM_INLINE ccomm_status_t ccomm_blocks_sync(ccomm_team_t team, ccomm_blocks_t blocks)
{
    if (CCOMM_IMPL_UNLIKELY(blocks.layout_version < CCOMM_LAYOUT_VERSION))
        return ccomm_impl_refuse_version(blocks.state, CCOMM_IMPL_NEWER_HEADERS,
                                         CCOMM_LAYOUT_VERSION);
    ccomm_team_sync(team);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_blocks_barrier(blocks) : CCOMM_OK);
}

/* A team that has failed does not arrive, so no other team can pass before it sees the poison. */
CCOMM_INLINE ccomm_status_t ccomm_blocks_agree(ccomm_team_t team, ccomm_blocks_t blocks,
                                               ccomm_status_t status)
{
    if (CCOMM_IMPL_UNLIKELY(blocks.layout_version < CCOMM_LAYOUT_VERSION))
        return ccomm_impl_refuse_version(blocks.state, CCOMM_IMPL_NEWER_HEADERS,
                                         CCOMM_LAYOUT_VERSION);
    /* CCOMM_PENDING is no error, and so cannot be a poison. */
    status = ccomm_team_agree(team, status == CCOMM_PENDING ? CCOMM_ERR_INVALID : status);
    if (team.rank == 0)
        status = status == CCOMM_OK
                     ? ccomm_impl_blocks_barrier(blocks)
                     : ccomm_impl_fail(blocks.state, status, CCOMM_IMPL_FAILED_TEAM, 0, status);
    return ccomm_team_agree(team, status);
}

#endif
