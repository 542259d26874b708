/*
 * The collectives inside a kernel of your own, or on CPU threads. The library's kernels are made of
 * the same functions, and the headers below are written to be read and copied from.
 */
#ifndef CCOMM_COLLECTIVES_DEVICE_H
#define CCOMM_COLLECTIVES_DEVICE_H

#include <ccomm/collectives/all_to_all_v.h>
#include <ccomm/collectives/dense_packets.h>
#include <ccomm/collectives/direct.h>
#include <ccomm/collectives/hierarchical.h>
#include <ccomm/collectives/short_call.h>
#include <ccomm/collectives/two_phase.h>
#include <ccomm/collectives/zero_copy.h>

/*
 * Runs a block's share of a call that has begun, with an algorithm that moves its data through
 * slots. A new one gets a header of its own, like direct.h, and a case here.
 */
CCOMM_INLINE ccomm_status_t ccoll_run_in_slots(ccoll_block_t *block, bool reaches_outputs)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_algorithm_t algorithm = ccoll_staged_algorithm(plan->description);
    ccomm_status_t status;
    if (algorithm == CCOMM_ALGORITHM_HIERARCHICAL)
        status = ccoll_hierarchical(block);
    else if (algorithm == CCOMM_ALGORITHM_TWO_PHASE)
        status = ccoll_two_phase(block, reaches_outputs ? ccoll_found_buffers(block) : 0);
    else if (plan->collective == CCOMM_ALL_TO_ALL_V)
        status = ccoll_all_to_all_v(block);
    else
        status = ccoll_direct(block);
    if (status == CCOMM_OK)
        status = ccoll_flush(*block);
    /*
     * The last block reports the counts. A CPU rank runs its blocks one after another, and a block
     * that starts after a failure would send nothing.
     */
    if (status == CCOMM_OK && plan->collective == CCOMM_ALL_TO_ALL_V &&
        block->index == plan->blocks - 1)
        status = ccoll_report_counts(block);
    return status;
}

/* The same with any staged algorithm. The library has a leaner kernel for each protocol. */
CCOMM_INLINE ccomm_status_t ccoll_run_staged(ccoll_block_t *block, bool reaches_outputs)
{
    ccomm_algorithm_t algorithm = ccoll_staged_algorithm(block->plan->description);
    if (algorithm == CCOMM_ALGORITHM_PACKETS)
        return ccoll_run_packets(block);
    if (algorithm == CCOMM_ALGORITHM_DENSE_PACKETS)
        return ccoll_run_dense(block, reaches_outputs);
    return ccoll_run_in_slots(block, reaches_outputs);
}

/* Runs and ends a call that has begun. */
CCOMM_INLINE ccomm_status_t ccoll_finish_staged(ccoll_block_t *block, bool reaches_outputs)
{
    ccomm_status_t status = ccoll_run_staged(block, reaches_outputs);
    if (reaches_outputs) {
        status = ccomm_team_agree(block->team, status);
        if (status != CCOMM_OK)
            ccoll_withdraw_offer(*block, status);
    }
    return ccoll_end_call(block, status);
}

/* Gives CCOMM_PENDING, and has had no effect, unless the call can take the fast path now. */
CCOMM_INLINE ccomm_status_t ccoll_perform_if_short(ccomm_team_t team, const ccomm_plan_t *plan,
                                                   uint32_t index)
{
    if (plan->short_threads == 0 || plan->short_threads > team.size)
        return CCOMM_PENDING;
    const ccoll_short_form_t form = {CCOLL_SHORT_RANKS, plan->packet_hops, true, false};
    ccoll_short_call_t call = ccoll_prepare_short_call(team, plan, index, form,
                                                       plan->receive + index * plan->block_bytes);
    uint32_t outcome = ccoll_try_short_call(&call, form);
    if (outcome < CCOLL_SHORT_DONE)
        return ccoll_finish_short_call(call.block, outcome);
    return outcome == CCOLL_SHORT_DONE ? CCOMM_OK : CCOMM_PENDING;
}

CCOMM_INLINE ccomm_status_t ccoll_perform(ccomm_team_t team, const ccomm_plan_t *plan,
                                          uint32_t index, uint64_t generation)
{
    ccomm_status_t status = ccoll_perform_if_short(team, plan, index);
    if (status != CCOMM_PENDING)
        return status;
    ccoll_block_t block = {ccomm_team_slice(team, 0, 1), plan, index, 0, 0};
    bool reaches_outputs = false;
    if (ccoll_offers(plan)) {
        status = ccoll_try_zero_copy(&block, generation, ccoll_claimed_in_scratch(&block),
                                     ccoll_found_buffers(&block), false, &reaches_outputs);
        if (status != CCOMM_PENDING)
            return status;
    } else {
        status = ccoll_begin_call(&block, generation, false);
        if (status != CCOMM_OK)
            return status;
    }
    return ccoll_finish_staged(&block, reaches_outputs);
}

/**
 * The bytes of each part that block `block` of a plan reads and writes. All-to-all-v's blocks
 * divide their work otherwise.
 */
CCOMM_INLINE ccomm_range_t ccomm_plan_range(const ccomm_plan_t *plan, uint32_t block)
{
    return ccoll_clip(block * plan->block_bytes, plan->block_bytes, plan->bytes);
}

/**
 * Does the share of block `block` in a plan. One team of any size calls it for each block below
 * `plan->blocks`, and a call for any other block does nothing. The teams either run at once, or run
 * in ascending order on every rank. It synchronises the team before it reads and after it writes.
 * The call counts as one of the object's calls, and the caller must order it with the others.
 * Either all ranks perform a call from a plan, or none does. Once the object is destroyed, it gives
 * CCOMM_ERR_INVALID.
 */
CCOMM_INLINE ccomm_status_t ccomm_coll_perform(ccomm_team_t team, const ccomm_plan_t *plan,
                                               uint32_t block)
{
    if (block >= plan->blocks)
        return CCOMM_OK;
    if (plan->peers.layout_version < CCOMM_LAYOUT_VERSION ||
        plan->peers.plan_version != CCOLL_PLAN_VERSION)
        return ccomm_refuse_plan(ccomm_peer_channel(plan->peers, 0, 0), CCOLL_PLAN_VERSION);
    ccomm_team_sync(team);
    ccomm_status_t status = ccoll_perform(team, plan, block, CCOLL_GENERATION_OF_PLAN);
    ccomm_team_sync(team);
    return status;
}

#endif
