/*
 * The fast path of the packets algorithm, for calls in which a thread has one word for each rank.
 *
 * It has the same effect as ccoll_perform_in_packets(), and sends the same packets, so ranks may
 * differ in the path that they take. But it has no loop over data and no call, it keeps the data in
 * registers from the first load to the last store, and it polls all ranks at once. Whatever is
 * unusual, it leaves to packets.h.
 *
 * The planner says which calls qualify, in the plan's `short_threads`.
 */
#ifndef CCOMM_COLLECTIVES_SHORT_CALL_H
#define CCOMM_COLLECTIVES_SHORT_CALL_H

#include <ccomm/collectives/packets.h>

#define CCOLL_SHORT_RANKS 8u

/*
 * How a block's attempt has ended. Lower values say that something was late for some thread, and
 * count the hops that the calling thread has finished.
 */
enum ccoll_short_outcome {
    CCOLL_SHORT_DONE = 3,
    CCOLL_SHORT_NOT_BEGUN, /* The attempt has had no effect. */
};

/* The constants for which a caller has the code specialised. Each spares a few instructions. */
typedef struct ccoll_short_form {
    uint32_t ranks; /* At least the number of ranks. */
    uint32_t hops;
    bool has_parts; /* Ranks may get different words, as in the first of two hops. */
    bool launches_dependents;
} ccoll_short_form_t;

/* What a thread can work out before the kernels ahead of it have finished. */
typedef struct ccoll_short_call_s {
    ccoll_block_t block;
    uint32_t size;
    uint32_t sum_type; /* The plan's type, or CCOMM_NOWHERE if the call does not reduce. */
    const char *send;  /* These two are the thread's word in rank 0's part. */
    char *receive;
    uint32_t send_pitch;
    uint32_t receive_pitch;
    /* As in the plan, but empty for a thread that has no word. */
    uint32_t targets;
    uint32_t sources;
    /* In words: from an even round's buffer to an odd one's, and to the thread's packet of rank 0.
     */
    uint32_t round_pitch;
    uint32_t start;
    /* The mailboxes of the rank whose signature this thread handles. Without one, both are null. */
    const uint64_t *mailbox;
    uint64_t *peers_mailbox;
} ccoll_short_call_t;

/* `output` is where the block's range of the output starts. */
CCOMM_INLINE ccoll_short_call_t ccoll_prepare_short_call(ccomm_team_t team,
                                                         const ccomm_plan_t *plan, uint32_t index,
                                                         ccoll_short_form_t form, char *output)
{
    uint32_t size = plan->peers.size;
    uint32_t offset = index * (uint32_t)plan->block_bytes;
    uint32_t left = (uint32_t)plan->bytes - offset;
    uint32_t bytes = left < (uint32_t)plan->block_bytes ? left : (uint32_t)plan->block_bytes;
    bytes = form.hops == 2 ? bytes / size : bytes;
    uint32_t at = team.rank * CCOLL_WORD_BYTES;
    uint32_t round_pitch = size * 2 * plan->packet_words;
    ccoll_short_call_t call = {{team, plan, index, 0, 0},
                               size,
                               ccoll_reduces(plan) ? (uint32_t)plan->type : CCOMM_NOWHERE,
                               plan->send + (offset + at),
                               output + at,
                               form.hops == 2 ? bytes : (uint32_t)plan->send_pitch,
                               form.hops == 2 ? bytes : (uint32_t)plan->receive_pitch,
                               at < bytes ? plan->targets : 0,
                               at < bytes ? plan->sources : 0,
                               round_pitch,
                               2 * index * round_pitch + ccoll_packet_word(plan, 0, at),
                               0,
                               0};
    uint32_t rank = ccoll_rank_from_last(team);
    if (rank < size) {
        call.mailbox = plan->mailboxes[rank].in;
        call.peers_mailbox = plan->mailboxes[rank].out;
    }
    /* The compiler would otherwise put off each of these until it is needed. */
    CCOMM_IMPL_KEEP_POINTER(call.send);
    CCOMM_IMPL_KEEP_NUMBER(call.size);
    CCOMM_IMPL_KEEP_NUMBER(call.sum_type);
    CCOMM_IMPL_KEEP_NUMBER(call.targets);
    CCOMM_IMPL_KEEP_NUMBER(call.sources);
    CCOMM_IMPL_KEEP_NUMBER(call.round_pitch);
    CCOMM_IMPL_KEEP_NUMBER(call.start);
    return call;
}

/*
 * Sends each target r the word `words[r]`, or `own` unless `has_parts` is set. It then sets
 * `words[r]` to the word from each source r, which for this rank is `own`. Gives false if one is
 * late.
 */
CCOMM_INLINE bool ccoll_swap_words(const ccoll_short_call_t *call, uint32_t ranks, bool has_parts,
                                   uint32_t epoch, uint64_t own, uint64_t *words)
{
    const ccomm_plan_t *plan = call->block.plan;
    uint32_t self = plan->peers.rank;
    uint32_t start = call->start + (epoch & 1) * call->round_pitch;
    uint32_t outbound = start + self * CCOLL_RUN_WORDS;
    uint32_t targets = ccoll_afresh(call->targets);
    uint64_t flag = (uint64_t)epoch << 32;
    CCOLL_EACH(ranks)
    {
        uint64_t word = has_parts ? words[i] : own;
        if (targets >> i & 1)
            ccomm_store_words(plan->packets[i] + outbound, flag | (uint32_t)word,
                              flag | word >> 32);
    }
    const uint64_t *inbound = plan->packets[self] + start;
    uint32_t senders = ccoll_afresh(call->sources) & ~(1u << self);
    ccomm_words_t packets[CCOLL_SHORT_RANKS];
    CCOLL_EACH(ranks)
    {
        packets[i].first = flag | (uint32_t)own;
        packets[i].second = flag | own >> 32;
    }
    bool arrived = false;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; !arrived && polls < CCOLL_POLLS_PER_CHECK; polls++) {
        CCOLL_EACH(ranks)
        {
            if (senders >> i & 1)
                packets[i] = ccomm_load_words(inbound + i * CCOLL_RUN_WORDS);
        }
        arrived = true;
        CCOLL_EACH(ranks) arrived &= ccoll_has_arrived(packets[i], epoch);
    }
    CCOLL_EACH(ranks) words[i] = (uint32_t)packets[i].first | packets[i].second << 32;
    return arrived;
}

CCOMM_INLINE uint64_t ccoll_sum_words(ccomm_type_t type, uint32_t ranks, uint32_t size,
                                      const uint64_t *words)
{
    ccoll_wide_t sum = ccoll_widen(type, words[0]);
    CCOLL_EACH(ranks - 1)
    {
        if (i + 1 < size)
            ccoll_apply_op(type, CCOMM_OP_SUM, &sum, ccoll_widen(type, words[i + 1]));
    }
    return ccoll_narrow(type, sum);
}

CCOMM_INLINE uint64_t ccoll_sum_common_words(const ccoll_short_call_t *call, uint32_t ranks,
                                             const uint64_t *words)
{
    if (call->sum_type == CCOMM_BFLOAT16)
        return ccoll_sum_words(CCOMM_BFLOAT16, ranks, call->size, words);
    if (call->sum_type == CCOMM_FLOAT32)
        return ccoll_sum_words(CCOMM_FLOAT32, ranks, call->size, words);
    return ccoll_sum_words(CCOMM_FLOAT16, ranks, call->size, words);
}

CCOMM_INLINE ccoll_word_t *ccoll_short_output(const ccoll_short_call_t *call, uint32_t offset)
{
    return (ccoll_word_t *)(void *)(call->receive + offset);
}

CCOMM_INLINE uint64_t ccoll_short_input(const ccoll_short_call_t *call, uint32_t rank)
{
    return *(const ccoll_word_t *)(const void *)(call->send + rank * call->send_pitch);
}

/*
 * Runs the hops of a thread that has a word, and gives the number that it has finished. The second
 * hop needs no barrier: it reuses the buffer of the previous call, which a peer has left if any of
 * its packets of the first hop has come.
 */
CCOMM_INLINE uint32_t ccoll_run_short_hops(const ccoll_short_call_t *call, ccoll_short_form_t form,
                                           uint64_t own, uint64_t *words)
{
    const ccomm_plan_t *plan = call->block.plan;
    uint32_t epoch = call->block.state >> CCOLL_EPOCH_SHIFT;
    if (CCOLL_UNLIKELY(!ccoll_swap_words(call, form.ranks, form.has_parts, epoch + 1, own, words)))
        return 0;
    /*
     * Every block that this one needs is running by now. Any earlier, the next kernel could take
     * the room that one of them needs, and wait there for this kernel to end.
     */
    if (form.launches_dependents)
        ccoll_launch_dependents();
    if (form.hops == 2 || call->sum_type != CCOMM_NOWHERE) {
        own = ccoll_sum_common_words(call, form.ranks, words);
        if (call->sources != 0)
            *ccoll_short_output(call, form.hops == 2 ? plan->peers.rank * call->receive_pitch : 0) =
                own;
        if (form.hops == 1 || !ccoll_swap_words(call, form.ranks, false, epoch + 2, own, words))
            return 1;
    }
    uint32_t sources = ccoll_afresh(call->sources);
    uint32_t pitch = ccoll_afresh(call->receive_pitch);
    CCOLL_EACH(form.ranks)
    {
        if (sources >> i & 1)
            *ccoll_short_output(call, i * pitch) = words[i];
    }
    return form.hops;
}

CCOMM_INLINE bool ccoll_poll_signature(const uint64_t *theirs, ccomm_words_t own)
{
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; polls < CCOLL_POLLS_PER_CHECK; polls++)
        if (ccoll_is_alike(ccomm_load_words(theirs), own))
            return true;
    return false;
}

/* Tries to perform the call, and gives an enum ccoll_short_outcome. */
CCOMM_INLINE uint32_t ccoll_try_short_call(ccoll_short_call_t *call, ccoll_short_form_t form)
{
    ccoll_block_t *block = &call->block;
    const ccomm_plan_t *plan = block->plan;
    uint32_t self = plan->peers.rank;
    uint64_t *state = ccoll_block_state(plan, block->index);
    uint64_t own = 0;
    uint64_t words[CCOLL_SHORT_RANKS] = {0};
    if ((call->targets | (call->sources & 1u << self)) != 0)
        own = ccoll_short_input(call, form.has_parts ? self : 0);
    /* A rank with parts sends them to all. One condition for all loads needs the fewest registers.
     */
    if (form.has_parts && call->targets != 0)
        CCOLL_EACH(form.ranks) words[i] = ccoll_short_input(call, i < call->size ? i : 0);

    /* The claim overlaps those loads. The last thread makes it, since that usually has no word. */
    ccomm_team_t backwards = block->team;
    backwards.rank = ccoll_rank_from_last(block->team);
    uint64_t before;
    ccomm_words_t claimed;
    bool is_usual = ccoll_try_claim(backwards, plan, state, &before, &claimed);
    block->state = (uint32_t)claimed.first;
    block->number = claimed.second + 1;
    uint32_t epoch = block->state >> CCOLL_EPOCH_SHIFT;
    is_usual &= !(block->state & CCOLL_DEFERRED);
    is_usual &= !ccoll_is_near_restart(epoch + 1);
    is_usual &= !ccoll_is_near_restart(epoch + form.hops);
    if (CCOLL_UNLIKELY(ccomm_impl_team_any(block->team, !is_usual))) {
        ccoll_undo_claim(backwards, state, before);
        return CCOLL_SHORT_NOT_BEGUN;
    }

    ccomm_words_t signature = ccoll_signature(plan, block->number);
    uint32_t word = ccoll_signature_word(block->index, block->state);
    if (call->peers_mailbox)
        ccomm_store_words(call->peers_mailbox + word, signature.first, signature.second);
    uint32_t finished = form.hops;
    if ((call->targets | call->sources) != 0)
        finished = ccoll_run_short_hops(call, form, own, words);
    bool is_done = finished == form.hops &&
                   (!call->peers_mailbox || ccoll_poll_signature(call->mailbox + word, signature));
    if (CCOLL_UNLIKELY(ccomm_impl_team_any(block->team, !is_done)))
        return finished;
    uint32_t flags = (block->state + (form.hops << CCOLL_EPOCH_SHIFT)) ^ CCOLL_ODD_CALL;
    if (backwards.rank == 0)
        ccomm_store_words(state, (uint64_t)plan->serial << 32 | flags, block->number);
    return CCOLL_SHORT_DONE;
}

/* Ends a call whose attempt found something late. Each thread goes on from where it has come. */
CCOLL_OUTLINE ccomm_status_t ccoll_finish_short_call(ccoll_block_t block, uint32_t finished)
{
    ccomm_range_t left = ccoll_block_range(&block);
    bool gathers = false;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t hop = 0; hop < block.plan->packet_hops; hop++) {
        block.state += 1u << CCOLL_EPOCH_SHIFT;
        if (hop >= finished && status == CCOMM_OK)
            status = ccoll_finish_packets(block, left, gathers, block.team.rank * CCOLL_WORD_BYTES,
                                          hop == finished);
        ccoll_next_round(&block, &left, &gathers);
    }
    return ccoll_end_call(&block, ccoll_verify_packets(&block, status));
}

#endif
