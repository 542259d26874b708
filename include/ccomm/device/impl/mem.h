/* Memory channels: the team loads and stores the peer's memory. */
#ifndef CCOMM_DEVICE_IMPL_MEM_H
#define CCOMM_DEVICE_IMPL_MEM_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/ref.h>
#include <ccomm/device/kinds.h>

CCOMM_INLINE ccomm_status_t ccomm_mem_put(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    if (status == CCOMM_OK)
        ccomm_impl_copy(team, remote.address, local.address, bytes);
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_mem_get(ccomm_team_t team, ccomm_channel_t channel,
                                          ccomm_ref_t local, ccomm_ref_t remote, uint64_t bytes)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    if (status == CCOMM_OK)
        ccomm_impl_copy(team, local.address, remote.address, bytes);
    return status;
}

/* No branch comes before the store, and the loads overlap the fence. */
CCOMM_INLINE ccomm_status_t ccomm_impl_mem_signal_alone(ccomm_channel_t channel, bool release)
{
    bool is_memory = channel.kind == CCOMM_CHANNEL_MEMORY;
    /* Found by integers, because a handle of no kind has no state. */
    uint64_t *poison_word = (uint64_t *)channel.state;
    uint64_t *sent_word = (uint64_t *)((uintptr_t)poison_word + sizeof *poison_word);
    ccomm_impl_pair_t words = {CCOMM_ERR_INVALID, 0};
    ccomm_impl_load_own_pair_if(is_memory, poison_word, &words);
    uint32_t zero = 0;
    if (release) {
        ccomm_impl_fence();
        /* A memory channel has no ring. */
        zero = ccomm_impl_late_zero(is_memory ? channel.ring_depth : 0);
    }
    ccomm_status_t poison = (ccomm_status_t)((uint32_t)words.first | zero);
    ccomm_impl_publish_count_if(poison == CCOMM_OK, channel.outbox, sent_word,
                                words.second + (zero | 1), release);
    ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY);
    return poison;
}

/* The poison is read after the barrier, since any member's own put may have just failed. */
CCOMM_INLINE ccomm_status_t ccomm_impl_mem_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                  bool release)
{
    ccomm_team_sync(team);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_mem_signal_alone(channel, release)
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

CCOMM_INLINE ccomm_status_t ccomm_mem_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes)
{
    ccomm_status_t status = ccomm_mem_put(team, channel, remote, local, bytes);
    return status == CCOMM_OK ? ccomm_mem_signal(team, channel) : status;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_mem_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                     ccomm_ref_t remote, uint64_t value,
                                                     bool release)
{
    ccomm_status_t status = ccomm_impl_check_word(channel, CCOMM_CHANNEL_MEMORY, remote);
    if (status != CCOMM_OK)
        return status;
    status = ccomm_team_agree(team, ccomm_impl_poison(channel.state));
    if (team.rank != 0 || status != CCOMM_OK)
        return status;
    if (release)
        ccomm_impl_store_release((uint64_t *)remote.address, value);
    else
        ccomm_impl_store_relaxed((uint64_t *)remote.address, value);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_mem_put_value(team, channel, remote, value, true);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                        ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_mem_put_value(team, channel, remote, value, false);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_flush(ccomm_team_t team, ccomm_channel_t channel)
{
    if (!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY))
        return CCOMM_ERR_INVALID;
    return ccomm_team_agree(team, ccomm_impl_poison(channel.state));
}

#endif
