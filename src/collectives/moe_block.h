/*
 * What the kernels of MoE dispatch and combine share: dividing the work among blocks, the order of
 * the halves, and the exchange with peers. moe_layout.h describes the protocol.
 *
 * No block waits for another of its rank. Each works out for itself where its share goes, which
 * also makes the packing the same on every run, and the last to finish tells the peers.
 */
#ifndef CC_COLLECTIVES_MOE_BLOCK_H
#define CC_COLLECTIVES_MOE_BLOCK_H

#include <ccomm/collectives/arithmetic.h>

#include "moe_layout.h"

enum {
    CC_MOE_VECTOR_BYTES = sizeof(ccoll_vector_t),
    /* A group is the vectors that share a scale. */
    CC_MOE_GROUP_VECTORS = CCOMM_MOE_SCALE_CHANNELS * 2 / CC_MOE_VECTOR_BYTES,
    CC_MOE_DEPTH = 4, /* The vectors that a GPU's thread loads at once. */
    /* A warp copies at most this much of a row, so that a few rows still use many warps. */
    CC_MOE_SLICE_BYTES = 3584,
    CC_MOE_BATCH = 256,   /* The choices whose addresses a block holds at a time. */
    CC_MOE_LEADS = 0x8000 /* Marks a token's first choice of an expert on some rank. */
};

/* The words of a mailbox. The second holds four times the step, plus the dispatch's outcome. */
enum {
    CC_MOE_TOKENS_WORD,
    CC_MOE_ANSWERS_WORD
};

/* A rank sets both words to this once it is out of step with its peers. */
#define CC_MOE_WITHDRAWN (~(uint64_t)0)

typedef enum cc_moe_outcome {
    CC_MOE_ANSWERED,
    CC_MOE_OVERFLOWED, /* Some answers are NaN. */
    CC_MOE_FAILED,     /* There are no answers. */
    CC_MOE_SKIPPED,    /* The rank is excluded. This is never sent. */
    CC_MOE_OUTCOMES,
} cc_moe_outcome_t;

typedef struct cc_moe_block {
    const cc_moe_launch_t *launch;
    ccomm_team_t team;
    uint32_t index;
    uint64_t step;
} cc_moe_block_t;

CCOMM_INLINE uint32_t cc_moe_min(uint32_t one, uint32_t other)
{
    return one < other ? one : other;
}

CCOMM_INLINE uint32_t cc_moe_warps(const cc_moe_block_t *block)
{
    return block->team.size / ccomm_team_warp().size;
}

CCOMM_INLINE uint32_t cc_moe_warp_in_block(const cc_moe_block_t *block)
{
    return block->team.rank / ccomm_team_warp().size;
}

/* Consecutive numbers lie in different blocks, so that a few items still use many of them. */
CCOMM_INLINE uint32_t cc_moe_warp_in_grid(const cc_moe_block_t *block)
{
    return cc_moe_warp_in_block(block) * block->launch->blocks + block->index;
}

typedef struct cc_moe_range {
    uint32_t first;
    uint32_t end;
} cc_moe_range_t;

/* The block's share of the groups of all tokens. A token's last group may be short. */
CCOMM_INLINE cc_moe_range_t cc_moe_share_groups(const cc_moe_block_t *block, uint32_t in_a_token)
{
    uint32_t groups = block->launch->tokens * in_a_token;
    uint32_t share = (groups + block->launch->blocks - 1) / block->launch->blocks;
    cc_moe_range_t range = {cc_moe_min(block->index * share, groups),
                            cc_moe_min((block->index + 1) * share, groups)};
    return range;
}

CCOMM_INLINE uint32_t cc_moe_groups_in_a_token(const cc_moe_launch_t *launch)
{
    return (launch->row_bytes / CC_MOE_VECTOR_BYTES + CC_MOE_GROUP_VECTORS - 1) /
           CC_MOE_GROUP_VECTORS;
}

/* The tokens of the next batch, and the part of the block's groups that lies in them. */
typedef struct cc_moe_batch {
    cc_moe_range_t tokens;
    cc_moe_range_t groups;
} cc_moe_batch_t;

CCOMM_INLINE cc_moe_batch_t cc_moe_take_batch(const cc_moe_launch_t *launch, cc_moe_range_t *groups,
                                              uint32_t in_a_token)
{
    uint32_t first = groups->first / in_a_token;
    uint32_t end = cc_moe_min(first + CC_MOE_BATCH / launch->top_k,
                              (groups->end + in_a_token - 1) / in_a_token);
    cc_moe_batch_t batch = {{first, end},
                            {groups->first, cc_moe_min(groups->end, end * in_a_token)}};
    groups->first = batch.groups.end;
    return batch;
}

CCOMM_INLINE void cc_moe_report(const cc_moe_launch_t *launch, cc_moe_cause_t cause, uint32_t first,
                                uint32_t second)
{
    ccoll_store_relaxed(&launch->errors[cause], CC_MOE_IS_ERROR | (uint64_t)first << 32 | second);
}

/* Another block may find the rank missing meanwhile. */
CCOMM_INLINE cc_moe_standing_t cc_moe_standing(const cc_moe_launch_t *launch, uint32_t rank)
{
    return (cc_moe_standing_t)ccomm_atomic_load(&launch->table[rank].standing);
}

CCOMM_INLINE void cc_moe_report_missing(const cc_moe_launch_t *launch, uint32_t rank,
                                        ccomm_status_t status)
{
    if (ccomm_atomic_swap(&launch->table[rank].standing, CC_MOE_MISSING) == CC_MOE_PRESENT)
        ccoll_store_relaxed(&launch->errors[CC_MOE_CAUSES + rank], (uint64_t)status);
}

/*
 * After a half out of turn, this rank's later calls would meet other calls of its peers, who could
 * not tell. So it takes no further part, and says so.
 */
CCOMM_INLINE void cc_moe_withdraw(const cc_moe_block_t *block, uint32_t due, cc_moe_half_t half)
{
    const cc_moe_launch_t *launch = block->launch;
    if (!ccomm_arrive(block->team, &launch->state->arrivals, launch->blocks))
        return;
    if (block->team.rank == 0) {
        launch->state->next_half = CC_MOE_HALVES;
        cc_moe_report(launch, CC_MOE_OUT_OF_ORDER, due, half);
    }
    CCOLL_NO_UNROLL
    for (uint32_t i = block->team.rank; i < 2 * launch->peers.size; i += block->team.size)
        if (cc_moe_standing(launch, i / 2) == CC_MOE_PRESENT)
            ccomm_put_mailbox(ccomm_peer_channel(launch->peers, i / 2, 0), i % 2, CC_MOE_WITHDRAWN);
}

/* All blocks give the same, because the state changes only once all have arrived. */
CCOMM_INLINE bool cc_moe_begin(cc_moe_block_t *block, cc_moe_half_t half)
{
    const cc_moe_launch_t *launch = block->launch;
    const cc_moe_state_t *state = launch->state;
    /* Each of these would otherwise be a trip to memory after the one before. */
    if (block->team.rank < launch->peers.size) {
        ccoll_prefetch((const char *)&launch->table[block->team.rank]);
        ccoll_prefetch((const char *)&launch->peers.rows[block->team.rank]);
    }
    uint32_t due = state->next_half;
    block->step = state->step + (half == CC_MOE_SEND_TOKENS);
    if (due == (uint32_t)half || (due == CC_MOE_SEND_ANSWERS && half == CC_MOE_SEND_TOKENS))
        return true;
    if (due != CC_MOE_HALVES)
        cc_moe_withdraw(block, due, half);
    return false;
}

/* Gives true in the last block to finish. */
CCOMM_INLINE bool cc_moe_end(const cc_moe_block_t *block, cc_moe_half_t half)
{
    cc_moe_state_t *state = block->launch->state;
    /* A sending half waits for nobody, so the next kernel cannot keep out what it needs. */
    if (half == CC_MOE_SEND_TOKENS || half == CC_MOE_SEND_ANSWERS)
        ccoll_launch_dependents();
    if (!ccomm_arrive(block->team, &state->arrivals, block->launch->blocks))
        return false;
    if (block->team.rank == 0) {
        state->step = block->step;
        state->next_half = (half + 1u) % CC_MOE_HALVES;
    }
    return true;
}

CCOMM_INLINE uint64_t cc_moe_token_area(const cc_moe_block_t *block)
{
    return block->step % 2 * block->launch->token_area_bytes;
}

CCOMM_INLINE uint64_t cc_moe_answer_area(const cc_moe_launch_t *launch)
{
    return 2 * launch->token_area_bytes;
}

/* One thread hands an area over to a rank: with two requests, if that is on a port. */
CCOMM_INLINE void cc_moe_deliver(const cc_moe_launch_t *launch, uint32_t rank, uint64_t area,
                                 uint32_t word, uint64_t value)
{
    const cc_moe_peer_t *peer = &launch->table[rank];
    if (cc_moe_standing(launch, rank) != CC_MOE_PRESENT)
        return;
    ccomm_channel_t channel = ccomm_peer_channel(launch->peers, rank, 0);
    ccomm_status_t status = CCOMM_OK;
    if (channel.kind == CCOMM_CHANNEL_PORT && peer->bytes_to_send != 0)
        status =
            ccomm_port_put(ccomm_team_thread(), channel,
                           ccomm_peer_ref(launch->peers, rank, peer->inbox_offset + area),
                           ccomm_own_ref(launch->peers, peer->outbox + area), peer->bytes_to_send);
    if (status == CCOMM_OK)
        status = ccomm_put_mailbox(channel, word, value);
    if (status != CCOMM_OK)
        cc_moe_report_missing(launch, rank, status);
}

/* One thread waits until a rank has set a word to `least` or more. `seen` gets the word. */
CCOMM_INLINE cc_moe_standing_t cc_moe_await(const cc_moe_launch_t *launch, uint32_t rank,
                                            uint32_t word, uint64_t least, uint64_t *seen)
{
    cc_moe_standing_t standing = cc_moe_standing(launch, rank);
    if (standing != CC_MOE_PRESENT)
        return standing;
    ccomm_channel_t channel = ccomm_peer_channel(launch->peers, rank, 0);
    ccomm_status_t status = ccomm_wait_value(
        ccomm_team_thread(), channel, ccomm_mailbox(channel) + word, CCOMM_CMP_GE, least, seen);
    if (status == CCOMM_OK && *seen != CC_MOE_WITHDRAWN)
        return CC_MOE_PRESENT;
    cc_moe_report_missing(launch, rank, status == CCOMM_OK ? CCOMM_ERR_MISMATCH : status);
    return CC_MOE_MISSING;
}

/*
 * Lets the rank exit as soon as its call has ended. It follows all of the call's waits, since it
 * poisons the port to a peer that has finished and left, which is no error.
 */
CCOMM_INLINE void cc_moe_flush(const cc_moe_block_t *block)
{
    const cc_moe_launch_t *launch = block->launch;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < launch->peers.size; rank += block->team.size) {
        ccomm_channel_t channel = ccomm_peer_channel(launch->peers, rank, 0);
        if (channel.kind != CCOMM_CHANNEL_PORT || cc_moe_standing(launch, rank) != CC_MOE_PRESENT)
            continue;
        ccomm_status_t status = ccomm_port_flush(ccomm_team_thread(), channel);
        if (status != CCOMM_OK && status != CCOMM_ERR_PEER_LOST)
            cc_moe_report_missing(launch, rank, status);
    }
}

CCOMM_INLINE uint32_t cc_moe_slices(uint32_t bytes)
{
    return (bytes + CC_MOE_SLICE_BYTES - 1) / CC_MOE_SLICE_BYTES;
}

/* A warp copies one slice of a row. */
CCOMM_INLINE void cc_moe_copy_slice(char *to, const char *from, uint32_t bytes, uint32_t slice)
{
    uint32_t start = slice * CC_MOE_SLICE_BYTES;
    ccomm_copy(ccomm_team_warp(), to + start, from + start,
               cc_moe_min(bytes - start, CC_MOE_SLICE_BYTES));
}

/* All bits set is a NaN in both types. */
CCOMM_INLINE void cc_moe_fill_with_nan(ccomm_team_t team, char *to, uint32_t bytes)
{
    const ccoll_vector_t nan = {{~(uint64_t)0, ~(uint64_t)0}};
    CCOLL_NO_UNROLL
    for (uint32_t i = team.rank; i < bytes / CC_MOE_VECTOR_BYTES; i += team.size)
        ((ccoll_vector_t *)(void *)to)[i] = nan;
}

#endif
