/*
 * Bulk copies between shared and global memory. The team's first member has the hardware copy the
 * body, which is the whole vectors of an aligned range, and all members copy the rest.
 */
#ifndef CCOMM_DEVICE_IMPL_BULK_H
#define CCOMM_DEVICE_IMPL_BULK_H

#include <ccomm/device/bulk.h>
#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/ref.h>
#include <ccomm/device/impl/spin.h>

CCOMM_INLINE void ccomm_bulk_arrival_init(ccomm_team_t team, ccomm_bulk_arrival_t *arrival)
{
    if (team.rank == 0 && ccomm_impl_async_is_shared(arrival)) {
        ccomm_impl_async_init(&arrival->word);
        ccomm_impl_async_fence();
    }
    ccomm_team_sync(team);
}

CCOMM_INLINE void ccomm_bulk_arrival_destroy(ccomm_team_t team, ccomm_bulk_arrival_t *arrival)
{
    if (team.rank == 0 && ccomm_impl_async_is_shared(arrival))
        ccomm_impl_async_destroy(&arrival->word);
    ccomm_team_sync(team);
}

/* This check depends only on the arguments, so all members agree without synchronising. */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_bulk(ccomm_channel_t channel, ccomm_ref_t ref,
                                                  const void *shared, uint32_t bytes)
{
    bool local = (ref.owner == channel.local_owner) | (ref.owner == 0);
    bool mapped = ((ref.address != 0) & (shared != 0)) | (bytes == 0);
    bool known = local | (ref.owner == channel.remote_owner);
    bool usable = (channel.state != 0) & ccomm_impl_is_compatible(channel);
    if (CCOMM_IMPL_LIKELY(usable & known & mapped & (bytes <= ref.bytes)))
        return CCOMM_OK;

    uint32_t reason =
        local ? ccomm_impl_local_invalid_reason(channel, CCOMM_CHANNEL_MEMORY, ref, bytes)
              : ccomm_impl_remote_invalid_reason(channel, CCOMM_CHANNEL_MEMORY, ref, bytes);
    return ccomm_impl_refuse(channel, reason ? reason : (uint32_t)CCOMM_IMPL_NULL_POINTER, bytes,
                             ref.bytes);
}

/* Gives how many of the bytes the hardware can move. */
CCOMM_INLINE uint32_t ccomm_impl_bulk_body(const void *shared, const void *global, uint32_t bytes)
{
    bool aligned = ((uintptr_t)shared | (uintptr_t)global) % CCOMM_IMPL_VECTOR_BYTES == 0;
    bool reachable = ccomm_impl_async_is_shared(shared) && ccomm_impl_async_is_global(global);
    return aligned && reachable ? bytes - bytes % CCOMM_IMPL_VECTOR_BYTES : 0;
}

/* This is out of line, so that a kernel does not get the code of a whole copy at each call. */
CCOMM_IMPL_COLD void ccomm_impl_bulk_rest(uint32_t member, uint32_t members, void *to,
                                          const void *from, uint32_t body, uint32_t bytes)
{
    ccomm_impl_copy(ccomm_impl_team(CCOMM_IMPL_THREAD, member, members), (char *)to + body,
                    (const char *)from + body, bytes - body);
}

/* Orders what every member did before with the copy that the first one starts. */
CCOMM_INLINE void ccomm_impl_bulk_sync(ccomm_team_t team)
{
    ccomm_impl_async_fence();
    ccomm_team_sync(team);
}

CCOMM_INLINE ccomm_status_t ccomm_bulk_load(ccomm_team_t team, ccomm_channel_t channel,
                                            void *shared, ccomm_ref_t source, uint32_t bytes,
                                            ccomm_bulk_arrival_t *arrival)
{
    ccomm_status_t status = ccomm_impl_check_bulk(channel, source, shared, bytes);
    if (status != CCOMM_OK)
        return status;
    uint32_t body = ccomm_impl_async_is_shared(arrival)
                        ? ccomm_impl_bulk_body(shared, source.address, bytes)
                        : 0;
    ccomm_impl_bulk_sync(team);
    if (team.rank == 0 && body != 0)
        ccomm_impl_async_load(shared, source.address, body, &arrival->word);
    if (CCOMM_IMPL_UNLIKELY(body != bytes))
        ccomm_impl_bulk_rest(team.rank, team.size, shared, source.address, body, bytes);
    return CCOMM_OK;
}

/* A poisoned channel's loads are awaited too, or they could land after the block has ended. */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_arrival(ccomm_impl_state_t *state,
                                                     ccomm_bulk_arrival_t *arrival)
{
    ccomm_status_t poison = ccomm_impl_load_poison(state);
    if (!ccomm_impl_async_is_shared(arrival))
        return poison;
    uint64_t phase = ccomm_impl_async_commit_loads(&arrival->word);
    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    CCOMM_IMPL_NO_UNROLL
    while (!ccomm_impl_async_try_wait(&arrival->word, phase))
        if (!ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_BULK, 1, 0))
            return spin.status;
    return poison;
}

CCOMM_INLINE ccomm_status_t ccomm_bulk_wait(ccomm_team_t team, ccomm_channel_t channel,
                                            ccomm_bulk_arrival_t *arrival)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_await_arrival(channel.state, arrival)
                                                 : CCOMM_OK);
}

CCOMM_INLINE ccomm_status_t ccomm_bulk_store(ccomm_team_t team, ccomm_channel_t channel,
                                             ccomm_ref_t target, const void *shared, uint32_t bytes)
{
    ccomm_status_t status = ccomm_impl_check_bulk(channel, target, shared, bytes);
    uint32_t moved = status == CCOMM_OK ? bytes : 0;
    uint32_t body = ccomm_impl_bulk_body(shared, target.address, moved);
    ccomm_impl_bulk_sync(team);
    if (team.rank == 0) {
        if (body != 0)
            ccomm_impl_async_store(target.address, shared, body);
        /* Even an empty store commits a group, so that ccomm_bulk_reclaim() can count stores. */
        ccomm_impl_async_commit_stores();
    }
    if (CCOMM_IMPL_UNLIKELY(body != moved))
        ccomm_impl_bulk_rest(team.rank, team.size, target.address, shared, body, moved);
    return status;
}

CCOMM_INLINE void ccomm_bulk_reclaim(ccomm_team_t team, uint32_t pending)
{
    if (team.rank == 0)
        ccomm_impl_async_await_reads(pending);
    ccomm_team_sync(team);
}

CCOMM_INLINE ccomm_status_t ccomm_bulk_flush(ccomm_team_t team, ccomm_channel_t channel)
{
    if (team.rank == 0) {
        ccomm_impl_async_await_stores();
        ccomm_impl_async_fence();
    }
    return ccomm_team_agree(
        team,
        CCOMM_IMPL_LIKELY(ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND))
            ? ccomm_impl_record_if_closed(channel.state, ccomm_impl_load_poison(channel.state))
            : ccomm_impl_refuse_kind(channel));
}

#endif
