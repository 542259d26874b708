/*
 * The zero-copy algorithm, in which ranks read each other's registered inputs and write each
 * other's registered outputs, with no pass through scratch. offers.h lends them the buffers.
 *
 * A rank loads its share from all the inputs, reduces it in the order of the ranks, and stores the
 * result to all the outputs that need it. The thread that loads some bytes also stores them, so a
 * call in place needs no barrier between the two. Loads from a peer are slow to return, so each
 * thread keeps many in flight.
 *
 * If only the outputs are registered, an all-reduce or a broadcast takes its first hop through
 * scratch, in two_phase.h or dense_packets.h.
 */
#ifndef CCOMM_COLLECTIVES_ZERO_COPY_H
#define CCOMM_COLLECTIVES_ZERO_COPY_H

#include <ccomm/collectives/offers.h>
#include <ccomm/collectives/reduce.h>

#define CCOLL_PULL_VECTORS 16u
#define CCOLL_PULL_WIDTH 8u /* The most ranks whose vectors a thread loads at once. */
#define CCOLL_PULL_DEPTH 8u /* The most vectors that it loads from one rank at once. */

/* A shard of up to this length has offsets of 32 bits. A longer one goes in steps. */
#define CCOLL_PULL_STEP_BYTES (1u << 30)

/* The route's shard of the block's range. */
CCOMM_INLINE ccomm_range_t ccoll_shard(const ccoll_block_t *block)
{
    const ccoll_route_t *route = &block->plan->route;
    ccomm_range_t range = ccoll_block_range(block);
    return ccoll_clip(range.offset + route->shard_offset, route->shard_bytes,
                      range.offset + range.bytes);
}

/*
 * ccoll_reduce_strided() for registered buffers, at `offset` in this rank's part. It loads from
 * `width` sources at once, and with a width of 1 it copies. Only the largest width can take more
 * sources than that.
 */
CCOMM_INLINE bool ccoll_pull_strided(const ccomm_plan_t *plan, const ccoll_peer_buffers_t *buffers,
                                     uint64_t offset, ccoll_strided_t strided, uint32_t width,
                                     ccomm_type_t type)
{
    const ccoll_route_t *route = &plan->route;
    const uint64_t neutral = ccoll_neutral_word(type);
    ccoll_wide_t sums[2 * CCOLL_PULL_DEPTH];
    ccoll_vector_t loaded[CCOLL_PULL_VECTORS];
    CCOLL_EACH(2 * strided.depth) sums[i] = ccoll_widen(type, neutral);
    uint32_t first = route->first_source;
    CCOLL_NO_UNROLL
    do {
        CCOLL_UNROLL
        for (uint32_t way = 0; way < width; way++) {
            bool exists = first + way < route->end_source;
            const char *input =
                buffers[exists ? first + way : first].input + (route->input_offset + offset);
            CCOLL_EACH(strided.depth)
            {
                ccoll_vector_t *vector = &loaded[way * strided.depth + i];
                uint32_t at = strided.at + i * strided.stride;
                vector->words[0] = vector->words[1] = neutral;
                if (at < (exists ? strided.end : 0))
                    *vector = ccoll_load_streaming(input + at);
            }
        }
        CCOLL_EACH(width == 1 ? 0 : 2 * width * strided.depth)
        ccoll_apply_op(type, CCOMM_OP_SUM, &sums[i % (2 * strided.depth)],
                       ccoll_widen(type, loaded[i / 2].words[i % 2]));
        first += width;
    } while (width == CCOLL_PULL_WIDTH && first < route->end_source);

    if (width != 1 && !ccoll_finish_vectors(type, sums, strided.depth, ccoll_divisor(plan), loaded))
        return false;
    CCOLL_NO_UNROLL
    for (uint32_t rank = route->first_target; rank < route->end_target; rank++) {
        char *output = buffers[rank].output + (route->output_offset + offset);
        CCOLL_EACH(strided.depth)
        {
            uint32_t at = strided.at + i * strided.stride;
            if (at < (rank != route->skipped_target ? strided.end : 0))
                ccoll_store_streaming(output + at, loaded[i]);
        }
    }
    return true;
}

/* Gives what ccoll_reduce_vectors() does. */
CCOMM_INLINE uint32_t ccoll_pull_vectors(const ccoll_block_t *block,
                                         const ccoll_peer_buffers_t *buffers, ccomm_range_t body,
                                         uint32_t width, ccomm_type_t type)
{
    const uint32_t vector = sizeof(ccoll_vector_t);
    uint32_t depth = width == 1 ? CCOLL_PULL_DEPTH : CCOLL_PULL_VECTORS / width;
    ccoll_strided_t strided = {block->team.rank * vector, block->team.size * vector,
                               (uint32_t)body.bytes, depth};
    CCOLL_NO_UNROLL
    while (strided.at < strided.end &&
           ccoll_pull_strided(block->plan, buffers, body.offset, strided, width, type))
        strided.at += depth * strided.stride;
    return strided.at;
}

CCOMM_INLINE uint32_t ccoll_pull_floats(const ccoll_block_t *block,
                                        const ccoll_peer_buffers_t *buffers, ccomm_range_t body,
                                        uint32_t width)
{
    if (block->plan->type == CCOMM_FLOAT32)
        return ccoll_pull_vectors(block, buffers, body, width, CCOMM_FLOAT32);
    if (block->plan->type == CCOMM_BFLOAT16)
        return ccoll_pull_vectors(block, buffers, body, width, CCOMM_BFLOAT16);
    return ccoll_pull_vectors(block, buffers, body, width, CCOMM_FLOAT16);
}

/* Copies this rank's parts into the outputs one by one, at any alignment. */
CCOMM_INLINE void ccoll_copy_to_outputs(const ccoll_block_t *block,
                                        const ccoll_peer_buffers_t *buffers)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *all = &plan->scopes[CCOLL_ALL];
    ccomm_range_t range = ccoll_block_range(block);
    ccoll_subteam_t subteam = ccoll_subteam(block->team, all->size);
    CCOLL_NO_UNROLL
    for (uint32_t turn = subteam.first; turn < all->size; turn += subteam.stride) {
        uint32_t rank = ccoll_member_at(all, turn);
        ccoll_copy(subteam, buffers[rank].output + plan->route.output_offset + range.offset,
                   plan->send + ccoll_input(plan, range, rank).offset, range.bytes);
    }
}

/* Reduces a whole shard, or for the first two kinds of route, what their loops have left undone. */
CCOLL_OUTLINE void ccoll_pull_slowly(ccoll_block_t block, const ccoll_peer_buffers_t *buffers,
                                     uint32_t undone)
{
    const ccomm_plan_t *plan = block.plan;
    const ccoll_route_t *route = &plan->route;
    ccomm_range_t shard = ccoll_shard(&block);
    CCOLL_NO_UNROLL
    for (uint64_t done = 0; done < shard.bytes; done += CCOLL_PULL_STEP_BYTES) {
        uint32_t bytes = (uint32_t)ccoll_clip(done, CCOLL_PULL_STEP_BYTES, shard.bytes).bytes;
        uint64_t offset = shard.offset + done;
        ccoll_buffers_t from = {0,
                                buffers,
                                0,
                                route->input_offset + offset,
                                route->first_source,
                                route->end_source,
                                CCOMM_NOWHERE,
                                CCOMM_NOWHERE,
                                false};
        ccoll_buffers_t to = {0,
                              buffers,
                              0,
                              route->output_offset + offset,
                              route->first_target,
                              route->end_target,
                              CCOMM_NOWHERE,
                              route->skipped_target,
                              false};
        if (route->kind == CCOLL_ROUTE_REDUCE)
            ccoll_reduce_chunk(ccoll_subteam(block.team, 1), plan, from, to, bytes);
        else
            ccoll_reduce_rest(ccoll_subteam(block.team, 1), plan, from, to, undone,
                              bytes - bytes % (uint32_t)sizeof(ccoll_vector_t), bytes);
    }
}

/* Does this rank's share of a call that reaches all the buffers that it needs. */
CCOMM_INLINE void ccoll_follow_route(const ccoll_block_t *block,
                                     const ccoll_peer_buffers_t *buffers)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t kind = plan->route.kind;
    ccomm_range_t body = ccoll_shard(block);
    uint32_t tail = (uint32_t)body.bytes % (uint32_t)sizeof(ccoll_vector_t);
    body.bytes -= tail;
    uint32_t undone = 0;
    if (kind == CCOLL_ROUTE_SUM) {
        undone = plan->peers.size <= 2 ? ccoll_pull_floats(block, buffers, body, 2)
                 : plan->peers.size <= 4
                     ? ccoll_pull_floats(block, buffers, body, 4)
                     : ccoll_pull_floats(block, buffers, body, CCOLL_PULL_WIDTH);
    } else if (kind == CCOLL_ROUTE_COPY) {
        undone = ccoll_pull_vectors(block, buffers, body, 1, CCOMM_UINT32);
    } else if (kind == CCOLL_ROUTE_COPY_PARTS) {
        ccoll_copy_to_outputs(block, buffers);
        return;
    } else if (kind == CCOLL_ROUTE_COPY_OWN) {
        ccoll_copy_own(block, ccoll_block_range(block));
        return;
    }
    if (CCOLL_UNLIKELY(undone < body.bytes || tail != 0))
        ccoll_pull_slowly(*block, buffers, undone);
}

/* The state of a block whose start has taken the slow path, and how the call goes on. */
typedef struct ccoll_slow_start {
    uint64_t number;
    uint32_t state;
    ccomm_status_t status; /* After a failure the call is over. */
    uint32_t reach;
} ccoll_slow_start_t;

/* Goes on from an enum ccoll_offers_outcome. */
CCOLL_OUTLINE ccoll_slow_start_t ccoll_start_slowly(ccoll_block_t block, uint32_t outcome,
                                                    uint64_t generation,
                                                    ccoll_peer_buffers_t *buffers)
{
    ccoll_slow_start_t start = {0, 0, CCOMM_OK, 0};
    if (outcome == CCOLL_OFFERS_NOT_BEGUN) {
        start.status = ccoll_begin_call(&block, generation, true);
        if (start.status != CCOMM_OK)
            return start;
        ccoll_post_offers(&block);
    }
    start.status = ccoll_take_offers(&block, buffers, &start.reach);
    start.number = block.number;
    start.state = block.state;
    if (start.status != CCOMM_OK) {
        ccoll_withdraw_offer(block, start.status);
        start.status = ccoll_end_call(&block, start.status);
    } else if (start.reach != CCOLL_REACHES_ALL) {
        CCOLL_NO_UNROLL
        for (uint32_t rank = block.team.rank; rank < block.plan->peers.size;
             rank += block.team.size)
            ccoll_found_buffers(&block)[rank] = buffers[rank];
        /*
         * A rank that made no offer has not waited for this one. The fence puts it before this
         * rank's data, or it might arrive so late that an earlier one passes for a later one.
         */
        ccomm_team_sync(block.team);
        ccoll_fence();
    }
    return start;
}

CCOLL_OUTLINE ccomm_status_t ccoll_end_slowly(ccoll_block_t block)
{
    ccomm_status_t status = ccoll_return_buffers(&block);
    if (status != CCOMM_OK)
        ccoll_withdraw_offer(block, status);
    return ccoll_end_call(&block, status);
}

/* Runs and ends a call whose offers are all taken. */
CCOMM_INLINE ccomm_status_t ccoll_run_zero_copy(const ccoll_block_t *block,
                                                const ccoll_peer_buffers_t *buffers,
                                                bool launches_dependents)
{
    ccoll_follow_route(block, buffers);
    /* The offers have shown that every block which this one needs is running. */
    if (launches_dependents)
        ccoll_launch_dependents();
    if (CCOLL_UNLIKELY(!ccoll_try_returning(block)))
        return ccoll_end_slowly(*block);
    if (block->team.rank == 0)
        ccomm_store_words(ccoll_block_state(block->plan, block->index),
                          (uint64_t)block->plan->serial << 32 | ccoll_flags_after(block),
                          block->number);
    return CCOMM_OK;
}

/*
 * Performs a call with an offer. `claimed` and `buffers` are ccoll_claimed_in_scratch() and
 * ccoll_found_buffers(), or nearer memory. It gives CCOMM_PENDING if the call has begun and must go
 * on through scratch, and then says in `reaches_outputs` whether its results need not.
 */
CCOMM_INLINE ccomm_status_t ccoll_try_zero_copy(ccoll_block_t *block, uint64_t generation,
                                                ccoll_claimed_t *claimed,
                                                ccoll_peer_buffers_t *buffers,
                                                bool launches_dependents, bool *reaches_outputs)
{
    uint32_t outcome = ccoll_try_offers(block, claimed, buffers);
    if (CCOLL_UNLIKELY(outcome != CCOLL_OFFERS_TAKEN)) {
        ccoll_slow_start_t start = ccoll_start_slowly(*block, outcome, generation, buffers);
        block->number = start.number;
        block->state = start.state;
        *reaches_outputs =
            start.reach == CCOLL_REACHES_OUTPUTS && block->plan->collective != CCOMM_REDUCE;
        if (start.status != CCOMM_OK || start.reach != CCOLL_REACHES_ALL)
            return start.status == CCOMM_OK ? CCOMM_PENDING : start.status;
    }
    return ccoll_run_zero_copy(block, buffers, launches_dependents);
}

#endif
