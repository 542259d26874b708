/* Refs: moving them, and checking that a transfer's refs suit its channel and are in range. */
#ifndef CCOMM_DEVICE_IMPL_REF_H
#define CCOMM_DEVICE_IMPL_REF_H

#include <ccomm/device/impl/fault.h>
#include <ccomm/device/ref.h>
#include <ccomm/device/team.h>

CCOMM_INLINE ccomm_ref_t ccomm_local(const void *address)
{
    ccomm_ref_t ref = {(void *)address, ~(uint64_t)0, 0, 0, 0};
    return ref;
}

/*
 * A ref that is out of range points into a sink, where stray accesses harm nothing. Each module has
 * this one, for the cases in which no communicator's sink is at hand.
 */
CCOMM_INLINE void *ccomm_impl_module_sink(void)
{
    __attribute__((aligned(128))) static char sink[2 * CCOMM_SINK_BYTES];
    return sink + CCOMM_SINK_BYTES;
}

CCOMM_INLINE ccomm_ref_t ccomm_ref_at(ccomm_ref_t ref, uint64_t offset)
{
    if (ref.address)
        ref.address = offset <= ref.bytes ? (char *)ref.address + offset : ccomm_impl_module_sink();
    ref.bytes = offset < ref.bytes ? ref.bytes - offset : 0;
    ref.offset += offset;
    return ref;
}

/* These two give the ccomm_impl_cause that forbids the use of a ref, or 0 if it is valid. */

CCOMM_INLINE uint32_t ccomm_impl_remote_invalid_reason(ccomm_channel_t channel, uint32_t kind,
                                                       ccomm_ref_t remote, uint64_t bytes)
{
    if (remote.owner != channel.remote_owner)
        return CCOMM_IMPL_WRONG_PEER;
    if (kind == CCOMM_CHANNEL_MEMORY && !remote.address)
        return CCOMM_IMPL_UNMAPPED;
    return bytes > remote.bytes ? CCOMM_IMPL_REMOTE_RANGE : 0;
}

CCOMM_INLINE uint32_t ccomm_impl_local_invalid_reason(ccomm_channel_t channel, uint32_t kind,
                                                      ccomm_ref_t local, uint64_t bytes)
{
    if (kind == CCOMM_CHANNEL_PORT && local.owner == 0)
        return CCOMM_IMPL_UNREGISTERED;
    if (local.owner != channel.local_owner && local.owner != 0)
        return CCOMM_IMPL_NOT_LOCAL;
    if (kind == CCOMM_CHANNEL_MEMORY && !local.address && bytes != 0)
        return CCOMM_IMPL_NULL_POINTER;
    return bytes > local.bytes ? CCOMM_IMPL_LOCAL_RANGE : 0;
}

CCOMM_INLINE bool ccomm_impl_refs_fit(ccomm_channel_t channel, uint32_t kind, ccomm_ref_t remote,
                                      ccomm_ref_t local, uint64_t bytes)
{
    bool mapped = (remote.address != 0) & ((local.address != 0) | (bytes == 0));
    bool ours = (local.owner == channel.local_owner) |
                ((kind == CCOMM_CHANNEL_MEMORY) & (local.owner == 0));
    return ours & (remote.owner == channel.remote_owner) & (bytes <= remote.bytes) &
           (bytes <= local.bytes) & (mapped | (kind == CCOMM_CHANNEL_PORT));
}

/*
 * Makes all the checks with no branch. Only if they fail does ccomm_impl_refuse_copy() find out
 * which.
 */
CCOMM_INLINE bool ccomm_impl_may_copy(ccomm_team_t team, ccomm_channel_t channel, uint32_t kind,
                                      ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    bool has_kind = ccomm_impl_has_kind(channel, kind);
    return has_kind & (team.slice < team.slices) &
           ccomm_impl_refs_fit(channel, kind, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_refuse_copy(ccomm_team_t team, ccomm_channel_t channel,
                                                   uint32_t kind, ccomm_ref_t remote,
                                                   ccomm_ref_t local, uint64_t bytes)
{
    uint32_t reason = ccomm_impl_remote_invalid_reason(channel, kind, remote, bytes);
    uint64_t available = reason ? remote.bytes : local.bytes;
    if (!reason)
        reason = ccomm_impl_local_invalid_reason(channel, kind, local, bytes);
    if (channel.kind != kind)
        reason = CCOMM_IMPL_WRONG_KIND;
    if (!reason) {
        reason = CCOMM_IMPL_SLICE_INDEX;
        bytes = team.slice;
        available = team.slices;
    }
    return ccomm_impl_refuse(channel, reason, bytes, available);
}

/* These checks depend only on the arguments, so all members agree without synchronising. */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_copy(ccomm_team_t team, ccomm_channel_t channel,
                                                  uint32_t kind, ccomm_ref_t remote,
                                                  ccomm_ref_t local, uint64_t bytes)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_may_copy(team, channel, kind, remote, local, bytes)))
        return CCOMM_OK;
    return ccomm_impl_refuse_copy(team, channel, kind, remote, local, bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_check_word(ccomm_channel_t channel, uint32_t kind,
                                                  ccomm_ref_t remote, uint32_t bytes)
{
    uint32_t reason = ccomm_impl_remote_invalid_reason(channel, kind, remote, bytes);
    /* If the region is not mapped, the proxy checks the alignment instead. */
    uint64_t position = remote.address ? (uintptr_t)remote.address : 0;
    if (!reason && position % bytes != 0)
        reason = ccomm_impl_misalignment(bytes);
    if (!ccomm_impl_has_kind(channel, kind))
        reason = CCOMM_IMPL_WRONG_KIND;
    if (CCOMM_IMPL_LIKELY(!reason))
        return CCOMM_OK;
    return ccomm_impl_refuse(channel, reason, bytes, remote.bytes);
}

#endif
