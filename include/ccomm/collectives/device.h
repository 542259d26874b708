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
#include <ccomm/collectives/packets.h>
#include <ccomm/collectives/two_phase.h>
#include <ccomm/collectives/zero_copy.h>

/*
 * Runs a block's share of a call with the plan's algorithm. A new algorithm that moves its data
 * through slots gets a header of its own, like direct.h, and a case here.
 */
CCOMM_INLINE ccomm_status_t ccoll_run_in_slots(ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    if (plan->algorithm == CCOMM_ALGORITHM_HIERARCHICAL)
        return ccoll_hierarchical(block);
    if (plan->collective == CCOMM_ALL_TO_ALL_V)
        return ccoll_all_to_all_v(block);

    bool in_two_phases = plan->algorithm == CCOMM_ALGORITHM_TWO_PHASE;
    char *const *outputs = 0;
    if (plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY) {
        ccomm_status_t status = ccoll_find_outputs(block, &outputs);
        if (status != CCOMM_OK)
            return status;
        in_two_phases = plan->receive_pitch == 0;
        if (outputs && !in_two_phases)
            return ccoll_copy_to_outputs(block, outputs);
    }
    return in_two_phases ? ccoll_two_phase(block, outputs) : ccoll_direct(block);
}

/*
 * Performs a call with any algorithm but the two kinds of packets, which have leaner kernels of
 * their own. The algorithm reads `copy`. That is either the plan itself, or a copy in shared memory
 * that the team has just written.
 */
CCOMM_INLINE ccomm_status_t ccoll_perform_in_slots(ccomm_team_t team, const ccomm_plan_t *plan,
                                                   const ccomm_plan_t *copy, uint32_t block_index,
                                                   uint64_t generation)
{
    ccoll_block_t block = {ccomm_team_slice(team, 0, 1), plan, block_index, 0, 0};
    ccomm_status_t status = ccoll_begin_call(&block, generation);
    if (status != CCOMM_OK)
        return status;
    block.plan = copy;
    status = ccoll_run_in_slots(&block);
    if (status == CCOMM_OK)
        status = ccoll_flush(block);
    /*
     * The last block reports the counts. A CPU rank runs its blocks one after another, and a block
     * that starts after a failure would send nothing.
     */
    if (status == CCOMM_OK && plan->collective == CCOMM_ALL_TO_ALL_V &&
        block_index == plan->blocks - 1)
        status = ccoll_report_counts(&block);
    return ccoll_end_call(&block, status);
}

/* Chooses the protocol for a plan. The library makes the same choice among its kernels. */
CCOMM_INLINE ccomm_status_t ccoll_perform(ccomm_team_t team, const ccomm_plan_t *plan,
                                          uint32_t block, uint64_t generation)
{
    ccomm_status_t status = plan->packet_hops == 1 && ccoll_is_short_call(plan, team.size)
                                ? ccoll_try_short_call(team, plan, block, 1)
                                : CCOMM_PENDING;
    if (status != CCOMM_PENDING)
        return status;
    if (plan->algorithm == CCOMM_ALGORITHM_PACKETS)
        return ccoll_perform_in_packets(team, plan, block, generation);
    if (plan->dense_chunk_bytes != 0)
        return ccoll_perform_in_dense_packets(team, plan, block, generation,
                                              plan->algorithm == CCOMM_ALGORITHM_ZERO_COPY);
    return ccoll_perform_in_slots(team, plan, plan, block, generation);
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
