/*
 * A lane is one block's share of a call, with its own channel to each rank and its own slots in
 * scratch, so blocks never wait for each other.
 *
 * Lanes work in rounds: write to the outboxes of a scope's members, meet them, read the inboxes.
 * Rounds use two slots in turn. A member has read round n before it meets for n + 1, so round n + 2
 * can overwrite it with no credit and no flush.
 *
 * A call need not wait for ranks that it takes nothing from, as a broadcast's root takes nothing at
 * all. Its last round defers those waits to the start of the lane's next call.
 */
#ifndef CCOMM_COLLECTIVES_LANE_H
#define CCOMM_COLLECTIVES_LANE_H

#include <ccomm/collectives/fold.h>
#include <ccomm/collectives/signature.h>

typedef struct ccoll_lane {
    ccomm_team_t team;
    const ccomm_plan_t *plan;
    uint32_t index;
    uint32_t state;
    uint64_t number; /* Of the call, among this lane's. */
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

CCOMM_INLINE bool ccoll_reduces(const ccomm_plan_t *plan)
{
    return plan->collective >= CCOMM_ALL_REDUCE && plan->collective <= CCOMM_REDUCE;
}

CCOMM_INLINE bool ccoll_gives(const ccomm_plan_t *plan, uint32_t rank)
{
    return rank == plan->root ||
           (plan->collective != CCOMM_BROADCAST && plan->collective != CCOMM_SCATTER);
}

CCOMM_INLINE bool ccoll_takes(const ccomm_plan_t *plan, uint32_t rank)
{
    return rank == plan->root ||
           (plan->collective != CCOMM_REDUCE && plan->collective != CCOMM_GATHER);
}

CCOMM_INLINE ccoll_call_t ccoll_lane_call(const ccoll_lane_t *lane)
{
    ccoll_call_t call = {ccoll_signature(lane->plan, lane->number), lane->number, lane->index,
                         ccoll_signature_word(lane->index, lane->state)};
    return call;
}

/* The channel on which to wait for a rank, whose own errors will then name the caller's call. */
CCOMM_INLINE ccomm_channel_t ccoll_waiting_channel(const ccoll_lane_t *lane, uint32_t rank)
{
    ccomm_channel_t channel = ccoll_channel(lane, rank);
    ccomm_name_call(channel, (ccomm_call_t)(lane->plan->collective + 1), lane->plan->bytes);
    return channel;
}

/* One thread takes a rank's next signal. */
CCOMM_INLINE ccomm_status_t ccoll_wait(const ccoll_lane_t *lane, uint32_t rank)
{
    ccomm_status_t status = ccomm_wait_briefly(ccoll_waiting_channel(lane, rank));
    return status == CCOMM_PENDING ? ccoll_await_signal(lane->plan, ccoll_lane_call(lane), rank)
                                   : status;
}

/* Whether this round waits for a rank. */
CCOMM_INLINE bool ccoll_waits_for(const ccoll_lane_t *lane, uint32_t rank)
{
    return !(lane->state & CCOLL_DEFERRED) ||
           ccoll_needs(ccoll_signature(lane->plan, 0), lane->plan->peers.rank, rank);
}

/* Members handle signatures from the last one down, since the first ones have other work. */
CCOMM_INLINE uint32_t ccoll_rank_from_last(ccomm_team_t team)
{
    return team.size - 1 - team.rank;
}

/* Compares the signatures of a scope's members, once in a call. Gives one member's status. */
CCOMM_INLINE ccomm_status_t ccoll_verify(ccoll_lane_t *lane, uint32_t scope)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *group = &plan->groups[scope];
    uint32_t size = lane->state & CCOLL_VERIFIED << scope ? 0 : group->size;
    lane->state |= CCOLL_VERIFIED << scope;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = ccoll_rank_from_last(lane->team); i < size && status == CCOMM_OK;
         i += lane->team.size) {
        if (i == group->self)
            continue;
        uint32_t rank = scope == CCOLL_ALL ? i : group->links[i].rank;
        ccoll_call_t call = ccoll_lane_call(lane);
        status = ccoll_compare(plan, &call, rank);
        if (status == CCOMM_PENDING)
            status =
                ccoll_waits_for(lane, rank) ? ccoll_await_signature(plan, call, rank) : CCOMM_OK;
    }
    return status;
}

/*
 * Starts to load a member's share of the signatures, ahead of a wait for data. Nothing looks at the
 * result until that wait has ended, so the two trips to memory overlap.
 */
CCOMM_INLINE void ccoll_preload_signature(const ccoll_lane_t *lane, ccomm_words_t *preload)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t rank = ccoll_rank_from_last(lane->team);
    if (rank < plan->peers.size && rank != plan->peers.rank)
        *preload = ccomm_load_words(plan->controls[rank].in +
                                    ccoll_signature_word(lane->index, lane->state));
}

/* ccoll_verify() for all ranks, which needs no load if the preloaded signature was the right one.
 */
CCOMM_INLINE ccomm_status_t ccoll_verify_preloaded(ccoll_lane_t *lane, ccomm_words_t preload)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t rank = ccoll_rank_from_last(lane->team);
    if (rank >= plan->peers.size)
        return CCOMM_OK;
    ccomm_words_t own = ccoll_signature(plan, lane->number);
    bool is_alike = (rank == plan->peers.rank) |
                    ((preload.first == own.first) & (preload.second == own.second));
    return CCOLL_UNLIKELY(!is_alike || plan->peers.size > lane->team.size)
               ? ccoll_verify(lane, CCOLL_ALL)
               : CCOMM_OK;
}

/* One thread's share of the waits that the lane's latest call deferred. */
CCOLL_OUTLINE ccomm_status_t ccoll_catch_up(const ccomm_plan_t *plan, uint32_t index,
                                            uint32_t state, uint32_t first, uint32_t stride)
{
    ccoll_call_t call = ccoll_deferred_call(plan, index, state);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = first; rank < plan->peers.size && status == CCOMM_OK; rank += stride) {
        if (rank == plan->peers.rank || ccoll_needs(call.signature, plan->peers.rank, rank))
            continue;
        status = ccoll_await_signature(plan, call, rank);
        if (status == CCOMM_OK)
            status = ccoll_await_signal(plan, call, rank);
    }
    return status;
}

/* One thread's share of posting a signature: to every `stride`-th partner from `first` on. */
CCOLL_OUTLINE void ccoll_post_signatures(const ccomm_plan_t *plan, uint32_t index, uint32_t state,
                                         ccomm_words_t signature, uint32_t first, uint32_t stride)
{
    bool by_nodes = plan->algorithm == CCOMM_ALGORITHM_HIERARCHICAL;
    uint32_t word = ccoll_signature_word(0, state);
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < ccoll_count_partners(plan, by_nodes); i += stride) {
        uint32_t rank = ccoll_partner(plan, by_nodes, i);
        uint64_t *out = plan->controls[rank].out;
        if (out) {
            ccomm_store_words(out + ccoll_signature_word(index, state), signature.first,
                              signature.second);
        } else if (rank != plan->peers.rank) {
            /* The word with more of the number comes last, since the other may be very old. */
            ccoll_put_control(plan, rank, index, word + 1, signature.second);
            ccoll_put_control(plan, rank, index, word, signature.first);
        }
    }
}

/*
 * A member's share of making a failed reduction's output NaN, as bytes of all ones are in every
 * floating type. After an abort, a destroy or an overlap, the output may not be this call's.
 */
CCOLL_OUTLINE void ccoll_fill_with_nan(const ccomm_plan_t *plan, uint32_t index, uint32_t first,
                                       uint32_t stride, ccomm_status_t status)
{
    uint32_t self = plan->peers.rank;
    if (status == CCOMM_ERR_INVALID || !ccoll_reduces(plan) || !ccoll_is_float(plan->type) ||
        !ccoll_takes(plan, self) || ccomm_is_aborted(ccoll_control_channel(plan, self)))
        return;
    ccomm_range_t range = ccoll_clip(index * plan->lane_bytes, plan->lane_bytes, plan->bytes);
    CCOLL_NO_UNROLL
    for (uint64_t at = first * CCOLL_WORD_BYTES; at < range.bytes; at += stride * CCOLL_WORD_BYTES)
        ccoll_store(plan->receive + range.offset + at, range.bytes - at, ~(uint64_t)0);
}

CCOMM_INLINE ccomm_status_t ccoll_leave(const ccoll_lane_t *lane, ccomm_status_t status)
{
    const uint32_t verified = ((1u << CCOLL_SCOPES) - 1) * CCOLL_VERIFIED;
    status = ccoll_release(lane->team, lane->plan, ccoll_lane_state(lane->plan, lane->index),
                           (lane->state & ~verified) ^ CCOLL_ODD_CALL, lane->number, status);
    if (CCOLL_UNLIKELY(status != CCOMM_OK))
        ccoll_fill_with_nan(lane->plan, lane->index, lane->team.rank, lane->team.size, status);
    return status;
}

/* Starts a call. If this fails, the call is over, and does not leave. */
CCOMM_INLINE ccomm_status_t ccoll_enter(ccoll_lane_t *lane, uint64_t ticket)
{
    const ccomm_plan_t *plan = lane->plan;
    ccomm_team_t team = lane->team;
    /* In the usual case each member posts one signature, whose address travels with the claim. */
    uint32_t rank = ccoll_rank_from_last(team);
    bool is_usual = !plan->groups[CCOLL_ALL].has_far && plan->peers.size <= team.size &&
                    plan->algorithm != CCOMM_ALGORITHM_HIERARCHICAL;
    uint64_t *out = is_usual && rank < plan->peers.size ? plan->controls[rank].out : 0;
    ccomm_words_t words;
    ccomm_status_t status =
        ccoll_claim(team, plan, ccoll_lane_state(plan, lane->index), ticket, &words);
    if (CCOLL_UNLIKELY(status != CCOMM_OK)) {
        ccoll_fill_with_nan(plan, lane->index, team.rank, team.size, status);
        return status;
    }
    lane->state = (uint32_t)words.first & ~CCOLL_DEFERRED;
    lane->number = words.second + 1;
    if (CCOLL_UNLIKELY(words.first & CCOLL_DEFERRED)) {
        if (team.rank < plan->peers.size)
            status = ccoll_catch_up(plan, lane->index, lane->state, team.rank, team.size);
        status = ccomm_team_agree(team, status);
        if (status != CCOMM_OK)
            return ccoll_leave(lane, status);
    }
    ccomm_words_t signature = ccoll_signature(plan, lane->number);
    if (out)
        ccomm_store_words(out + ccoll_signature_word(lane->index, lane->state), signature.first,
                          signature.second);
    if (CCOLL_UNLIKELY(!is_usual))
        ccoll_post_signatures(plan, lane->index, lane->state, signature, rank, team.size);
    return CCOMM_OK;
}

/* Lets the call's last round leave out the ranks that it does not need, if there can be any. */
CCOMM_INLINE void ccoll_defer_needless_waits(ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    if (ccoll_needs(ccoll_signature(plan, 0), plan->peers.rank, CCOMM_NOWHERE))
        return;
    lane->state |= CCOLL_DEFERRED;
    if (ccoll_rank_from_last(lane->team) != 0)
        return;
    ccomm_words_t signature = ccoll_lane_call(lane).signature;
    ccomm_store_words(ccoll_lane_state(plan, lane->index) + CCOLL_STATE_DEFERRED, signature.first,
                      signature.second);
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
                                                 uint32_t state, uint64_t number, uint32_t scope,
                                                 uint32_t first, uint32_t stride)
{
    const ccoll_lane_t lane = {ccomm_team_thread(), plan, index, state, number};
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
        if (i != group->self && ccoll_waits_for(&lane, group->links[i].rank))
            status = ccoll_wait(&lane, group->links[i].rank);
    return status;
}

/* Ends a round: the members' outboxes to this rank become its inboxes, from calls like its own. */
CCOMM_INLINE ccomm_status_t ccoll_meet(ccoll_lane_t *lane, uint32_t scope)
{
    ccomm_team_t team = lane->team;
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    if (team.rank < lane->plan->groups[scope].size)
        status = ccoll_send_and_wait(lane->plan, lane->index, lane->state, lane->number, scope,
                                     team.rank, team.size);
    if (status == CCOMM_OK)
        status = ccoll_verify(lane, scope);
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
            status = ccoll_after_last_flush(ccomm_flush(
                ccomm_team_thread(), ccoll_waiting_channel(&lane, group->links[i].rank)));
    return status;
}

#endif
