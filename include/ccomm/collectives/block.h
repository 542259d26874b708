/*
 * One block's part in a call: how it begins and ends, and the barrier between its rounds.
 *
 * A block plays the role of one of NCCL's channels. It has its own range of the data, its own
 * channel to each rank and its own slots in scratch. It talks only to the block with the same index
 * on each other rank, so the blocks of one rank never wait for each other.
 *
 * The slot protocol, which resembles NCCL's Simple, works in rounds. In a round the block writes to
 * the send slots of a scope's members, passes ccoll_barrier() with them, and reads its receive
 * slots. Rounds alternate between two slots. A member has finished reading round n before it enters
 * the barrier of round n + 1, so round n + 2 can overwrite that slot with no credit and no flush.
 *
 * A call need not wait for the ranks that it needs no data from. A broadcast's root, for example,
 * waits for nobody. The call's last round polls for those ranks only briefly. If one is late, it
 * defers that wait to the start of the block's next call, before any slot is reused.
 *
 * In these headers "member" means a rank of a scope, and "thread" one of the block's threads.
 */
#ifndef CCOMM_COLLECTIVES_BLOCK_H
#define CCOMM_COLLECTIVES_BLOCK_H

#include <ccomm/collectives/arithmetic.h>
#include <ccomm/collectives/signature.h>

typedef struct ccoll_block {
    ccomm_team_t team;
    const ccomm_plan_t *plan;
    uint32_t index;
    /* The low half of word 0 of the block's state, which is written back when the call ends. */
    uint32_t state;
    uint64_t number; /* The call's sequence number, among the calls that used this block. */
} ccoll_block_t;

/* The part of a range that lies below `end`. */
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

/* This and the next also take CCOMM_NOWHERE, to ask about any rank that is not the root. */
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

CCOMM_INLINE bool ccoll_is_rooted(const ccomm_plan_t *plan)
{
    return !ccoll_has_input(plan, CCOMM_NOWHERE) || !ccoll_has_output(plan, CCOMM_NOWHERE);
}

CCOMM_INLINE ccoll_call_t ccoll_block_call(const ccoll_block_t *block)
{
    ccoll_call_t call = {ccoll_signature(block->plan, block->number), block->number, block->index,
                         ccoll_signature_word(block->index, block->state)};
    return call;
}

/* The channel to a rank, labelled so that an error in a wait on it names the caller's call. */
CCOMM_INLINE ccomm_channel_t ccoll_waiting_channel(const ccoll_block_t *block, uint32_t rank)
{
    ccomm_channel_t channel = ccoll_channel(block, rank);
    ccomm_name_call(channel, (ccomm_call_t)(block->plan->collective + 1), block->plan->bytes);
    return channel;
}

/* Waits for a rank's next signal. One thread calls it. */
CCOMM_INLINE ccomm_status_t ccoll_wait(const ccoll_block_t *block, uint32_t rank)
{
    ccomm_status_t status = ccomm_wait_briefly(ccoll_waiting_channel(block, rank));
    return status == CCOMM_PENDING ? ccoll_await_signal(block->plan, ccoll_block_call(block), rank)
                                   : status;
}

CCOMM_INLINE ccoll_round_state_t *ccoll_round_state(const ccomm_plan_t *plan, uint32_t index,
                                                    uint32_t member)
{
    return plan->round_states + (uint64_t)index * plan->peers.size + member;
}

/* Whether this round must wait for a rank. If not, it polls only briefly. */
CCOMM_INLINE bool ccoll_waits_for(const ccoll_block_t *block, uint32_t rank)
{
    return !(block->state & CCOLL_DEFERRED) ||
           ccoll_needs(ccoll_signature(block->plan, 0), block->plan->peers.rank, rank);
}

/* Signatures are handled by the team's last threads, because its first threads have other work. */
CCOMM_INLINE uint32_t ccoll_rank_from_last(ccomm_team_t team)
{
    return team.size - 1 - team.rank;
}

/*
 * Compares the signatures of a scope's members with this call's, unless the call has done so
 * already. The status covers only the calling thread's share, so the team must agree on it. It is
 * CCOMM_PENDING if a comparison was deferred.
 */
CCOMM_INLINE ccomm_status_t ccoll_verify_signatures(ccoll_block_t *block, uint32_t scope_id)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *scope = &plan->scopes[scope_id];
    uint32_t size = block->state & CCOLL_VERIFIED << scope_id ? 0 : scope->size;
    block->state |= CCOLL_VERIFIED << scope_id;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = ccoll_rank_from_last(block->team); i < size && status <= CCOMM_PENDING;
         i += block->team.size) {
        if (i == scope->self)
            continue;
        uint32_t rank = scope_id == CCOLL_ALL ? i : scope->peer_slots[i].rank;
        ccoll_call_t call = ccoll_block_call(block);
        ccomm_status_t result = ccoll_compare_briefly(plan, &call, rank);
        if (result == CCOMM_PENDING && ccoll_waits_for(block, rank))
            result = ccoll_await_signature(plan, call, rank);
        status = result > status ? result : status;
    }
    return status;
}

/*
 * Starts to load the signature that this thread will compare, ahead of a wait for data. Nothing
 * uses the value until that wait has ended, so the latencies of the two loads overlap.
 */
CCOMM_INLINE void ccoll_preload_signature(const ccoll_block_t *block, ccomm_words_t *preload)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = ccoll_rank_from_last(block->team);
    if (rank < plan->peers.size && rank != plan->peers.rank)
        *preload = ccomm_load_words(plan->mailboxes[rank].in +
                                    ccoll_signature_word(block->index, block->state));
}

/*
 * ccoll_verify_signatures() for all ranks, which needs no further load if the preloaded signature
 * already matches.
 */
CCOMM_INLINE ccomm_status_t ccoll_verify_preloaded(ccoll_block_t *block, ccomm_words_t preload)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = ccoll_rank_from_last(block->team);
    if (rank >= plan->peers.size)
        return CCOMM_OK;
    bool is_alike =
        (rank == plan->peers.rank) | ccoll_is_alike(preload, ccoll_signature(plan, block->number));
    return CCOLL_UNLIKELY(!is_alike || plan->peers.size > block->team.size)
               ? ccoll_verify_signatures(block, CCOLL_ALL)
               : CCOMM_OK;
}

/*
 * Does the waits that the block's previous call deferred, for every `stride`-th rank from `first`
 * on.
 */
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
        ccoll_round_state_t *round = ccoll_round_state(plan, index, rank);
        if (status == CCOMM_OK && round->owes_signal)
            status = ccoll_await_signal(plan, call, rank);
        round->owes_signal = false;
    }
    return status;
}

/* Posts a signature to every `stride`-th partner from `first` on. */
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
            /*
             * The word with 31 bits of the call's number goes last. The other has only 16, so a
             * very old value of it could pass for this call's.
             */
            ccoll_put_mailbox(plan, rank, index, word + 1, signature.second);
            ccoll_put_mailbox(plan, rank, index, word, signature.first);
        }
    }
}

/* After an abort, a destroy or an overlap, a failed call's buffers may no longer belong to it. */
CCOMM_INLINE bool ccoll_still_owns_buffers(const ccomm_plan_t *plan, ccomm_status_t status)
{
    return status != CCOMM_ERR_INVALID &&
           !ccomm_is_aborted(ccoll_control_channel(plan, plan->peers.rank));
}

/*
 * Fills this thread's share of a failed reduction's output with bytes of all ones, which are a NaN
 * in every floating type.
 */
CCOLL_OUTLINE void ccoll_fill_with_nan(const ccomm_plan_t *plan, uint32_t index, uint32_t first,
                                       uint32_t stride, ccomm_status_t status)
{
    if (!ccoll_reduces(plan) || !ccoll_is_float(plan->type) ||
        !ccoll_has_output(plan, plan->peers.rank) || !ccoll_still_owns_buffers(plan, status))
        return;
    ccomm_range_t range = ccoll_clip(index * plan->block_bytes, plan->block_bytes, plan->bytes);
    CCOLL_NO_UNROLL
    for (uint64_t at = first * CCOLL_WORD_BYTES; at < range.bytes; at += stride * CCOLL_WORD_BYTES)
        ccoll_store(plan->receive + range.offset + at, range.bytes - at, ~(uint64_t)0);
}

CCOMM_INLINE uint32_t ccoll_offer_flag(const ccoll_block_t *block)
{
    return block->state & CCOLL_ODD_CALL ? 2 * CCOLL_ODD_OFFER : CCOLL_ODD_OFFER;
}

CCOMM_INLINE uint64_t ccoll_offer_parity(const ccoll_block_t *block)
{
    return block->state & ccoll_offer_flag(block) ? CCOLL_OFFER_PARITY : 0;
}

/* Counts an offer, and gives the signature that announces it. */
CCOMM_INLINE ccomm_words_t ccoll_announce_offer(ccoll_block_t *block, ccomm_words_t signature)
{
    block->state ^= ccoll_offer_flag(block);
    signature.first = (signature.first & CCOLL_COMPARED_BITS) | CCOLL_SIGNATURE_OFFERS |
                      ccoll_offer_parity(block);
    return signature;
}

/* The flags that a call leaves in its block's state. */
CCOMM_INLINE uint32_t ccoll_flags_after(const ccoll_block_t *block)
{
    const uint32_t verified = ((1u << CCOLL_SCOPES) - 1) * CCOLL_VERIFIED;
    return (block->state & ~verified) ^ CCOLL_ODD_CALL;
}

/* Ends a call that ccoll_begin_call() has started, and gives the whole team the same status. */
CCOMM_INLINE ccomm_status_t ccoll_end_call(const ccoll_block_t *block, ccomm_status_t status)
{
    status = ccoll_release(block->team, block->plan, ccoll_block_state(block->plan, block->index),
                           ccoll_flags_after(block), block->number, status);
    if (CCOLL_UNLIKELY(status != CCOMM_OK))
        ccoll_fill_with_nan(block->plan, block->index, block->team.rank, block->team.size, status);
    return status;
}

/*
 * Starts a call: claims the block's state, does the waits that the previous call deferred, and
 * posts the signature, which announces an offer if `offers` is set. If this fails, the call is
 * over, and the caller must not call ccoll_end_call().
 */
CCOMM_INLINE ccomm_status_t ccoll_begin_call(ccoll_block_t *block, uint64_t generation, bool offers)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_team_t team = block->team;
    /*
     * Usually each thread posts at most one signature. It loads the address for that here, so that
     * the load overlaps the claim.
     */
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
    if (offers)
        signature = ccoll_announce_offer(block, signature);
    if (out)
        ccomm_store_words(out + ccoll_signature_word(block->index, block->state), signature.first,
                          signature.second);
    if (CCOLL_UNLIKELY(!is_usual))
        ccoll_post_signatures(plan, block->index, block->state, signature, rank, team.size);
    return CCOMM_OK;
}

/*
 * Makes the call's last barrier or comparison of signatures wait only for the ranks that this rank
 * needs data from. It saves the call's signature for ccoll_finish_deferred_waits().
 */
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

/* Gives the team its status after such a wait, and notes whether anything was deferred. */
CCOMM_INLINE ccomm_status_t ccoll_agree_on_waits(ccoll_block_t *block, ccomm_status_t status)
{
    status = ccomm_team_agree(block->team, status);
    if (status == CCOMM_OK)
        block->state &= ~CCOLL_DEFERRED;
    return status == CCOMM_PENDING ? CCOMM_OK : status;
}

/* The offset from a member's `out` of the slot to fill before the next barrier. */
CCOMM_INLINE uint64_t ccoll_send_offset(const ccoll_block_t *block, uint32_t scope_id)
{
    return (uint64_t)(2 * block->index + (block->state >> scope_id & 1)) *
           block->plan->scopes[scope_id].slot_bytes;
}

/* The offset from a member's `in` of the slot that the latest barrier has delivered. */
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

/* Every rank's buffers, once a zero-copy call has found them. */
CCOMM_INLINE ccoll_peer_buffers_t *ccoll_found_buffers(const ccoll_block_t *block)
{
    return block->plan->peer_buffers + (uint64_t)block->index * block->plan->peers.size;
}

/*
 * Records how much of a member's send slot this round has filled, which is what the barrier puts if
 * that member is behind a port. The whole team calls it.
 */
CCOMM_INLINE void ccoll_set_put_bytes(const ccoll_block_t *block, uint32_t scope_id,
                                      uint32_t member, uint64_t bytes)
{
    if (block->plan->scopes[scope_id].has_ports && block->team.rank == 0)
        ccoll_round_state(block->plan, block->index, member)->put_bytes = (uint32_t)bytes;
}

/* Signals a member that its slot is ready. Through a port, it first puts the slot's contents. */
CCOMM_INLINE ccomm_status_t ccoll_signal_member(const ccoll_block_t *block, uint32_t scope_id,
                                                uint32_t member)
{
    const ccoll_scope_t *scope = &block->plan->scopes[scope_id];
    ccoll_peer_slots_t peer_slots = scope->peer_slots[member];
    ccomm_channel_t channel = ccoll_channel(block, peer_slots.rank);
    if (!scope->has_ports)
        return ccomm_mem_signal(ccomm_team_thread(), channel);

    uint32_t bytes = ccoll_round_state(block->plan, block->index, member)->put_bytes;
    ccoll_round_state(block->plan, block->index, member)->put_bytes = 0;
    if (!peer_slots.uses_port || bytes == 0)
        return ccomm_signal(ccomm_team_thread(), channel);
    ccomm_peers_t peers = block->plan->peers;
    uint64_t slot = ccoll_send_offset(block, scope_id);
    return ccomm_put_signal(ccomm_team_thread(), channel,
                            ccomm_peer_ref(peers, peer_slots.rank, peer_slots.put_offset + slot),
                            ccomm_own_ref(peers, peer_slots.out + slot), bytes);
}

/* One thread's share of a barrier: every `stride`-th member from `first` on. It gives CCOMM_PENDING
 * if it has deferred a wait. */
CCOLL_OUTLINE ccomm_status_t ccoll_signal_and_wait(const ccomm_plan_t *plan, uint32_t index,
                                                   uint32_t state, uint64_t number,
                                                   uint32_t scope_id, uint32_t first,
                                                   uint32_t stride)
{
    const ccoll_block_t block = {ccomm_team_thread(), plan, index, state, number};
    const ccoll_scope_t *scope = &plan->scopes[scope_id];
    ccomm_status_t status = CCOMM_OK;
    if (scope->has_ports && first == 0)
        ccoll_round_state(plan, index, scope->self)->put_bytes = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < scope->size; i += stride) {
        ccomm_status_t sent =
            i == scope->self ? CCOMM_OK : ccoll_signal_member(&block, scope_id, i);
        status = status == CCOMM_OK ? sent : status;
    }
    CCOLL_NO_UNROLL
    for (uint32_t i = first; i < scope->size && status <= CCOMM_PENDING; i += stride) {
        uint32_t rank = scope->peer_slots[i].rank;
        if (i == scope->self)
            continue;
        if (ccoll_waits_for(&block, rank)) {
            ccomm_status_t result = ccoll_wait(&block, rank);
            status = result > status ? result : status;
            continue;
        }
        /* If the channel has failed, the deferred wait will say so. */
        bool is_late = ccomm_wait_briefly(ccoll_waiting_channel(&block, rank)) != CCOMM_OK;
        ccoll_round_state(plan, index, rank)->owes_signal = is_late;
        status = is_late ? CCOMM_PENDING : status;
    }
    return status;
}

/*
 * Ends a round. Afterwards the receive slots hold what the scope's members wrote to their send
 * slots for this rank, and their calls are known to match this rank's.
 */
CCOMM_INLINE ccomm_status_t ccoll_barrier(ccoll_block_t *block, uint32_t scope_id)
{
    ccomm_team_t team = block->team;
    ccomm_status_t status = CCOMM_OK;
    ccomm_team_sync(team);
    if (team.rank < block->plan->scopes[scope_id].size)
        status = ccoll_signal_and_wait(block->plan, block->index, block->state, block->number,
                                       scope_id, team.rank, team.size);
    ccomm_status_t verdict =
        status <= CCOMM_PENDING ? ccoll_verify_signatures(block, scope_id) : status;
    block->state ^= 1u << scope_id;
    return ccoll_agree_on_waits(block, verdict > status ? verdict : status);
}

/*
 * A lost peer is no error in a call's last flush. This rank's result is complete by then, and the
 * peer may finish and exit before it acknowledges the data.
 */
CCOMM_INLINE ccomm_status_t ccoll_after_last_flush(ccomm_status_t status)
{
    return status == CCOMM_ERR_PEER_LOST ? CCOMM_OK : status;
}

/*
 * Flushes the block's ports, so that the rank may exit as soon as its own call has ended. The
 * status covers only the calling thread's share.
 */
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
