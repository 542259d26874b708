/*
 * The collectives in which every rank hears from every other, as rounds of cells. Threads never
 * meet, so one warp's wait overlaps another's traffic. A member reads and writes the same bytes of
 * every part, so buffers in place need no barrier either. All ranks must be mapped.
 */
#ifndef CCOMM_COLLECTIVES_DENSE_PACKETS_H
#define CCOMM_COLLECTIVES_DENSE_PACKETS_H

#include <ccomm/collectives/exchange.h>
#include <ccomm/collectives/zero_copy.h>

/* Starts the input of a turn on its way from memory, so that its loads wait only for a cache. */
CCOMM_INLINE void ccoll_prefetch_turn(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                      uint64_t step, uint32_t turn)
{
    uint32_t rank = ccoll_member_at(&lane->plan->groups[CCOLL_NODE], turn);
    ccoll_piece_t input = ccoll_input_piece(lane->plan, ccoll_chunk(cut, step, rank), rank);
    CCOLL_NO_UNROLL
    for (uint32_t at = lane->team.rank * CCOLL_PREFETCH_BYTES; at < input.bytes;
         at += lane->team.size * CCOLL_PREFETCH_BYTES)
        ccoll_prefetch_far(input.address + at);
}

CCOMM_INLINE ccomm_status_t ccoll_dense_step(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                             uint64_t step, ccoll_fate_t fate,
                                             ccomm_words_t *preload)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_cells_t cells = {0, ccoll_cells_for(ccoll_chunk(cut, step, 0).bytes), 0};
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++) {
        uint32_t rank = ccoll_member_at(node, turn);
        ccoll_prefetch_turn(lane, cut, step, turn + 1);
        ccoll_send_cells(lane, cells, rank,
                         ccoll_input_piece(plan, ccoll_chunk(cut, step, rank), rank),
                         ccoll_scales(plan));
    }
    if (preload)
        ccoll_preload_signature(lane, preload);

    ccomm_range_t chunk = ccoll_chunk(cut, step, node->self);
    ccoll_piece_t own = ccoll_input_piece(plan, chunk, node->self);
    ccoll_piece_t kept = ccoll_output_piece(plan, chunk, node->self);
    ccomm_status_t status = CCOMM_OK;
    if (ccoll_reduces(plan)) {
        ccoll_reduction_t work = {own, kept.address, fate};
        status = ccoll_reduce_cells(lane, cells, work);
        cells.ahead = fate == CCOLL_SHARED;
    } else {
        ccoll_keep_cells(lane, cells, own, kept);
    }
    ccoll_prefetch_turn(lane, cut, step + 1, 0);
    bool unpacks = !ccoll_reduces(plan) || fate == CCOLL_SHARED;
    /* Backwards, because the rank before this one turned to it first. */
    CCOLL_NO_UNROLL
    for (uint32_t turn = node->size - 1; unpacks && turn > 0 && status == CCOMM_OK; turn--) {
        uint32_t rank = ccoll_member_at(node, turn - 1);
        status = ccoll_unpack_cells(lane, cells, rank,
                                    ccoll_output_piece(plan, ccoll_chunk(cut, step, rank), rank));
    }
    ccoll_count_cells(lane, cells);
    return status;
}

/* With zero-copy, only an all-reduce's first hop needs cells, unless the outputs cannot be reached.
 */
CCOMM_INLINE ccomm_status_t ccoll_run_cells(ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                            bool is_zero_copy)
{
    char *const *targets = 0;
    ccomm_status_t status = CCOMM_OK;
    if (is_zero_copy)
        status = ccoll_find_targets(lane, &targets);
    if (targets && !ccoll_reduces(lane->plan))
        return ccoll_deliver_parts(lane, targets);
    ccoll_fate_t fate = cut->shares == 1 ? CCOLL_KEPT : targets ? CCOLL_DELIVERED : CCOLL_SHARED;
    ccomm_words_t preload = {0, 0};
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; ccoll_chunk(cut, step, 0).bytes != 0 && status == CCOMM_OK; step++)
        status = ccoll_dense_step(lane, cut, step, fate, is_zero_copy ? 0 : &preload);
    /* With zero-copy, the search for the targets has compared the signatures. */
    if (!is_zero_copy && status == CCOMM_OK)
        return ccoll_verify_preloaded(lane, preload);
    if (fate != CCOLL_DELIVERED)
        return status;
    /* A member that failed has delivered nothing, so no peer may be told that it has. */
    status = ccomm_team_agree(lane->team, status);
    return status == CCOMM_OK ? ccoll_meet(lane, CCOLL_ALL) : status;
}

CCOMM_INLINE ccomm_status_t ccoll_perform_in_cells(ccomm_team_t team, const ccomm_plan_t *plan,
                                                   uint32_t block, uint64_t ticket,
                                                   bool is_zero_copy)
{
    ccoll_lane_t lane = {ccomm_team_slice(team, 0, 1), plan, block, 0, 0};
    ccoll_cut_t cut = {ccoll_lane_range(&lane), 0, plan->cell_chunk_bytes,
                       plan->packet_hops == 2 ? plan->peers.size : 1};
    ccoll_prefetch_turn(&lane, &cut, 0, 0);
    ccoll_prefetch((const char *)ccoll_cell_counts(&lane) + team.rank % plan->cells);
    ccoll_prefetch((const char *)&plan->groups[CCOLL_NODE].links[team.rank % plan->peers.size]);
    ccomm_status_t status = ccoll_enter(&lane, ticket);
    if (status != CCOMM_OK)
        return status;
    return ccoll_leave(&lane, ccoll_run_cells(&lane, &cut, is_zero_copy));
}

#endif
