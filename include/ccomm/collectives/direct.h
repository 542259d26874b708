/* One hop: every giver pushes to every taker, who unpacks or reduces. It serves any collective. */
#ifndef CCOMM_COLLECTIVES_DIRECT_H
#define CCOMM_COLLECTIVES_DIRECT_H

#include <ccomm/collectives/combine.h>

CCOMM_INLINE ccomm_status_t ccoll_direct(ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    bool gives = ccoll_gives(plan, plan->peers.rank);
    bool takes = ccoll_takes(plan, plan->peers.rank);
    ccoll_cut_t cut = ccoll_cut(lane, 1, plan->groups[CCOLL_ALL].slot_bytes);
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; step < cut.steps; step++) {
        ccomm_range_t chunk = ccoll_chunk(&cut, step, 0);
        if (gives && chunk.bytes != 0)
            ccoll_push_chunks(lane, &cut, step, !ccoll_takes(plan, CCOMM_NOWHERE));
        if (gives && takes && chunk.bytes != 0 && !ccoll_reduces(plan))
            ccoll_keep(lane, chunk);
        if (step == cut.steps - 1)
            ccoll_defer_needless_waits(lane);
        ccomm_status_t status = ccoll_meet(lane, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        if (!takes || chunk.bytes == 0)
            continue;
        if (ccoll_reduces(plan))
            ccoll_combine(ccoll_crew(lane->team, 1), plan, ccoll_inputs(lane, chunk),
                          ccoll_own_output(plan, chunk), (uint32_t)chunk.bytes);
        else
            ccoll_unpack_chunks(lane, &cut, step, 0, !ccoll_gives(plan, CCOMM_NOWHERE));
    }
    return CCOMM_OK;
}

#endif
