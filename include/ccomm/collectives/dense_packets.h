/*
 * The dense packets algorithm, for calls of medium and long length in which every rank receives
 * from every other. dense_protocol.h explains the packets themselves, which are like NCCL's LL128.
 *
 * The threads do not synchronise between steps, so one warp's wait overlaps another's traffic. A
 * thread reads and writes the same bytes of every part, so a call in place needs no barrier either.
 * An all-reduce in two hops reduces one shard on each rank, and then sends that to all the others.
 * All ranks must map each other's scratch.
 */
#ifndef CCOMM_COLLECTIVES_DENSE_PACKETS_H
#define CCOMM_COLLECTIVES_DENSE_PACKETS_H

#include <ccomm/collectives/dense_protocol.h>

/* Prefetches the input for the member that has this `turn`, so that its loads hit the L2 cache. */
CCOMM_INLINE void ccoll_prefetch_turn(const ccoll_block_t *block, const ccoll_chunking_t *chunking,
                                      uint64_t step, uint32_t turn)
{
    uint32_t rank = ccoll_member_at(&block->plan->scopes[CCOLL_NODE], turn);
    ccoll_span_t input = ccoll_input_span(block->plan, ccoll_chunk(chunking, step, rank), rank);
    CCOLL_NO_UNROLL
    for (uint32_t at = block->team.rank * CCOLL_PREFETCH_BYTES; at < input.bytes;
         at += block->team.size * CCOLL_PREFETCH_BYTES)
        ccoll_prefetch_l2(input.address + at);
}

/* Sends one step's chunks to all other ranks, and reduces or unpacks the chunks that they send. */
CCOMM_INLINE ccomm_status_t ccoll_dense_step(const ccoll_block_t *block,
                                             const ccoll_chunking_t *chunking, uint64_t step,
                                             ccoll_result_mode_t result_mode,
                                             ccomm_words_t *preload)
{
    const ccomm_plan_t *plan = block->plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_dense_range_t packets = {0, ccoll_dense_packets_for(ccoll_chunk(chunking, step, 0).bytes),
                                   0};
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; turn < node->size - 1; turn++) {
        uint32_t rank = ccoll_member_at(node, turn);
        ccoll_prefetch_turn(block, chunking, step, turn + 1);
        ccoll_send_dense_range(block, packets, rank,
                               ccoll_input_span(plan, ccoll_chunk(chunking, step, rank), rank),
                               ccoll_scales(plan));
    }
    ccoll_preload_signature(block, preload);

    ccomm_range_t chunk = ccoll_chunk(chunking, step, node->self);
    ccoll_span_t own = ccoll_input_span(plan, chunk, node->self);
    ccoll_span_t own_output = ccoll_output_span(plan, chunk, node->self);
    ccomm_status_t status = CCOMM_OK;
    if (ccoll_reduces(plan)) {
        ccoll_reduction_t work = {own, own_output.address, result_mode};
        status = ccoll_reduce_dense_range(block, packets, work);
        packets.ahead = result_mode == CCOLL_RESULT_SEND;
    } else {
        ccoll_copy_dense_range(block, packets, own, own_output);
    }
    ccoll_prefetch_turn(block, chunking, step + 1, 0);
    bool unpacks = !ccoll_reduces(plan) || result_mode == CCOLL_RESULT_SEND;
    /* This goes backwards, because the rank just before this one sent to this rank first. */
    CCOLL_NO_UNROLL
    for (uint32_t turn = node->size - 1; unpacks && turn > 0 && status == CCOMM_OK; turn--) {
        uint32_t rank = ccoll_member_at(node, turn - 1);
        status = ccoll_unpack_dense_range(
            block, packets, rank, ccoll_output_span(plan, ccoll_chunk(chunking, step, rank), rank));
    }
    ccoll_end_dense_round(block, packets);
    return status;
}

CCOMM_INLINE ccoll_chunking_t ccoll_dense_chunking(const ccoll_block_t *block)
{
    const ccomm_plan_t *plan = block->plan;
    ccoll_chunking_t chunking = {ccoll_block_range(block), 0, plan->dense_chunk_bytes,
                                 plan->packet_hops == 2 ? plan->peers.size : 1, CCOMM_NOWHERE};
    return chunking;
}

/*
 * Runs all steps. With `reaches_outputs`, the second hop of an all-reduce writes straight to the
 * outputs that ccoll_found_buffers() gives.
 */
CCOMM_INLINE ccomm_status_t ccoll_run_dense(ccoll_block_t *block, bool reaches_outputs)
{
    ccoll_chunking_t chunking = ccoll_dense_chunking(block);
    ccoll_result_mode_t result_mode = chunking.shards == 1 ? CCOLL_RESULT_LOCAL
                                      : reaches_outputs    ? CCOLL_RESULT_ZERO_COPY
                                                           : CCOLL_RESULT_SEND;
    ccomm_words_t preload = {0, 0};
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint64_t step = 0; ccoll_chunk(&chunking, step, 0).bytes != 0 && status == CCOMM_OK;
         step++)
        status = ccoll_dense_step(block, &chunking, step, result_mode, &preload);
    if (result_mode != CCOLL_RESULT_ZERO_COPY)
        return status == CCOMM_OK ? ccoll_verify_preloaded(block, preload) : status;
    /*
     * A thread that failed has not written its results, so the barrier must not tell the peers that
     * they are complete.
     */
    status = ccomm_team_agree(block->team, status);
    return status == CCOMM_OK ? ccoll_barrier(block, CCOLL_ALL) : status;
}

CCOMM_INLINE ccomm_status_t ccoll_perform_in_dense_packets(ccomm_team_t team,
                                                           const ccomm_plan_t *plan,
                                                           uint32_t block_index,
                                                           uint64_t generation)
{
    ccoll_block_t block = {ccomm_team_slice(team, 0, 1), plan, block_index, 0, 0};
    ccoll_chunking_t chunking = ccoll_dense_chunking(&block);
    ccoll_prefetch_turn(&block, &chunking, 0, 0);
    ccoll_prefetch((const char *)ccoll_dense_rounds(&block) + team.rank % plan->dense_packets);
    ccoll_prefetch(
        (const char *)&plan->scopes[CCOLL_NODE].peer_slots[team.rank % plan->peers.size]);
    ccomm_status_t status = ccoll_begin_call(&block, generation, false);
    if (status != CCOMM_OK)
        return status;
    return ccoll_end_call(&block, ccoll_run_dense(&block, false));
}

#endif
