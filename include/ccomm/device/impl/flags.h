/* Waits that give a word's value, and waits on several words, of which each member takes some. */
#ifndef CCOMM_DEVICE_IMPL_FLAGS_H
#define CCOMM_DEVICE_IMPL_FLAGS_H

#include <ccomm/device/flags.h>
#include <ccomm/device/impl/mesh.h>

CCOMM_INLINE ccomm_status_t ccomm_wait_value(ccomm_team_t team, ccomm_channel_t channel,
                                             const uint64_t *word, ccomm_compare_t compare,
                                             uint64_t value, uint64_t *seen)
{
    uint64_t last = 0;
    ccomm_status_t status =
        ccomm_impl_wait_word(team, channel, word, sizeof *word, compare, value, &last);
    if (status == CCOMM_OK && seen)
        *seen = ccomm_team_broadcast(team, last);
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_wait_value32(ccomm_team_t team, ccomm_channel_t channel,
                                               const uint32_t *word, ccomm_compare_t compare,
                                               uint32_t value, uint32_t *seen)
{
    uint64_t last = 0;
    ccomm_status_t status =
        ccomm_impl_wait_word(team, channel, word, sizeof *word, compare, value, &last);
    if (status == CCOMM_OK && seen)
        *seen = (uint32_t)ccomm_team_broadcast(team, last);
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_value32(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, uint32_t value)
{
    return ccomm_impl_mem_put_value(team, channel, remote, value, sizeof value, true);
}

/* Fills in the defaults. This depends only on the arguments, so all members agree. */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_flags(ccomm_peers_t peers, ccomm_flags_t *flags,
                                                   ccomm_compare_t compare)
{
    if (!ccomm_impl_mesh_has_channel(peers, flags->channel))
        return ccomm_impl_mesh_refusal(peers);
    /* The rows of a destroyed communicator read as zeros. */
    if (!peers.rows[peers.rank].channel.state)
        return CCOMM_ERR_INVALID;
    flags->word_bytes = flags->word_bytes ? flags->word_bytes : sizeof(uint64_t);
    flags->run = flags->run ? flags->run : 1;
    if (flags->count == 0)
        return CCOMM_OK;
    return ccomm_impl_check_awaited(ccomm_impl_peer_state(peers, peers.rank, flags->channel),
                                    flags->words, flags->word_bytes, compare);
}

CCOMM_INLINE bool ccomm_impl_is_awaited(ccomm_flags_t flags, uint32_t i)
{
    return !flags.skipped || flags.skipped[i] == 0;
}

CCOMM_INLINE const void *ccomm_impl_flag(ccomm_flags_t flags, uint32_t i)
{
    return (const char *)flags.words + (uint64_t)i * flags.word_bytes;
}

CCOMM_INLINE uint64_t ccomm_impl_load_flag(ccomm_flags_t flags, uint32_t i)
{
    return ccomm_impl_load_word(ccomm_impl_flag(flags, i), flags.word_bytes);
}

/* Gives the state of the channel to the rank that writes word `i`. */
CCOMM_INLINE ccomm_impl_state_t *ccomm_impl_flag_state(ccomm_peers_t peers, ccomm_flags_t flags,
                                                       uint32_t i)
{
    return ccomm_impl_peer_state(peers, i / flags.run % peers.size, flags.channel);
}

CCOMM_INLINE uint32_t ccomm_impl_flag_cause(uint32_t cause, uint32_t i)
{
    return cause | (i < CCOMM_IMPL_MOST_DETAIL ? i : CCOMM_IMPL_MOST_DETAIL)
                       << CCOMM_IMPL_DETAIL_SHIFT;
}

CCOMM_INLINE ccomm_status_t ccomm_wait_all(ccomm_team_t team, ccomm_peers_t peers,
                                           ccomm_flags_t flags, ccomm_compare_t compare,
                                           uint64_t value)
{
    ccomm_status_t status = ccomm_impl_check_flags(peers, &flags, compare);
    if (status != CCOMM_OK)
        return status;
    uint64_t since = 0;
    uint64_t seen;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = team.rank; i < flags.count; i += team.size)
        if (ccomm_impl_is_awaited(flags, i))
            status = ccomm_impl_max_status(
                status, ccomm_impl_await_value(ccomm_impl_flag_state(peers, flags, i),
                                               ccomm_impl_flag_cause(CCOMM_IMPL_AWAIT_FLAG, i),
                                               ccomm_impl_flag(flags, i), flags.word_bytes, compare,
                                               value, &since, &seen));
    return ccomm_team_agree(team, status);
}

/* Gives the first of this member's words that is ready, or CCOMM_NOWHERE. */
CCOMM_INLINE uint32_t ccomm_impl_first_ready(ccomm_team_t team, ccomm_flags_t flags,
                                             ccomm_compare_t compare, uint64_t value)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = team.rank; i < flags.count; i += team.size)
        if (ccomm_impl_is_awaited(flags, i) &&
            ccomm_impl_compare(ccomm_impl_load_flag(flags, i), compare, value))
            return i;
    return CCOMM_NOWHERE;
}

/* Gives the least of the members' indices, of which one at least is below `count`, by bisection. */
CCOMM_INLINE uint32_t ccomm_impl_team_least(ccomm_team_t team, uint32_t index, uint32_t count)
{
    if (team.kind == CCOMM_IMPL_THREAD)
        return index;
    uint32_t low = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t high = count - 1; low != high;) {
        uint32_t middle = low + (high - low) / 2;
        if (ccomm_impl_team_any(team, index <= middle))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/*
 * The first member reads the chosen word again, so that the team gets a value which it has
 * acquired. It gives CCOMM_PENDING if the word has changed since, and is no longer ready.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_take_flag(ccomm_team_t team, ccomm_peers_t peers,
                                                 ccomm_flags_t flags, uint32_t i,
                                                 ccomm_compare_t compare, uint64_t value,
                                                 uint64_t *seen)
{
    ccomm_status_t status = CCOMM_OK;
    if (team.rank == 0) {
        status = ccomm_impl_begin_value_wait(ccomm_impl_flag_state(peers, flags, i),
                                             CCOMM_IMPL_AWAIT_VALUE);
        *seen = ccomm_impl_load_flag(flags, i);
        if (status == CCOMM_OK && !ccomm_impl_compare(*seen, compare, value))
            status = CCOMM_PENDING;
    }
    return ccomm_team_agree(team, status);
}

/*
 * Gives CCOMM_PENDING if one of this member's words can still come. Otherwise it gives the reason
 * why they cannot, and with `fails` it poisons their channels.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_writers(ccomm_team_t team, ccomm_peers_t peers,
                                                     ccomm_flags_t flags, uint64_t value,
                                                     uint64_t waited_ns, bool fails)
{
    ccomm_status_t status = CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = team.rank; i < flags.count; i += team.size) {
        if (!ccomm_impl_is_awaited(flags, i))
            continue;
        ccomm_impl_state_t *state = ccomm_impl_flag_state(peers, flags, i);
        uint64_t seen = ccomm_impl_load_flag(flags, i);
        ccomm_status_t stop =
            ccomm_impl_check_stall(state, CCOMM_IMPL_AWAIT_ANY_VALUE, waited_ns, value, seen);
        if (stop == CCOMM_OK)
            return CCOMM_PENDING;
        if (fails)
            ccomm_impl_fail(state, stop, ccomm_impl_flag_cause(CCOMM_IMPL_AWAIT_ANY_VALUE, i),
                            value, seen);
        status = ccomm_impl_max_status(status, stop);
    }
    return status;
}

CCOMM_INLINE bool ccomm_impl_awaits_any(ccomm_team_t team, ccomm_flags_t flags)
{
    bool awaits = false;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = team.rank; i < flags.count && !awaits; i += team.size)
        awaits = ccomm_impl_is_awaited(flags, i);
    return ccomm_impl_team_any(team, awaits);
}

/*
 * The members vote after each poll. As in every wait, one more poll follows the reason to stop,
 * since a peer may have written before it left.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_any(ccomm_team_t team, ccomm_peers_t peers,
                                                 ccomm_flags_t flags, ccomm_compare_t compare,
                                                 uint64_t value, uint32_t *index, uint64_t *seen)
{
    uint64_t since = 0;
    bool is_last_poll = false;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t polls = 1;; polls++) {
        uint32_t ready = ccomm_impl_first_ready(team, flags, compare, value);
        if (ccomm_impl_team_any(team, ready != CCOMM_NOWHERE)) {
            *index = ccomm_impl_team_least(team, ready, flags.count);
            ccomm_status_t status =
                ccomm_impl_take_flag(team, peers, flags, *index, compare, value, seen);
            if (status != CCOMM_PENDING)
                return status;
        }
        if (polls % CCOMM_IMPL_POLLS_PER_CHECK != 0 && !is_last_poll)
            continue;
        uint64_t now = ccomm_impl_clock();
        since = since ? since : now;
        ccomm_status_t stop =
            ccomm_impl_check_writers(team, peers, flags, value, now - since, is_last_poll);
        bool can_come = ccomm_impl_team_any(team, stop == CCOMM_PENDING);
        if (is_last_poll && !can_come)
            return ccomm_team_agree(team, stop);
        is_last_poll = !can_come;
    }
}

CCOMM_INLINE ccomm_status_t ccomm_wait_any(ccomm_team_t team, ccomm_peers_t peers,
                                           ccomm_flags_t flags, ccomm_compare_t compare,
                                           uint64_t value, uint32_t *index, uint64_t *seen)
{
    uint32_t found = CCOMM_NOWHERE;
    uint64_t last = 0;
    ccomm_status_t status = ccomm_impl_check_flags(peers, &flags, compare);
    if (status == CCOMM_OK && ccomm_impl_awaits_any(team, flags))
        status = ccomm_impl_await_any(team, peers, flags, compare, value, &found, &last);
    if (status == CCOMM_OK && index)
        *index = found;
    if (status == CCOMM_OK && seen)
        *seen = ccomm_team_broadcast(team, last);
    return status;
}

#endif
