/*
 * Calls on memory channels. The team loads and stores the peer's mapped memory, and a signal is a
 * store of the number of signals sent to the peer's semaphore.
 */
#ifndef CCOMM_DEVICE_IMPL_MEM_H
#define CCOMM_DEVICE_IMPL_MEM_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/ref.h>
#include <ccomm/device/kinds.h>

/*
 * The checks serve as predicates of the first loads, so that no branch delays them. A failed check
 * is diagnosed after the copy, which has then moved nothing.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_mem_put(ccomm_team_t team, ccomm_channel_t channel,
                                               ccomm_ref_t remote, ccomm_ref_t local,
                                               uint64_t bytes, bool fetches_ahead)
{
    bool allowed = ccomm_impl_may_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    ccomm_impl_copy_if(allowed, team, remote.address, local.address, bytes, fetches_ahead);
    return ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    return ccomm_impl_mem_put(team, channel, remote, local, bytes, true);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_get(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t local, ccomm_ref_t remote, uint64_t bytes)
{
    bool allowed = ccomm_impl_may_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    ccomm_impl_copy_if(allowed, team, local.address, remote.address, bytes, false);
    return ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
}

/* The address is computed as an integer, because the state of an invalid handle is null. */
CCOMM_INLINE uint64_t *ccomm_impl_signals_sent_word(ccomm_channel_t channel)
{
    return (uint64_t *)((uintptr_t)channel.state + sizeof(uint64_t));
}

/*
 * Loads the poison and the count of signals sent. A channel of another kind or version reads as
 * poisoned. These are two loads, because the assembler would unpack the result of a single one
 * before the fence, and so wait for it there.
 */
CCOMM_INLINE ccomm_impl_pair_t ccomm_impl_load_signal_state(ccomm_channel_t channel)
{
    bool is_memory = ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY);
    ccomm_impl_pair_t words;
    words.first = ccomm_impl_load_cta_if(is_memory, (uint64_t *)channel.state, CCOMM_ERR_INVALID);
    words.second = ccomm_impl_load_cta_if(is_memory, ccomm_impl_signals_sent_word(channel), 0);
    return words;
}

/*
 * Fetches the pointer while the loads of the state are in flight. The assembler would otherwise
 * fetch this kernel parameter only after them.
 */
CCOMM_INLINE uint64_t *ccomm_impl_preload_outbox(ccomm_channel_t channel)
{
    uint64_t *outbox = channel.kind == CCOMM_CHANNEL_MEMORY ? channel.outbox : 0;
    CCOMM_IMPL_KEEP_POINTER(outbox);
    return outbox;
}

/* Signals the peer's semaphore. No branch precedes the store, and the loads overlap the fence. */
CCOMM_INLINE ccomm_status_t ccomm_impl_semaphore_signal(ccomm_channel_t channel, bool release)
{
    bool is_memory = channel.kind == CCOMM_CHANNEL_MEMORY;
    ccomm_impl_pair_t words = ccomm_impl_load_signal_state(channel);
    uint64_t *outbox = ccomm_impl_preload_outbox(channel);
    uint32_t zero = 0;
    if (release) {
        ccomm_impl_fence();
        /* A memory channel's `ring_depth` is 0, which the compiler does not know. */
        zero = ccomm_impl_zero_after_fence(is_memory ? channel.ring_depth : 0);
    }
    ccomm_status_t poison = (ccomm_status_t)((uint32_t)words.first | zero);
    ccomm_impl_semaphore_store_if(poison == CCOMM_OK, outbox, ccomm_impl_signals_sent_word(channel),
                                  words.second + (zero | 1), release);
    if (CCOMM_IMPL_LIKELY(poison == CCOMM_OK))
        return CCOMM_OK;
    return ccomm_impl_explain_poison(channel, poison);
}

/* The poison is read after the barrier, since any member's own put may have just failed. */
CCOMM_INLINE ccomm_status_t ccomm_impl_mem_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                  bool release)
{
    ccomm_team_sync(team);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_semaphore_signal(channel, release)
                                                 : CCOMM_OK);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_signal(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_mem_signal(team, channel, true);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_mem_signal(team, channel, false);
}

/*
 * Each member loads the poison along with its data, so one barrier both orders the copy and carries
 * the vote on failure. That leaves too few registers for the copy to fetch ahead.
 */
CCOMM_INLINE ccomm_status_t ccomm_mem_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes)
{
    ccomm_impl_pair_t words = ccomm_impl_load_signal_state(channel);
    bool allowed = ccomm_impl_may_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    ccomm_impl_copy_if(allowed, team, remote.address, local.address, bytes, false);
    ccomm_status_t poison = (ccomm_status_t)words.first;
    bool failed = ccomm_impl_team_any(team, !allowed | (poison != CCOMM_OK));
    if ((team.rank == 0) & !failed) {
        ccomm_impl_store_release(channel.outbox, words.second + 1);
        ccomm_impl_store_cta(ccomm_impl_signals_sent_word(channel), words.second + 1);
    }
    if (CCOMM_IMPL_LIKELY(!failed))
        return CCOMM_OK;
    ccomm_status_t reason =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    return ccomm_team_agree(
        team, reason != CCOMM_OK ? reason : ccomm_impl_record_if_closed(channel.state, poison));
}

CCOMM_INLINE ccomm_status_t ccomm_impl_mem_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                     ccomm_ref_t remote, uint64_t value,
                                                     uint32_t bytes, bool release)
{
    ccomm_status_t status = ccomm_impl_check_word(channel, CCOMM_CHANNEL_MEMORY, remote, bytes);
    if (status != CCOMM_OK)
        return status;
    status = ccomm_team_agree(team, ccomm_impl_load_poison(channel.state));
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return ccomm_impl_record_if_closed(channel.state, status);
    if (team.rank != 0)
        return CCOMM_OK;
    if (bytes == sizeof(uint32_t))
        ccomm_impl_store_release32((uint32_t *)remote.address, (uint32_t)value);
    else if (release)
        ccomm_impl_store_release((uint64_t *)remote.address, value);
    else
        ccomm_impl_store_relaxed((uint64_t *)remote.address, value);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_mem_put_value(team, channel, remote, value, sizeof value, true);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                        ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_mem_put_value(team, channel, remote, value, sizeof value, false);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_flush(ccomm_team_t team, ccomm_channel_t channel)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY)))
        return ccomm_impl_refuse_kind(channel);
    return ccomm_impl_record_if_closed(
        channel.state, ccomm_team_agree(team, ccomm_impl_load_poison(channel.state)));
}

#endif
