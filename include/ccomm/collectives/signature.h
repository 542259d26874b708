/*
 * Catching ranks that disagree. As it starts, each lane posts the call's signature to the ranks
 * that it exchanges data with: two words with the call's number, description and size. It compares
 * theirs before it reports success, and before it writes to a peer's output or passes data on. The
 * signatures travel beside the data, and the team's last members handle them, so they add no hop.
 *
 * A rank posts call n + 1 only once it has compared call n, so two places in turn are enough.
 *
 * Data from an unlike call may never come. So a stalled wait looks at signatures too, and at what
 * the peers have said of their own failures and skipped calls.
 */
#ifndef CCOMM_COLLECTIVES_SIGNATURE_H
#define CCOMM_COLLECTIVES_SIGNATURE_H

#include <ccomm/collectives/failure.h>

/* The two words may land apart, so each has low bits of the call's number. */
#define CCOLL_SIZE_SHIFT 16

CCOMM_INLINE ccomm_words_t ccoll_signature(const ccomm_plan_t *plan, uint64_t number)
{
    ccomm_words_t signature = {number << 32 | plan->description,
                               plan->bytes << CCOLL_SIZE_SHIFT | (uint16_t)number};
    return signature;
}

CCOMM_INLINE uint32_t ccoll_collective_of(ccomm_words_t signature)
{
    return (uint32_t)signature.first >> CCOMM_CALL_COLLECTIVE_SHIFT & 15;
}

/* Whether a call can end on `self` only once `rank` has made it too. */
CCOMM_INLINE bool ccoll_needs(ccomm_words_t signature, uint32_t self, uint32_t rank)
{
    uint32_t collective = ccoll_collective_of(signature);
    uint32_t root = (uint16_t)signature.first;
    if (((uint32_t)signature.first >> CCOMM_CALL_ALGORITHM_SHIFT & 7) != CCOMM_ALGORITHM_DIRECT ||
        collective == CCOMM_BARRIER || collective == CCOMM_ALL_TO_ALL_V)
        return true;
    if (signature.second >> CCOLL_SIZE_SHIFT == 0)
        return false;
    if (collective == CCOMM_BROADCAST || collective == CCOMM_SCATTER)
        return rank == root;
    return self == root || (collective != CCOMM_REDUCE && collective != CCOMM_GATHER);
}

/* The hierarchical algorithm exchanges data only within the node and along the rail. */
CCOMM_INLINE uint32_t ccoll_count_partners(const ccomm_plan_t *plan, bool by_nodes)
{
    return by_nodes ? plan->scopes[CCOLL_NODE].size + plan->scopes[CCOLL_RAIL].size
                    : plan->peers.size;
}

/* This rank is among them. */
CCOMM_INLINE uint32_t ccoll_partner(const ccomm_plan_t *plan, bool by_nodes, uint32_t index)
{
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    if (!by_nodes)
        return index;
    return index < node->size ? node->peer_slots[index].rank
                              : plan->scopes[CCOLL_RAIL].peer_slots[index - node->size].rank;
}

/* Where a lane with these flags has its signature, from the start of the first lane's mailbox. */
CCOMM_INLINE uint32_t ccoll_signature_word(uint32_t block, uint32_t flags)
{
    return block * CCOMM_MAILBOX_PITCH + (flags & CCOLL_ODD_CALL ? CCOLL_SIGNATURE_WORDS : 0);
}

CCOMM_INLINE uint64_t *ccoll_block_state(const ccomm_plan_t *plan, uint32_t block)
{
    return plan->states + block * CCOLL_STATE_WORDS;
}

/* A call in one lane, as its waits see it. */
typedef struct ccoll_call {
    ccomm_words_t signature;
    uint64_t number;
    uint32_t block;
    uint32_t word; /* Where the peers post theirs. */
} ccoll_call_t;

/* The call that a lane is in. `flags` is the low half of its state, as it was claimed. */
CCOMM_INLINE ccoll_call_t ccoll_current_call(const ccomm_plan_t *plan, uint32_t block,
                                             uint32_t flags)
{
    uint64_t number = ccomm_load_words(ccoll_block_state(plan, block)).second + 1;
    ccoll_call_t call = {ccoll_signature(plan, number), number, block,
                         ccoll_signature_word(block, flags)};
    return call;
}

/* The call that left CCOLL_DEFERRED among a lane's flags. Skipped calls may have followed it. */
CCOMM_INLINE ccoll_call_t ccoll_deferred_call(const ccomm_plan_t *plan, uint32_t block,
                                              uint32_t flags)
{
    ccoll_call_t call = ccoll_current_call(plan, block, flags ^ CCOLL_ODD_CALL);
    call.signature = ccomm_load_words(ccoll_block_state(plan, block) + CCOLL_STATE_DEFERRED);
    call.number -= (uint32_t)(call.number - (call.signature.first >> 32));
    return call;
}

CCOLL_OUTLINE ccomm_status_t ccoll_refuse_signature(const ccomm_plan_t *plan, uint32_t block,
                                                    uint32_t rank, ccomm_words_t own,
                                                    ccomm_words_t theirs)
{
    ccomm_status_t status = ccomm_refuse_call(
        ccomm_peer_channel(plan->peers, rank, block), (uint32_t)own.first,
        own.second >> CCOLL_SIZE_SHIFT, (uint32_t)theirs.first, theirs.second >> CCOLL_SIZE_SHIFT);
    return ccoll_stop_waits(plan, status);
}

/* Gives CCOMM_PENDING if the rank's signature for this call has not come. */
CCOMM_INLINE ccomm_status_t ccoll_compare_signature(const ccomm_plan_t *plan,
                                                    const ccoll_call_t *call, uint32_t rank)
{
    ccomm_words_t own = call->signature;
    ccomm_words_t theirs = ccomm_load_words(plan->mailboxes[rank].in + call->word);
    if ((theirs.first == own.first) & (theirs.second == own.second))
        return CCOMM_OK;
    if ((theirs.first ^ own.first) >> 32 != 0 || (uint16_t)(theirs.second ^ own.second) != 0)
        return CCOMM_PENDING;
    return ccoll_refuse_signature(plan, call->block, rank, own, theirs);
}

/* A wait for one rank that has not ended at once. It starts as zeros. */
typedef struct ccoll_stall {
    uint64_t since;
    uint32_t turn;
    ccomm_status_t stop;    /* What ccomm_check_stall() has said. */
    ccomm_status_t failure; /* What the rank has said. */
} ccoll_stall_t;

/* Looks for reasons to stop waiting for a rank, which count only if one more poll finds nothing. */
CCOMM_INLINE bool ccoll_should_stop(const ccomm_plan_t *plan, ccomm_channel_t channel,
                                    uint32_t rank, ccoll_stall_t *stall)
{
    stall->stop = ccomm_check_stall(channel, &stall->since);
    stall->failure = (ccomm_status_t)ccoll_read_control(plan, rank, CCOLL_CONTROL_FAILURE);
    return stall->stop != CCOMM_OK || stall->failure != CCOMM_OK;
}

/* A rank that failed and has then left is explained better by its failure. */
CCOMM_INLINE ccomm_status_t ccoll_fail_wait(const ccomm_plan_t *plan, ccomm_channel_t channel,
                                            const ccoll_stall_t *stall, ccomm_call_t call,
                                            uint64_t bytes)
{
    ccomm_status_t status = stall->failure != CCOMM_OK && stall->stop != CCOMM_ERR_ABORTED
                                ? ccomm_refuse_failed_peer(channel, stall->failure)
                                : ccomm_fail_wait(channel, stall->stop, call, bytes);
    return ccoll_stop_waits(plan, status);
}

CCOMM_STATIC_ASSERT((int)CCOMM_CALL_BARRIER == CCOMM_BARRIER + 1);
CCOMM_STATIC_ASSERT((int)CCOMM_CALL_ALL_TO_ALL_V == CCOMM_ALL_TO_ALL_V + 1);

CCOLL_OUTLINE ccomm_status_t ccoll_fail_call(const ccomm_plan_t *plan, const ccoll_call_t *call,
                                             uint32_t rank, const ccoll_stall_t *stall)
{
    /* If a disagreement is behind it all, this rank's error should show that. */
    CCOLL_NO_UNROLL
    for (uint32_t other = 0; other < plan->peers.size; other++)
        if (other != plan->peers.rank &&
            ccoll_compare_signature(plan, call, other) == CCOMM_ERR_MISMATCH)
            return CCOMM_ERR_MISMATCH;
    return ccoll_fail_wait(plan, ccomm_peer_channel(plan->peers, rank, call->block), stall,
                           (ccomm_call_t)(ccoll_collective_of(call->signature) + 1),
                           call->signature.second >> CCOLL_SIZE_SHIFT);
}

/* ccoll_compare_signature(), which also fails if the rank has skipped the call. Lane 0 counts every
 * call. */
CCOLL_OUTLINE ccomm_status_t ccoll_check_rank(const ccomm_plan_t *plan, const ccoll_call_t *call,
                                              uint32_t rank)
{
    bool is_past =
        call->block == 0 && ccoll_read_control(plan, rank, CCOLL_CONTROL_NEXT_CALL) > call->number;
    ccomm_status_t status = ccoll_compare_signature(plan, call, rank);
    if (status != CCOMM_PENDING || !is_past)
        return status;
    return ccoll_stop_waits(plan, ccomm_refuse_skipped(ccomm_peer_channel(plan->peers, rank, 0)));
}

/*
 * Follows a run of fruitless polls for something from `rank`, and gives CCOMM_OK if the wait goes
 * on. While that rank has not even made the call, the other partners are looked at in turn, so
 * that one late rank does not hide the loss of another.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_check_stall(const ccomm_plan_t *plan, const ccoll_call_t *call,
                                               uint32_t rank, ccoll_stall_t *stall)
{
    uint32_t self = plan->peers.rank;
    /* Only the first lane takes part in every call, so only it is sure to see how they differ. */
    bool leaves_it_to_first_block = stall->stop == CCOMM_OK &&
                                    stall->failure == CCOMM_ERR_MISMATCH && call->block != 0 &&
                                    ccomm_load_words(plan->states).first & CCOLL_BUSY;
    if (stall->stop != CCOMM_OK || (stall->failure != CCOMM_OK && !leaves_it_to_first_block))
        return ccoll_fail_call(plan, call, rank, stall);
    ccomm_status_t status = ccoll_own_failure(plan);
    if (status != CCOMM_OK)
        return status;
    bool ends =
        ccoll_should_stop(plan, ccomm_peer_channel(plan->peers, rank, call->block), rank, stall);
    status = ccoll_check_rank(plan, call, rank);
    if (status != CCOMM_PENDING || ends)
        return status == CCOMM_PENDING ? CCOMM_OK : status;

    bool by_nodes = ((uint32_t)call->signature.first >> CCOMM_CALL_ALGORITHM_SHIFT & 7) ==
                    CCOMM_ALGORITHM_HIERARCHICAL;
    uint32_t other =
        ccoll_partner(plan, by_nodes, stall->turn++ % ccoll_count_partners(plan, by_nodes));
    if (other == self || other == rank || !ccoll_needs(call->signature, self, other))
        return CCOMM_OK;
    status = ccoll_check_rank(plan, call, other);
    if (status != CCOMM_PENDING)
        return status;
    ccoll_stall_t others = {stall->since, 0, CCOMM_OK, CCOMM_OK};
    ends = ccoll_should_stop(plan, ccomm_peer_channel(plan->peers, other, call->block), other,
                             &others);
    return ends && ccoll_compare_signature(plan, call, other) == CCOMM_PENDING
               ? ccoll_fail_call(plan, call, other, &others)
               : CCOMM_OK;
}

/* Goes on waiting for a signature that a first look did not find. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_signature(const ccomm_plan_t *plan, ccoll_call_t call,
                                                   uint32_t rank)
{
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK) {
        CCOLL_NO_UNROLL
        for (uint32_t polls = 0; polls < CCOLL_POLLS_PER_CHECK; polls++) {
            status = ccoll_compare_signature(plan, &call, rank);
            if (status != CCOMM_PENDING)
                return status;
        }
        status = ccoll_check_stall(plan, &call, rank, &stall);
    }
    return status;
}

/* Goes on waiting for a signal that ccomm_wait_briefly() did not find. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_signal(const ccomm_plan_t *plan, ccoll_call_t call,
                                                uint32_t rank)
{
    ccomm_channel_t channel = ccomm_peer_channel(plan->peers, rank, call.block);
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    CCOLL_NO_UNROLL
    for (;;) {
        ccomm_status_t status = ccomm_wait_briefly(channel);
        if (status != CCOMM_PENDING)
            return status;
        status = ccoll_check_stall(plan, &call, rank, &stall);
        if (status != CCOMM_OK)
            return status;
    }
}

#endif
