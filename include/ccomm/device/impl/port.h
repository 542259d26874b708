/*
 * Calls on port channels. The team synchronises, and one member posts a request to the FIFO for it.
 */
#ifndef CCOMM_DEVICE_IMPL_PORT_H
#define CCOMM_DEVICE_IMPL_PORT_H

#include <ccomm/device/impl/fifo.h>
#include <ccomm/device/impl/ref.h>
#include <ccomm/device/impl/team.h>
#include <ccomm/device/kinds.h>

CCOMM_INLINE ccomm_status_t ccomm_impl_port_post(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_impl_request_t request, bool release)
{
    ccomm_status_t status = CCOMM_OK;
    uint64_t position;
    ccomm_team_sync(team);
    if (team.rank == 0)
        status = ccomm_impl_fifo_push(channel, request, release, &position);
    return ccomm_team_agree(team, status);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_port_copy(ccomm_team_t team, ccomm_channel_t channel,
                                                 uint32_t command, ccomm_ref_t remote,
                                                 ccomm_ref_t local, uint64_t bytes)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_PORT, remote, local, bytes);
    if (status != CCOMM_OK)
        return status;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    remote.offset += range.offset;
    local.offset += range.offset;
    return ccomm_impl_port_post(team, channel,
                                ccomm_impl_copy_request(command, remote, local, range.bytes), true);
}

CCOMM_INLINE ccomm_status_t ccomm_port_put(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    return ccomm_impl_port_copy(team, channel, CCOMM_IMPL_PUT, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_port_get(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t local, ccomm_ref_t remote, uint64_t bytes)
{
    return ccomm_impl_port_copy(team, channel, CCOMM_IMPL_GET, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_port_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                  ccomm_ref_t remote, ccomm_ref_t local,
                                                  uint64_t bytes)
{
    return ccomm_impl_port_copy(team, channel, CCOMM_IMPL_PUT | CCOMM_IMPL_THEN_SIGNAL, remote,
                                local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_port_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                      ccomm_ref_t remote, uint64_t value,
                                                      bool release)
{
    ccomm_status_t status =
        ccomm_impl_check_word(channel, CCOMM_CHANNEL_PORT, remote, sizeof value);
    if (status != CCOMM_OK)
        return status;
    return ccomm_impl_port_post(team, channel, ccomm_impl_value_request(remote, value), release);
}

CCOMM_INLINE ccomm_status_t ccomm_port_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_port_put_value(team, channel, remote, value, true);
}

CCOMM_INLINE ccomm_status_t ccomm_port_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                         ccomm_ref_t remote, uint64_t value)
{
    return ccomm_impl_port_put_value(team, channel, remote, value, false);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_port_signal(ccomm_team_t team, ccomm_channel_t channel,
                                                   bool release)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_PORT)))
        return ccomm_impl_refuse_kind(channel);
    return ccomm_impl_port_post(team, channel, ccomm_impl_bare_request(CCOMM_IMPL_THEN_SIGNAL),
                                release);
}

CCOMM_INLINE ccomm_status_t ccomm_port_signal(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_port_signal(team, channel, true);
}

CCOMM_INLINE ccomm_status_t ccomm_port_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel)
{
    return ccomm_impl_port_signal(team, channel, false);
}

CCOMM_INLINE ccomm_status_t ccomm_port_flush(ccomm_team_t team, ccomm_channel_t channel)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_PORT)))
        return ccomm_impl_refuse_kind(channel);
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    if (team.rank == 0) {
        uint64_t position;
        status = ccomm_impl_fifo_push(channel, ccomm_impl_bare_request(CCOMM_IMPL_FLUSH), false,
                                      &position);
        const ccomm_impl_host_state_t *host_state = channel.state->host_state;
        if (status == CCOMM_OK)
            status = host_state ? ccomm_impl_await_count(channel.state, CCOMM_IMPL_AWAIT_FLUSH,
                                                         &host_state->completed, position + 1, true)
                                : CCOMM_ERR_INVALID;
    }
    return ccomm_team_agree(team, status);
}

#endif
