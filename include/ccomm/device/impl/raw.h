#ifndef CCOMM_DEVICE_IMPL_RAW_H
#define CCOMM_DEVICE_IMPL_RAW_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/fault.h>
#include <ccomm/device/raw.h>

CCOMM_INLINE void ccomm_copy(ccomm_team_t team, void *to, const void *from, uint64_t bytes)
{
    ccomm_impl_copy(team, to, from, bytes);
}

CCOMM_INLINE ccomm_words_t ccomm_load_words(const uint64_t *words)
{
    ccomm_impl_pair_t pair = ccomm_impl_load_pair(words);
    ccomm_words_t loaded = {pair.first, pair.second};
    return loaded;
}

CCOMM_INLINE void ccomm_store_words(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_pair(words, first, second);
}

CCOMM_INLINE void ccomm_name_call(ccomm_channel_t channel, ccomm_call_t call, uint64_t bytes)
{
    const uint64_t most = ((uint64_t)1 << CCOMM_IMPL_CALL_SHIFT) - 1;
    if (ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND))
        ccomm_impl_store_shared(&channel.state->call,
                                (uint64_t)call << CCOMM_IMPL_CALL_SHIFT | (bytes & most));
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_count(ccomm_channel_t channel, uint64_t count,
                                               uint64_t capacity)
{
    return ccomm_impl_refuse(channel, CCOMM_IMPL_OVER_CAPACITY, count, capacity);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_overlap(ccomm_channel_t channel)
{
    return ccomm_impl_refuse(channel, CCOMM_IMPL_OVERLAP, 0, 0);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_plan(ccomm_channel_t channel, uint32_t version)
{
    return ccomm_impl_refuse_version(channel.state, CCOMM_IMPL_OTHER_PLAN, version);
}

#endif
