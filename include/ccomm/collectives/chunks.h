/* Cutting a block's range into chunks that fit its slots, and copying chunks to and from slots. */
#ifndef CCOMM_COLLECTIVES_CHUNKS_H
#define CCOMM_COLLECTIVES_CHUNKS_H

#include <ccomm/collectives/block.h>

/*
 * Some of a team's warps. When there are several copies to do, each subteam takes every `stride`-th
 * one from `first` on. Short copies then overlap their latencies, and long ones use the paths to
 * all peers at once.
 */
typedef struct ccoll_subteam_s {
    uint32_t rank;
    uint32_t size;
    uint32_t first;
    uint32_t stride;
} ccoll_subteam_t;

/* Splits a team for `copies` copies. Warps that are left over get a `first` past the last copy. */
CCOMM_INLINE ccoll_subteam_t ccoll_subteam(ccomm_team_t team, uint32_t copies)
{
    const uint32_t warp = 32;
    ccoll_subteam_t subteam = {team.rank, team.size, 0, 1};
    if (copies < 2 || team.size < 2 * warp)
        return subteam;
    uint32_t warps = team.size / warp;
    subteam.stride = copies < warps ? copies : warps;
    subteam.size = warps / subteam.stride * warp;
    subteam.rank = team.rank % subteam.size;
    subteam.first = team.rank / subteam.size < subteam.stride ? team.rank / subteam.size : copies;
    return subteam;
}

/*
 * The order in which a rank visits a scope's members. It starts with the member after itself, so
 * that not all ranks write to rank 0 at once, and its own turn is last.
 */
CCOMM_INLINE uint32_t ccoll_member_at(const ccoll_scope_t *scope, uint32_t turn)
{
    uint32_t member = scope->self + 1 + turn;
    return member < scope->size ? member : member - scope->size;
}

/* A subteam copies as a block of its size would. A copy passes no barrier. */
CCOLL_OUTLINE void ccoll_copy(ccoll_subteam_t subteam, char *to, const char *from, uint64_t bytes)
{
    ccomm_team_t team = ccomm_team_block();
    team.rank = subteam.rank;
    team.size = subteam.size;
    if (to != from)
        ccomm_copy(team, to, from, bytes);
}

CCOLL_OUTLINE void ccoll_copy_scaled(ccoll_subteam_t subteam, const ccomm_plan_t *plan, char *to,
                                     const char *from, uint64_t bytes)
{
    uint64_t factor = ccoll_factor(plan);
    CCOLL_NO_UNROLL
    for (uint64_t at = subteam.rank * CCOLL_WORD_BYTES; at < bytes;
         at += subteam.size * CCOLL_WORD_BYTES)
        ccoll_store(to + at, bytes - at,
                    ccoll_scale(plan->type, ccoll_load(from + at, bytes - at), factor));
}

CCOMM_INLINE bool ccoll_scales(const ccomm_plan_t *plan)
{
    return plan->op == CCOMM_OP_PREMULTIPLIED_SUM;
}

/* Copies a range of the caller's input to a send slot, and scales it for a pre-multiplied sum. */
CCOMM_INLINE void ccoll_stage(ccoll_subteam_t subteam, const ccomm_plan_t *plan, char *to,
                              ccomm_range_t range)
{
    if (ccoll_scales(plan))
        ccoll_copy_scaled(subteam, plan, to, plan->send + range.offset, range.bytes);
    else
        ccoll_copy(subteam, to, plan->send + range.offset, range.bytes);
}

/*
 * A block's range, cut into steps. Each step covers `shards` consecutive chunks: either one, or one
 * for each rank.
 */
typedef struct ccoll_chunking_s {
    ccomm_range_t range;
    uint64_t steps;
    uint32_t chunk_bytes;
    uint32_t shards;
    uint32_t idle; /* A rank that has no shard, or CCOMM_NOWHERE. */
} ccoll_chunking_t;

/* Makes the steps about equal. `room` is the largest chunk, and a multiple of CCOLL_ALIGNMENT. */
CCOMM_INLINE ccoll_chunking_t ccoll_chunking(const ccoll_block_t *block, uint32_t shards,
                                             uint32_t room)
{
    ccoll_chunking_t chunking = {ccoll_block_range(block), 1, 0, shards, CCOMM_NOWHERE};
    uint64_t shard_bytes = (chunking.range.bytes + shards - 1) / shards;
    if (shard_bytes > room) {
        chunking.steps = (shard_bytes + room - 1) / room;
        shard_bytes = (shard_bytes + chunking.steps - 1) / chunking.steps;
    }
    chunking.chunk_bytes = ((uint32_t)shard_bytes + CCOLL_ALIGNMENT - 1) & ~(CCOLL_ALIGNMENT - 1);
    return chunking;
}

/*
 * Gives each rank a shard, except for a root. Its link carries the whole buffer once in any case,
 * and a shard of its own would make that twice.
 */
CCOMM_INLINE ccoll_chunking_t ccoll_sharding(const ccoll_block_t *block, uint32_t room)
{
    const ccomm_plan_t *plan = block->plan;
    bool spares_root = ccoll_is_rooted(plan) && plan->peers.size > 1;
    ccoll_chunking_t chunking = ccoll_chunking(block, plan->peers.size - spares_root, room);
    chunking.idle = spares_root ? plan->root : CCOMM_NOWHERE;
    return chunking;
}

/* A rank's chunk in a step. With one shard, all ranks' chunks are the same range of their parts. */
CCOMM_INLINE ccomm_range_t ccoll_chunk(const ccoll_chunking_t *chunking, uint64_t step,
                                       uint32_t rank)
{
    uint32_t shard = rank - (rank > chunking->idle);
    uint64_t index = chunking->shards == 1 ? step : step * chunking->shards + shard;
    bool is_idle = chunking->idle != CCOMM_NOWHERE && rank == chunking->idle;
    return ccoll_clip(chunking->range.offset + index * chunking->chunk_bytes,
                      is_idle ? 0 : chunking->chunk_bytes,
                      chunking->range.offset + chunking->range.bytes);
}

/* The range of the input that is meant for a rank. */
CCOMM_INLINE ccomm_range_t ccoll_input(const ccomm_plan_t *plan, ccomm_range_t chunk, uint32_t rank)
{
    chunk.offset += rank * plan->send_pitch;
    return chunk;
}

/* Where a rank's chunk goes in the output. */
CCOMM_INLINE char *ccoll_output(const ccomm_plan_t *plan, ccomm_range_t chunk, uint32_t rank)
{
    return plan->receive + rank * plan->receive_pitch + chunk.offset;
}

/*
 * Copies a step's chunk into the send slot of each rank that has an output. This rank's own chunk
 * is read straight from the input later, so it is copied only if it must be scaled.
 */
CCOMM_INLINE void ccoll_push_chunks(const ccoll_block_t *block, const ccoll_chunking_t *chunking,
                                    uint64_t step, bool to_root_alone)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    uint32_t copies = all->size - !ccoll_scales(plan);
    if (to_root_alone)
        copies = plan->root != all->self || ccoll_scales(plan);
    ccoll_subteam_t subteam = ccoll_subteam(block->team, copies);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < copies; turn += subteam.stride) {
        uint32_t rank = to_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccoll_stage(subteam, plan, ccoll_send_slot(block, CCOLL_ALL, rank),
                    ccoll_input(plan, ccoll_chunk(chunking, step, rank), rank));
    }
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; all->has_ports && turn < copies; turn++) {
        uint32_t rank = to_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccoll_set_put_bytes(block, CCOLL_ALL, rank, ccoll_chunk(chunking, step, rank).bytes);
    }
}

/*
 * Copies the other ranks' chunks, or only the root's, from `offset` in the receive slots to the
 * output.
 */
CCOMM_INLINE void ccoll_unpack_chunks(const ccoll_block_t *block, const ccoll_chunking_t *chunking,
                                      uint64_t step, uint32_t offset, bool from_root_alone)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    uint32_t copies = from_root_alone ? plan->root != all->self : all->size - 1;
    ccoll_subteam_t subteam = ccoll_subteam(block->team, copies);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < copies; turn += subteam.stride) {
        uint32_t rank = from_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccomm_range_t chunk = ccoll_chunk(chunking, step, rank);
        ccoll_copy(subteam, ccoll_output(plan, chunk, rank),
                   ccoll_receive_slot(block, CCOLL_ALL, rank) + offset, chunk.bytes);
    }
}

/* Copies the part that this rank sends to itself. */
CCOMM_INLINE void ccoll_copy_own(const ccoll_block_t *block, ccomm_range_t range)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = plan->peers.rank;
    ccoll_copy(ccoll_subteam(block->team, 1), ccoll_output(plan, range, rank),
               plan->send + ccoll_input(plan, range, rank).offset, range.bytes);
}

#endif
