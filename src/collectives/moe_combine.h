/* The device code of a combine: sending answers back, and their weighted sums. */
#ifndef CC_COLLECTIVES_MOE_COMBINE_H
#define CC_COLLECTIVES_MOE_COMBINE_H

#include "moe_block.h"

/* A block's shared memory in the receiving half. */
typedef struct cc_moe_answer_receiver {
    const char *answers[CC_MOE_BATCH];
    float weights[CC_MOE_BATCH];
    uint8_t outcomes[CCOMM_MOE_MAX_RANKS];
} cc_moe_answer_receiver_t;

/* Sending answers. */

CCOMM_INLINE void cc_moe_send_answer(const cc_moe_launch_t *launch, cc_moe_reply_t reply,
                                     uint32_t slice)
{
    char *to = launch->table[reply.route.rank].outbox + cc_moe_answer_area(launch) +
               (uint64_t)reply.route.assignment * launch->row_bytes;
    if (cc_moe_standing(launch, reply.route.rank) != CC_MOE_PRESENT)
        return;
    if (reply.row != CCOMM_NOWHERE)
        cc_moe_copy_slice(to, launch->input + (uint64_t)reply.row * launch->row_bytes,
                          launch->row_bytes, slice);
    else if (slice == 0)
        cc_moe_fill_with_nan(ccomm_team_warp(), to, launch->row_bytes);
}

CCOMM_INLINE void cc_moe_send_answers(cc_moe_block_t *block)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t replies = launch->state->replies;
    if (!cc_moe_begin(block, CC_MOE_SEND_ANSWERS))
        return;
    const uint32_t slices = cc_moe_slices(launch->row_bytes);
    CCOLL_NO_UNROLL
    for (uint32_t i = cc_moe_warp_in_grid(block); i < replies * slices;
         i += cc_moe_warps(block) * launch->blocks)
        cc_moe_send_answer(launch, launch->replies[i / slices], i % slices);

    if (!cc_moe_end(block, CC_MOE_SEND_ANSWERS))
        return;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < launch->peers.size; rank += block->team.size) {
        cc_moe_outcome_t outcome = launch->state->failed_step == block->step ? CC_MOE_FAILED
                                   : launch->table[rank].overflow_step == block->step
                                       ? CC_MOE_OVERFLOWED
                                       : CC_MOE_ANSWERED;
        cc_moe_deliver(launch, rank, cc_moe_answer_area(launch), CC_MOE_ANSWERS_WORD,
                       block->step * CC_MOE_OUTCOMES + outcome);
    }
}

/* Receiving answers. */

CCOMM_INLINE cc_moe_outcome_t cc_moe_await_answers(const cc_moe_block_t *block, uint32_t rank)
{
    uint64_t seen = 0;
    cc_moe_standing_t standing = cc_moe_await(block->launch, rank, CC_MOE_ANSWERS_WORD,
                                              block->step * CC_MOE_OUTCOMES, &seen);
    if (standing != CC_MOE_PRESENT)
        return standing == CC_MOE_EXCLUDED ? CC_MOE_SKIPPED : CC_MOE_FAILED;
    cc_moe_outcome_t outcome = (cc_moe_outcome_t)(seen % CC_MOE_OUTCOMES);
    if (outcome != CC_MOE_ANSWERED && block->index == 0)
        cc_moe_report(block->launch,
                      outcome == CC_MOE_FAILED ? CC_MOE_PEER_FAILED : CC_MOE_PEER_OVERFLOWED, rank,
                      0);
    return outcome;
}

/* A choice without an answer gets a null address, and adds 0 times its weight: 0 or NaN. */
CCOMM_INLINE void cc_moe_find_answers(const cc_moe_block_t *block, cc_moe_answer_receiver_t *shared,
                                      cc_moe_range_t tokens, bool has_routes)
{
    const cc_moe_launch_t *launch = block->launch;
    uint32_t first = tokens.first * launch->top_k;
    for (uint32_t i = block->team.rank; first + i < tokens.end * launch->top_k;
         i += block->team.size) {
        cc_moe_route_t route = {CC_MOE_BAD_EXPERT, 0};
        if (has_routes)
            route = launch->routes[first + i];
        float weight = launch->weights[first + i];
        uint32_t outcome = route.rank == CC_MOE_NO_EXPERT    ? (uint32_t)CC_MOE_SKIPPED
                           : route.rank == CC_MOE_BAD_EXPERT ? (uint32_t)CC_MOE_FAILED
                                                             : shared->outcomes[route.rank];
        shared->answers[i] = outcome >= CC_MOE_FAILED
                                 ? NULL
                                 : launch->table[route.rank].inbox + cc_moe_answer_area(launch) +
                                       (uint64_t)route.assignment * launch->row_bytes;
        shared->weights[i] = outcome == CC_MOE_SKIPPED  ? 0
                             : outcome == CC_MOE_FAILED ? ccoll_float(CCOLL_MAGNITUDE)
                                                        : weight;
    }
}

CCOMM_INLINE ccoll_vector_t cc_moe_sum_answers(ccomm_type_t type, const char *const *answers,
                                               const float *weights, uint32_t top_k,
                                               uint32_t column)
{
    ccoll_wide_t sums[2] = {{{0}}, {{0}}};
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < top_k; first += CC_MOE_DEPTH) {
        ccoll_vector_t vectors[CC_MOE_DEPTH] = {{{0}}};
        CCOLL_EACH(CC_MOE_DEPTH)
        if (first + i < top_k && answers[first + i])
            vectors[i] = ccoll_load_streaming(answers[first + i] + column);
        CCOLL_UNROLL
        for (uint32_t word = 0; word < 2 * CC_MOE_DEPTH; word++) {
            float weight = first + word / 2 < top_k ? weights[first + word / 2] : 0;
            ccoll_wide_t wide = ccoll_widen(type, vectors[word / 2].words[word % 2]);
            uint32_t *sum = sums[word % 2].at;
            CCOLL_EACH(4)
            sum[i] = ccoll_float_bits(ccoll_float(sum[i]) +
                                      ccoll_multiply(weight, ccoll_float(wide.at[i])));
        }
    }
    ccoll_vector_t rounded = {{ccoll_narrow(type, sums[0]), ccoll_narrow(type, sums[1])}};
    return rounded;
}

CCOMM_INLINE void cc_moe_sum_batch(const cc_moe_block_t *block,
                                   const cc_moe_answer_receiver_t *shared, cc_moe_batch_t batch,
                                   uint32_t groups_in_a_token, ccomm_type_t type)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t in_a_token = groups_in_a_token * CC_MOE_GROUP_VECTORS;
    CCOLL_NO_UNROLL
    for (uint32_t vector = batch.groups.first * CC_MOE_GROUP_VECTORS + block->team.rank;
         vector < batch.groups.end * CC_MOE_GROUP_VECTORS; vector += block->team.size) {
        uint32_t token = vector / in_a_token;
        uint32_t column = vector % in_a_token * CC_MOE_VECTOR_BYTES;
        uint32_t first = (token - batch.tokens.first) * launch->top_k;
        char *to = launch->output + (uint64_t)token * launch->row_bytes + column;
        if (column < launch->row_bytes)
            *(ccoll_vector_t *)(void *)to = cc_moe_sum_answers(
                type, shared->answers + first, shared->weights + first, launch->top_k, column);
    }
}

CCOMM_INLINE void cc_moe_receive_answers(cc_moe_block_t *block, cc_moe_answer_receiver_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t dispatched = launch->state->tokens;
    bool is_due = cc_moe_begin(block, CC_MOE_RECEIVE_ANSWERS);
    if (is_due && dispatched != launch->tokens && block->team.rank == 0)
        cc_moe_report(launch, CC_MOE_OTHER_COUNT, dispatched, launch->tokens);
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; is_due && rank < launch->peers.size;
         rank += block->team.size)
        shared->outcomes[rank] = (uint8_t)cc_moe_await_answers(block, rank);

    const uint32_t in_a_token = cc_moe_groups_in_a_token(launch);
    for (cc_moe_range_t groups = cc_moe_share_groups(block, in_a_token);
         groups.first < groups.end;) {
        cc_moe_batch_t batch = cc_moe_take_batch(launch, &groups, in_a_token);
        ccomm_team_sync(block->team);
        cc_moe_find_answers(block, shared, batch.tokens, is_due && dispatched == launch->tokens);
        ccomm_team_sync(block->team);
        if (launch->type == CCOMM_BFLOAT16)
            cc_moe_sum_batch(block, shared, batch, in_a_token, CCOMM_BFLOAT16);
        else
            cc_moe_sum_batch(block, shared, batch, in_a_token, CCOMM_FLOAT16);
    }
    if (is_due && cc_moe_end(block, CC_MOE_RECEIVE_ANSWERS))
        cc_moe_flush(block);
}

#endif
