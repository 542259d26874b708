/*
 * Detecting ranks that make different calls, and the slow path of every wait.
 *
 * A call's signature is two words with its number, description and size. As a block starts, it
 * posts the signature to its partners, which are the ranks that it exchanges data with. It compares
 * their signatures with its own before it reports success, and before it writes to a peer's output
 * or forwards data. The signatures travel beside the data, and the team's last threads handle them,
 * so they add no hop.
 *
 * A rank posts call n + 1 only once it has compared call n, so it is enough to alternate between
 * two places in the mailbox.
 *
 * If the calls differ, the expected data may never come. So a wait that has stalled also compares
 * signatures, and reads the control words in which peers report failures and skipped calls.
 */
#ifndef CCOMM_COLLECTIVES_SIGNATURE_H
#define CCOMM_COLLECTIVES_SIGNATURE_H

#include <ccomm/collectives/failure.h>

/* The two words may arrive separately, so each one holds low bits of the call's number. */
#define CCOLL_SIZE_SHIFT 16

CCOMM_INLINE ccomm_words_t ccoll_signature(const ccomm_plan_t *plan, uint64_t number)
{
    ccomm_words_t signature = {number << 32 | plan->description,
                               plan->bytes << CCOLL_SIZE_SHIFT | (uint16_t)number};
    return signature;
}

#define CCOLL_COMPARED_BITS (~(CCOLL_SIGNATURE_OFFERS | CCOLL_OFFER_PARITY))

CCOMM_INLINE bool ccoll_is_alike(ccomm_words_t one, ccomm_words_t other)
{
    return (((one.first ^ other.first) & CCOLL_COMPARED_BITS) | (one.second ^ other.second)) == 0;
}

/*
 * The algorithm by which a call goes through scratch. Ranks must agree on that, whereas each
 * decides alone whether it offers its buffers for zero-copy.
 */
CCOMM_INLINE ccomm_algorithm_t ccoll_staged_algorithm(uint64_t description)
{
    return (ccomm_algorithm_t)((uint32_t)description >> CCOMM_CALL_ALGORITHM_SHIFT & 7);
}

CCOMM_INLINE uint32_t ccoll_collective_of(ccomm_words_t signature)
{
    return (uint32_t)signature.first >> CCOMM_CALL_COLLECTIVE_SHIFT & 15;
}

/* Whether the call can end on rank `self` only once `rank` has made it too. */
CCOMM_INLINE bool ccoll_needs(ccomm_words_t signature, uint32_t self, uint32_t rank)
{
    uint32_t collective = ccoll_collective_of(signature);
    uint32_t root = (uint16_t)signature.first;
    ccomm_algorithm_t algorithm = ccoll_staged_algorithm(signature.first);
    if ((algorithm != CCOMM_ALGORITHM_DIRECT && algorithm != CCOMM_ALGORITHM_PACKETS) ||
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

/* The rank of partner `index`. This rank counts as one of its own partners. */
CCOMM_INLINE uint32_t ccoll_partner(const ccomm_plan_t *plan, bool by_nodes, uint32_t index)
{
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    if (!by_nodes)
        return index;
    return index < node->size ? node->peer_slots[index].rank
                              : plan->scopes[CCOLL_RAIL].peer_slots[index - node->size].rank;
}

/* The word at which a block with these flags has its signature, counted from block 0's mailbox. */
CCOMM_INLINE uint32_t ccoll_signature_word(uint32_t block, uint32_t flags)
{
    return block * CCOMM_MAILBOX_PITCH + (flags & CCOLL_ODD_CALL ? CCOLL_SIGNATURE_WORDS : 0);
}

CCOMM_INLINE uint64_t *ccoll_block_state(const ccomm_plan_t *plan, uint32_t block)
{
    return plan->states + block * CCOLL_STATE_WORDS;
}

/* What the slow path of a wait needs to know about one block's call. */
typedef struct ccoll_call {
    ccomm_words_t signature;
    uint64_t number;
    uint32_t block;
    uint32_t word; /* Where in their mailboxes the peers post their signatures. */
} ccoll_call_t;

/* The call that a block is in. `flags` is the low half of its state's word 0, as it was claimed. */
CCOMM_INLINE ccoll_call_t ccoll_current_call(const ccomm_plan_t *plan, uint32_t block,
                                             uint32_t flags)
{
    uint64_t number = ccomm_load_words(ccoll_block_state(plan, block)).second + 1;
    ccoll_call_t call = {ccoll_signature(plan, number), number, block,
                         ccoll_signature_word(block, flags)};
    return call;
}

/*
 * The call that set CCOLL_DEFERRED. Skipped calls may have followed it, so its number is recovered
 * from the saved signature.
 */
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
    ccomm_status_t status = ccomm_refuse_call(ccomm_peer_channel(plan->peers, rank, block),
                                              (uint32_t)own.first, own.second >> CCOLL_SIZE_SHIFT,
                                              (uint32_t)(theirs.first & CCOLL_COMPARED_BITS),
                                              theirs.second >> CCOLL_SIZE_SHIFT);
    return ccoll_stop_waits(plan, status);
}

/*
 * Gives CCOMM_OK if the rank's signature matches, CCOMM_PENDING if its signature for this call has
 * not arrived, and otherwise fails with CCOMM_ERR_MISMATCH.
 */
CCOMM_INLINE ccomm_status_t ccoll_compare_signature(const ccomm_plan_t *plan,
                                                    const ccoll_call_t *call, uint32_t rank)
{
    ccomm_words_t own = call->signature;
    ccomm_words_t theirs = ccomm_load_words(plan->mailboxes[rank].in + call->word);
    if (ccoll_is_alike(theirs, own))
        return CCOMM_OK;
    if (((theirs.first ^ own.first) & CCOLL_COMPARED_BITS) >> 32 != 0 ||
        (uint16_t)(theirs.second ^ own.second) != 0)
        return CCOMM_PENDING;
    return ccoll_refuse_signature(plan, call->block, rank, own, theirs);
}

/* The state of a wait for one rank that has stalled. It starts as zeros. */
typedef struct ccoll_stall {
    uint64_t since;
    /* Selects the other partner that the next check looks at. */
    uint32_t turn;
    ccomm_status_t stop;    /* The latest result of ccomm_check_stall(). */
    ccomm_status_t failure; /* The failure that the rank has reported, if any. */
} ccoll_stall_t;

/*
 * Looks for a reason to stop waiting for a rank. The caller must poll once more before it fails,
 * because the rank may have sent its data just before it failed or left.
 */
CCOMM_INLINE bool ccoll_should_stop(const ccomm_plan_t *plan, ccomm_channel_t channel,
                                    uint32_t rank, ccoll_stall_t *stall)
{
    stall->stop = ccomm_check_stall(channel, &stall->since);
    stall->failure = (ccomm_status_t)ccoll_read_control(plan, rank, CCOLL_CONTROL_FAILURE);
    return stall->stop != CCOMM_OK || stall->failure != CCOMM_OK;
}

/*
 * Fails a wait for the reason in `stall`. If the peer failed and then left, the error reports its
 * failure, which explains more than its departure.
 */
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
    /* If the cause is that some rank made a different call, this rank's error should show that. */
    CCOLL_NO_UNROLL
    for (uint32_t other = 0; other < plan->peers.size; other++)
        if (other != plan->peers.rank &&
            ccoll_compare_signature(plan, call, other) == CCOMM_ERR_MISMATCH)
            return CCOMM_ERR_MISMATCH;
    return ccoll_fail_wait(plan, ccomm_peer_channel(plan->peers, rank, call->block), stall,
                           (ccomm_call_t)(ccoll_collective_of(call->signature) + 1),
                           call->signature.second >> CCOLL_SIZE_SHIFT);
}

/*
 * ccoll_compare_signature(), which also fails if the rank has skipped the call. Only block 0 can
 * tell, because only its numbers count every call.
 */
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
 * Is called after a run of unsuccessful polls for something from `rank`, and gives CCOMM_OK if the
 * wait should go on. As long as that rank has not even made the call, each check also looks at one
 * of the other partners, so that one late rank does not hide the loss of another.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_check_stall(const ccomm_plan_t *plan, const ccoll_call_t *call,
                                               uint32_t rank, ccoll_stall_t *stall)
{
    uint32_t self = plan->peers.rank;
    /*
     * A peer has reported a mismatch. Only block 0 takes part in every call, so only it is sure to
     * see how the calls differ. The other blocks leave the report to it while it is running.
     */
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

    bool by_nodes = ccoll_staged_algorithm(call->signature.first) == CCOMM_ALGORITHM_HIERARCHICAL;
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

/* Gives CCOMM_PENDING if the rank's signature has not come after a short run of polls. */
CCOMM_INLINE ccomm_status_t ccoll_compare_briefly(const ccomm_plan_t *plan,
                                                  const ccoll_call_t *call, uint32_t rank)
{
    ccomm_status_t status = CCOMM_PENDING;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; polls < CCOLL_POLLS_PER_CHECK && status == CCOMM_PENDING; polls++)
        status = ccoll_compare_signature(plan, call, rank);
    return status;
}

/* Waits for a signature that had not arrived at the first comparison. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_signature(const ccomm_plan_t *plan, ccoll_call_t call,
                                                   uint32_t rank)
{
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK) {
        status = ccoll_compare_briefly(plan, &call, rank);
        if (status != CCOMM_PENDING)
            return status;
        status = ccoll_check_stall(plan, &call, rank, &stall);
    }
    return status;
}

/* Waits for a signal that ccomm_wait_briefly() did not find. */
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
