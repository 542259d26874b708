/*
 * The two-phase algorithm, for all-reduce, reduce and broadcast: a reduce-scatter followed by an
 * all-gather. Each rank receives one shard of the inputs, reduces it, and sends the result to the
 * ranks that have an output. A root has no shard.
 *
 * The phases are pipelined. The first half of a slot carries one step's input while the second half
 * carries the previous step's result, so each step costs a single barrier.
 */
#ifndef CCOMM_COLLECTIVES_TWO_PHASE_H
#define CCOMM_COLLECTIVES_TWO_PHASE_H

#include <ccomm/collectives/reduce.h>

/* Reduces this rank's chunk of `step`, and writes the result for every rank that has an output. */
CCOMM_INLINE void ccoll_reduce_and_forward(const ccoll_block_t *block,
                                           const ccoll_chunking_t *chunking, uint64_t step,
                                           const ccoll_peer_buffers_t *outputs)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    ccomm_range_t chunk = ccoll_chunk(chunking, step, all->self);
    ccoll_buffers_t from = ccoll_inputs(block, chunk);
    ccoll_buffers_t to = ccoll_buffers(
        all, outputs ? chunk.offset : ccoll_send_offset(block, CCOLL_ALL) + chunking->chunk_bytes,
        ccoll_has_output(plan, all->self) ? plan->receive + chunk.offset : 0);
    to.registered = outputs;
    if (plan->collective == CCOMM_BROADCAST) {
        from = ccoll_only(from, plan->root);
        to.skipped = plan->root;
    }
    if (plan->collective == CCOMM_REDUCE)
        to = ccoll_only(to, plan->root);

    ccoll_reduce_chunk(ccoll_subteam(block->team, 1), plan, from, to, (uint32_t)chunk.bytes);
    CCOLL_NO_UNROLL
    for (uint32_t rank = to.first; all->has_ports && chunk.bytes != 0 && rank < to.end; rank++)
        if (rank != to.skipped)
            ccoll_set_put_bytes(block, CCOLL_ALL, rank, chunking->chunk_bytes + chunk.bytes);
}

/*
 * If `outputs` is not null, the results go straight into every rank's output, and not into slots.
 */
CCOMM_INLINE ccomm_status_t ccoll_two_phase(ccoll_block_t *block,
                                            const ccoll_peer_buffers_t *outputs)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    ccoll_chunking_t chunking = ccoll_sharding(block, all->slot_bytes / 2);
    bool has_result = plan->collective == CCOMM_BROADCAST && all->self == plan->root;
    if (has_result)
        ccoll_copy_own(block, chunking.range);
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step <= chunking.steps; step++) {
        if (step < chunking.steps && ccoll_has_input(plan, all->self))
            ccoll_push_chunks(block, &chunking, step, false);
        if (step > 0)
            ccoll_reduce_and_forward(block, &chunking, step - 1, outputs);
        ccomm_status_t status = ccoll_barrier(block, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        if (step > 0 && !outputs && !has_result && ccoll_has_output(plan, all->self))
            ccoll_unpack_chunks(block, &chunking, step - 1, chunking.chunk_bytes, false);
    }
    return CCOMM_OK;
}

#endif
