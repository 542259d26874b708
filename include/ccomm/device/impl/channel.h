/* The functions that serve both kinds of channel, by asking the handle for its kind. */
#ifndef CCOMM_DEVICE_IMPL_CHANNEL_H
#define CCOMM_DEVICE_IMPL_CHANNEL_H

#include <ccomm/device/channel.h>
#include <ccomm/device/impl/mem.h>
#include <ccomm/device/impl/port.h>
#include <ccomm/device/impl/strided.h>
#include <ccomm/device/impl/wait.h>

/* The caller must have checked the index. */
CCOMM_INLINE ccomm_channel_t ccomm_impl_channel_at(ccomm_channel_t channel, uint32_t index)
{
    uint32_t outbox_words = channel.kind == CCOMM_CHANNEL_PORT
                                ? channel.ring_depth * CCOMM_IMPL_REQUEST_WORDS
                                : CCOMM_IMPL_INBOX_WORDS;
    channel.state += index;
    channel.inbox += (uint64_t)index * CCOMM_IMPL_INBOX_WORDS;
    channel.outbox += (uint64_t)index * outbox_words;
    channel.count -= index;
    return channel;
}

CCOMM_INLINE ccomm_channel_t ccomm_channel_at(ccomm_channel_t channel, uint32_t index)
{
    if (CCOMM_IMPL_LIKELY((index < channel.count) & ccomm_impl_is_compatible(channel)))
        return ccomm_impl_channel_at(channel, index);
    /* An incompatible handle is returned unchanged, because every call on it fails anyway. */
    if (!ccomm_impl_is_compatible(channel))
        return channel;
    ccomm_impl_record_fault(channel.state, CCOMM_ERR_RANGE, CCOMM_IMPL_CHANNEL_INDEX, index,
                            channel.count);
    channel.state = 0;
    channel.local_owner = 0;
    channel.count = 0;
    channel.kind = CCOMM_CHANNEL_AUTO;
    return channel;
}

#define CCOMM_IMPL_BY_KIND(operation, team, ...)                                    \
    (channel.kind == CCOMM_CHANNEL_PORT ? ccomm_port_##operation(team, __VA_ARGS__) \
                                        : ccomm_mem_##operation(team, __VA_ARGS__))

CCOMM_INLINE ccomm_status_t ccomm_put(ccomm_team_t team, ccomm_channel_t channel,
                                      ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    return CCOMM_IMPL_BY_KIND(put, team, channel, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_get(ccomm_team_t team, ccomm_channel_t channel, ccomm_ref_t local,
                                      ccomm_ref_t remote, uint64_t bytes)
{
    return CCOMM_IMPL_BY_KIND(get, team, channel, local, remote, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_put_strided(ccomm_team_t team, ccomm_channel_t channel,
                                              ccomm_ref_t remote, uint64_t remote_pitch,
                                              ccomm_ref_t local, uint64_t local_pitch,
                                              uint64_t bytes, uint32_t count)
{
    return CCOMM_IMPL_BY_KIND(put_strided, team, channel, remote, remote_pitch, local, local_pitch,
                              bytes, count);
}

CCOMM_INLINE ccomm_status_t ccomm_put_signal(ccomm_team_t team, ccomm_channel_t channel,
                                             ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    return CCOMM_IMPL_BY_KIND(put_signal, team, channel, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_put_value(ccomm_team_t team, ccomm_channel_t channel,
                                            ccomm_ref_t remote, uint64_t value)
{
    return CCOMM_IMPL_BY_KIND(put_value, team, channel, remote, value);
}

CCOMM_INLINE ccomm_status_t ccomm_put_value_relaxed(ccomm_team_t team, ccomm_channel_t channel,
                                                    ccomm_ref_t remote, uint64_t value)
{
    return CCOMM_IMPL_BY_KIND(put_value_relaxed, team, channel, remote, value);
}

CCOMM_INLINE ccomm_status_t ccomm_signal(ccomm_team_t team, ccomm_channel_t channel)
{
    return CCOMM_IMPL_BY_KIND(signal, team, channel);
}

CCOMM_INLINE ccomm_status_t ccomm_signal_relaxed(ccomm_team_t team, ccomm_channel_t channel)
{
    return CCOMM_IMPL_BY_KIND(signal_relaxed, team, channel);
}

CCOMM_INLINE ccomm_status_t ccomm_flush(ccomm_team_t team, ccomm_channel_t channel)
{
    return CCOMM_IMPL_BY_KIND(flush, team, channel);
}

#undef CCOMM_IMPL_BY_KIND

#endif
