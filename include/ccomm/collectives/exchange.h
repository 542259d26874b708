/* A round of cells: sending a buffer in them, and unpacking or reducing those that arrive. */
#ifndef CCOMM_COLLECTIVES_EXCHANGE_H
#define CCOMM_COLLECTIVES_EXCHANGE_H

#include <ccomm/collectives/cells.h>

/* One member's share of a round. It may be shorter than its cells, or empty. */
typedef struct ccoll_piece_s {
    char *address;
    uint32_t bytes;
} ccoll_piece_t;

CCOMM_INLINE ccoll_piece_t ccoll_piece(const char *address, uint64_t bytes)
{
    ccoll_piece_t piece = {(char *)address, (uint32_t)bytes};
    return piece;
}

CCOMM_INLINE ccoll_piece_t ccoll_input_piece(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                             uint32_t rank)
{
    return ccoll_piece(plan->send + ccoll_input(plan, chunk, rank).offset, chunk.bytes);
}

CCOMM_INLINE ccoll_piece_t ccoll_output_piece(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                              uint32_t rank)
{
    return ccoll_piece(ccoll_output(plan, chunk, rank), chunk.bytes);
}

CCOMM_INLINE ccoll_cell_t ccoll_take_cell(const ccomm_plan_t *plan, ccoll_piece_t from,
                                          uint32_t start, bool scales)
{
    ccoll_cell_t cell = ccoll_load_cell(from.address, from.bytes, start);
    if (scales) {
        uint64_t factor = ccoll_factor(plan);
        CCOLL_EACH(CCOLL_CELL_WORDS) cell.words[i] = ccoll_scale(plan->type, cell.words[i], factor);
    }
    return cell;
}

CCOMM_INLINE void ccoll_send_cells(const ccoll_lane_t *lane, ccoll_cells_t cells, uint32_t member,
                                   ccoll_piece_t from, bool scales)
{
    char *slots = lane->plan->groups[CCOLL_NODE].links[member].out;
    CCOLL_EACH_OWN_CELL(*lane, cells)
    {
        uint32_t round = ccoll_cell_counts(lane)[cell] + cells.ahead;
        ccoll_cell_t data =
            ccoll_take_cell(lane->plan, from, ccoll_cell_start(cell - cells.first), scales);
        ccoll_send_cell(slots, ccoll_place(lane, cell, round), &data);
    }
}

CCOMM_INLINE ccomm_status_t ccoll_unpack_cells(const ccoll_lane_t *lane, ccoll_cells_t cells,
                                               uint32_t member, ccoll_piece_t to)
{
    CCOLL_EACH_OWN_CELL(*lane, cells)
    {
        uint32_t round = ccoll_cell_counts(lane)[cell] + cells.ahead;
        ccoll_cell_t data;
        ccomm_status_t status =
            ccoll_receive_cell(lane, member, ccoll_place(lane, cell, round), &data);
        if (status != CCOMM_OK)
            return status;
        ccoll_store_cell(to.address, to.bytes, ccoll_cell_start(cell - cells.first), &data);
    }
    return CCOMM_OK;
}

/* What this rank gives to itself. */
CCOMM_INLINE void ccoll_keep_cells(const ccoll_lane_t *lane, ccoll_cells_t cells,
                                   ccoll_piece_t from, ccoll_piece_t to)
{
    if (from.address == to.address)
        return;
    CCOLL_EACH_OWN_CELL(*lane, cells)
    {
        uint32_t start = ccoll_cell_start(cell - cells.first);
        ccoll_cell_t data = ccoll_load_cell(from.address, from.bytes, start);
        ccoll_store_cell(to.address, to.bytes, start, &data);
    }
}

/* Ends the rounds up to the one that `cells` names. */
CCOMM_INLINE void ccoll_count_cells(const ccoll_lane_t *lane, ccoll_cells_t cells)
{
    CCOLL_EACH_OWN_CELL(*lane, cells) ccoll_cell_counts(lane)[cell] += (uint8_t)(cells.ahead + 1);
}

typedef enum ccoll_fate {
    CCOLL_KEPT,
    CCOLL_SHARED,    /* Kept, and sent to every member in the next round. */
    CCOLL_DELIVERED, /* Stored in every member's output, at the lane's targets. */
    CCOLL_PARTIAL,   /* Stored unrounded, in whole words of the wide form. */
} ccoll_fate_t;

/* The members' cells and this rank's `own` input become `to`. */
typedef struct ccoll_reduction {
    ccoll_piece_t own;
    char *to;
    ccoll_fate_t fate;
} ccoll_reduction_t;

/* Sums one word of a cell again, for an average that has overflowed. All members' have arrived. */
CCOLL_OUTLINE ccoll_scaled_t ccoll_scaled_cell_word(const ccomm_plan_t *plan, ccoll_place_t place,
                                                    uint64_t own, uint32_t index)
{
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_scaled_t scaled = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        ccoll_cell_t cell;
        cell.words[index] = own;
        if (member != node->self)
            ccoll_read_cell(node->links[member].in, place, &cell);
        scaled = ccoll_add_scaled(plan->type, scaled, ccoll_widen(plan->type, cell.words[index]),
                                  plan->peers.size, false);
    }
    return scaled;
}

/*
 * Its loops over words are left to the compiler, which unrolls them only for a constant type. It
 * gives false, and has had no effect, if a cell is late, or if an average overflows unless it
 * `mends`. The caller handles both, since a call in the loop would spill the sums.
 */
CCOMM_INLINE bool ccoll_reduce_cell(const ccoll_lane_t *lane, uint32_t cell, uint32_t start,
                                    ccoll_reduction_t work, ccomm_type_t type, ccomm_op_t op,
                                    bool mends)
{
    const ccoll_group_t *node = &lane->plan->groups[CCOLL_NODE];
    uint32_t round = ccoll_cell_counts(lane)[cell];
    ccoll_place_t place = ccoll_place(lane, cell, round);
    ccoll_wide_t held[CCOLL_CELL_WORDS] = {{{0}}};
    ccoll_cell_t data;
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        if (member == node->self)
            data = ccoll_take_cell(lane->plan, work.own, start, op == CCOMM_OP_PREMULTIPLIED_SUM);
        else if (!ccoll_poll_cell(lane, member, place, &data))
            return false;
        for (uint32_t i = 0; i < CCOLL_CELL_WORDS; i++) {
            ccoll_wide_t wide = ccoll_widen(type, data.words[i]);
            if (member == 0)
                held[i] = wide;
            else
                ccoll_fold(type, op, &held[i], wide);
        }
    }
    uint32_t divisor = ccoll_divisor(lane->plan);
    if (!mends && ccoll_may_overflow(type, divisor)) {
        bool has_overflowed = false;
        for (uint32_t i = 0; i < CCOLL_CELL_WORDS; i++)
            has_overflowed |= ccoll_has_overflowed(type, held[i], divisor);
        if (has_overflowed)
            return false;
    }
    for (uint32_t i = 0; i < CCOLL_CELL_WORDS; i++) {
        uint32_t at = ccoll_cell_word_at(start, i);
        if (mends && ccoll_has_overflowed(type, held[i], divisor)) {
            uint64_t own = ccoll_load_ragged(work.own.address, work.own.bytes, at);
            ccoll_scaled_t scaled = ccoll_scaled_cell_word(lane->plan, place, own, i);
            if (work.fate == CCOLL_PARTIAL)
                held[i] = ccoll_mend_partial(type, held[i], scaled);
            else
                data.words[i] = ccoll_finish_mean(type, held[i], scaled, divisor);
        } else if (mends && work.fate != CCOLL_PARTIAL) {
            data.words[i] = ccoll_finish(type, held[i], divisor);
        }
    }
    if (work.fate == CCOLL_PARTIAL) {
        for (uint32_t i = 0; i < CCOLL_CELL_WORDS; i++)
            if (ccoll_cell_word_at(start, i) < work.own.bytes)
                ccoll_store_wide(work.to, ccoll_cell_word_at(start, i), ccoll_widening(type),
                                 held[i]);
        return true;
    }
    for (uint32_t i = 0; !mends && i < CCOLL_CELL_WORDS; i++)
        data.words[i] = ccoll_finish(type, held[i], divisor);
    place = ccoll_place(lane, cell, round + 1);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.fate == CCOLL_SHARED && turn < node->size - 1; turn++)
        ccoll_send_cell(node->links[ccoll_member_at(node, turn)].out, place, &data);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.fate == CCOLL_DELIVERED && turn < node->size - 1; turn++)
        ccoll_store_cell(ccoll_targets(lane)[ccoll_member_at(node, turn)] +
                             (work.to - lane->plan->receive),
                         work.own.bytes, start, &data);
    ccoll_store_cell(work.to, work.own.bytes, start, &data);
    return true;
}

/* Sums the member's cells from `*cell` on, and leaves that at the first that it could not do. */
CCOMM_INLINE void ccoll_sum_cells(const ccoll_lane_t *lane, ccoll_cells_t cells, uint32_t *cell,
                                  ccoll_reduction_t work, ccomm_type_t type)
{
    CCOLL_NO_UNROLL
    while (*cell < cells.end &&
           ccoll_reduce_cell(lane, *cell, ccoll_cell_start(*cell - cells.first), work, type,
                             CCOMM_OP_SUM, false))
        *cell += lane->team.size;
}

/* Waits for all members' cells, and reduces them, for any type, operator and value. */
CCOLL_OUTLINE ccomm_status_t ccoll_reduce_any_cell(ccoll_lane_t lane, uint32_t cell, uint32_t start,
                                                   ccoll_reduction_t work)
{
    const ccomm_plan_t *plan = lane.plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_place_t place = ccoll_place(&lane, cell, ccoll_cell_counts(&lane)[cell]);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK &&
           !ccoll_reduce_cell(&lane, cell, start, work, plan->type, plan->op, true)) {
        CCOLL_NO_UNROLL
        for (uint32_t member = 0; member < node->size && status == CCOMM_OK; member++)
            if (member != node->self)
                status = ccoll_await_cell(plan, lane.index, member, place);
    }
    return status;
}

/* Whether a reduction has code of its own, which keeps a cell in registers. */
CCOMM_INLINE bool ccoll_reduces_cells_quickly(const ccomm_plan_t *plan)
{
    return (plan->op == CCOMM_OP_SUM || plan->op == CCOMM_OP_AVERAGE) &&
           plan->type >= CCOMM_FLOAT16 && plan->type <= CCOMM_FLOAT32;
}

CCOMM_INLINE ccomm_status_t ccoll_reduce_cells(const ccoll_lane_t *lane, ccoll_cells_t cells,
                                               ccoll_reduction_t work)
{
    ccomm_type_t type = lane->plan->type;
    bool is_quick = ccoll_reduces_cells_quickly(lane->plan);
    uint32_t cell = ccoll_first_own_cell(lane->team, cells);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (; cell < cells.end && status == CCOMM_OK; cell += lane->team.size) {
        if (is_quick && type == CCOMM_FLOAT32)
            ccoll_sum_cells(lane, cells, &cell, work, CCOMM_FLOAT32);
        else if (is_quick && type == CCOMM_BFLOAT16)
            ccoll_sum_cells(lane, cells, &cell, work, CCOMM_BFLOAT16);
        else if (is_quick)
            ccoll_sum_cells(lane, cells, &cell, work, CCOMM_FLOAT16);
        if (cell < cells.end)
            status = ccoll_reduce_any_cell(*lane, cell, ccoll_cell_start(cell - cells.first), work);
    }
    return status;
}

#endif
