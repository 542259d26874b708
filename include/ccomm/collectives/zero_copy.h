/*
 * Writing straight into registered outputs. A first round tells where each rank's output is, and
 * that its stream is done with it. All see the same notices, so all fall back to scratch together.
 */
#ifndef CCOMM_COLLECTIVES_ZERO_COPY_H
#define CCOMM_COLLECTIVES_ZERO_COPY_H

#include <ccomm/collectives/move.h>

CCOMM_INLINE const ccoll_notice_t *ccoll_notice(const ccoll_lane_t *lane, uint32_t rank)
{
    return (const ccoll_notice_t *)(const void *)ccoll_inbox(lane, CCOLL_ALL, rank);
}

/* Leaves `targets` alone unless every rank can reach every output. */
CCOMM_INLINE ccomm_status_t ccoll_find_targets(ccoll_lane_t *lane, char *const **targets)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t size = plan->peers.size;
    ccoll_notice_t own = {plan->region, plan->region_offset, plan->regions[0]};
    if (own.region < CCOMM_COLL_MAX_REGIONS &&
        plan->regions[CCOLL_REGION_SERIALS + own.region] != plan->region_serial)
        own.region = CCOMM_COLL_MAX_REGIONS;
    CCOLL_NO_UNROLL
    for (uint32_t rank = lane->team.rank; rank < size; rank += lane->team.size)
        *(ccoll_notice_t *)(void *)ccoll_outbox(lane, CCOLL_ALL, rank) = own;
    ccomm_status_t status = ccoll_meet(lane, CCOLL_ALL);
    if (status != CCOMM_OK)
        return status;

    char **found = ccoll_targets(lane);
    CCOLL_NO_UNROLL
    for (uint32_t rank = lane->team.rank; rank < size; rank += lane->team.size) {
        ccoll_notice_t notice = *ccoll_notice(lane, rank);
        CCOLL_NO_UNROLL
        for (uint32_t other = 0; other < size; other++)
            notice.usable &= ccoll_notice(lane, other)->usable;
        if (notice.region < CCOMM_COLL_MAX_REGIONS && (notice.usable >> notice.region & 1))
            found[rank] =
                (char *)(plan->regions[CCOLL_REGION_ADDRESSES + notice.region * size + rank] +
                         notice.offset);
        else
            status = CCOMM_PENDING;
    }
    if (ccomm_team_agree(lane->team, status) == CCOMM_OK)
        *targets = found;
    return CCOMM_OK;
}

/* All-gather and all-to-all. */
CCOMM_INLINE ccomm_status_t ccoll_deliver_parts(ccoll_lane_t *lane, char *const *targets)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    ccomm_range_t range = ccoll_lane_range(lane);
    ccoll_crew_t crew = ccoll_crew(lane->team, all->size);
    CCOLL_NO_UNROLL
    for (uint32_t turn = crew.first; turn < all->size; turn += crew.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        char *output = rank == all->self ? plan->receive : targets[rank];
        ccoll_copy(crew, output + all->self * plan->receive_pitch + range.offset,
                   plan->send + ccoll_input(plan, range, rank).offset, range.bytes);
    }
    return ccoll_meet(lane, CCOLL_ALL);
}

#endif
