/*
 * Teams: how each kind is made, how a transfer is divided into slices, and how members synchronise
 * and agree on a status.
 */
#ifndef CCOMM_DEVICE_IMPL_TEAM_H
#define CCOMM_DEVICE_IMPL_TEAM_H

#include <ccomm/device/impl/layout.h>
#include <ccomm/device/team.h>

CCOMM_INLINE ccomm_team_t ccomm_impl_team(uint32_t kind, uint32_t rank, uint32_t size)
{
    ccomm_team_t team = {rank, size, 0, 1, kind, 0, 0};
    return team;
}

CCOMM_INLINE ccomm_team_t ccomm_team_thread(void)
{
    return ccomm_impl_team(CCOMM_IMPL_THREAD, 0, 1);
}

CCOMM_INLINE ccomm_team_t ccomm_team_warp(void)
{
    uint32_t thread = ccomm_impl_thread_index();
    uint32_t lane = thread % CCOMM_IMPL_WARP_SIZE;
    /* The block's last warp may be short. */
    uint32_t remaining = ccomm_impl_thread_count() - (thread - lane);
    return ccomm_impl_team(CCOMM_IMPL_WARP, lane,
                           remaining < CCOMM_IMPL_WARP_SIZE ? remaining : CCOMM_IMPL_WARP_SIZE);
}

CCOMM_INLINE ccomm_team_t ccomm_team_warps(uint32_t first, uint32_t count, uint32_t barrier)
{
    if (CCOMM_IMPL_ON_CPU)
        return ccomm_team_thread();
    ccomm_team_t team =
        ccomm_impl_team(CCOMM_IMPL_WARPS, ccomm_impl_thread_index() - first * CCOMM_IMPL_WARP_SIZE,
                        count * CCOMM_IMPL_WARP_SIZE);
    /* AMD's GPUs have no named barriers, so a team's barrier is known by its first wavefront. */
    team.barrier = CCOMM_IMPL_LOCKSTEP ? first : barrier;
    return team;
}

CCOMM_INLINE ccomm_team_t ccomm_team_block(void)
{
    return ccomm_impl_team(CCOMM_IMPL_BLOCK, ccomm_impl_thread_index(), ccomm_impl_thread_count());
}

CCOMM_INLINE ccomm_team_t ccomm_team_cpu(ccomm_cpu_team_t *shared, uint32_t rank, uint32_t size)
{
    ccomm_team_t team = ccomm_impl_team(CCOMM_IMPL_CPU_THREADS, rank, size);
    team.cpu_barrier = shared->words;
    return team;
}

CCOMM_INLINE ccomm_team_t ccomm_team_slice(ccomm_team_t team, uint32_t index, uint32_t count)
{
    team.slice = index;
    team.slices = count;
    return team;
}

/* Gives the most that any one of `slices` slices moves of `bytes`, which must not be 0. */
CCOMM_INLINE uint64_t ccomm_impl_max_slice_bytes(uint64_t bytes, uint32_t slices)
{
    uint64_t last_unit = (bytes - 1) / CCOMM_IMPL_SLICE_ALIGNMENT;
    return (last_unit / slices + 1) * CCOMM_IMPL_SLICE_ALIGNMENT;
}

CCOMM_INLINE ccomm_range_t ccomm_slice_range(ccomm_team_t team, uint64_t bytes)
{
    ccomm_range_t range = {0, team.slice < team.slices ? bytes : 0};
    if (team.slices == 1 || range.bytes == 0)
        return range;

    uint64_t share = ccomm_impl_max_slice_bytes(bytes, team.slices);
    uint64_t start = share * team.slice;
    range.offset = start < bytes ? start : bytes;
    range.bytes = bytes - range.offset < share ? bytes - range.offset : share;
    return range;
}

/*
 * Copies proceed in steps, in each of which every member moves `depth` items. Each warp takes a
 * consecutive run of items, so one member's items lie a constant stride apart, and their addresses
 * cost no instructions. That needs a team of whole warps, or of one thread.
 */
CCOMM_INLINE uint32_t ccomm_impl_item_stride(ccomm_team_t team)
{
    return team.kind == CCOMM_IMPL_THREAD ? 1 : CCOMM_IMPL_WARP_SIZE;
}

CCOMM_INLINE bool ccomm_impl_can_step(ccomm_team_t team)
{
    return team.size % ccomm_impl_item_stride(team) == 0;
}

CCOMM_INLINE uint32_t ccomm_impl_first_item(ccomm_team_t team, uint32_t depth)
{
    return team.rank * depth - team.rank % ccomm_impl_item_stride(team) * (depth - 1);
}

CCOMM_INLINE void ccomm_team_sync(ccomm_team_t team)
{
    if (team.kind != CCOMM_IMPL_THREAD)
        ccomm_impl_barrier(team.kind, team.size, team.barrier, team.cpu_barrier);
}

CCOMM_INLINE bool ccomm_impl_team_any(ccomm_team_t team, bool vote)
{
    if (team.kind == CCOMM_IMPL_THREAD)
        return vote;
    return ccomm_impl_barrier_any(team.kind, team.size, team.barrier, team.cpu_barrier, vote);
}

CCOMM_INLINE uint64_t ccomm_team_broadcast(ccomm_team_t team, uint64_t value)
{
    if (team.kind == CCOMM_IMPL_THREAD)
        return value;
    return ccomm_impl_broadcast(team.kind, team.size, team.barrier, team.cpu_barrier,
                                team.rank == 0, value);
}

CCOMM_INLINE ccomm_status_t ccomm_team_agree(ccomm_team_t team, ccomm_status_t status)
{
    if (team.kind == CCOMM_IMPL_THREAD)
        return status;
    if (CCOMM_IMPL_LIKELY(!ccomm_impl_team_any(team, status != CCOMM_OK)))
        return CCOMM_OK;

    /* Votes find the highest status bit by bit, so a team needs no shared memory. */
    uint32_t highest = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t bit = 16; bit != 0; bit >>= 1)
        if (ccomm_impl_team_any(team, (uint32_t)status >= (highest | bit)))
            highest |= bit;
    return (ccomm_status_t)highest;
}

#endif
