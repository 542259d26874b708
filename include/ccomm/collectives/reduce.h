/*
 * Reduces one chunk from several members' slots, always in the order of the members, and writes the
 * result to one or more destinations. The entry point is ccoll_reduce_chunk().
 */
#ifndef CCOMM_COLLECTIVES_REDUCE_H
#define CCOMM_COLLECTIVES_REDUCE_H

#include <ccomm/collectives/chunks.h>

#define CCOLL_MAX_DEPTH 4u

/*
 * The sources or the destinations of a reduction: the slots of a scope's members from `first` to
 * just before `end`, at `offset`. For member `self`, the buffer `own` is used in place of a slot.
 */
typedef struct ccoll_buffers_s {
    const ccoll_peer_slots_t *peer_slots;
    /* If set, the sources are these ranks' inputs and the destinations their outputs. */
    const ccoll_peer_buffers_t *registered;
    char *own;
    uint64_t offset;
    uint32_t first;
    uint32_t end;
    uint32_t self;
    uint32_t skipped; /* A member that is no destination, or CCOMM_NOWHERE. */
    bool is_partial;  /* The sources hold partial results, in the wide form. */
} ccoll_buffers_t;

/* All members of a scope. If `own` is null, this rank's slot is used like any other. */
CCOMM_INLINE ccoll_buffers_t ccoll_buffers(const ccoll_scope_t *scope, uint64_t offset,
                                           const char *own)
{
    ccoll_buffers_t buffers = {scope->peer_slots,
                               0,
                               (char *)own,
                               offset,
                               0,
                               scope->size,
                               own ? scope->self : CCOMM_NOWHERE,
                               CCOMM_NOWHERE,
                               false};
    return buffers;
}

CCOMM_INLINE ccoll_buffers_t ccoll_only(ccoll_buffers_t buffers, uint32_t member)
{
    buffers.first = member;
    buffers.end = member + 1;
    return buffers;
}

CCOMM_INLINE const char *ccoll_source(const ccoll_buffers_t *buffers, uint32_t member)
{
    if (member == buffers->self)
        return buffers->own;
    return (buffers->registered ? buffers->registered[member].input
                                : buffers->peer_slots[member].in) +
           buffers->offset;
}

CCOMM_INLINE char *ccoll_destination(const ccoll_buffers_t *buffers, uint32_t member)
{
    if (member == buffers->self)
        return buffers->own;
    return (buffers->registered ? buffers->registered[member].output
                                : buffers->peer_slots[member].out) +
           buffers->offset;
}

/*
 * The `depth` vectors that one thread handles at a time. They lie `stride` bytes apart from `at`
 * on, and those past `end` are left out.
 */
typedef struct ccoll_strided {
    uint32_t at;
    uint32_t stride;
    uint32_t end;
    uint32_t depth;
} ccoll_strided_t;

CCOMM_INLINE void ccoll_load_strided(ccoll_strided_t strided, const char *from,
                                     ccoll_vector_t *vectors)
{
    CCOLL_EACH(strided.depth)
    {
        uint32_t at = strided.at + i * strided.stride;
        if (at < strided.end)
            vectors[i] = *(const ccoll_vector_t *)(const void *)(from + at);
    }
}

CCOMM_INLINE void ccoll_store_strided(ccoll_strided_t strided, char *to,
                                      const ccoll_vector_t *vectors)
{
    CCOLL_EACH(strided.depth)
    {
        uint32_t at = strided.at + i * strided.stride;
        if (at < strided.end)
            *(ccoll_vector_t *)(void *)(to + at) = vectors[i];
    }
}

/* ccoll_finish() for `depth` vectors. It gives false if an average has overflowed. */
CCOMM_INLINE bool ccoll_finish_vectors(ccomm_type_t type, const ccoll_wide_t *results,
                                       uint32_t depth, uint32_t divisor, ccoll_vector_t *vectors)
{
    if (divisor == 1) {
        CCOLL_EACH(2 * depth) vectors[i / 2].words[i % 2] = ccoll_narrow(type, results[i]);
        return true;
    }
    divisor = ccoll_afresh(divisor);
    bool has_overflowed = false;
    CCOLL_EACH(2 * depth) has_overflowed |= ccoll_has_overflowed(type, results[i], divisor);
    if ((divisor & (divisor - 1)) != 0 || !ccoll_is_float(type) || type == CCOMM_FLOAT64) {
        CCOLL_EACH(2 * depth) vectors[i / 2].words[i % 2] = ccoll_finish(type, results[i], divisor);
        return !has_overflowed;
    }
    /* For a power of two this gives the same bits, and a GPU is slow to convert to doubles. */
    ccoll_wide_t reciprocal;
    CCOLL_EACH(8) reciprocal.at[i] = 2 * ccoll_float_bits(1) - ccoll_float_bits((float)divisor);
    CCOLL_EACH(2 * depth)
    {
        ccoll_wide_t mean = results[i];
        ccoll_apply_op(type, CCOMM_OP_PRODUCT, &mean, reciprocal);
        vectors[i / 2].words[i % 2] = ccoll_narrow(type, mean);
    }
    return !has_overflowed;
}

/*
 * Loads each source's vectors while it adds those of the previous source. If an average overflows,
 * it stores nothing and gives false.
 */
CCOMM_INLINE bool ccoll_reduce_strided(ccoll_strided_t strided, const ccoll_buffers_t *from,
                                       const ccoll_buffers_t *to, ccomm_type_t type, ccomm_op_t op,
                                       uint32_t divisor)
{
    ccoll_vector_t next[CCOLL_MAX_DEPTH] = {{{0}}};
    ccoll_wide_t result[2 * CCOLL_MAX_DEPTH] = {{{0}}};
    ccoll_load_strided(strided, ccoll_source(from, from->first), next);
    CCOLL_NO_UNROLL
    for (uint32_t member = from->first; member < from->end; member++) {
        ccoll_vector_t now[CCOLL_MAX_DEPTH] = {{{0}}};
        CCOLL_EACH(strided.depth) now[i] = next[i];
        if (member + 1 < from->end)
            ccoll_load_strided(strided, ccoll_source(from, member + 1), next);
        CCOLL_EACH(2 * strided.depth)
        {
            ccoll_wide_t wide = ccoll_widen(type, now[i / 2].words[i % 2]);
            if (member == from->first)
                result[i] = wide;
            else
                ccoll_apply_op(type, op, &result[i], wide);
        }
    }
    if (!ccoll_finish_vectors(type, result, strided.depth, divisor, next))
        return false;
    CCOLL_NO_UNROLL
    for (uint32_t member = to->first; member < to->end; member++)
        if (member != to->skipped)
            ccoll_store_strided(strided, ccoll_destination(to, member), next);
    return true;
}

/*
 * Reduces this thread's vectors until an average overflows. Gives the offset of its first vector
 * that remains, which is at least `bytes` if none does.
 */
CCOMM_INLINE uint32_t ccoll_reduce_vectors(ccoll_subteam_t subteam, const ccoll_buffers_t *from,
                                           const ccoll_buffers_t *to, uint32_t bytes,
                                           uint32_t depth, ccomm_type_t type, ccomm_op_t op,
                                           uint32_t divisor)
{
    const uint32_t vector = sizeof(ccoll_vector_t);
    ccoll_strided_t strided = {subteam.rank * vector, subteam.size * vector, bytes, depth};
    CCOLL_NO_UNROLL
    while (strided.at < bytes && ccoll_reduce_strided(strided, from, to, type, op, divisor))
        strided.at += depth * strided.stride;
    return strided.at;
}

CCOMM_INLINE ccoll_wide_t ccoll_load_wide(const char *from, uint32_t at, uint32_t widening)
{
    ccoll_wide_t wide = {{0}};
    CCOLL_EACH(4)
    {
        if (i < widening)
            ccoll_set_pair(&wide, i,
                           ((const ccoll_word_t *)(const void *)(from + at * widening))[i]);
    }
    return wide;
}

CCOMM_INLINE void ccoll_store_wide(char *to, uint32_t at, uint32_t widening, ccoll_wide_t wide)
{
    CCOLL_EACH(4)
    {
        if (i < widening)
            ((ccoll_word_t *)(void *)(to + at * widening))[i] = ccoll_pair(&wide, i);
    }
}

CCOMM_INLINE ccoll_wide_t ccoll_source_word(ccomm_type_t type, const ccoll_buffers_t *from,
                                            uint32_t member, uint32_t at, uint32_t left)
{
    const char *source = ccoll_source(from, member);
    return from->is_partial ? ccoll_load_wide(source, at, ccoll_widening(type))
                            : ccoll_widen(type, ccoll_load(source + at, left));
}

/*
 * The slow path, for any alignment, the end of a chunk, partial results, and averages that
 * overflow.
 */
CCOMM_INLINE void ccoll_reduce_word(const ccomm_plan_t *plan, const ccoll_buffers_t *from,
                                    const ccoll_buffers_t *to, uint32_t at, uint32_t left)
{
    ccomm_type_t type = plan->type;
    uint32_t divisor = ccoll_divisor(plan);
    ccoll_wide_t result = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t member = from->first; member < from->end; member++) {
        ccoll_wide_t wide = ccoll_source_word(type, from, member, at, left);
        if (member == from->first)
            result = wide;
        else
            ccoll_apply_op(type, plan->op, &result, wide);
    }
    uint64_t word = ccoll_finish(type, result, divisor);
    if (ccoll_has_overflowed(type, result, divisor)) {
        ccoll_scaled_t scaled = {{0}};
        CCOLL_NO_UNROLL
        for (uint32_t member = from->first; member < from->end; member++)
            scaled = ccoll_add_scaled(type, scaled, ccoll_source_word(type, from, member, at, left),
                                      divisor, from->is_partial);
        word = ccoll_finish_mean(type, result, scaled, divisor);
    }
    CCOLL_NO_UNROLL
    for (uint32_t member = to->first; member < to->end; member++)
        if (member != to->skipped)
            ccoll_store(ccoll_destination(to, member) + at, left, word);
}

/*
 * Reduces word by word what a loop over vectors has left: this thread's vectors from `undone` to
 * `body`, and then the bytes after that.
 */
CCOLL_OUTLINE void ccoll_reduce_rest(ccoll_subteam_t subteam, const ccomm_plan_t *plan,
                                     ccoll_buffers_t from, ccoll_buffers_t to, uint32_t undone,
                                     uint32_t body, uint32_t bytes)
{
    const uint32_t word = CCOLL_WORD_BYTES;
    uint32_t tail = body + subteam.rank * word;
    CCOLL_NO_UNROLL
    for (uint32_t at = undone < body ? undone : tail; at < bytes;) {
        ccoll_reduce_word(plan, &from, &to, at, bytes - at);
        if (at >= body) {
            at += subteam.size * word;
        } else {
            at += at % (2 * word) == 0 ? word : (2 * subteam.size - 1) * word;
            at = at < body ? at : tail;
        }
    }
}

CCOLL_OUTLINE void ccoll_reduce_chunk(ccoll_subteam_t subteam, const ccomm_plan_t *plan,
                                      ccoll_buffers_t from, ccoll_buffers_t to, uint32_t bytes)
{
    ccomm_type_t type = plan->type;
    uint32_t divisor = ccoll_divisor(plan);
    bool is_plain = ((uintptr_t)from.own | (uintptr_t)to.own) % sizeof(ccoll_vector_t) == 0 &&
                    (ccoll_widening(type) == 1 || !from.is_partial);
    uint32_t body = is_plain ? bytes - bytes % (uint32_t)sizeof(ccoll_vector_t) : 0;
    bool adds = ccoll_adds(plan->op);

    uint32_t undone;
    if (adds && type == CCOMM_FLOAT32)
        undone = ccoll_reduce_vectors(subteam, &from, &to, body, 4, CCOMM_FLOAT32, CCOMM_OP_SUM,
                                      divisor);
    else if (adds && type == CCOMM_BFLOAT16)
        undone = ccoll_reduce_vectors(subteam, &from, &to, body, 4, CCOMM_BFLOAT16, CCOMM_OP_SUM,
                                      divisor);
    else if (adds && type == CCOMM_FLOAT16)
        undone = ccoll_reduce_vectors(subteam, &from, &to, body, 4, CCOMM_FLOAT16, CCOMM_OP_SUM,
                                      divisor);
    else if (plan->op == CCOMM_OP_SUM && (type == CCOMM_UINT32 || type == CCOMM_INT32))
        undone = ccoll_reduce_vectors(subteam, &from, &to, body, 4, CCOMM_UINT32, CCOMM_OP_SUM, 1);
    else
        undone = ccoll_reduce_vectors(subteam, &from, &to, body, 1, type, plan->op, divisor);
    if (undone < body || body != bytes)
        ccoll_reduce_rest(subteam, plan, from, to, undone, body, bytes);
}

/* The sources that hold every rank's input for this rank, after the latest barrier of all ranks. */
CCOMM_INLINE ccoll_buffers_t ccoll_inputs(const ccoll_block_t *block, ccomm_range_t chunk)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t rank = plan->peers.rank;
    bool is_unstaged = !ccoll_scales(plan) && ccoll_has_input(plan, rank);
    return ccoll_buffers(&plan->scopes[CCOLL_ALL], ccoll_receive_offset(block, CCOLL_ALL),
                         is_unstaged ? plan->send + ccoll_input(plan, chunk, rank).offset : 0);
}

/* This rank's output as the only destination. */
CCOMM_INLINE ccoll_buffers_t ccoll_own_output(const ccomm_plan_t *plan, ccomm_range_t chunk)
{
    uint32_t rank = plan->peers.rank;
    return ccoll_only(ccoll_buffers(&plan->scopes[CCOLL_ALL], 0, ccoll_output(plan, chunk, rank)),
                      rank);
}

#endif
