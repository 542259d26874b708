/*
 * The direct algorithm, which takes one hop and serves any collective. In each step, every rank
 * with an input writes a chunk into the slot of every rank with an output. After a barrier, those
 * ranks reduce the chunks or copy them out.
 */
#ifndef CCOMM_COLLECTIVES_DIRECT_H
#define CCOMM_COLLECTIVES_DIRECT_H

#include <ccomm/collectives/reduce.h>

CCOMM_INLINE ccomm_status_t ccoll_direct(ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    bool has_input = ccoll_has_input(plan, plan->peers.rank);
    bool has_output = ccoll_has_output(plan, plan->peers.rank);
    ccoll_chunking_t chunking = ccoll_chunking(block, 1, plan->scopes[CCOLL_ALL].slot_bytes);
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step < chunking.steps; step++) {
        ccomm_range_t chunk = ccoll_chunk(&chunking, step, 0);
        if (has_input && chunk.bytes != 0)
            ccoll_push_chunks(block, &chunking, step, !ccoll_has_output(plan, CCOMM_NOWHERE));
        if (has_input && has_output && chunk.bytes != 0 && !ccoll_reduces(plan))
            ccoll_copy_own(block, chunk);
        if (step == chunking.steps - 1)
            ccoll_defer_needless_waits(block);
        ccomm_status_t status = ccoll_barrier(block, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        if (!has_output || chunk.bytes == 0)
            continue;
        if (ccoll_reduces(plan))
            ccoll_reduce_chunk(ccoll_subteam(block->team, 1), plan, ccoll_inputs(block, chunk),
                               ccoll_own_output(plan, chunk), (uint32_t)chunk.bytes);
        else
            ccoll_unpack_chunks(block, &chunking, step, 0, !ccoll_has_input(plan, CCOMM_NOWHERE));
    }
    return CCOMM_OK;
}

#endif
