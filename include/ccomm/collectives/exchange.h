/* A round of cells: sending a buffer in them, and unpacking or reducing those that arrive. */
#ifndef CCOMM_COLLECTIVES_EXCHANGE_H
#define CCOMM_COLLECTIVES_EXCHANGE_H

#include <ccomm/collectives/cells.h>

/* One member's share of a round. It may be shorter than its cells, or empty. */
typedef struct ccoll_span_s {
    char *address;
    uint32_t bytes;
} ccoll_span_t;

CCOMM_INLINE ccoll_span_t ccoll_span(const char *address, uint64_t bytes)
{
    ccoll_span_t span = {(char *)address, (uint32_t)bytes};
    return span;
}

CCOMM_INLINE ccoll_span_t ccoll_input_span(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                           uint32_t rank)
{
    return ccoll_span(plan->send + ccoll_input(plan, chunk, rank).offset, chunk.bytes);
}

CCOMM_INLINE ccoll_span_t ccoll_output_span(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                            uint32_t rank)
{
    return ccoll_span(ccoll_output(plan, chunk, rank), chunk.bytes);
}

CCOMM_INLINE ccoll_dense_packet_t ccoll_load_dense_input(const ccomm_plan_t *plan,
                                                         ccoll_span_t from, uint32_t start,
                                                         bool scales)
{
    ccoll_dense_packet_t packet = ccoll_load_dense(from.address, from.bytes, start);
    if (scales) {
        uint64_t factor = ccoll_factor(plan);
        CCOLL_EACH(CCOLL_DENSE_WORDS)
        packet.words[i] = ccoll_scale(plan->type, packet.words[i], factor);
    }
    return packet;
}

CCOMM_INLINE void ccoll_send_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                         uint32_t member, ccoll_span_t from, bool scales)
{
    char *slots = block->plan->scopes[CCOLL_NODE].peer_slots[member].out;
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t round = ccoll_dense_rounds(block)[packet] + packets.ahead;
        ccoll_dense_packet_t data = ccoll_load_dense_input(
            block->plan, from, ccoll_dense_start(packet - packets.first), scales);
        ccoll_send_dense(slots, ccoll_locate_dense(block, packet, round), &data);
    }
}

CCOMM_INLINE ccomm_status_t ccoll_unpack_dense_range(const ccoll_block_t *block,
                                                     ccoll_dense_range_t packets, uint32_t member,
                                                     ccoll_span_t to)
{
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t round = ccoll_dense_rounds(block)[packet] + packets.ahead;
        ccoll_dense_packet_t data;
        ccomm_status_t status =
            ccoll_receive_dense(block, member, ccoll_locate_dense(block, packet, round), &data);
        if (status != CCOMM_OK)
            return status;
        ccoll_store_dense(to.address, to.bytes, ccoll_dense_start(packet - packets.first), &data);
    }
    return CCOMM_OK;
}

/* What this rank gives to itself. */
CCOMM_INLINE void ccoll_copy_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                         ccoll_span_t from, ccoll_span_t to)
{
    if (from.address == to.address)
        return;
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t start = ccoll_dense_start(packet - packets.first);
        ccoll_dense_packet_t data = ccoll_load_dense(from.address, from.bytes, start);
        ccoll_store_dense(to.address, to.bytes, start, &data);
    }
}

/* Ends the rounds up to the one that `packets` names. */
CCOMM_INLINE void ccoll_end_dense_round(const ccoll_block_t *block, ccoll_dense_range_t packets)
{
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    ccoll_dense_rounds(block)[packet] += (uint8_t)(packets.ahead + 1);
}

typedef enum ccoll_result_mode {
    CCOLL_RESULT_LOCAL,
    CCOLL_RESULT_SEND,      /* Kept, and sent to every member in the next round. */
    CCOLL_RESULT_ZERO_COPY, /* Stored in every member's output, at the lane's targets. */
    CCOLL_RESULT_PARTIAL,   /* Stored unrounded, in whole words of the wide form. */
} ccoll_result_mode_t;

/* The members' cells and this rank's `own` input become `to`. */
typedef struct ccoll_reduction {
    ccoll_span_t own;
    char *to;
    ccoll_result_mode_t result_mode;
} ccoll_reduction_t;

/* Sums one word of a cell again, for an average that has overflowed. All members' have arrived. */
CCOLL_OUTLINE ccoll_scaled_t ccoll_scaled_dense_word(const ccomm_plan_t *plan,
                                                     ccoll_dense_location_t location, uint64_t own,
                                                     uint32_t index)
{
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_scaled_t scaled = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        ccoll_dense_packet_t packet;
        packet.words[index] = own;
        if (member != node->self)
            ccoll_read_dense(node->peer_slots[member].in, location, &packet);
        scaled = ccoll_add_scaled(plan->type, scaled, ccoll_widen(plan->type, packet.words[index]),
                                  plan->peers.size, false);
    }
    return scaled;
}

/*
 * Its loops over words are left to the compiler, which unrolls them only for a constant type. It
 * gives false, and has had no effect, if a cell is late, or if an average overflows unless it
 * `fixes_overflow`. The caller handles both, since a call in the loop would spill the sums.
 */
CCOMM_INLINE bool ccoll_reduce_dense(const ccoll_block_t *block, uint32_t packet, uint32_t start,
                                     ccoll_reduction_t work, ccomm_type_t type, ccomm_op_t op,
                                     bool fixes_overflow)
{
    const ccoll_scope_t *node = &block->plan->scopes[CCOLL_NODE];
    uint32_t round = ccoll_dense_rounds(block)[packet];
    ccoll_dense_location_t location = ccoll_locate_dense(block, packet, round);
    ccoll_wide_t result[CCOLL_DENSE_WORDS] = {{{0}}};
    ccoll_dense_packet_t data;
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        if (member == node->self)
            data = ccoll_load_dense_input(block->plan, work.own, start,
                                          op == CCOMM_OP_PREMULTIPLIED_SUM);
        else if (!ccoll_poll_dense(block, member, location, &data))
            return false;
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++) {
            ccoll_wide_t wide = ccoll_widen(type, data.words[i]);
            if (member == 0)
                result[i] = wide;
            else
                ccoll_apply_op(type, op, &result[i], wide);
        }
    }
    uint32_t divisor = ccoll_divisor(block->plan);
    if (!fixes_overflow && ccoll_may_overflow(type, divisor)) {
        bool has_overflowed = false;
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++)
            has_overflowed |= ccoll_has_overflowed(type, result[i], divisor);
        if (has_overflowed)
            return false;
    }
    for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++) {
        uint32_t at = ccoll_dense_word_at(start, i);
        if (fixes_overflow && ccoll_has_overflowed(type, result[i], divisor)) {
            uint64_t own = ccoll_load_unaligned(work.own.address, work.own.bytes, at);
            ccoll_scaled_t scaled = ccoll_scaled_dense_word(block->plan, location, own, i);
            if (work.result_mode == CCOLL_RESULT_PARTIAL)
                result[i] = ccoll_encode_partial(type, result[i], scaled);
            else
                data.words[i] = ccoll_finish_mean(type, result[i], scaled, divisor);
        } else if (fixes_overflow && work.result_mode != CCOLL_RESULT_PARTIAL) {
            data.words[i] = ccoll_finish(type, result[i], divisor);
        }
    }
    if (work.result_mode == CCOLL_RESULT_PARTIAL) {
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++)
            if (ccoll_dense_word_at(start, i) < work.own.bytes)
                ccoll_store_wide(work.to, ccoll_dense_word_at(start, i), ccoll_widening(type),
                                 result[i]);
        return true;
    }
    for (uint32_t i = 0; !fixes_overflow && i < CCOLL_DENSE_WORDS; i++)
        data.words[i] = ccoll_finish(type, result[i], divisor);
    location = ccoll_locate_dense(block, packet, round + 1);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.result_mode == CCOLL_RESULT_SEND && turn < node->size - 1; turn++)
        ccoll_send_dense(node->peer_slots[ccoll_member_at(node, turn)].out, location, &data);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.result_mode == CCOLL_RESULT_ZERO_COPY && turn < node->size - 1;
         turn++)
        ccoll_store_dense(ccoll_outputs(block)[ccoll_member_at(node, turn)] +
                              (work.to - block->plan->receive),
                          work.own.bytes, start, &data);
    ccoll_store_dense(work.to, work.own.bytes, start, &data);
    return true;
}

/* Sums the member's cells from `*cell` on, and leaves that at the first that it could not do. */
CCOMM_INLINE void ccoll_sum_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                        uint32_t *packet, ccoll_reduction_t work, ccomm_type_t type)
{
    CCOLL_NO_UNROLL
    while (*packet < packets.end &&
           ccoll_reduce_dense(block, *packet, ccoll_dense_start(*packet - packets.first), work,
                              type, CCOMM_OP_SUM, false))
        *packet += block->team.size;
}

/* Waits for all members' cells, and reduces them, for any type, operator and value. */
CCOLL_OUTLINE ccomm_status_t ccoll_reduce_dense_generic(ccoll_block_t block, uint32_t packet,
                                                        uint32_t start, ccoll_reduction_t work)
{
    const ccomm_plan_t *plan = block.plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_dense_location_t location =
        ccoll_locate_dense(&block, packet, ccoll_dense_rounds(&block)[packet]);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK &&
           !ccoll_reduce_dense(&block, packet, start, work, plan->type, plan->op, true)) {
        CCOLL_NO_UNROLL
        for (uint32_t member = 0; member < node->size && status == CCOMM_OK; member++)
            if (member != node->self)
                status = ccoll_await_dense(plan, block.index, member, location);
    }
    return status;
}

/* Whether a reduction has code of its own, which keeps a cell in registers. */
CCOMM_INLINE bool ccoll_has_fast_dense_sum(const ccomm_plan_t *plan)
{
    return (plan->op == CCOMM_OP_SUM || plan->op == CCOMM_OP_AVERAGE) &&
           plan->type >= CCOMM_FLOAT16 && plan->type <= CCOMM_FLOAT32;
}

CCOMM_INLINE ccomm_status_t ccoll_reduce_dense_range(const ccoll_block_t *block,
                                                     ccoll_dense_range_t packets,
                                                     ccoll_reduction_t work)
{
    ccomm_type_t type = block->plan->type;
    bool is_fast = ccoll_has_fast_dense_sum(block->plan);
    uint32_t packet = ccoll_first_own_dense(block->team, packets);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (; packet < packets.end && status == CCOMM_OK; packet += block->team.size) {
        if (is_fast && type == CCOMM_FLOAT32)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_FLOAT32);
        else if (is_fast && type == CCOMM_BFLOAT16)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_BFLOAT16);
        else if (is_fast)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_FLOAT16);
        if (packet < packets.end)
            status = ccoll_reduce_dense_generic(*block, packet,
                                                ccoll_dense_start(packet - packets.first), work);
    }
    return status;
}

#endif
