/*
 * A lane is one block's share of a call, with its own channel to each rank and its own slots in
 * scratch, so blocks never wait for each other.
 *
 * Lanes work in rounds: write to the outboxes of a scope's members, meet them, read the inboxes.
 * Rounds use two slots in turn. A member has read round n before it meets for n + 1, so round n + 2
 * can overwrite it with no credit and no flush.
 */
#ifndef CCOMM_COLLECTIVES_LANE_H
#define CCOMM_COLLECTIVES_LANE_H

#include <ccomm/collectives/fold.h>

typedef struct ccoll_lane {
    ccomm_team_t team;
    const ccomm_plan_t *plan;
    uint32_t index;
    uint32_t state;
} ccoll_lane_t;

CCOMM_INLINE ccomm_range_t ccoll_clip(uint64_t offset, uint64_t bytes, uint64_t end)
{
    ccomm_range_t range = {offset < end ? offset : end, 0};
    range.bytes = end - range.offset < bytes ? end - range.offset : bytes;
    return range;
}

CCOMM_INLINE ccomm_range_t ccoll_lane_range(const ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    return ccoll_clip(lane->index * plan->lane_bytes, plan->lane_bytes, plan->bytes);
}

CCOMM_INLINE ccomm_channel_t ccoll_channel(const ccoll_lane_t *lane, uint32_t rank)
{
    const ccomm_plan_t *plan = lane->plan;
    return plan->channels ? plan->channels[rank]
                          : ccomm_peer_channel(plan->peers, rank, lane->index);
}

CCOMM_STATIC_ASSERT((int)CCOMM_CALL_BARRIER == CCOMM_BARRIER + 1);
CCOMM_STATIC_ASSERT((int)CCOMM_CALL_ALL_TO_ALL_V == CCOMM_ALL_TO_ALL_V + 1);

/* The channel on which to wait for a rank, whose failure will name the caller's call. */
CCOMM_INLINE ccomm_channel_t ccoll_waiting_channel(const ccoll_lane_t *lane, uint32_t rank)
{
    ccomm_channel_t channel = ccoll_channel(lane, rank);
    ccomm_name_call(channel, (ccomm_call_t)(lane->plan->collective + 1), lane->plan->bytes);
    return channel;
}

CCOLL_OUTLINE ccomm_status_t ccoll_refuse_claim(const ccomm_peers_t *peers, uint32_t state)
{
    ccomm_status_t failure = (ccomm_status_t)(uint8_t)(state >> CCOLL_FAILURE_SHIFT);
    if (failure != CCOMM_OK)
        return failure;
    return ccomm_refuse_overlap(ccomm_peer_channel(*peers, peers->rank, 0));
}

/* Marks a state word as busy, unless it is, and gives every member the rest of it. */
CCOMM_INLINE ccomm_status_t ccoll_claim(ccomm_team_t team, const ccomm_peers_t *peers,
                                        uint64_t *word, uint32_t *state)
{
    uint32_t before = team.rank == 0 ? (uint32_t)ccoll_set_bits(word, CCOLL_BUSY) : 0;
    *state = (uint32_t)ccomm_load_words(word).first & ~CCOLL_BUSY;
    return ccomm_team_agree(team,
                            before & CCOLL_BUSY ? ccoll_refuse_claim(peers, before) : CCOMM_OK);
}

/* After a failure the word stays busy, because its counts no longer match the peers'. */
CCOMM_INLINE ccomm_status_t ccoll_release(ccomm_team_t team, uint64_t *word, uint32_t state,
                                          ccomm_status_t status)
{
    status = ccomm_team_agree(team, status);
    uint32_t failure = CCOLL_BUSY | (uint32_t)status << CCOLL_FAILURE_SHIFT;
    if (team.rank == 0)
        ccomm_store_words(word, status == CCOMM_OK ? state : failure, 0);
    return status;
}

CCOMM_INLINE uint64_t *ccoll_state_word(const ccoll_lane_t *lane)
{
    return lane->plan->states + lane->index * CCOLL_STATE_WORDS;
}

CCOMM_INLINE ccomm_status_t ccoll_enter(ccoll_lane_t *lane)
{
    return ccoll_claim(lane->team, &lane->plan->peers, ccoll_state_word(lane), &lane->state);
}

CCOMM_INLINE ccomm_status_t ccoll_leave(const ccoll_lane_t *lane, ccomm_status_t status)
{
    return ccoll_release(lane->team, ccoll_state_word(lane), lane->state, status);
}

/* Where the next meeting's data goes, from a link's `out`. */
CCOMM_INLINE uint64_t ccoll_next_slot(const ccoll_lane_t *lane, uint32_t scope)
{
    return (uint64_t)(2 * lane->index + (lane->state >> scope & 1)) *
           lane->plan->groups[scope].slot_bytes;
}

/* Where the latest meeting's data lies, from a link's `in`. */
CCOMM_INLINE uint64_t ccoll_last_slot(const ccoll_lane_t *lane, uint32_t scope)
{
    return (uint64_t)(2 * lane->index + (~lane->state >> scope & 1)) *
           lane->plan->groups[scope].slot_bytes;
}

CCOMM_INLINE char *ccoll_outbox(const ccoll_lane_t *lane, uint32_t scope, uint32_t member)
{
    return lane->plan->groups[scope].links[member].out + ccoll_next_slot(lane, scope);
}

CCOMM_INLINE char *ccoll_inbox(const ccoll_lane_t *lane, uint32_t scope, uint32_t member)
{
    return lane->plan->groups[scope].links[member].in + ccoll_last_slot(lane, scope);
}

CCOMM_INLINE uint32_t *ccoll_extent(const ccoll_lane_t *lane, uint32_t member)
{
    return lane->plan->extents + (uint64_t)lane->index * lane->plan->peers.size + member;
}

/* Every rank's output, once a zero-copy call has found them. */
CCOMM_INLINE char **ccoll_targets(const ccoll_lane_t *lane)
{
    return lane->plan->targets + (uint64_t)lane->index * lane->plan->peers.size;
}

/* The whole team says how much of an outbox it fills, which a far member must be sent. */
CCOMM_INLINE void ccoll_fill(const ccoll_lane_t *lane, uint32_t scope, uint32_t member,
                             uint64_t bytes)
{
    if (lane->plan->groups[scope].has_far && lane->team.rank == 0)
        *ccoll_extent(lane, member) = (uint32_t)bytes;
}

CCOMM_INLINE ccomm_status_t ccoll_send_round(const ccoll_lane_t *lane, uint32_t scope,
                                             uint32_t member)
{
    const ccoll_group_t *group = &lane->plan->groups[scope];
    ccoll_link_t link = group->links[member];
    ccomm_channel_t channel = ccoll_channel(lane, link.rank);
    if (!group->has_far)
        return ccomm_mem_signal(ccomm_team_thread(), channel);

    uint32_t bytes = *ccoll_extent(lane, member);
    *ccoll_extent(lane, member) = 0;
    if (!link.is_far || bytes == 0)
        return ccomm_signal(ccomm_team_thread(), channel);
    ccomm_peers_t peers = lane->plan->peers;
    uint64_t slot = ccoll_next_slot(lane, scope);
    return ccomm_put_signal(ccomm_team_thread(), channel,
                            ccomm_peer_ref(peers, link.rank, link.far_inbox + slot),
                            ccomm_own_ref(peers, link.out + slot), bytes);
}

/* One thread's share of a meeting: every `stride`-th member from `first` on. */
CCOLL_OUTLINE ccomm_status_t ccoll_send_and_wait(const ccomm_plan_t *plan, uint32_t index,
                                                 uint32_t state, uint32_t scope, uint32_t first,
                                                 uint32_t stride)
{
    const ccoll_lane_t lane = {ccomm_team_thread(), plan, index, state};
    const ccoll_group_t *group = &plan->groups[scope];
    ccomm_status_t status = CCOMM_OK;
    if (group->has_far && first == 0)
        *ccoll_extent(&lane, group->self) = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < group->size; i += stride) {
        ccomm_status_t sent = i == group->self ? CCOMM_OK : ccoll_send_round(&lane, scope, i);
        status = status == CCOMM_OK ? sent : status;
    }
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < group->size && status == CCOMM_OK; i += stride)
        if (i != group->self)
            status =
                ccomm_wait(ccomm_team_thread(), ccoll_waiting_channel(&lane, group->links[i].rank));
    return status;
}

/* Ends a round: the members' outboxes to this rank become its inboxes. */
CCOMM_INLINE ccomm_status_t ccoll_meet(ccoll_lane_t *lane, uint32_t scope)
{
    ccomm_team_t team = lane->team;
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    if (team.rank < lane->plan->groups[scope].size)
        status =
            ccoll_send_and_wait(lane->plan, lane->index, lane->state, scope, team.rank, team.size);
    lane->state ^= 1u << scope;
    return ccomm_team_agree(team, status);
}

/* This rank's part is complete by now, and a peer may finish and exit before it confirms. */
CCOMM_INLINE ccomm_status_t ccoll_after_last_flush(ccomm_status_t status)
{
    return status == CCOMM_ERR_PEER_LOST ? CCOMM_OK : status;
}

/* So that a rank may exit as soon as its own call has ended. Gives one member's status. */
CCOMM_INLINE ccomm_status_t ccoll_flush(ccoll_lane_t lane)
{
    if (!lane.plan->groups[CCOLL_ALL].has_far)
        return CCOMM_OK;
    bool by_nodes = lane.plan->algorithm == CCOMM_ALGORITHM_HIERARCHICAL;
    const ccoll_group_t *group = &lane.plan->groups[by_nodes ? CCOLL_RAIL : CCOLL_ALL];
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = lane.team.rank; i < group->size; i += lane.team.size)
        if (group->links[i].is_far && status == CCOMM_OK)
            status = ccoll_after_last_flush(
                ccomm_flush(ccomm_team_thread(), ccoll_channel(&lane, group->links[i].rank)));
    return status;
}

#endif
