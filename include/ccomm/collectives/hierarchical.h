/*
 * Reduce-scatter and all-gather in two levels, and all-reduce as the one and then the other.
 *
 * Every rank has a delegate on each node: the rank with the same local rank, modulo that node's
 * size. Only a rank and its delegates talk across nodes, so each chunk crosses once for each node.
 * The rail's first links are this rank's delegates, in the order of nodes.
 */
#ifndef CCOMM_COLLECTIVES_HIERARCHICAL_H
#define CCOMM_COLLECTIVES_HIERARCHICAL_H

#include <ccomm/collectives/combine.h>

CCOMM_INLINE void ccoll_push_to_delegates(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                          uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    ccoll_crew_t crew = ccoll_crew(lane->team, plan->peers.size);
    CCOLL_NO_UNROLL
    for (uint32_t rank = crew.first; rank < plan->peers.size; rank += crew.stride) {
        ccoll_route_t route = plan->routes[rank];
        ccoll_stage(crew, plan,
                    ccoll_outbox(lane, CCOLL_NODE, route.delegate) +
                        route.position * cut->chunk_bytes,
                    ccoll_input(plan, ccoll_chunk(cut, step, rank), rank));
    }
}

CCOMM_INLINE ccomm_status_t ccoll_meet_node(ccoll_lane_t *lane, const ccoll_cut_t *cut)
{
    const ccoll_group_t *node = &lane->plan->groups[CCOLL_NODE];
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; node->has_far && member < node->size; member++)
        ccoll_fill(lane, CCOLL_NODE, member, lane->plan->positions * cut->chunk_bytes);
    return ccoll_meet(lane, CCOLL_NODE);
}

/* The node's results travel unrounded, so that narrow floats are still rounded only once. */
CCOMM_INLINE void ccoll_send_partials(const ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                      uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_side_t to = ccoll_side(&plan->groups[CCOLL_RAIL], ccoll_next_slot(lane, CCOLL_RAIL), 0);
    to.is_partial = true;
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        ccoll_route_t route = plan->routes[rank];
        if (route.delegate != node->self)
            continue;
        uint32_t bytes = (uint32_t)ccoll_chunk(cut, step, rank).bytes;
        uint64_t offset = ccoll_last_slot(lane, CCOLL_NODE) + route.position * cut->chunk_bytes;
        ccoll_combine(ccoll_crew(lane->team, 1), plan, ccoll_side(node, offset, 0),
                      ccoll_only(to, route.link), bytes);
        uint32_t words = (bytes + CCOLL_WORD_BYTES - 1) / CCOLL_WORD_BYTES;
        ccoll_fill(lane, CCOLL_RAIL, route.link,
                   words * CCOLL_WORD_BYTES * ccoll_widening(plan->type));
    }
}

/* This rank's delegates: their inboxes or their outboxes, as `offset` says. */
CCOMM_INLINE ccoll_side_t ccoll_delegates(const ccomm_plan_t *plan, uint64_t offset)
{
    ccoll_side_t side = ccoll_side(&plan->groups[CCOLL_RAIL], offset, 0);
    side.end = plan->peers.node_count;
    return side;
}

/* Leaves this rank's chunk in its output, or for an all-reduce in its delegates' outboxes. */
CCOMM_INLINE ccomm_status_t ccoll_reduce_by_nodes(ccoll_lane_t *lane, const ccoll_cut_t *cut,
                                                  uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    ccoll_push_to_delegates(lane, cut, step);
    ccomm_status_t status = ccoll_meet_node(lane, cut);
    if (status != CCOMM_OK)
        return status;
    ccoll_send_partials(lane, cut, step);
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
                                      uint64_t step)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *node = &plan->groups[CCOLL_NODE];
    ccoll_crew_t crew = ccoll_crew(lane->team, node->size);
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        ccoll_route_t route = plan->routes[rank];
        if (route.delegate != node->self)
            continue;
        CCOLL_NO_UNROLL
        for (uint32_t member = crew.first; member < node->size; member += crew.stride)
            ccoll_copy(
                crew, ccoll_outbox(lane, CCOLL_NODE, member) + route.position * cut->chunk_bytes,
                ccoll_inbox(lane, CCOLL_RAIL, route.link), ccoll_chunk(cut, step, rank).bytes);
    }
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
    ccoll_share_in_node(lane, cut, step);
    status = ccoll_meet_node(lane, cut);
    if (status != CCOMM_OK)
        return status;

    ccoll_crew_t crew = ccoll_crew(lane->team, plan->peers.size);
    CCOLL_NO_UNROLL
    for (uint32_t rank = crew.first; rank < plan->peers.size; rank += crew.stride) {
        ccoll_route_t route = plan->routes[rank];
        ccomm_range_t chunk = ccoll_chunk(cut, step, rank);
        ccoll_copy(crew, ccoll_output(plan, chunk, rank),
                   ccoll_inbox(lane, CCOLL_NODE, route.delegate) +
                       route.position * cut->chunk_bytes,
                   chunk.bytes);
    }
    return CCOMM_OK;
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
