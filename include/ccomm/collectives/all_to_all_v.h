/*
 * All-to-all with counts that only the kernels know. Each round carries a header and a stripe of
 * `lane_bytes`, and the lanes take a part's stripes in turn. A header also gives its sender's
 * largest count, so the first round tells every rank how many there will be.
 */
#ifndef CCOMM_COLLECTIVES_ALL_TO_ALL_V_H
#define CCOMM_COLLECTIVES_ALL_TO_ALL_V_H

#include <ccomm/collectives/move.h>

CCOMM_INLINE bool ccoll_rows_fit(const ccomm_plan_t *plan, uint32_t rows)
{
    return rows * plan->row_bytes <= plan->bytes;
}

CCOMM_INLINE uint32_t ccoll_moved_rows(const ccomm_plan_t *plan, uint32_t rows)
{
    return ccoll_rows_fit(plan, rows) ? rows : 0;
}

CCOMM_INLINE ccomm_range_t ccoll_stripe_of(const ccomm_plan_t *plan, uint64_t at, uint32_t rows)
{
    return ccoll_clip(at, plan->lane_bytes, ccoll_moved_rows(plan, rows) * plan->row_bytes);
}

CCOMM_INLINE ccoll_header_t ccoll_header_from(const ccoll_lane_t *lane, uint32_t rank)
{
    return *(const ccoll_header_t *)(const void *)ccoll_inbox(lane, CCOLL_ALL, rank);
}

CCOMM_INLINE void ccoll_push_stripes(const ccoll_lane_t *lane, uint64_t at, uint32_t most_rows)
{
    const ccomm_plan_t *plan = lane->plan;
    const ccoll_group_t *all = &plan->groups[CCOLL_ALL];
    ccoll_crew_t crew = ccoll_crew(lane->team, all->size);
    CCOLL_NO_UNROLL
    for (uint32_t turn = crew.first; turn < all->size; turn += crew.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        ccoll_header_t header = {plan->send_counts[rank], most_rows};
        ccomm_range_t stripe = ccoll_stripe_of(plan, at, header.rows);
        char *outbox = ccoll_outbox(lane, CCOLL_ALL, rank);
        if (crew.rank == 0)
            *(ccoll_header_t *)(void *)outbox = header;
        ccoll_stage(crew, plan,
                    rank == all->self ? ccoll_output(plan, stripe, rank)
                                      : outbox + CCOLL_HEADER_BYTES,
                    ccoll_input(plan, stripe, rank));
    }
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; all->has_far && rank < all->size; rank++)
        ccoll_fill(lane, CCOLL_ALL, rank,
                   CCOLL_HEADER_BYTES + ccoll_stripe_of(plan, at, plan->send_counts[rank]).bytes);
}

CCOMM_INLINE void ccoll_unpack_stripes(const ccoll_lane_t *lane, uint64_t at)
{
    const ccoll_group_t *all = &lane->plan->groups[CCOLL_ALL];
    ccoll_crew_t crew = ccoll_crew(lane->team, all->size - 1);
    CCOLL_NO_UNROLL
    for (uint32_t turn = crew.first; turn < all->size - 1; turn += crew.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        ccomm_range_t stripe = ccoll_stripe_of(lane->plan, at, ccoll_header_from(lane, rank).rows);
        ccoll_copy(crew, ccoll_output(lane->plan, stripe, rank),
                   ccoll_inbox(lane, CCOLL_ALL, rank) + CCOLL_HEADER_BYTES, stripe.bytes);
    }
}

/* For one lane, once it has sent everything, so that the other ranks' calls still end. */
CCOMM_INLINE ccomm_status_t ccoll_report_counts(const ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = lane->team.rank; rank < plan->peers.size; rank += lane->team.size) {
        uint32_t received = ccoll_header_from(lane, rank).rows;
        uint32_t larger = received > plan->send_counts[rank] ? received : plan->send_counts[rank];
        plan->receive_counts[rank] = ccoll_moved_rows(plan, received);
        if (!ccoll_rows_fit(plan, larger))
            status = ccomm_refuse_count(ccoll_channel(lane, rank), larger,
                                        plan->bytes / plan->row_bytes);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_all_to_all_v(ccoll_lane_t *lane)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t most_rows = 0;
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        uint32_t rows = ccoll_moved_rows(plan, plan->send_counts[rank]);
        most_rows = rows > most_rows ? rows : most_rows;
    }
    uint64_t at = lane->index * plan->lane_bytes;
    do {
        ccoll_push_stripes(lane, at, most_rows);
        ccomm_status_t status = ccoll_meet(lane, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
            uint32_t rows = ccoll_header_from(lane, rank).most_rows;
            most_rows = rows > most_rows ? rows : most_rows;
        }
        ccoll_unpack_stripes(lane, at);
        at += plan->blocks * plan->lane_bytes;
    } while (at < most_rows * plan->row_bytes);
    return CCOMM_OK;
}

#endif
