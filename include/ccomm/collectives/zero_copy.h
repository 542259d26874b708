/*
 * The zero-copy algorithm, in which ranks write results straight into each other's registered
 * outputs.
 *
 * In a first round, each rank tells the others where its output lies. That also shows that its
 * stream has finished with the buffer. All ranks see the same information, so if any output cannot
 * be reached, they all fall back to scratch together. A barrier at the end shows that all writes
 * have arrived. All-reduce and broadcast pass the outputs to two_phase.h or dense_packets.h.
 */
#ifndef CCOMM_COLLECTIVES_ZERO_COPY_H
#define CCOMM_COLLECTIVES_ZERO_COPY_H

#include <ccomm/collectives/chunks.h>

CCOMM_INLINE const ccoll_output_info_t *ccoll_output_info(const ccoll_block_t *block, uint32_t rank)
{
    return (const ccoll_output_info_t *)(const void *)ccoll_receive_slot(block, CCOLL_ALL, rank);
}

/*
 * Runs the first round. It sets `outputs` to the address of each rank's output, but only if every
 * rank can reach every output.
 */
CCOMM_INLINE ccomm_status_t ccoll_find_outputs(ccoll_block_t *block, char *const **outputs)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t size = plan->peers.size;
    ccoll_output_info_t own = {plan->region, plan->region_offset, plan->regions[0]};
    if (own.region < CCOMM_COLL_MAX_REGIONS &&
        plan->regions[CCOLL_REGION_SERIALS + own.region] != plan->region_serial)
        own.region = CCOMM_COLL_MAX_REGIONS;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < size; rank += block->team.size)
        *(ccoll_output_info_t *)(void *)ccoll_send_slot(block, CCOLL_ALL, rank) = own;
    ccomm_status_t status = ccoll_barrier(block, CCOLL_ALL);
    if (status != CCOMM_OK)
        return status;

    char **found = ccoll_outputs(block);
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < size; rank += block->team.size) {
        ccoll_output_info_t info = *ccoll_output_info(block, rank);
        CCOLL_NO_UNROLL
        for (uint32_t other = 0; other < size; other++)
            info.usable &= ccoll_output_info(block, other)->usable;
        if (info.region < CCOMM_COLL_MAX_REGIONS && (info.usable >> info.region & 1))
            found[rank] =
                (char *)(plan->regions[CCOLL_REGION_ADDRESSES + info.region * size + rank] +
                         info.offset);
        else
            status = CCOMM_PENDING;
    }
    if (ccomm_team_agree(block->team, status) == CCOMM_OK)
        *outputs = found;
    return CCOMM_OK;
}

/* For all-gather and all-to-all: copies this rank's parts into all the outputs. */
CCOMM_INLINE ccomm_status_t ccoll_copy_to_outputs(ccoll_block_t *block, char *const *outputs)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    ccomm_range_t range = ccoll_block_range(block);
    ccoll_subteam_t subteam = ccoll_subteam(block->team, all->size);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < all->size; turn += subteam.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        char *output = rank == all->self ? plan->receive : outputs[rank];
        ccoll_copy(subteam, output + all->self * plan->receive_pitch + range.offset,
                   plan->send + ccoll_input(plan, range, rank).offset, range.bytes);
    }
    return ccoll_barrier(block, CCOLL_ALL);
}

#endif
