/*
 * How ranks lend each other their registered buffers for the length of a zero-copy call.
 *
 * A rank whose buffers are registered posts an offer beside its signature, which says where they
 * lie. That is also the call's first barrier: the offer releases the input, and shows that the
 * stream has finished with the output. So no round is spent on addresses.
 *
 * Each rank decides alone whether it offers. One that does not has nothing to wait for, and starts
 * the staged algorithm at once. Those that offer all see the same signatures and offers, so they
 * all go zero-copy or all fall back.
 *
 * At the end each rank says that it is done with its peers' buffers, and waits to hear the same. A
 * rank that fails cannot wait for that, and its input may then change while a slow peer still reads
 * it. So it first withdraws its offer, and a peer that sees this never says that it is done.
 *
 * Both steps have a fast path, in which each of the team's last threads deals with one rank and
 * calls nothing. It leaves whatever is late or unusual to a slow path.
 */
#ifndef CCOMM_COLLECTIVES_OFFERS_H
#define CCOMM_COLLECTIVES_OFFERS_H

#include <ccomm/collectives/block.h>

/* Which of the buffers that a call would access remotely all ranks can reach. */
enum ccoll_reach {
    CCOLL_REACHES_INPUTS = 1,
    CCOLL_REACHES_OUTPUTS = 2,
    CCOLL_REACHES_ALL = 3,
};

CCOMM_INLINE bool ccoll_offers(const ccomm_plan_t *plan)
{
    return (plan->input_place.word | plan->output_place.word) != 0;
}

/* The line that `writer` has for this block, among the `offers` of any rank. */
CCOMM_INLINE uint64_t *ccoll_offer_line(const ccoll_block_t *block, uint64_t *offers,
                                        uint32_t writer)
{
    return offers + (block->index * block->plan->peers.size + writer) * CCOLL_OFFER_LINE_WORDS;
}

CCOMM_INLINE uint64_t *ccoll_offer_words(const ccoll_block_t *block, uint64_t *offers,
                                         uint32_t writer)
{
    return ccoll_offer_line(block, offers, writer) +
           (block->state & CCOLL_ODD_CALL ? CCOLL_OFFER_WORDS : 0);
}

CCOMM_INLINE uint64_t ccoll_read_withdrawal(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    return ccoll_load_relaxed(ccoll_offer_line(block, plan->offers, plan->peers.rank) +
                              CCOLL_OFFER_WITHDRAWN);
}

/* Fails if some rank has withdrawn its offer. */
CCOLL_OUTLINE ccomm_status_t ccoll_check_withdrawal(const ccoll_block_t *block)
{
    uint64_t withdrawal = ccoll_read_withdrawal(block);
    if (withdrawal == 0)
        return CCOMM_OK;
    ccoll_call_t call = ccoll_block_call(block);
    ccoll_stall_t stall = {0, 0, CCOMM_OK, (ccomm_status_t)(uint32_t)withdrawal};
    return ccoll_fail_call(block->plan, &call, (uint32_t)(withdrawal >> 32), &stall);
}

/* The whole team calls it with the call's failure, before anything can change the buffers. */
CCOLL_OUTLINE void ccoll_withdraw_offer(ccoll_block_t block, ccomm_status_t status)
{
    const ccomm_plan_t *plan = block.plan;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block.team.rank; rank < plan->peers.size; rank += block.team.size)
        if (rank != plan->peers.rank)
            ccoll_store_relaxed(ccoll_offer_line(&block, plan->mailboxes[rank].offers, rank) +
                                    CCOLL_OFFER_WITHDRAWN,
                                (uint64_t)plan->peers.rank << 32 | status);
    ccoll_fence();
    ccomm_team_sync(block.team);
}

typedef struct ccoll_offer {
    uint64_t input; /* These two are places. */
    uint64_t output;
    uint64_t usable;
} ccoll_offer_t;

/* What the thread that claims a block tells the rest of its team. */
typedef struct CCOLL_ALIASES ccoll_claimed {
    ccomm_words_t state;
    ccoll_offer_t offer;
} ccoll_claimed_t;

/* Room for that in scratch. */
CCOMM_INLINE ccoll_claimed_t *ccoll_claimed_in_scratch(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    return (ccoll_claimed_t *)(ccoll_offer_line(block, plan->offers, plan->peers.rank) +
                               CCOLL_OFFER_SHARED);
}

CCOMM_INLINE uint32_t ccoll_region_of(uint64_t place)
{
    return (uint8_t)(place >> CCOLL_PLACE_REGION_SHIFT);
}

/* The bit of a place's region in a mask of usable regions. Only a collective region has one. */
CCOMM_INLINE uint64_t ccoll_region_bit(uint64_t place)
{
    uint32_t region = ccoll_region_of(place);
    return (uint64_t)(region < CCOMM_COLL_MAX_REGIONS) << region % CCOMM_COLL_MAX_REGIONS;
}

/* A graph or a plan may outlive a region, so its place counts only while the table agrees. */
CCOMM_INLINE uint64_t ccoll_current_place(const ccomm_plan_t *plan, ccoll_place_t place,
                                          uint64_t usable)
{
    uint64_t serial =
        ccoll_load_relaxed(plan->regions + CCOLL_REGION_SERIALS + ccoll_region_of(place.word));
    uint64_t stale = (serial ^ place.serial) | (ccoll_region_bit(place.word) & ~usable);
    return stale == 0 ? place.word : 0;
}

/* These loads must follow the block's claim, which a deregistration looks for. One thread makes
 * them for all peers, because the host may change the table meanwhile. */
CCOMM_INLINE ccoll_offer_t ccoll_own_offer(const ccomm_plan_t *plan)
{
    uint64_t usable = ccoll_load_relaxed(plan->regions);
    ccoll_offer_t offer = {ccoll_current_place(plan, plan->input_place, usable),
                           ccoll_current_place(plan, plan->output_place, usable), usable};
    return offer;
}

/* A fence must have come before. A rank posts to itself too, where the slow path looks. */
CCOMM_INLINE void ccoll_post_offer(const ccoll_block_t *block, uint64_t *offers,
                                   ccoll_offer_t offer)
{
    uint64_t *words = ccoll_offer_words(block, offers, block->plan->peers.rank);
    uint64_t parity = ccoll_offer_parity(block);
    ccomm_store_words(words, parity | offer.input, parity | offer.output);
    ccoll_store_relaxed(words + 2, parity | (uint32_t)offer.usable);
    ccoll_publish(words + 3, parity | offer.usable >> 32);
}

/* Loads a rank's offer once, and says whether all its words have the parity of `signature`. */
CCOMM_INLINE bool ccoll_load_offer(const uint64_t *words, uint64_t signature, ccoll_offer_t *offer)
{
    ccomm_words_t places = ccomm_load_words(words);
    uint64_t low = ccoll_load_relaxed(words + 2);
    uint64_t high = ccoll_load_acquire(words + 3);
    offer->input = places.first;
    offer->output = places.second;
    offer->usable = (uint32_t)low | high << 32;
    return !(((places.first ^ signature) | (places.second ^ signature) | (low ^ signature) |
              (high ^ signature)) &
             CCOLL_OFFER_PARITY);
}

/*
 * Loads a peer's signature and offer once, and says whether they have arrived. A peer that makes no
 * offer gets one without places.
 */
CCOMM_INLINE bool ccoll_read_offer(const ccoll_block_t *block, const uint64_t *mailbox,
                                   uint32_t rank, ccoll_offer_t *offer)
{
    ccomm_words_t signature =
        ccomm_load_words(mailbox + ccoll_signature_word(block->index, block->state));
    bool is_current = ccoll_load_offer(ccoll_offer_words(block, block->plan->offers, rank),
                                       signature.first, offer);
    bool offers = (signature.first & CCOLL_SIGNATURE_OFFERS) != 0;
    offer->input = offers ? offer->input : 0;
    offer->output = offers ? offer->output : 0;
    return ccoll_is_alike(signature, ccoll_signature(block->plan, block->number)) &
           (!offers | is_current);
}

CCOMM_INLINE uint64_t ccoll_region_address(const ccomm_plan_t *plan, uint64_t place, uint32_t rank)
{
    return ccoll_load_relaxed(plan->regions + CCOLL_REGION_ADDRESSES +
                              (ccoll_region_of(place) * plan->peers.size + rank));
}

/* The buffers of a rank whose regions start at `input` and `output` here. */
CCOMM_INLINE ccoll_peer_buffers_t ccoll_offered_buffers(const ccomm_plan_t *plan, uint32_t rank,
                                                        ccoll_offer_t offer, uint64_t input,
                                                        uint64_t output)
{
    const uint64_t offset_mask = ((uint64_t)1 << CCOLL_PLACE_REGION_SHIFT) - 1;
    bool is_own = rank == plan->peers.rank;
    ccoll_peer_buffers_t buffers = {
        is_own ? plan->send : (const char *)(input + (offer.input & offset_mask)),
        is_own ? plan->receive : (char *)(output + (offer.output & offset_mask))};
    return buffers;
}

/*
 * One thread's part in the fast path: it swaps offers with `rank`, whose entry of the plan's table
 * is `peer`. Gives true if that rank has all its places, and maps the same regions as this one.
 */
CCOMM_INLINE bool ccoll_swap_offer(const ccoll_block_t *block, uint32_t rank,
                                   ccoll_mailboxes_t peer, ccoll_offer_t own,
                                   ccoll_peer_buffers_t *buffers)
{
    const ccomm_plan_t *plan = block->plan;
    /* Peers mostly use the same collective regions, so these loads need not wait for the offer. */
    uint64_t input = ccoll_region_address(plan, plan->input_place.word, rank);
    uint64_t output = ccoll_region_address(plan, plan->output_place.word, rank);
    ccoll_post_offer(block, peer.offers, own);
    ccoll_offer_t offer = own;
    uint64_t withdrawal = 0;
    bool arrived = rank == plan->peers.rank;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; !arrived && polls < CCOLL_POLLS_PER_CHECK; polls++) {
        withdrawal = ccoll_read_withdrawal(block);
        arrived = ccoll_read_offer(block, peer.in, rank, &offer);
    }
    if (ccoll_region_of(offer.input) != CCOLL_NO_REGION &&
        !(ccoll_region_bit(offer.input) & ccoll_region_bit(plan->input_place.word)))
        input = ccoll_region_address(plan, offer.input, rank);
    if (ccoll_region_of(offer.output) != CCOLL_NO_REGION &&
        !(ccoll_region_bit(offer.output) & ccoll_region_bit(plan->output_place.word)))
        output = ccoll_region_address(plan, offer.output, rank);
    buffers[rank] = ccoll_offered_buffers(plan, rank, offer, input, output);
    return arrived & (withdrawal == 0) & (offer.usable == own.usable) &
           ((offer.input & offer.output & CCOLL_PLACE_VALID) != 0);
}

enum ccoll_offers_outcome {
    CCOLL_OFFERS_TAKEN,     /* The call reaches all the buffers that it needs. */
    CCOLL_OFFERS_POSTED,    /* The call has begun, and this rank's offer is out. */
    CCOLL_OFFERS_NOT_BEGUN, /* The attempt has had no effect. */
};

/*
 * The fast path of a call's start, with the effect of ccoll_begin_call() and ccoll_take_offers().
 * It gives an enum ccoll_offers_outcome. `claimed` is ccoll_claimed_in_scratch(), or nearer memory.
 */
CCOMM_INLINE uint32_t ccoll_try_offers(ccoll_block_t *block, ccoll_claimed_t *claimed,
                                       ccoll_peer_buffers_t *buffers)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_team_t team = block->team;
    uint32_t rank = ccoll_rank_from_last(team);
    bool has_rank = rank < plan->peers.size;
    uint64_t *state = ccoll_block_state(plan, block->index);
    ccoll_mailboxes_t peer = {0, 0, 0};
    if (has_rank)
        peer = plan->mailboxes[rank];
    /* On a GPU the fence and the claim run in different warps, and so overlap. */
    if (has_rank)
        ccoll_fence();
    uint64_t before = 0;
    bool is_usual = plan->peers.size <= team.size;
    if (team.rank == 0) {
        ccomm_words_t words;
        is_usual &= ccoll_try_claim(team, plan, state, &before, &words);
        is_usual &= !(words.first & CCOLL_DEFERRED);
        if (is_usual) {
            claimed->offer = ccoll_own_offer(plan);
            claimed->state = words;
        }
    }
    if (CCOLL_UNLIKELY(ccomm_impl_team_any(team, !is_usual))) {
        ccoll_undo_claim(team, state, before);
        return CCOLL_OFFERS_NOT_BEGUN;
    }
    block->state = (uint32_t)claimed->state.first;
    block->number = claimed->state.second + 1;
    ccomm_words_t signature = ccoll_announce_offer(block, ccoll_signature(plan, block->number));
    if (peer.out)
        ccomm_store_words(peer.out + ccoll_signature_word(block->index, block->state),
                          signature.first, signature.second);
    bool is_taken = !has_rank || ccoll_swap_offer(block, rank, peer, claimed->offer, buffers);
    return ccomm_impl_team_any(team, !is_taken) ? CCOLL_OFFERS_POSTED : CCOLL_OFFERS_TAKEN;
}

/* Follows ccoll_begin_call(), if the fast path has not begun the call. */
CCOMM_INLINE void ccoll_post_offers(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    if (block->team.rank == 0) {
        ccoll_offer_t own = ccoll_own_offer(plan);
        ccoll_fence();
        CCOLL_NO_UNROLL
        for (uint32_t rank = 0; rank < plan->peers.size; rank++)
            ccoll_post_offer(block, plan->mailboxes[rank].offers, own);
    }
    ccomm_team_sync(block->team);
}

/* Waits for a peer's offer, or with `for_end`, for it to be done. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_offer(const ccoll_block_t *block, uint32_t rank,
                                               bool for_end)
{
    const ccomm_plan_t *plan = block->plan;
    const uint64_t *done = ccoll_offer_line(block, plan->offers, rank) + CCOLL_OFFER_DONE;
    ccoll_call_t call = ccoll_block_call(block);
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccoll_offer_t offer;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 1; status == CCOMM_OK; polls++) {
        if (for_end ? ccoll_load_acquire(done) >= block->number
                    : ccoll_read_offer(block, plan->mailboxes[rank].in, rank, &offer))
            break;
        if (polls % CCOLL_POLLS_PER_CHECK == 0)
            status = ccoll_check_stall(plan, &call, rank, &stall);
    }
    return status;
}

/* An offer that has arrived. */
CCOMM_INLINE ccoll_offer_t ccoll_offer_of(const ccoll_block_t *block, uint32_t rank)
{
    const ccomm_plan_t *plan = block->plan;
    ccoll_offer_t offer;
    if (rank == plan->peers.rank)
        ccoll_load_offer(ccoll_offer_words(block, plan->offers, rank), 0, &offer);
    else
        ccoll_read_offer(block, plan->mailboxes[rank].in, rank, &offer);
    return offer;
}

/*
 * The slow path of a call's start, once this rank's offer is out. It waits for the others, which
 * also compares their signatures, fills `buffers`, and gives an enum ccoll_reach in `reach`.
 */
CCOMM_INLINE ccomm_status_t ccoll_take_offers(ccoll_block_t *block, ccoll_peer_buffers_t *buffers,
                                              uint32_t *reach)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_team_t team = block->team;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < plan->peers.size && status == CCOMM_OK;
         rank += team.size) {
        status = rank == plan->peers.rank ? CCOMM_OK : ccoll_await_offer(block, rank, false);
        if (status != CCOMM_OK)
            break;
        ccoll_offer_t offer = ccoll_offer_of(block, rank);
        buffers[rank] =
            ccoll_offered_buffers(plan, rank, offer, ccoll_region_address(plan, offer.input, rank),
                                  ccoll_region_address(plan, offer.output, rank));
        status = ccoll_check_withdrawal(block);
    }
    block->state |= CCOLL_VERIFIED << CCOLL_ALL;
    status = ccomm_team_agree(team, status);
    if (status != CCOMM_OK)
        return status;

    /* Each thread holds its ranks' masks against the places of all ranks. */
    bool lacks_inputs = false;
    bool lacks_outputs = false;
    CCOLL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < plan->peers.size; rank += team.size) {
        uint64_t unusable = ~ccoll_offer_of(block, rank).usable;
        CCOLL_NO_UNROLL
        for (uint32_t other = 0; other < plan->peers.size; other++) {
            ccoll_offer_t offer = ccoll_offer_of(block, other);
            lacks_inputs |=
                !(offer.input & CCOLL_PLACE_VALID) || ccoll_region_bit(offer.input) & unusable;
            lacks_outputs |=
                !(offer.output & CCOLL_PLACE_VALID) || ccoll_region_bit(offer.output) & unusable;
        }
    }
    *reach = ccomm_impl_team_any(team, lacks_inputs) ? 0 : CCOLL_REACHES_INPUTS;
    *reach |= ccomm_impl_team_any(team, lacks_outputs) ? 0 : CCOLL_REACHES_OUTPUTS;
    return CCOMM_OK;
}

/*
 * Tells a rank that this block is done with its buffers, unless some rank has withdrawn its offer.
 * The look for that follows all the block's loads, so if it finds none, those loads were good.
 */
CCOMM_INLINE bool ccoll_say_done(const ccoll_block_t *block, uint64_t *offers)
{
    ccoll_fence();
    if (ccoll_read_withdrawal(block) != 0)
        return false;
    ccoll_publish(ccoll_offer_line(block, offers, block->plan->peers.rank) + CCOLL_OFFER_DONE,
                  block->number);
    return true;
}

/* The fast path of ccoll_return_buffers(). If it gives false, that must follow. */
CCOMM_INLINE bool ccoll_try_returning(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = ccoll_rank_from_last(block->team);
    uint64_t *offers = rank < plan->peers.size ? plan->mailboxes[rank].offers : 0;
    bool is_done = plan->peers.size <= block->team.size;
    ccomm_team_sync(block->team);
    if (offers && is_done) {
        const uint64_t *done = ccoll_offer_line(block, plan->offers, rank) + CCOLL_OFFER_DONE;
        uint32_t polls = ccoll_say_done(block, offers) ? CCOLL_POLLS_PER_CHECK : 0;
        CCOLL_NO_UNROLL
        while (polls != 0 && rank != plan->peers.rank && ccoll_load_acquire(done) < block->number)
            polls--;
        is_done = polls != 0;
    }
    return !ccomm_impl_team_any(block->team, !is_done);
}

/* Tells all ranks that this block is done with their buffers, and waits to hear the same. */
CCOMM_INLINE ccomm_status_t ccoll_return_buffers(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_team_t team = block->team;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < plan->peers.size && status == CCOMM_OK;
         rank += team.size)
        if (!ccoll_say_done(block, plan->mailboxes[rank].offers))
            status = ccoll_check_withdrawal(block);
    CCOLL_NO_UNROLL
    for (uint32_t rank = team.rank; rank < plan->peers.size && status == CCOMM_OK;
         rank += team.size)
        if (rank != plan->peers.rank)
            status = ccoll_await_offer(block, rank, true);
    return ccomm_team_agree(team, status);
}

#endif
