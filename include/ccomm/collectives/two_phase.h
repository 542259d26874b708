/*
 * All-reduce, reduce and broadcast in two hops: each rank is pushed a share, combines it, and
 * pushes the result on. A slot carries one step's input and the previous step's result together, so
 * a step costs one meeting.
 */
#ifndef CCOMM_COLLECTIVES_TWO_PHASE_H
#define CCOMM_COLLECTIVES_TWO_PHASE_H

#include <ccomm/collectives/combine.h>

CCOMM_INLINE void ccoll_pass_on(const ccoll_lane_t *lane, const ccoll_cut_t *cut, uint64_t step,
                                char *const *targets)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    ccomm_range_t chunk = ccoll_chunk(cut, step, all->self);
    ccoll_side_t from = ccoll_inputs(lane, chunk);
    ccoll_side_t to = ccoll_side(
        all, targets ? chunk.offset : ccoll_next_slot(lane, CCOLL_ALL) + cut->chunk_bytes,
        ccoll_takes(plan, all->self) ? plan->receive + chunk.offset : 0);
    to.targets = targets;
    if (plan->collective == CCOMM_BROADCAST)
        from = ccoll_only(from, plan->root);
    if (plan->collective == CCOMM_REDUCE)
        to = ccoll_only(to, plan->root);

    ccoll_combine(ccoll_crew(lane->team, 1), plan, from, to, (uint32_t)chunk.bytes);
    CCOLL_NO_UNROLL
    for (uint32_t rank = to.first; all->has_far && chunk.bytes != 0 && rank < to.end; rank++)
        ccoll_fill(lane, CCOLL_ALL, rank, cut->chunk_bytes + chunk.bytes);
}

/* With `targets`, results go straight to every rank's output. */
CCOMM_INLINE ccomm_status_t ccoll_two_phase(ccoll_lane_t *lane, char *const *targets)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    ccoll_cut_t cut = ccoll_cut(lane, all->size, all->slot_bytes / 2);
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step <= cut.steps; step++) {
        if (step < cut.steps && ccoll_gives(plan, all->self))
            ccoll_push_chunks(lane, &cut, step, false);
        if (step > 0)
            ccoll_pass_on(lane, &cut, step - 1, targets);
        ccomm_status_t status = ccoll_meet(lane, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        if (step > 0 && !targets && ccoll_takes(plan, all->self))
            ccoll_unpack_chunks(lane, &cut, step - 1, cut.chunk_bytes, false);
    }
    return CCOMM_OK;
}

#endif
