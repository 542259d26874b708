/*
 * Reduce-scatter and all-gather in two levels, and all-reduce as the one and then the other.
 *
 * Every rank has a delegate on each node: the rank with the same local rank, modulo that node's
 * size. Only a rank and its delegates talk across nodes, so each chunk crosses once for each node.
 * The rail's first links are this rank's delegates, in the order of nodes. Within a node, chunks
 * travel in one round of cells, where each has its position among its delegate's.
 */
#ifndef CCOMM_COLLECTIVES_HIERARCHICAL_H
#define CCOMM_COLLECTIVES_HIERARCHICAL_H

#include <ccomm/collectives/exchange.h>

CCOMM_INLINE ccoll_route_t ccoll_route(const ccomm_plan_t *plan, uint32_t member, uint32_t position)
{
    return plan->routes[member * plan->positions + position];
}

/* Uneven nodes leave positions vacant. Their cells still travel, because that frees the buffers. */
CCOMM_INLINE ccomm_range_t ccoll_routed_chunk(const ccoll_cut_t *cut, uint64_t step,
                                              ccoll_route_t route)
{
    ccomm_range_t chunk = ccoll_chunk(cut, step, route.rank);
    chunk.bytes = route.is_vacant ? 0 : chunk.bytes;
    return chunk;
}

CCOMM_INLINE ccoll_cells_t ccoll_cells_at(const ccoll_cut_t *cut, uint32_t first, uint32_t end)
{
    uint32_t each = ccoll_cells_for(cut->chunk_bytes);
    ccoll_cells_t cells = {first * each, end * each, 0};
    return cells;
}

CCOMM_INLINE void ccoll_push_to_delegates(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                          uint64_t step, uint32_t position)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++) {
        uint32_t member = ccoll_member_at(node, turn);
        ccoll_route_t route = ccoll_route(plan, member, position);
        ccoll_send_cells(lane, ccoll_cells_at(cut, position, position + 1), member,
                         ccoll_input_piece(plan, ccoll_routed_chunk(cut, step, route), route.rank),
                         ccoll_scales(plan));
    }
}

/* The node's results travel unrounded, so that narrow floats are still rounded only once. */
CCOMM_INLINE ccomm_status_t ccoll_send_partial(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                               uint64_t step, uint32_t position)
{
    const ccomm_plan_t *plan = lane->plan;
    ccoll_route_t route = ccoll_route(plan, plan->groups[CCOLL_NODE].self, position);
    ccoll_reduction_t work = {
        ccoll_input_piece(plan, ccoll_routed_chunk(cut, step, route), route.rank),
        ccoll_outbox(lane, CCOLL_RAIL, route.link), CCOLL_PARTIAL};
    uint32_t words = (work.own.bytes + CCOLL_WORD_BYTES - 1) / CCOLL_WORD_BYTES;
    if (!route.is_vacant)
        ccoll_fill(lane, CCOLL_RAIL, route.link,
                   words * CCOLL_WORD_BYTES * ccoll_widening(plan->type));
    return ccoll_reduce_cells(lane, ccoll_cells_at(cut, position, position + 1), work);
}

/* This rank's delegates: their inboxes or their outboxes, as `offset` says. */
CCOMM_INLINE ccoll_side_t ccoll_delegates(const ccomm_plan_t *plan, uint64_t offset)
{
    ccoll_side_t side = ccoll_side(&plan->groups[CCOLL_RAIL], offset, 0);
    side.end = plan->peers.node_count;
    return side;
}

CCOMM_INLINE ccomm_status_t ccoll_end_node_round(ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                                 ccomm_status_t status)
{
    ccoll_count_cells(lane, ccoll_cells_at(cut, 0, lane->plan->positions));
    return ccomm_team_agree(lane->team,
                            status == CCOMM_OK ? ccoll_verify(lane, CCOLL_NODE) : status);
}

/* Leaves this rank's chunk in its output, or for an all-reduce in its delegates' outboxes. */
CCOMM_INLINE ccomm_status_t ccoll_reduce_by_nodes(ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                                  uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions; position++)
        ccoll_push_to_delegates(lane, cut, step, position);
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions && status == CCOMM_OK; position++)
        status = ccoll_send_partial(lane, cut, step, position);
    status = ccoll_end_node_round(lane, cut, status);
    if (status == CCOMM_OK)
        status = ccoll_meet(lane, CCOLL_RAIL);
    if (status != CCOMM_OK)
        return status;

    ccomm_range_t chunk = ccoll_chunk(cut, step, plan->peers.rank);
    ccoll_side_t from = ccoll_delegates(plan, ccoll_last_slot(lane, CCOLL_RAIL));
    from.is_partial = true;
    ccoll_combine(ccoll_crew(lane->team, 1), plan, from,
                  plan->collective == CCOMM_ALL_REDUCE
                      ? ccoll_delegates(plan, ccoll_next_slot(lane, CCOLL_RAIL))
                      : ccoll_own_output(plan, chunk),
                  (uint32_t)chunk.bytes);
    return CCOMM_OK;
}

CCOMM_INLINE void ccoll_share_in_node(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                      uint64_t step, uint32_t position)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_cells_t cells = ccoll_cells_at(cut, position, position + 1);
    ccoll_route_t route = ccoll_route(plan, node->self, position);
    ccomm_range_t chunk = ccoll_routed_chunk(cut, step, route);
    ccoll_piece_t from = ccoll_piece(ccoll_inbox(lane, CCOLL_RAIL, route.link), chunk.bytes);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++)
        ccoll_send_cells(lane, cells, ccoll_member_at(node, turn), from, false);
    ccoll_keep_cells(lane, cells, from, ccoll_output_piece(plan, chunk, route.rank));
}

CCOMM_INLINE ccomm_status_t ccoll_collect_in_node(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                                  uint64_t step, uint32_t position)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1 && status == CCOMM_OK; turn++) {
        uint32_t member = ccoll_member_at(node, turn);
        ccoll_route_t route = ccoll_route(plan, member, position);
        status = ccoll_unpack_cells(
            lane, ccoll_cells_at(cut, position, position + 1), member,
            ccoll_output_piece(plan, ccoll_routed_chunk(cut, step, route), route.rank));
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_gather_by_nodes(ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                                  uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    ccomm_range_t own = ccoll_chunk(cut, step, plan->peers.rank);
    CCOLL_NO_UNROLL
    for (uint32_t node = 0; node < plan->peers.node_count; node++) {
        if (plan->collective == CCOMM_ALL_GATHER)
            ccoll_stage(ccoll_crew(lane->team, 1), plan, ccoll_outbox(lane, CCOLL_RAIL, node), own);
        ccoll_fill(lane, CCOLL_RAIL, node, own.bytes);
    }
    ccomm_status_t status = ccoll_meet(lane, CCOLL_RAIL);
    if (status != CCOMM_OK)
        return status;
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions; position++)
        ccoll_share_in_node(lane, cut, step, position);
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions && status == CCOMM_OK; position++)
        status = ccoll_collect_in_node(lane, cut, step, position);
    return ccoll_end_node_round(lane, cut, status);
}

CCOMM_INLINE ccomm_status_t ccoll_hierarchical(ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t room = plan->groups[CCOLL_RAIL].slot_bytes / ccoll_widening(plan->type);
    ccoll_cut_t cut = ccoll_cut(lane, plan->collective == CCOMM_ALL_REDUCE ? plan->peers.size : 1,
                                room & ~(CCOLL_ALIGNMENT - 1));
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step < cut.steps && status == CCOMM_OK; step++) {
        if (plan->collective != CCOMM_ALL_GATHER)
            status = ccoll_reduce_by_nodes(lane, &cut, step);
        if (plan->collective != CCOMM_REDUCE_SCATTER && status == CCOMM_OK)
            status = ccoll_gather_by_nodes(lane, &cut, step);
    }
    return status;
}

#endif
