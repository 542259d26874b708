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
#ifndef CCOMM_COLLECTIVES_BLOCK_H
#define CCOMM_COLLECTIVES_BLOCK_H

#include <ccomm/collectives/arithmetic.h>
#include <ccomm/collectives/signature.h>

typedef struct ccoll_block {
    ccomm_team_t team;
    const ccomm_plan_t *plan;
    uint32_t index;
    uint32_t state;
    uint64_t number; /* Of the call, among this lane's. */
} ccoll_block_t;

CCOMM_INLINE ccomm_range_t ccoll_clip(uint64_t offset, uint64_t bytes, uint64_t end)
{
    ccomm_range_t range = {offset < end ? offset : end, 0};
    range.bytes = end - range.offset < bytes ? end - range.offset : bytes;
    return range;
}

CCOMM_INLINE ccomm_range_t ccoll_block_range(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    return ccoll_clip(block->index * plan->block_bytes, plan->block_bytes, plan->bytes);
}

CCOMM_INLINE ccomm_channel_t ccoll_channel(const ccoll_block_t *block, uint32_t rank)
{
    const ccomm_plan_t *plan = block->plan;
    return plan->channels ? plan->channels[rank]
                          : ccomm_peer_channel(plan->peers, rank, block->index);
}

CCOMM_INLINE bool ccoll_reduces(const ccomm_plan_t *plan)
{
    return plan->collective >= CCOMM_ALL_REDUCE && plan->collective <= CCOMM_REDUCE;
}

CCOMM_INLINE bool ccoll_has_input(const ccomm_plan_t *plan, uint32_t rank)
{
    return rank == plan->root ||
           (plan->collective != CCOMM_BROADCAST && plan->collective != CCOMM_SCATTER);
}

CCOMM_INLINE bool ccoll_has_output(const ccomm_plan_t *plan, uint32_t rank)
{
    return rank == plan->root ||
           (plan->collective != CCOMM_REDUCE && plan->collective != CCOMM_GATHER);
}

CCOMM_INLINE ccoll_call_t ccoll_block_call(const ccoll_block_t *block)
{
    ccoll_call_t call = {ccoll_signature(block->plan, block->number), block->number, block->index,
                         ccoll_signature_word(block->index, block->state)};
    return call;
}

/* The channel on which to wait for a rank, whose own errors will then name the caller's call. */
CCOMM_INLINE ccomm_channel_t ccoll_waiting_channel(const ccoll_block_t *block, uint32_t rank)
{
    ccomm_channel_t channel = ccoll_channel(block, rank);
    ccomm_name_call(channel, (ccomm_call_t)(block->plan->collective + 1), block->plan->bytes);
    return channel;
}

/* One thread takes a rank's next signal. */
CCOMM_INLINE ccomm_status_t ccoll_wait(const ccoll_block_t *block, uint32_t rank)
{
    ccomm_status_t status = ccomm_wait_briefly(ccoll_waiting_channel(block, rank));
    return status == CCOMM_PENDING ? ccoll_await_signal(block->plan, ccoll_block_call(block), rank)
                                   : status;
}

/* Whether this round waits for a rank. */
CCOMM_INLINE bool ccoll_waits_for(const ccoll_block_t *block, uint32_t rank)
{
    return !(block->state & CCOLL_DEFERRED) ||
           ccoll_needs(ccoll_signature(block->plan, 0), block->plan->peers.rank, rank);
}

/* Members handle signatures from the last one down, since the first ones have other work. */
CCOMM_INLINE uint32_t ccoll_rank_from_last(ccomm_team_t team)
{
    return team.size - 1 - team.rank;
}

/* Compares the signatures of a scope's members, once in a call. Gives one member's status. */
CCOMM_INLINE ccomm_status_t ccoll_verify_signatures(ccoll_block_t *block, uint32_t scope_id)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *scope = &plan->scopes[scope_id];
    uint32_t size = block->state & CCOLL_VERIFIED << scope_id ? 0 : scope->size;
    block->state |= CCOLL_VERIFIED << scope_id;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = ccoll_rank_from_last(block->team); i < size && status == CCOMM_OK;
         i += block->team.size) {
        if (i == scope->self)
            continue;
        uint32_t rank = scope_id == CCOLL_ALL ? i : scope->peer_slots[i].rank;
        ccoll_call_t call = ccoll_block_call(block);
        status = ccoll_compare_signature(plan, &call, rank);
        if (status == CCOMM_PENDING)
            status =
                ccoll_waits_for(block, rank) ? ccoll_await_signature(plan, call, rank) : CCOMM_OK;
    }
    return status;
}

/*
 * Starts to load a member's share of the signatures, ahead of a wait for data. Nothing looks at the
 * result until that wait has ended, so the two trips to memory overlap.
 */
CCOMM_INLINE void ccoll_preload_signature(const ccoll_block_t *block, ccomm_words_t *preload)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = ccoll_rank_from_last(block->team);
    if (rank < plan->peers.size && rank != plan->peers.rank)
        *preload = ccomm_load_words(plan->mailboxes[rank].in +
                                    ccoll_signature_word(block->index, block->state));
}

/* ccoll_verify_signatures() for all ranks, which needs no load if the preloaded signature was the
 * right one.
 */
CCOMM_INLINE ccomm_status_t ccoll_verify_preloaded(ccoll_block_t *block, ccomm_words_t preload)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = ccoll_rank_from_last(block->team);
    if (rank >= plan->peers.size)
        return CCOMM_OK;
    ccomm_words_t own = ccoll_signature(plan, block->number);
    bool is_alike = (rank == plan->peers.rank) |
                    ((preload.first == own.first) & (preload.second == own.second));
    return CCOLL_UNLIKELY(!is_alike || plan->peers.size > block->team.size)
               ? ccoll_verify_signatures(block, CCOLL_ALL)
               : CCOMM_OK;
}

/* One thread's share of the waits that the lane's latest call deferred. */
CCOLL_OUTLINE ccomm_status_t ccoll_finish_deferred_waits(const ccomm_plan_t *plan, uint32_t index,
                                                         uint32_t state, uint32_t first,
                                                         uint32_t stride)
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
        uint64_t *out = plan->mailboxes[rank].out;
        if (out) {
            ccomm_store_words(out + ccoll_signature_word(index, state), signature.first,
                              signature.second);
        } else if (rank != plan->peers.rank) {
            /* The word with more of the number comes last, since the other may be very old. */
            ccoll_put_mailbox(plan, rank, index, word + 1, signature.second);
            ccoll_put_mailbox(plan, rank, index, word, signature.first);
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
        !ccoll_has_output(plan, self) || ccomm_is_aborted(ccoll_control_channel(plan, self)))
        return;
    ccomm_range_t range = ccoll_clip(index * plan->block_bytes, plan->block_bytes, plan->bytes);
    CCOLL_NO_UNROLL
    for (uint64_t at = first * CCOLL_WORD_BYTES; at < range.bytes; at += stride * CCOLL_WORD_BYTES)
        ccoll_store(plan->receive + range.offset + at, range.bytes - at, ~(uint64_t)0);
}

CCOMM_INLINE ccomm_status_t ccoll_end_call(const ccoll_block_t *block, ccomm_status_t status)
{
    const uint32_t verified = ((1u << CCOLL_SCOPES) - 1) * CCOLL_VERIFIED;
    status = ccoll_release(block->team, block->plan, ccoll_block_state(block->plan, block->index),
                           (block->state & ~verified) ^ CCOLL_ODD_CALL, block->number, status);
    if (CCOLL_UNLIKELY(status != CCOMM_OK))
        ccoll_fill_with_nan(block->plan, block->index, block->team.rank, block->team.size, status);
    return status;
}

/* Starts a call. If this fails, the call is over, and does not leave. */
CCOMM_INLINE ccomm_status_t ccoll_begin_call(ccoll_block_t *block, uint64_t generation)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_team_t team = block->team;
    /* In the usual case each member posts one signature, whose address travels with the claim. */
    uint32_t rank = ccoll_rank_from_last(team);
    bool is_usual = !plan->scopes[CCOLL_ALL].has_ports && plan->peers.size <= team.size &&
                    plan->algorithm != CCOMM_ALGORITHM_HIERARCHICAL;
    uint64_t *out = is_usual && rank < plan->peers.size ? plan->mailboxes[rank].out : 0;
    ccomm_words_t words;
    ccomm_status_t status =
        ccoll_claim(team, plan, ccoll_block_state(plan, block->index), generation, &words);
    if (CCOLL_UNLIKELY(status != CCOMM_OK)) {
        ccoll_fill_with_nan(plan, block->index, team.rank, team.size, status);
        return status;
    }
    block->state = (uint32_t)words.first & ~CCOLL_DEFERRED;
    block->number = words.second + 1;
    if (CCOLL_UNLIKELY(words.first & CCOLL_DEFERRED)) {
        if (team.rank < plan->peers.size)
            status =
                ccoll_finish_deferred_waits(plan, block->index, block->state, team.rank, team.size);
        status = ccomm_team_agree(team, status);
        if (status != CCOMM_OK)
            return ccoll_end_call(block, status);
    }
    ccomm_words_t signature = ccoll_signature(plan, block->number);
    if (out)
        ccomm_store_words(out + ccoll_signature_word(block->index, block->state), signature.first,
                          signature.second);
    if (CCOLL_UNLIKELY(!is_usual))
        ccoll_post_signatures(plan, block->index, block->state, signature, rank, team.size);
    return CCOMM_OK;
}

/* Lets the call's last round leave out the ranks that it does not need, if there can be any. */
CCOMM_INLINE void ccoll_defer_needless_waits(ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    if (ccoll_needs(ccoll_signature(plan, 0), plan->peers.rank, CCOMM_NOWHERE))
        return;
    block->state |= CCOLL_DEFERRED;
    if (ccoll_rank_from_last(block->team) != 0)
        return;
    ccomm_words_t signature = ccoll_block_call(block).signature;
    ccomm_store_words(ccoll_block_state(plan, block->index) + CCOLL_STATE_DEFERRED, signature.first,
                      signature.second);
}

/* Where the next meeting's data goes, from a link's `out`. */
CCOMM_INLINE uint64_t ccoll_send_offset(const ccoll_block_t *block, uint32_t scope_id)
{
    return (uint64_t)(2 * block->index + (block->state >> scope_id & 1)) *
           block->plan->scopes[scope_id].slot_bytes;
}

/* Where the latest meeting's data lies, from a link's `in`. */
CCOMM_INLINE uint64_t ccoll_receive_offset(const ccoll_block_t *block, uint32_t scope_id)
{
    return (uint64_t)(2 * block->index + (~block->state >> scope_id & 1)) *
           block->plan->scopes[scope_id].slot_bytes;
}

CCOMM_INLINE char *ccoll_send_slot(const ccoll_block_t *block, uint32_t scope_id, uint32_t member)
{
    return block->plan->scopes[scope_id].peer_slots[member].out +
           ccoll_send_offset(block, scope_id);
}

CCOMM_INLINE char *ccoll_receive_slot(const ccoll_block_t *block, uint32_t scope_id,
                                      uint32_t member)
{
    return block->plan->scopes[scope_id].peer_slots[member].in +
           ccoll_receive_offset(block, scope_id);
}

CCOMM_INLINE uint32_t *ccoll_put_bytes(const ccoll_block_t *block, uint32_t member)
{
    return block->plan->put_bytes + (uint64_t)block->index * block->plan->peers.size + member;
}

/* Every rank's output, once a zero-copy call has found them. */
CCOMM_INLINE char **ccoll_outputs(const ccoll_block_t *block)
{
    return block->plan->outputs + (uint64_t)block->index * block->plan->peers.size;
}

/* The whole team says how much of an outbox it fills, which a far member must be sent. */
CCOMM_INLINE void ccoll_set_put_bytes(const ccoll_block_t *block, uint32_t scope_id,
                                      uint32_t member, uint64_t bytes)
{
    if (block->plan->scopes[scope_id].has_ports && block->team.rank == 0)
        *ccoll_put_bytes(block, member) = (uint32_t)bytes;
}

CCOMM_INLINE ccomm_status_t ccoll_signal_member(const ccoll_block_t *block, uint32_t scope_id,
                                                uint32_t member)
{
    const ccoll_scope_t *scope = &block->plan->scopes[scope_id];
    ccoll_peer_slots_t peer_slots = scope->peer_slots[member];
    ccomm_channel_t channel = ccoll_channel(block, peer_slots.rank);
    if (!scope->has_ports)
        return ccomm_mem_signal(ccomm_team_thread(), channel);

    uint32_t bytes = *ccoll_put_bytes(block, member);
    *ccoll_put_bytes(block, member) = 0;
    if (!peer_slots.uses_port || bytes == 0)
        return ccomm_signal(ccomm_team_thread(), channel);
    ccomm_peers_t peers = block->plan->peers;
    uint64_t slot = ccoll_send_offset(block, scope_id);
    return ccomm_put_signal(ccomm_team_thread(), channel,
                            ccomm_peer_ref(peers, peer_slots.rank, peer_slots.put_offset + slot),
                            ccomm_own_ref(peers, peer_slots.out + slot), bytes);
}

/* One thread's share of a meeting: every `stride`-th member from `first` on. */
CCOLL_OUTLINE ccomm_status_t ccoll_signal_and_wait(const ccomm_plan_t *plan, uint32_t index,
                                                   uint32_t state, uint64_t number,
                                                   uint32_t scope_id, uint32_t first,
                                                   uint32_t stride)
{
    const ccoll_block_t block = {ccomm_team_thread(), plan, index, state, number};
    const ccoll_scope_t *scope = &plan->scopes[scope_id];
    ccomm_status_t status = CCOMM_OK;
    if (scope->has_ports && first == 0)
        *ccoll_put_bytes(&block, scope->self) = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < scope->size; i += stride) {
        ccomm_status_t sent =
            i == scope->self ? CCOMM_OK : ccoll_signal_member(&block, scope_id, i);
        status = status == CCOMM_OK ? sent : status;
    }
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < scope->size && status == CCOMM_OK; i += stride)
        if (i != scope->self && ccoll_waits_for(&block, scope->peer_slots[i].rank))
            status = ccoll_wait(&block, scope->peer_slots[i].rank);
    return status;
}

/* Ends a round: the members' outboxes to this rank become its inboxes, from calls like its own. */
CCOMM_INLINE ccomm_status_t ccoll_barrier(ccoll_block_t *block, uint32_t scope_id)
{
    ccomm_team_t team = block->team;
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    if (team.rank < block->plan->scopes[scope_id].size)
        status = ccoll_signal_and_wait(block->plan, block->index, block->state, block->number,
                                       scope_id, team.rank, team.size);
    if (status == CCOMM_OK)
        status = ccoll_verify_signatures(block, scope_id);
    block->state ^= 1u << scope_id;
    return ccomm_team_agree(team, status);
}

/* This rank's part is complete by now, and a peer may finish and exit before it confirms. */
CCOMM_INLINE ccomm_status_t ccoll_after_last_flush(ccomm_status_t status)
{
    return status == CCOMM_ERR_PEER_LOST ? CCOMM_OK : status;
}

/* So that a rank may exit as soon as its own call has ended. Gives one member's status. */
CCOMM_INLINE ccomm_status_t ccoll_flush(ccoll_block_t block)
{
    if (!block.plan->scopes[CCOLL_ALL].has_ports)
        return CCOMM_OK;
    bool by_nodes = block.plan->algorithm == CCOMM_ALGORITHM_HIERARCHICAL;
    const ccoll_scope_t *scope = &block.plan->scopes[by_nodes ? CCOLL_RAIL : CCOLL_ALL];
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = block.team.rank; i < scope->size; i += block.team.size)
        if (scope->peer_slots[i].uses_port && status == CCOMM_OK)
            status = ccoll_after_last_flush(ccomm_flush(
                ccomm_team_thread(), ccoll_waiting_channel(&block, scope->peer_slots[i].rank)));
    return status;
}

#endif
