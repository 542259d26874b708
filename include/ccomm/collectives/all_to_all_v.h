/*
 * All-to-all with row counts that only the kernels know.
 *
 * Each part is cut into stripes of `block_bytes`, which are dealt to the blocks in turn. In each
 * round a block sends every rank a header and one stripe. The header has the count for that rank
 * and the largest count that the sender knows of, so after the first round all ranks agree on the
 * number of rounds.
 */
#ifndef CCOMM_COLLECTIVES_ALL_TO_ALL_V_H
#define CCOMM_COLLECTIVES_ALL_TO_ALL_V_H

#include <ccomm/collectives/chunks.h>

CCOMM_INLINE bool ccoll_rows_fit(const ccomm_plan_t *plan, uint32_t rows)
{
    return rows * plan->row_bytes <= plan->bytes;
}

/* A count that exceeds the capacity moves no rows. */
CCOMM_INLINE uint32_t ccoll_moved_rows(const ccomm_plan_t *plan, uint32_t rows)
{
    return ccoll_rows_fit(plan, rows) ? rows : 0;
}

CCOMM_INLINE ccomm_range_t ccoll_stripe_of(const ccomm_plan_t *plan, uint64_t at, uint32_t rows)
{
    return ccoll_clip(at, plan->block_bytes, ccoll_moved_rows(plan, rows) * plan->row_bytes);
}

CCOMM_INLINE ccoll_header_t ccoll_header_from(const ccoll_block_t *block, uint32_t rank)
{
    return *(const ccoll_header_t *)(const void *)ccoll_receive_slot(block, CCOLL_ALL, rank);
}

CCOMM_INLINE void ccoll_push_stripes(const ccoll_block_t *block, uint64_t at, uint32_t most_rows)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    ccoll_subteam_t subteam = ccoll_subteam(block->team, all->size);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < all->size; turn += subteam.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        ccoll_header_t header = {plan->send_counts[rank], most_rows};
        ccomm_range_t stripe = ccoll_stripe_of(plan, at, header.rows);
        char *slot = ccoll_send_slot(block, CCOLL_ALL, rank);
        if (subteam.rank == 0)
            *(ccoll_header_t *)(void *)slot = header;
        ccoll_stage(subteam, plan,
                    rank == all->self ? ccoll_output(plan, stripe, rank)
                                      : slot + CCOLL_HEADER_BYTES,
                    ccoll_input(plan, stripe, rank));
    }
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; all->has_ports && rank < all->size; rank++)
        ccoll_set_put_bytes(block, CCOLL_ALL, rank,
                            CCOLL_HEADER_BYTES +
                                ccoll_stripe_of(plan, at, plan->send_counts[rank]).bytes);
}

CCOMM_INLINE void ccoll_unpack_stripes(const ccoll_block_t *block, uint64_t at)
{
    const ccoll_scope_t *all = &block->plan->scopes[CCOLL_ALL];
    ccoll_subteam_t subteam = ccoll_subteam(block->team, all->size - 1);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < all->size - 1; turn += subteam.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        ccomm_range_t stripe =
            ccoll_stripe_of(block->plan, at, ccoll_header_from(block, rank).rows);
        ccoll_copy(subteam, ccoll_output(block->plan, stripe, rank),
                   ccoll_receive_slot(block, CCOLL_ALL, rank) + CCOLL_HEADER_BYTES, stripe.bytes);
    }
}

/*
 * Writes the received counts, and fails if a count exceeds the capacity. One block calls it, after
 * it has sent everything, so that the other ranks' calls still end.
 */
CCOMM_INLINE ccomm_status_t ccoll_report_counts(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < plan->peers.size; rank += block->team.size) {
        uint32_t received = ccoll_header_from(block, rank).rows;
        uint32_t larger = received > plan->send_counts[rank] ? received : plan->send_counts[rank];
        plan->receive_counts[rank] = ccoll_moved_rows(plan, received);
        if (!ccoll_rows_fit(plan, larger))
            status = ccomm_refuse_count(ccoll_channel(block, rank), larger,
                                        plan->bytes / plan->row_bytes);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_all_to_all_v(ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t most_rows = 0;
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        uint32_t rows = ccoll_moved_rows(plan, plan->send_counts[rank]);
        most_rows = rows > most_rows ? rows : most_rows;
    }
    uint64_t at = block->index * plan->block_bytes;
    do {
        ccoll_push_stripes(block, at, most_rows);
        ccomm_status_t status = ccoll_barrier(block, CCOLL_ALL);
        if (status != CCOMM_OK)
            return status;
        for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
            uint32_t rows = ccoll_header_from(block, rank).most_rows;
            most_rows = rows > most_rows ? rows : most_rows;
        }
        ccoll_unpack_stripes(block, at);
        at += plan->blocks * plan->block_bytes;
    } while (at < most_rows * plan->row_bytes);
    return CCOMM_OK;
}

#endif
