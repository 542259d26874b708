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

/*
 * Every member brings the poison as it read it, since its own put may have just failed. A poisoned
 * channel stores its old count again: without a branch, the loads can overlap the release.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_mem_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_status_t poison, bool release)
{
    ccomm_status_t status = ccomm_team_agree(team, poison);
    if (team.rank == 0) {
        uint64_t sent = ccomm_impl_load_own(&channel.state->signals_sent) + (status == CCOMM_OK);
        if (release)
            ccomm_impl_store_release(channel.outbox, sent);
        else
            ccomm_impl_store_relaxed(channel.outbox, sent);
        ccomm_impl_store_own(&channel.state->signals_sent, sent);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_mem_signal(ccomm_team_t team, ccomm_channel_t channel)
{
    if (!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY))
        return CCOMM_ERR_INVALID;
    return ccomm_impl_mem_signal(team, channel, ccomm_impl_poison(channel.state), true);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel)
{
    if (!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY))
        return CCOMM_ERR_INVALID;
    return ccomm_impl_mem_signal(team, channel, ccomm_impl_poison(channel.state), false);
}

CCOMM_INLINE ccomm_status_t ccomm_mem_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    if (status != CCOMM_OK)
        return status;
    /* Read first, so that the state's cache line arrives during the copy. */
    ccomm_status_t poison = ccomm_impl_poison(channel.state);
    ccomm_impl_copy(team, remote.address, local.address, bytes);
    return ccomm_impl_mem_signal(team, channel, poison, true);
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
