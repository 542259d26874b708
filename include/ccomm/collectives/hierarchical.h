/*
 * The hierarchical algorithm, for several nodes: reduce-scatter and all-gather in two levels, and
 * all-reduce as the first followed by the second.
 *
 * Every rank has one rail peer on each node: the rank with the same local rank, modulo that node's
 * size. On its own node that is the rank itself. A rail peer handles the rank's chunk on its node:
 * - To reduce, it collects the chunk from the ranks of its node, reduces it, and sends the partial
 *   result to the rank, which reduces the partial results of all nodes.
 * - To gather, it receives the chunk from the rank, and sends it to the ranks of its node.
 *
 * So a chunk crosses the network once for each other node. The first members of the rail scope are
 * this rank's rail peers, in the order of their nodes. Any further members are ranks for which this
 * rank is the rail peer, which happens if nodes differ in size.
 *
 * Within a node, all chunks of a step travel in one round of dense packets. The slots are divided
 * into positions, one for each chunk that a rank may handle, and the plan's assignments say whose
 * chunk lies at each.
 */
#ifndef CCOMM_COLLECTIVES_HIERARCHICAL_H
#define CCOMM_COLLECTIVES_HIERARCHICAL_H

#include <ccomm/collectives/dense_protocol.h>

CCOMM_INLINE ccoll_assignment_t ccoll_assignment(const ccomm_plan_t *plan, uint32_t member,
                                                 uint32_t position)
{
    return plan->assignments[member * plan->positions + position];
}

/*
 * If nodes differ in size, some positions have no chunk. Their packets are still sent, because the
 * flow control needs every packet in every round.
 */
CCOMM_INLINE ccomm_range_t ccoll_assigned_chunk(const ccoll_chunking_t *chunking, uint64_t step,
                                                ccoll_assignment_t assignment)
{
    ccomm_range_t chunk = ccoll_chunk(chunking, step, assignment.rank);
    chunk.bytes = assignment.is_empty ? 0 : chunk.bytes;
    return chunk;
}

CCOMM_INLINE ccoll_dense_range_t ccoll_dense_range_at(const ccoll_chunking_t *chunking,
                                                      uint32_t first, uint32_t end)
{
    uint32_t each = ccoll_dense_packets_for(chunking->chunk_bytes);
    ccoll_dense_range_t packets = {first * each, end * each, 0};
    return packets;
}

/*
 * Sends each other rank of the node this rank's input for the chunk that it handles at `position`.
 */
CCOMM_INLINE void ccoll_scatter_in_node(const ccoll_block_t *block,
                                        const ccoll_chunking_t *chunking, uint64_t step,
                                        uint32_t position)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++) {
        uint32_t member = ccoll_member_at(node, turn);
        ccoll_assignment_t assignment = ccoll_assignment(plan, member, position);
        ccoll_send_dense_range(
            block, ccoll_dense_range_at(chunking, position, position + 1), member,
            ccoll_input_span(plan, ccoll_assigned_chunk(chunking, step, assignment),
                             assignment.rank),
            ccoll_scales(plan));
    }
}

/*
 * Reduces the node's inputs for the chunk that this rank handles at `position`, into the send slot
 * for that chunk's rank. The result stays unrounded, so that narrow floats are rounded only once.
 */
CCOMM_INLINE ccomm_status_t ccoll_send_partial(const ccoll_block_t *block,
                                               const ccoll_chunking_t *chunking, uint64_t step,
                                               uint32_t position)
{
    const ccomm_plan_t *plan = block->plan;
    ccoll_assignment_t assignment = ccoll_assignment(plan, plan->scopes[CCOLL_NODE].self, position);
    ccoll_reduction_t work = {
        ccoll_input_span(plan, ccoll_assigned_chunk(chunking, step, assignment), assignment.rank),
        ccoll_send_slot(block, CCOLL_RAIL, assignment.rail_member), CCOLL_RESULT_PARTIAL};
    uint32_t words = (work.own.bytes + CCOLL_WORD_BYTES - 1) / CCOLL_WORD_BYTES;
    if (!assignment.is_empty)
        ccoll_set_put_bytes(block, CCOLL_RAIL, assignment.rail_member,
                            words * CCOLL_WORD_BYTES * ccoll_widening(plan->type));
    return ccoll_reduce_dense_range(block, ccoll_dense_range_at(chunking, position, position + 1),
                                    work);
}

/* The slots at `offset` that this rank shares with its rail peers. */
CCOMM_INLINE ccoll_buffers_t ccoll_rail_peers(const ccomm_plan_t *plan, uint64_t offset)
{
    ccoll_buffers_t buffers = ccoll_buffers(&plan->scopes[CCOLL_RAIL], offset, 0);
    buffers.end = plan->peers.node_count;
    return buffers;
}

CCOMM_INLINE ccomm_status_t ccoll_end_node_round(ccoll_block_t *block,
                                                 const ccoll_chunking_t *chunking,
                                                 ccomm_status_t status)
{
    ccoll_end_dense_round(block, ccoll_dense_range_at(chunking, 0, block->plan->positions));
    return ccomm_team_agree(
        block->team, status == CCOMM_OK ? ccoll_verify_signatures(block, CCOLL_NODE) : status);
}

/*
 * One step of a reduce-scatter. It leaves this rank's chunk in its output, or for an all-reduce in
 * the send slots for its rail peers.
 */
CCOMM_INLINE ccomm_status_t ccoll_reduce_by_nodes(ccoll_block_t *block,
                                                  const ccoll_chunking_t *chunking, uint64_t step)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions; position++)
        ccoll_scatter_in_node(block, chunking, step, position);
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions && status == CCOMM_OK; position++)
        status = ccoll_send_partial(block, chunking, step, position);
    status = ccoll_end_node_round(block, chunking, status);
    if (status == CCOMM_OK)
        status = ccoll_barrier(block, CCOLL_RAIL);
    if (status != CCOMM_OK)
        return status;

    ccomm_range_t chunk = ccoll_chunk(chunking, step, plan->peers.rank);
    ccoll_buffers_t from = ccoll_rail_peers(plan, ccoll_receive_offset(block, CCOLL_RAIL));
    from.is_partial = true;
    ccoll_reduce_chunk(ccoll_subteam(block->team, 1), plan, from,
                       plan->collective == CCOMM_ALL_REDUCE
                           ? ccoll_rail_peers(plan, ccoll_send_offset(block, CCOLL_RAIL))
                           : ccoll_own_output(plan, chunk),
                       (uint32_t)chunk.bytes);
    return CCOMM_OK;
}

/* Passes the chunk that arrived on the rail for `position` to all ranks of the node. */
CCOMM_INLINE void ccoll_broadcast_in_node(const ccoll_block_t *block,
                                          const ccoll_chunking_t *chunking, uint64_t step,
                                          uint32_t position)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_dense_range_t packets = ccoll_dense_range_at(chunking, position, position + 1);
    ccoll_assignment_t assignment = ccoll_assignment(plan, node->self, position);
    ccomm_range_t chunk = ccoll_assigned_chunk(chunking, step, assignment);
    ccoll_span_t from =
        ccoll_span(ccoll_receive_slot(block, CCOLL_RAIL, assignment.rail_member), chunk.bytes);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++)
        ccoll_send_dense_range(block, packets, ccoll_member_at(node, turn), from, false);
    ccoll_copy_dense_range(block, packets, from, ccoll_output_span(plan, chunk, assignment.rank));
}

CCOMM_INLINE ccomm_status_t ccoll_unpack_in_node(const ccoll_block_t *block,
                                                 const ccoll_chunking_t *chunking, uint64_t step,
                                                 uint32_t position)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1 && status == CCOMM_OK; turn++) {
        uint32_t member = ccoll_member_at(node, turn);
        ccoll_assignment_t assignment = ccoll_assignment(plan, member, position);
        status = ccoll_unpack_dense_range(
            block, ccoll_dense_range_at(chunking, position, position + 1), member,
            ccoll_output_span(plan, ccoll_assigned_chunk(chunking, step, assignment),
                              assignment.rank));
    }
    return status;
}

/* One step of an all-gather. */
CCOMM_INLINE ccomm_status_t ccoll_gather_by_nodes(ccoll_block_t *block,
                                                  const ccoll_chunking_t *chunking, uint64_t step)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_range_t own = ccoll_chunk(chunking, step, plan->peers.rank);
    CCOLL_NO_UNROLL
    for (uint32_t node = 0; node < plan->peers.node_count; node++) {
        if (plan->collective == CCOMM_ALL_GATHER)
            ccoll_stage(ccoll_subteam(block->team, 1), plan,
                        ccoll_send_slot(block, CCOLL_RAIL, node), own);
        ccoll_set_put_bytes(block, CCOLL_RAIL, node, own.bytes);
    }
    ccomm_status_t status = ccoll_barrier(block, CCOLL_RAIL);
    if (status != CCOMM_OK)
        return status;
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions; position++)
        ccoll_broadcast_in_node(block, chunking, step, position);
    CCOLL_NO_UNROLL
    for (uint32_t position = 0; position < plan->positions && status == CCOMM_OK; position++)
        status = ccoll_unpack_in_node(block, chunking, step, position);
    return ccoll_end_node_round(block, chunking, status);
}

CCOMM_INLINE ccomm_status_t ccoll_hierarchical(ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t room = plan->scopes[CCOLL_RAIL].slot_bytes / ccoll_widening(plan->type);
    ccoll_chunking_t chunking =
        ccoll_chunking(block, plan->collective == CCOMM_ALL_REDUCE ? plan->peers.size : 1,
                       room & ~(CCOLL_ALIGNMENT - 1));
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step < chunking.steps && status == CCOMM_OK; step++) {
        if (plan->collective != CCOMM_ALL_GATHER)
            status = ccoll_reduce_by_nodes(block, &chunking, step);
        if (plan->collective != CCOMM_REDUCE_SCATTER && status == CCOMM_OK)
            status = ccoll_gather_by_nodes(block, &chunking, step);
    }
    return status;
}

#endif
