/* The device code of a dispatch: routing and sending tokens, and packing them by expert. */
#ifndef CC_COLLECTIVES_MOE_DISPATCH_H
#define CC_COLLECTIVES_MOE_DISPATCH_H

#include "moe_block.h"

/* A block's shared memory, for each half. */
typedef struct cc_moe_token_sender {
    char *messages[CC_MOE_BATCH];
    uint32_t counts[CCOMM_MOE_MAX_EXPERTS];
    uint16_t choices[CCOMM_MOE_MAX_CHOICES];
} cc_moe_token_sender_t;

typedef struct cc_moe_token_receiver {
    const char *areas[CCOMM_MOE_MAX_RANKS];     /* Null for a source that is excluded. */
    uint32_t first_rows[CCOMM_MOE_MAX_EXPERTS]; /* By source, and then by local expert. */
    uint32_t counts[CCOMM_MOE_MAX_EXPERTS];
    uint32_t first_replies[CCOMM_MOE_MAX_RANKS + 1];
} cc_moe_token_receiver_t;

#ifdef __CUDA_ARCH__

/* The threads that share a group. */
#define CC_MOE_LANES 16u

CCOMM_INLINE uint32_t cc_moe_warp_sum(uint32_t value)
{
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(0xffffffffu, value);
#else
    CCOLL_EACH(5) value += __shfl_xor_sync(0xffffffffu, value, 16 >> i);
    return value;
#endif
}

/* The whole warp calls it, for two groups. */
CCOMM_INLINE float cc_moe_group_max(float value)
{
    CCOLL_EACH(4) value = fmaxf(value, __shfl_xor_sync(0xffffffffu, value, 8 >> i));
    return value;
}

#else

#define CC_MOE_LANES 1u

CCOMM_INLINE uint32_t cc_moe_warp_sum(uint32_t value)
{
    return value;
}

CCOMM_INLINE float cc_moe_group_max(float value)
{
    return value;
}

#endif

#define CC_MOE_LANE_VECTORS (CC_MOE_GROUP_VECTORS / CC_MOE_LANES)

/* Sending tokens. */

CCOMM_INLINE int64_t cc_moe_index(const cc_moe_launch_t *launch, uint32_t choice)
{
    return launch->has_wide_indices ? ((const int64_t *)launch->indices)[choice]
                                    : ((const int32_t *)launch->indices)[choice];
}

CCOMM_INLINE uint32_t cc_moe_refuse_choice(const cc_moe_block_t *block, cc_moe_cause_t cause,
                                           uint32_t choice, int64_t index)
{
    int64_t clamped = index > INT32_MAX ? INT32_MAX : index < INT32_MIN ? INT32_MIN : index;
    if (block->index == 0)
        cc_moe_report(block->launch, cause, choice, (uint32_t)clamped);
    return CC_MOE_BAD_EXPERT;
}

/* Gives a choice's expert, perhaps with CC_MOE_LEADS, or the code that says why it has none. */
CCOMM_INLINE uint32_t cc_moe_read_choice(const cc_moe_block_t *block, uint32_t choice)
{
    const cc_moe_launch_t *launch = block->launch;
    int64_t index = cc_moe_index(launch, choice);
    if (index == -1)
        return CC_MOE_NO_EXPERT;
    if ((uint64_t)index >= launch->experts)
        return cc_moe_refuse_choice(block, CC_MOE_UNKNOWN_EXPERT, choice, index);
    uint32_t rank = (uint32_t)index / launch->local_experts;
    cc_moe_standing_t standing = cc_moe_standing(launch, rank);
    uint64_t first_expert = (uint64_t)rank * launch->local_experts;
    bool leads = true;
    bool is_repeated = false;
    CCOLL_NO_UNROLL
    for (uint32_t earlier = choice - choice % launch->top_k; earlier < choice; earlier++) {
        int64_t other = cc_moe_index(launch, earlier);
        leads &= (uint64_t)other - first_expert >= launch->local_experts;
        is_repeated |= other == index;
    }
    if (is_repeated)
        return cc_moe_refuse_choice(block, CC_MOE_REPEATED_EXPERT, choice, index);
    if (standing != CC_MOE_PRESENT)
        return standing == CC_MOE_EXCLUDED ? CC_MOE_NO_EXPERT : CC_MOE_BAD_EXPERT;
    return (uint32_t)index | (leads ? (uint32_t)CC_MOE_LEADS : 0);
}

CCOMM_INLINE void cc_moe_read_choices(const cc_moe_block_t *block, cc_moe_token_sender_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    for (uint32_t expert = block->team.rank; expert < launch->experts; expert += block->team.size)
        shared->counts[expert] = 0;
    ccomm_team_sync(block->team);
    CCOLL_NO_UNROLL
    for (uint32_t i = block->team.rank; i < launch->tokens * launch->top_k; i += block->team.size) {
        uint32_t code = cc_moe_read_choice(block, i);
        shared->choices[i] = (uint16_t)code;
        if (code % CC_MOE_LEADS < CCOMM_MOE_MAX_EXPERTS)
            ccomm_atomic_add32(&shared->counts[code % CC_MOE_LEADS], 1);
    }
    ccomm_team_sync(block->team);
}

typedef struct cc_moe_tally {
    uint32_t messages;
    uint32_t assignments;
    uint32_t for_expert;
} cc_moe_tally_t;

/* A warp counts what the choices before `end` send to a rank, and to one of its experts. */
CCOMM_INLINE cc_moe_tally_t cc_moe_count(const cc_moe_launch_t *launch, const uint16_t *choices,
                                         uint32_t end, uint32_t rank, uint32_t expert)
{
    ccomm_team_t warp = ccomm_team_warp();
    cc_moe_tally_t tally = {0, 0, 0};
    for (uint32_t i = warp.rank; i < end; i += warp.size) {
        uint32_t local = choices[i] % CC_MOE_LEADS - rank * launch->local_experts;
        tally.messages += local < launch->local_experts && choices[i] >= CC_MOE_LEADS;
        tally.assignments += local < launch->local_experts;
        tally.for_expert += local == expert;
    }
    tally.messages = cc_moe_warp_sum(tally.messages);
    tally.assignments = cc_moe_warp_sum(tally.assignments);
    tally.for_expert = cc_moe_warp_sum(tally.for_expert);
    return tally;
}

/* A warp writes the start of a rank's area. */
CCOMM_INLINE void cc_moe_write_counts(const cc_moe_block_t *block,
                                      const cc_moe_token_sender_t *shared, uint32_t rank)
{
    const cc_moe_launch_t *launch = block->launch;
    if (cc_moe_standing(launch, rank) != CC_MOE_PRESENT)
        return;
    ccomm_team_t warp = ccomm_team_warp();
    cc_moe_peer_t *peer = &launch->table[rank];
    uint32_t *counts = (uint32_t *)(void *)(peer->outbox + cc_moe_token_area(block));
    cc_moe_tally_t all =
        cc_moe_count(launch, shared->choices, launch->tokens * launch->top_k, rank, 0);
    for (uint32_t expert = warp.rank; expert < launch->local_experts; expert += warp.size)
        counts[expert] = shared->counts[rank * launch->local_experts + expert];
    if (warp.rank != 0)
        return;
    counts[launch->local_experts] = all.assignments;
    counts[launch->local_experts + 1] = launch->layer;
    peer->bytes_to_send = all.messages == 0 ? launch->assignments_offset
                                            : launch->messages_offset +
                                                  (uint64_t)all.messages * launch->message_bytes;
}

/*
 * A warp finds where a choice goes, and gives the message that the token must fill for it, or null.
 * Blocks may share a token, and only one of them `records` its choices.
 */
CCOMM_INLINE char *cc_moe_route_choice(const cc_moe_block_t *block, const uint16_t *choices,
                                       uint32_t choice, bool records)
{
    const cc_moe_launch_t *launch = block->launch;
    uint32_t expert = choices[choice] % CC_MOE_LEADS;
    bool leads = choices[choice] >= CC_MOE_LEADS;
    records &= ccomm_team_warp().rank == 0;
    cc_moe_route_t route = {(uint16_t)expert, 0};
    char *message = NULL;
    if (expert < CCOMM_MOE_MAX_EXPERTS) {
        uint32_t rank = expert / launch->local_experts;
        uint32_t local = expert % launch->local_experts;
        char *area = launch->table[rank].outbox + cc_moe_token_area(block);
        cc_moe_tally_t before = cc_moe_count(launch, choices, choice, rank, local);
        cc_moe_assignment_t assignment = {(uint16_t)(before.messages - !leads), (uint16_t)local,
                                          (uint16_t)before.for_expert,
                                          (uint16_t)(choice / launch->top_k)};
        route.rank = (uint16_t)rank;
        route.assignment = (uint16_t)before.assignments;
        if (records)
            ((cc_moe_assignment_t *)(void *)(area + launch->assignments_offset))[route.assignment] =
                assignment;
        if (leads)
            message =
                area + launch->messages_offset + (uint64_t)before.messages * launch->message_bytes;
    }
    if (records)
        launch->routes[choice] = route;
    return message;
}

/* Turns the vectors of one thread of a group into codes, and gives the group's scale. */
CCOMM_INLINE float cc_moe_quantize(ccomm_type_t type, const ccoll_vector_t *vectors,
                                   uint64_t *codes)
{
    const float largest_code = 448;
    float largest = 1e-4f; /* So that a group of zeros has a scale too. */
    CCOLL_UNROLL
    for (uint32_t word = 0; word < 2 * CC_MOE_LANE_VECTORS; word++) {
        ccoll_wide_t wide = ccoll_widen(type, vectors[word / 2].words[word % 2]);
        CCOLL_EACH(4)
        {
            float magnitude = ccoll_float(wide.at[i] & CCOLL_MAGNITUDE);
            largest = magnitude > largest ? magnitude : largest;
        }
    }
    largest = cc_moe_group_max(largest);
    float factor = largest_code / largest;
    CCOLL_UNROLL
    for (uint32_t vector = 0; vector < CC_MOE_LANE_VECTORS; vector++) {
        codes[vector] = 0;
        CCOLL_EACH(4)
        {
            ccoll_wide_t wide = ccoll_widen(type, vectors[vector].words[i / 2]);
            codes[vector] |= (uint64_t)ccoll_to_fp8_pair(
                                 CCOMM_FLOAT8_E4M3, ccoll_float(wide.at[i % 2 * 2]) * factor,
                                 ccoll_float(wide.at[i % 2 * 2 + 1]) * factor)
                             << 16 * i;
        }
    }
    return largest / largest_code;
}

/* One thread's part of a group: consecutive vectors from the byte `column` of a token. */
typedef struct cc_moe_piece {
    uint32_t token;
    uint32_t column;
} cc_moe_piece_t;

CCOMM_INLINE cc_moe_piece_t cc_moe_place_piece(uint32_t piece, uint32_t groups_in_a_token)
{
    uint32_t in_a_token = groups_in_a_token * CC_MOE_LANES;
    cc_moe_piece_t place = {piece / in_a_token,
                            piece % in_a_token * CC_MOE_LANE_VECTORS * CC_MOE_VECTOR_BYTES};
    return place;
}

CCOMM_INLINE void cc_moe_send_piece(const cc_moe_launch_t *launch, char *const *messages,
                                    uint32_t count, uint32_t column, const ccoll_vector_t *vectors)
{
    uint64_t codes[CC_MOE_LANE_VECTORS] = {0};
    float scale = 0;
    if (launch->scale_count != 0)
        scale = launch->type == CCOMM_BFLOAT16 ? cc_moe_quantize(CCOMM_BFLOAT16, vectors, codes)
                                               : cc_moe_quantize(CCOMM_FLOAT16, vectors, codes);
    const uint32_t group_bytes = CC_MOE_GROUP_VECTORS * CC_MOE_VECTOR_BYTES;
    CCOLL_NO_UNROLL
    for (uint32_t k = 0; k < count; k++) {
        char *message = messages[k];
        if (!message)
            continue;
        if (launch->scale_count == 0) {
            CCOLL_EACH(CC_MOE_LANE_VECTORS)
            if (column + i * CC_MOE_VECTOR_BYTES < launch->row_bytes)
                ((ccoll_vector_t *)(void *)(message + column))[i] = vectors[i];
            continue;
        }
        CCOLL_EACH(CC_MOE_LANE_VECTORS)((ccoll_word_t *)(void *)(message + column / 2))[i] =
            codes[i];
        if (column % group_bytes == 0)
            ((float *)(void *)(message + launch->row_bytes / 2))[column / group_bytes] = scale;
    }
}

/* Loads and converts each token once, and stores it for each rank that it goes to. */
CCOMM_INLINE void cc_moe_send_batch(const cc_moe_block_t *block, char *const *messages,
                                    cc_moe_batch_t batch, uint32_t in_a_token)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t stride = block->team.size;
    const uint32_t end = batch.groups.end * CC_MOE_LANES;
    /* A warp stays together for its shuffles, even if only its first group exists. */
    const uint32_t end_of_warp = end + ccomm_team_warp().rank;
    CCOLL_NO_UNROLL
    for (uint32_t first = batch.groups.first * CC_MOE_LANES + block->team.rank; first < end_of_warp;
         first += CC_MOE_DEPTH * stride) {
        ccoll_vector_t vectors[CC_MOE_DEPTH][CC_MOE_LANE_VECTORS] = {{{{0}}}};
        CCOLL_UNROLL
        for (uint32_t turn = 0; turn < CC_MOE_DEPTH; turn++) {
            cc_moe_piece_t piece = cc_moe_place_piece(first + turn * stride, in_a_token);
            CCOLL_EACH(CC_MOE_LANE_VECTORS)
            {
                uint32_t column = piece.column + i * CC_MOE_VECTOR_BYTES;
                if (first + turn * stride < end && column < launch->row_bytes)
                    vectors[turn][i] = ccoll_load_streaming(
                        launch->input + (uint64_t)piece.token * launch->row_bytes + column);
            }
        }
        CCOLL_UNROLL
        for (uint32_t turn = 0; turn < CC_MOE_DEPTH; turn++) {
            cc_moe_piece_t piece = cc_moe_place_piece(first + turn * stride, in_a_token);
            if (first + turn * stride < end_of_warp)
                cc_moe_send_piece(
                    launch, messages + (piece.token - batch.tokens.first) * launch->top_k,
                    first + turn * stride < end ? launch->top_k : 0, piece.column, vectors[turn]);
        }
    }
}

/* Starts to load the indices and the block's first tokens, which routing does not wait for. */
CCOMM_INLINE void cc_moe_prefetch_inputs(const cc_moe_block_t *block)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t rank = block->team.rank;
    if (rank < launch->tokens * launch->top_k)
        ccoll_prefetch((const char *)launch->indices +
                       (rank << (launch->has_wide_indices ? 3 : 2)));
    const uint32_t in_a_token = cc_moe_groups_in_a_token(launch);
    cc_moe_range_t groups = cc_moe_share_groups(block, in_a_token);
    uint64_t at =
        (uint64_t)(groups.first / in_a_token) * launch->row_bytes + rank * CCOLL_PREFETCH_BYTES;
    if (at < (uint64_t)((groups.end + in_a_token - 1) / in_a_token) * launch->row_bytes)
        ccoll_prefetch_l2(launch->input + at);
}

CCOMM_INLINE void cc_moe_send_tokens(cc_moe_block_t *block, cc_moe_token_sender_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    cc_moe_prefetch_inputs(block);
    if (!cc_moe_begin(block, CC_MOE_SEND_TOKENS))
        return;
    cc_moe_read_choices(block, shared);
    const uint32_t warps = cc_moe_warps(block);
    /* The first blocks have the fewest earlier choices to count, and so the most time to spare. */
    CCOLL_NO_UNROLL
    for (uint32_t rank = cc_moe_warp_in_grid(block); rank < launch->peers.size;
         rank += warps * launch->blocks)
        cc_moe_write_counts(block, shared, rank);
    const uint32_t in_a_token = cc_moe_groups_in_a_token(launch);
    for (cc_moe_range_t groups = cc_moe_share_groups(block, in_a_token);
         groups.first < groups.end;) {
        cc_moe_batch_t batch = cc_moe_take_batch(launch, &groups, in_a_token);
        uint32_t first = batch.tokens.first * launch->top_k;
        CCOLL_NO_UNROLL
        for (uint32_t choice = first + cc_moe_warp_in_block(block);
             choice < batch.tokens.end * launch->top_k; choice += warps) {
            bool has_start = choice / launch->top_k * in_a_token >= batch.groups.first;
            char *message = cc_moe_route_choice(block, shared->choices, choice, has_start);
            if (ccomm_team_warp().rank == 0)
                shared->messages[choice - first] = message;
        }
        ccomm_team_sync(block->team);
        cc_moe_send_batch(block, shared->messages, batch, in_a_token);
        if (groups.first < groups.end)
            ccomm_team_sync(block->team);
    }
    if (!cc_moe_end(block, CC_MOE_SEND_TOKENS))
        return;
    if (block->team.rank == 0) {
        launch->state->tokens = launch->tokens;
        launch->state->layer = launch->layer;
    }
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < launch->peers.size; rank += block->team.size)
        cc_moe_deliver(launch, rank, cc_moe_token_area(block), CC_MOE_TOKENS_WORD, block->step);
}

/* Receiving tokens. */

/* Waits for every source, even after one has failed, since the others' areas depend on it. */
CCOMM_INLINE bool cc_moe_await_tokens(const cc_moe_block_t *block, cc_moe_token_receiver_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = block->team.rank; rank < launch->peers.size; rank += block->team.size) {
        uint64_t seen = 0;
        cc_moe_standing_t standing =
            cc_moe_await(launch, rank, CC_MOE_TOKENS_WORD, block->step, &seen);
        status = standing == CC_MOE_MISSING ? CCOMM_ERR_PEER_LOST : status;
        shared->areas[rank] = standing == CC_MOE_PRESENT
                                  ? launch->table[rank].inbox + cc_moe_token_area(block)
                                  : NULL;
    }
    return ccomm_team_agree(block->team, status) == CCOMM_OK;
}

/* Turns counts that are `stride` apart into the sums of those before each, and gives their total.
 */
CCOMM_INLINE uint32_t cc_moe_scan(uint32_t *counts, uint32_t length, uint32_t stride)
{
    uint32_t total = 0;
    for (uint32_t i = 0; i < length; i++) {
        uint32_t count = counts[i * stride];
        counts[i * stride] = total;
        total += count;
    }
    return total;
}

/* Reads the start of each source's area. It gives false if one is of another layer. */
CCOMM_INLINE bool cc_moe_read_counts(const cc_moe_block_t *block, cc_moe_token_receiver_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t experts = launch->local_experts;
    const uint32_t layer = launch->state->layer;
    ccomm_status_t status = CCOMM_OK;
    for (uint32_t i = block->team.rank; i < launch->peers.size * (experts + 2);
         i += block->team.size) {
        uint32_t rank = i / (experts + 2);
        uint32_t index = i % (experts + 2);
        const uint32_t *words = (const uint32_t *)(const void *)shared->areas[rank];
        uint32_t word = words ? words[index] : 0;
        if (index < experts) {
            shared->first_rows[rank * experts + index] = word;
        } else if (index == experts) {
            shared->first_replies[rank] = word;
        } else if (words && word != layer) {
            cc_moe_report(launch, CC_MOE_OTHER_LAYER, rank, word);
            status = CCOMM_ERR_MISMATCH;
        }
    }
    return ccomm_team_agree(block->team, status) == CCOMM_OK;
}

CCOMM_INLINE void cc_moe_place_sources(const cc_moe_block_t *block, cc_moe_token_receiver_t *shared)
{
    const uint32_t ranks = block->launch->peers.size;
    const uint32_t experts = block->launch->local_experts;
    for (uint32_t expert = block->team.rank; expert < experts; expert += block->team.size)
        shared->counts[expert] = cc_moe_scan(shared->first_rows + expert, ranks, experts);
    if (block->team.rank == block->team.size - 1)
        shared->first_replies[ranks] = cc_moe_scan(shared->first_replies, ranks, 1);
    ccomm_team_sync(block->team);
}

CCOMM_INLINE uint32_t cc_moe_find_source(const uint32_t *first_replies, uint32_t ranks,
                                         uint32_t reply)
{
    cc_moe_range_t range = {0, ranks};
    while (range.end - range.first > 1) {
        uint32_t middle = (range.first + range.end) / 2;
        if (first_replies[middle] <= reply)
            range.first = middle;
        else
            range.end = middle;
    }
    return range.first;
}

CCOMM_INLINE void cc_moe_copy_scales(const cc_moe_launch_t *launch, const char *message,
                                     uint32_t expert, uint32_t row)
{
    ccomm_team_t warp = ccomm_team_warp();
    const float *from = (const float *)(const void *)(message + launch->row_bytes / 2);
    uint64_t stride = launch->transposes_scales ? launch->capacity : 1;
    uint64_t first = (uint64_t)expert * launch->capacity * launch->scale_count +
                     (launch->transposes_scales ? row : (uint64_t)row * launch->scale_count);
    for (uint32_t i = warp.rank; i < launch->scale_count; i += warp.size)
        launch->scales[first + i * stride] = from[i];
}

CCOMM_INLINE uint32_t cc_moe_token_bytes(const cc_moe_launch_t *launch)
{
    return launch->scale_count != 0 ? launch->row_bytes / 2 : launch->row_bytes;
}

/* A warp gives a slice of one token to one expert. The first slice's also does the rest. */
CCOMM_INLINE void cc_moe_pack_token(const cc_moe_block_t *block,
                                    const cc_moe_token_receiver_t *shared, uint32_t reply,
                                    uint32_t slice)
{
    const cc_moe_launch_t *launch = block->launch;
    uint32_t source = cc_moe_find_source(shared->first_replies, launch->peers.size, reply);
    uint32_t index = reply - shared->first_replies[source];
    const char *area = shared->areas[source];
    cc_moe_assignment_t assignment =
        ((const cc_moe_assignment_t *)(const void *)(area + launch->assignments_offset))[index];
    uint32_t place =
        shared->first_rows[source * launch->local_experts + assignment.expert] + assignment.place;
    bool fits = place < launch->capacity;
    uint32_t row = fits ? assignment.expert * launch->capacity + place : CCOMM_NOWHERE;
    if (slice == 0 && ccomm_team_warp().rank == 0) {
        cc_moe_reply_t owed = {row, {(uint16_t)source, (uint16_t)index}};
        launch->replies[reply] = owed;
        if (!fits)
            ccomm_atomic_swap(&launch->table[source].overflow_step, block->step);
        else if (launch->origins)
            launch->origins[row] = (int32_t)(source * launch->max_tokens + assignment.token);
    }
    if (!fits)
        return;
    const char *message =
        area + launch->messages_offset + (uint64_t)assignment.message * launch->message_bytes;
    uint32_t bytes = cc_moe_token_bytes(launch);
    /* The scales arrive in L1 while the slice is copied. */
    uint32_t lane = ccomm_team_warp().rank;
    if (slice == 0 && lane * CCOLL_SECTOR_BYTES < launch->scale_count * sizeof(float))
        ccoll_prefetch(message + bytes + lane * CCOLL_SECTOR_BYTES);
    cc_moe_copy_slice(launch->output + (uint64_t)row * bytes, message, bytes, slice);
    if (slice == 0)
        cc_moe_copy_scales(launch, message, assignment.expert, place);
}

/* `counts` is null after a failure. */
CCOMM_INLINE void cc_moe_give_counts(const cc_moe_block_t *block, const uint32_t *counts)
{
    const cc_moe_launch_t *launch = block->launch;
    for (uint32_t i = block->team.rank; i < launch->local_experts; i += block->team.size) {
        uint32_t count = counts ? counts[i] : 0;
        launch->counts[i] = (int32_t)cc_moe_min(count, launch->capacity);
        if (count > launch->capacity)
            cc_moe_report(launch, CC_MOE_OVERFLOW, i, count);
    }
}

CCOMM_INLINE void cc_moe_receive_tokens(cc_moe_block_t *block, cc_moe_token_receiver_t *shared)
{
    const cc_moe_launch_t *launch = block->launch;
    const uint32_t ranks = launch->peers.size;
    if (!cc_moe_begin(block, CC_MOE_RECEIVE_TOKENS)) {
        if (block->index == 0)
            cc_moe_give_counts(block, NULL);
        return;
    }
    if (cc_moe_await_tokens(block, shared) && cc_moe_read_counts(block, shared)) {
        cc_moe_place_sources(block, shared);
        const uint32_t slices = cc_moe_slices(cc_moe_token_bytes(launch));
        CCOLL_NO_UNROLL
        for (uint32_t i = cc_moe_warp_in_grid(block); i < shared->first_replies[ranks] * slices;
             i += cc_moe_warps(block) * launch->blocks)
            cc_moe_pack_token(block, shared, i / slices, i % slices);
    } else if (block->team.rank == 0) {
        ccomm_atomic_swap(&launch->state->failed_step, block->step);
    }

    /* A source may have come in time for some blocks only, so the last one decides for all. */
    if (!cc_moe_end(block, CC_MOE_RECEIVE_TOKENS))
        return;
    bool has_failed = launch->state->failed_step == block->step;
    cc_moe_give_counts(block, has_failed ? NULL : shared->counts);
    if (block->team.rank == 0)
        launch->state->replies = has_failed ? 0 : shared->first_replies[ranks];
    for (uint32_t rank = block->team.rank; rank < ranks; rank += block->team.size)
        launch->table[rank].bytes_to_send =
            has_failed ? 0
                       : (uint64_t)(shared->first_replies[rank + 1] - shared->first_replies[rank]) *
                             launch->row_bytes;
    cc_moe_flush(block);
}

#endif
