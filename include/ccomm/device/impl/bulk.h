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

/*
 * These two are out of line, so that a kernel does not get the code of a whole copy at each call.
 * Their registers add to the caller's, so each warp copies a slice by itself, which takes fewest. A
 * short warp takes part only if it is the whole team.
 */
CCOMM_IMPL_COLD void ccomm_impl_bulk_copy_by_warps(uint32_t member, uint32_t members, char *to,
                                                   const char *from, uint64_t bytes)
{
    uint32_t lanes = members < CCOMM_IMPL_WARP_SIZE ? members : CCOMM_IMPL_WARP_SIZE;
    ccomm_team_t warp = ccomm_impl_team(CCOMM_IMPL_WARP, member % CCOMM_IMPL_WARP_SIZE, lanes);
    ccomm_impl_copy(ccomm_team_slice(warp, member / CCOMM_IMPL_WARP_SIZE, members / lanes), to,
                    from, bytes);
}

CCOMM_IMPL_COLD void ccomm_impl_bulk_copy_by_thread(char *to, const char *from, uint64_t bytes)
{
    ccomm_impl_copy(ccomm_team_thread(), to, from, bytes);
}

CCOMM_INLINE void ccomm_impl_bulk_rest(ccomm_team_t team, void *to, const void *from, uint64_t body,
                                       uint64_t bytes)
{
    if (team.kind == CCOMM_IMPL_THREAD)
        ccomm_impl_bulk_copy_by_thread((char *)to + body, (const char *)from + body, bytes - body);
    else
        ccomm_impl_bulk_copy_by_warps(team.rank, team.size, (char *)to + body,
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
        ccomm_impl_bulk_rest(team, shared, source.address, body, bytes);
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
        ccomm_impl_bulk_rest(team, target.address, shared, body, moved);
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

/*
 * A bulk put. One member passes tiles through a ring of stages in shared memory. At any time, two
 * stages are being loaded and up to two stored. The stages' arrivals take the first cache line.
 */

#define CCOMM_IMPL_BULK_STAGES 4u
#define CCOMM_IMPL_BULK_LOADS_AHEAD 2u

typedef struct ccomm_impl_bulk_ring {
    char *start;
    uint32_t tile_bytes; /* 0 if there is no room for the ring. */
} ccomm_impl_bulk_ring_t;

CCOMM_INLINE ccomm_impl_bulk_ring_t ccomm_impl_place_ring(void *shared, uint32_t shared_bytes)
{
    ccomm_impl_bulk_ring_t ring = {(char *)shared, 0};
    uint32_t padding = (uint32_t)(0 - (uintptr_t)shared) % CCOMM_IMPL_LINE_BYTES;
    if (!shared || shared_bytes <= padding)
        return ring;
    uint32_t lines = (shared_bytes - padding) / CCOMM_IMPL_LINE_BYTES;
    ring.start += padding;
    ring.tile_bytes = lines ? (lines - 1) / CCOMM_IMPL_BULK_STAGES * CCOMM_IMPL_LINE_BYTES : 0;
    return ring;
}

CCOMM_INLINE ccomm_bulk_arrival_t *ccomm_impl_ring_arrival(ccomm_impl_bulk_ring_t ring,
                                                           uint64_t tile)
{
    return (ccomm_bulk_arrival_t *)(void *)ring.start + tile % CCOMM_IMPL_BULK_STAGES;
}

/* Starts to load a tile of `data` into its stage, or to store it from there. */
CCOMM_INLINE void ccomm_impl_move_tile(ccomm_impl_bulk_ring_t ring, char *data, uint64_t bytes,
                                       uint64_t tile, bool loads)
{
    uint32_t place = (uint32_t)tile % CCOMM_IMPL_BULK_STAGES * ring.tile_bytes;
    char *stage = ring.start + CCOMM_IMPL_LINE_BYTES + place;
    uint64_t at = tile * ring.tile_bytes;
    uint32_t tile_bytes = bytes - at < ring.tile_bytes ? (uint32_t)(bytes - at) : ring.tile_bytes;
    ccomm_impl_async_fence();
    if (CCOMM_IMPL_ON_CPU) {
        ccomm_impl_memcpy(loads ? stage : data + at, loads ? data + at : stage, tile_bytes);
    } else if (loads) {
        ccomm_impl_async_load(stage, data + at, tile_bytes,
                              &ccomm_impl_ring_arrival(ring, tile)->word);
    } else {
        ccomm_impl_async_store(data + at, stage, tile_bytes);
        ccomm_impl_async_commit_stores();
    }
}

/* After a failure it starts no more copies, but still waits for those that have started. */
CCOMM_INLINE ccomm_status_t ccomm_impl_pass_tiles(ccomm_impl_state_t *state,
                                                  ccomm_impl_bulk_ring_t ring, char *to, char *from,
                                                  uint64_t bytes)
{
    const uint32_t ahead = CCOMM_IMPL_BULK_LOADS_AHEAD;
    ccomm_status_t status = CCOMM_OK;
    uint64_t tiles = (bytes - 1) / ring.tile_bytes + 1;
    for (uint32_t i = 0; i < CCOMM_IMPL_BULK_STAGES; i++)
        ccomm_impl_async_init(&ccomm_impl_ring_arrival(ring, i)->word);
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t i = 0; i < tiles + ahead; i++) {
        if (i < tiles) {
            ccomm_impl_async_await_reads(CCOMM_IMPL_BULK_STAGES - ahead - 1);
            ccomm_impl_move_tile(ring, from, bytes, i, true);
        }
        if (i < ahead)
            continue;
        ccomm_status_t landed =
            ccomm_impl_await_arrival(state, ccomm_impl_ring_arrival(ring, i - ahead));
        status = status == CCOMM_OK ? landed : status;
        if (status == CCOMM_OK)
            ccomm_impl_move_tile(ring, to, bytes, i - ahead, false);
        else if (tiles > i + 1)
            tiles = i + 1;
    }
    ccomm_impl_async_await_stores();
    ccomm_impl_async_fence();
    for (uint32_t i = 0; i < CCOMM_IMPL_BULK_STAGES; i++)
        ccomm_impl_async_destroy(&ccomm_impl_ring_arrival(ring, i)->word);
    return ccomm_impl_record_if_closed(state, status);
}

/* A CPU takes the same way through the ring as the hardware, so that CPU ranks test it. */
CCOMM_INLINE ccomm_status_t ccomm_bulk_put(ccomm_team_t team, ccomm_channel_t channel,
                                           ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes,
                                           void *shared, uint32_t shared_bytes)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    if (status != CCOMM_OK)
        return status;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_impl_bulk_sync(team);
    if (range.bytes == 0)
        return CCOMM_OK;

    char *to = (char *)remote.address + range.offset;
    char *from = (char *)local.address + range.offset;
    ccomm_impl_bulk_ring_t ring = ccomm_impl_place_ring(shared, shared_bytes);
    bool aligned = ((uintptr_t)to | (uintptr_t)from) % CCOMM_IMPL_VECTOR_BYTES == 0;
    bool reachable = ccomm_impl_async_is_shared(shared) && ccomm_impl_async_is_global(to) &&
                     ccomm_impl_async_is_global(from);
    bool staged = aligned && ring.tile_bytes != 0 && (CCOMM_IMPL_ON_CPU || reachable);
    uint64_t body = staged ? range.bytes - range.bytes % CCOMM_IMPL_VECTOR_BYTES : 0;
    if (team.rank == 0 && body != 0)
        status = ccomm_impl_pass_tiles(channel.state, ring, to, from, body);
    if (CCOMM_IMPL_UNLIKELY(body != range.bytes))
        ccomm_impl_bulk_rest(team, to, from, body, range.bytes);
    return ccomm_team_agree(team, status);
}

#endif
