/* Copies into and out of slots, and how a lane's range is cut to fit them. */
#ifndef CCOMM_COLLECTIVES_MOVE_H
#define CCOMM_COLLECTIVES_MOVE_H

#include <ccomm/collectives/lane.h>

/*
 * Some warps of a team, which take every `stride`-th of several copies from `first` on. Short
 * copies then wait for memory together, and long ones load every peer's path at once.
 */
typedef struct ccoll_crew_s {
    uint32_t rank;
    uint32_t size;
    uint32_t first;
    uint32_t stride;
} ccoll_crew_t;

CCOMM_INLINE ccoll_crew_t ccoll_crew(ccomm_team_t team, uint32_t copies)
{
    const uint32_t warp = 32;
    ccoll_crew_t crew = {team.rank, team.size, 0, 1};
    if (copies < 2 || team.size < 2 * warp)
        return crew;
    uint32_t warps = team.size / warp;
    crew.stride = copies < warps ? copies : warps;
    crew.size = warps / crew.stride * warp;
    crew.rank = team.rank % crew.size;
    crew.first = team.rank / crew.size < crew.stride ? team.rank / crew.size : copies;
    return crew;
}

/* Each rank starts with the next, so that not all turn to rank 0 first. Its own turn is last. */
CCOMM_INLINE uint32_t ccoll_member_at(const ccoll_group_t *group, uint32_t turn)
{
    uint32_t member = group->self + 1 + turn;
    return member < group->size ? member : member - group->size;
}

CCOLL_OUTLINE void ccoll_copy(ccoll_crew_t crew, char *to, const char *from, uint64_t bytes)
{
    ccomm_team_t team = ccomm_team_thread();
    team.rank = crew.rank;
    team.size = crew.size;
    if (to != from)
        ccomm_copy(team, to, from, bytes);
}

CCOLL_OUTLINE void ccoll_copy_scaled(ccoll_crew_t crew, const ccomm_plan_t *plan, char *to,
                                     const char *from, uint64_t bytes)
{
    uint64_t factor = ccoll_factor(plan);
    CCOLL_NO_UNROLL
    for (uint64_t at = crew.rank * CCOLL_WORD_BYTES; at < bytes; at += crew.size * CCOLL_WORD_BYTES)
        ccoll_store(to + at, bytes - at,
                    ccoll_scale(plan->type, ccoll_load(from + at, bytes - at), factor));
}

CCOMM_INLINE bool ccoll_scales(const ccomm_plan_t *plan)
{
    return plan->op == CCOMM_OP_PREMULTIPLIED_SUM;
}

/* Copies a range of the caller's input to an outbox. */
CCOMM_INLINE void ccoll_stage(ccoll_crew_t crew, const ccomm_plan_t *plan, char *to,
                              ccomm_range_t range)
{
    if (ccoll_scales(plan))
        ccoll_copy_scaled(crew, plan, to, plan->send + range.offset, range.bytes);
    else
        ccoll_copy(crew, to, plan->send + range.offset, range.bytes);
}

/* A lane's range as steps, in each of which every one of `shares` ranks has a chunk. */
typedef struct ccoll_cut_s {
    ccomm_range_t range;
    uint64_t steps;
    uint32_t chunk_bytes;
    uint32_t shares;
} ccoll_cut_t;

/* Makes the steps about equal, with chunks of at most `room`, a multiple of CCOLL_ALIGNMENT. */
CCOMM_INLINE ccoll_cut_t ccoll_cut(const ccoll_lane_t *lane, uint32_t shares, uint32_t room)
{
    ccoll_cut_t cut = {ccoll_lane_range(lane), 1, 0, shares};
    uint64_t share = (cut.range.bytes + shares - 1) / shares;
    if (share > room) {
        cut.steps = (share + room - 1) / room;
        share = (share + cut.steps - 1) / cut.steps;
    }
    cut.chunk_bytes = ((uint32_t)share + CCOLL_ALIGNMENT - 1) & ~(CCOLL_ALIGNMENT - 1);
    return cut;
}

/* With one share, every rank's chunk is the same range of its own part. */
CCOMM_INLINE ccomm_range_t ccoll_chunk(const ccoll_cut_t *cut, uint64_t step, uint32_t rank)
{
    uint64_t index = cut->shares == 1 ? step : step * cut->shares + rank;
    return ccoll_clip(cut->range.offset + index * cut->chunk_bytes, cut->chunk_bytes,
                      cut->range.offset + cut->range.bytes);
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

/* Stages each taker's chunk. This rank's own needs that only to be scaled. */
CCOMM_INLINE void ccoll_push_chunks(const ccoll_lane_t *lane, const ccoll_cut_t *cut, uint64_t step,
                                    bool to_root_alone)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    uint32_t copies = all->size - !ccoll_scales(plan);
    if (to_root_alone)
        copies = plan->root != all->self || ccoll_scales(plan);
    ccoll_crew_t crew = ccoll_crew(lane->team, copies);
    CCOLL_NO_UNROLL
    for (uint32_t turn = crew.first; turn < copies; turn += crew.stride) {
        uint32_t rank = to_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccoll_stage(crew, plan, ccoll_outbox(lane, CCOLL_ALL, rank),
                    ccoll_input(plan, ccoll_chunk(cut, step, rank), rank));
    }
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; all->has_far && turn < copies; turn++) {
        uint32_t rank = to_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccoll_fill(lane, CCOLL_ALL, rank, ccoll_chunk(cut, step, rank).bytes);
    }
}

/* Unpacks the other ranks' chunks, or the root's alone, from `offset` in their inboxes. */
CCOMM_INLINE void ccoll_unpack_chunks(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                      uint64_t step, uint32_t offset, bool from_root_alone)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    uint32_t copies = from_root_alone ? plan->root != all->self : all->size - 1;
    ccoll_crew_t crew = ccoll_crew(lane->team, copies);
    CCOLL_NO_UNROLL
    for (uint32_t turn = crew.first; turn < copies; turn += crew.stride) {
        uint32_t rank = from_root_alone ? plan->root : ccoll_member_at(all, turn);
        ccomm_range_t chunk = ccoll_chunk(cut, step, rank);
        ccoll_copy(crew, ccoll_output(plan, chunk, rank),
                   ccoll_inbox(lane, CCOLL_ALL, rank) + offset, chunk.bytes);
    }
}

/* Copies what this rank gives to itself. */
CCOMM_INLINE void ccoll_keep(const ccoll_lane_t *lane, ccomm_range_t range)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t rank = plan->peers.rank;
    ccoll_copy(ccoll_crew(lane->team, 1), ccoll_output(plan, range, rank),
               plan->send + ccoll_input(plan, range, rank).offset, range.bytes);
}

#endif
