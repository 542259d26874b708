/* Reduces one chunk of several inboxes, always in their order, into several places. */
#ifndef CCOMM_COLLECTIVES_COMBINE_H
#define CCOMM_COLLECTIVES_COMBINE_H

#include <ccomm/collectives/move.h>

#define CCOLL_MAX_DEPTH 4u

/* Members `first` to `end` of a scope, at `offset` in their slots. `own` stands for `self`. */
typedef struct ccoll_side_s {
    const ccoll_link_t *links;
    char *const *targets; /* If set, `offset` counts from these and not from the links. */
    char *own;
    uint64_t offset;
    uint32_t first;
    uint32_t end;
    uint32_t self;
    bool is_partial; /* A source that holds unfinished results, in the wide form. */
} ccoll_side_t;

/* With a null `own`, this rank's slot serves as any other's does. */
CCOMM_INLINE ccoll_side_t ccoll_side(const ccoll_group_t *group, uint64_t offset, const char *own)
{
    ccoll_side_t side = {
        group->links, 0, (char *)own, offset, 0, group->size, own ? group->self : CCOMM_NOWHERE,
        false};
    return side;
}

CCOMM_INLINE ccoll_side_t ccoll_only(ccoll_side_t side, uint32_t member)
{
    side.first = member;
    side.end = member + 1;
    return side;
}

CCOMM_INLINE const char *ccoll_source(const ccoll_side_t *side, uint32_t member)
{
    return member == side->self ? side->own : side->links[member].in + side->offset;
}

CCOMM_INLINE char *ccoll_sink(const ccoll_side_t *side, uint32_t member)
{
    if (member == side->self)
        return side->own;
    return (side->targets ? side->targets[member] : side->links[member].out) + side->offset;
}

/* One member's `depth` vectors of a chunk, `stride` bytes apart. Those past `end` are left out. */
typedef struct ccoll_stripe {
    uint32_t at;
    uint32_t stride;
    uint32_t end;
    uint32_t depth;
} ccoll_stripe_t;

CCOMM_INLINE void ccoll_load_stripe(ccoll_stripe_t stripe, const char *from,
                                    ccoll_vector_t *vectors)
{
    CCOLL_EACH(stripe.depth)
    {
        uint32_t at = stripe.at + i * stripe.stride;
        if (at < stripe.end)
            vectors[i] = *(const ccoll_vector_t *)(const void *)(from + at);
    }
}

CCOMM_INLINE void ccoll_store_stripe(ccoll_stripe_t stripe, char *to, const ccoll_vector_t *vectors)
{
    CCOLL_EACH(stripe.depth)
    {
        uint32_t at = stripe.at + i * stripe.stride;
        if (at < stripe.end)
            *(ccoll_vector_t *)(void *)(to + at) = vectors[i];
    }
}

/* Loads each source while it folds the one before. If an average overflows, it stores nothing. */
CCOMM_INLINE bool ccoll_combine_stripe(ccoll_stripe_t stripe, const ccoll_side_t *from,
                                       const ccoll_side_t *to, ccomm_type_t type, ccomm_op_t op,
                                       uint32_t divisor)
{
    ccoll_vector_t next[CCOLL_MAX_DEPTH] = {{{0}}};
    ccoll_wide_t held[2 * CCOLL_MAX_DEPTH] = {{{0}}};
    ccoll_load_stripe(stripe, ccoll_source(from, from->first), next);
    CCOLL_NO_UNROLL
    for (uint32_t member = from->first; member < from->end; member++) {
        ccoll_vector_t now[CCOLL_MAX_DEPTH] = {{{0}}};
        CCOLL_EACH(stripe.depth) now[i] = next[i];
        if (member + 1 < from->end)
            ccoll_load_stripe(stripe, ccoll_source(from, member + 1), next);
        CCOLL_EACH(2 * stripe.depth)
        {
            ccoll_wide_t wide = ccoll_widen(type, now[i / 2].words[i % 2]);
            if (member == from->first)
                held[i] = wide;
            else
                ccoll_fold(type, op, &held[i], wide);
        }
    }
    bool has_overflowed = false;
    if (ccoll_may_overflow(type, divisor)) {
        CCOLL_EACH(2 * stripe.depth) has_overflowed |= ccoll_has_overflowed(type, held[i], divisor);
    }
    if (has_overflowed)
        return false;
    CCOLL_EACH(2 * stripe.depth) next[i / 2].words[i % 2] = ccoll_finish(type, held[i], divisor);
    CCOLL_NO_UNROLL
    for (uint32_t member = to->first; member < to->end; member++)
        ccoll_store_stripe(stripe, ccoll_sink(to, member), next);
    return true;
}

/* Gives the place of the member's first vector that it has left undone, if that is below `bytes`.
 */
CCOMM_INLINE uint32_t ccoll_combine_vectors(ccoll_crew_t crew, const ccoll_side_t *from,
                                            const ccoll_side_t *to, uint32_t bytes, uint32_t depth,
                                            ccomm_type_t type, ccomm_op_t op, uint32_t divisor)
{
    const uint32_t vector = sizeof(ccoll_vector_t);
    ccoll_stripe_t stripe = {crew.rank * vector, crew.size * vector, bytes, depth};
    CCOLL_NO_UNROLL
    while (stripe.at < bytes && ccoll_combine_stripe(stripe, from, to, type, op, divisor))
        stripe.at += depth * stripe.stride;
    return stripe.at;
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

CCOMM_INLINE ccoll_wide_t ccoll_source_word(ccomm_type_t type, const ccoll_side_t *from,
                                            uint32_t member, uint32_t at, uint32_t left)
{
    const char *source = ccoll_source(from, member);
    return from->is_partial ? ccoll_load_wide(source, at, ccoll_widening(type))
                            : ccoll_widen(type, ccoll_load(source + at, left));
}

/* For any alignment, a chunk's tail, partial results, and averages that overflow. */
CCOMM_INLINE void ccoll_combine_word(const ccomm_plan_t *plan, const ccoll_side_t *from,
                                     const ccoll_side_t *to, uint32_t at, uint32_t left)
{
    ccomm_type_t type = plan->type;
    uint32_t divisor = ccoll_divisor(plan);
    ccoll_wide_t held = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t member = from->first; member < from->end; member++) {
        ccoll_wide_t wide = ccoll_source_word(type, from, member, at, left);
        if (member == from->first)
            held = wide;
        else
            ccoll_fold(type, plan->op, &held, wide);
    }
    uint64_t word = ccoll_finish(type, held, divisor);
    if (ccoll_has_overflowed(type, held, divisor)) {
        ccoll_scaled_t scaled = {{0}};
        CCOLL_NO_UNROLL
        for (uint32_t member = from->first; member < from->end; member++)
            scaled = ccoll_add_scaled(type, scaled, ccoll_source_word(type, from, member, at, left),
                                      divisor, from->is_partial);
        word = ccoll_finish_mean(type, held, scaled, divisor);
    }
    CCOLL_NO_UNROLL
    for (uint32_t member = to->first; member < to->end; member++)
        ccoll_store(ccoll_sink(to, member) + at, left, word);
}

CCOLL_OUTLINE void ccoll_combine(ccoll_crew_t crew, const ccomm_plan_t *plan, ccoll_side_t from,
                                 ccoll_side_t to, uint32_t bytes)
{
    ccomm_type_t type = plan->type;
    uint32_t divisor = ccoll_divisor(plan);
    bool is_plain = ((uintptr_t)from.own | (uintptr_t)to.own) % sizeof(ccoll_vector_t) == 0 &&
                    (ccoll_widening(type) == 1 || !from.is_partial);
    uint32_t body = is_plain ? bytes - bytes % (uint32_t)sizeof(ccoll_vector_t) : 0;
    bool adds = ccoll_adds(plan->op);

    uint32_t undone;
    if (adds && type == CCOMM_FLOAT32)
        undone =
            ccoll_combine_vectors(crew, &from, &to, body, 4, CCOMM_FLOAT32, CCOMM_OP_SUM, divisor);
    else if (adds && type == CCOMM_BFLOAT16)
        undone =
            ccoll_combine_vectors(crew, &from, &to, body, 4, CCOMM_BFLOAT16, CCOMM_OP_SUM, divisor);
    else if (adds && type == CCOMM_FLOAT16)
        undone =
            ccoll_combine_vectors(crew, &from, &to, body, 4, CCOMM_FLOAT16, CCOMM_OP_SUM, divisor);
    else if (plan->op == CCOMM_OP_SUM && (type == CCOMM_UINT32 || type == CCOMM_INT32))
        undone = ccoll_combine_vectors(crew, &from, &to, body, 4, CCOMM_UINT32, CCOMM_OP_SUM, 1);
    else
        undone = ccoll_combine_vectors(crew, &from, &to, body, 1, type, plan->op, divisor);

    /* Word by word: the member's vectors from the first that overflowed on, and then the tail. */
    const uint32_t word = CCOLL_WORD_BYTES;
    uint32_t tail = body + crew.rank * word;
    CCOLL_NO_UNROLL
    for (uint32_t at = undone < body ? undone : tail; at < bytes;) {
        ccoll_combine_word(plan, &from, &to, at, bytes - at);
        if (at >= body) {
            at += crew.size * word;
        } else {
            at += at % (2 * word) == 0 ? word : (2 * crew.size - 1) * word;
            at = at < body ? at : tail;
        }
    }
}

/* Every rank's input to this one, from the latest meeting of all. */
CCOMM_INLINE ccoll_side_t ccoll_inputs(const ccoll_lane_t *lane, ccomm_range_t chunk)
{
    const ccomm_plan_t *plan = lane->plan;
    uint32_t rank = plan->peers.rank;
    bool is_unstaged = !ccoll_scales(plan) && ccoll_gives(plan, rank);
    return ccoll_side(&plan->groups[CCOLL_ALL], ccoll_last_slot(lane, CCOLL_ALL),
                      is_unstaged ? plan->send + ccoll_input(plan, chunk, rank).offset : 0);
}

/* This rank's output, and nothing else. */
CCOMM_INLINE ccoll_side_t ccoll_own_output(const ccomm_plan_t *plan, ccomm_range_t chunk)
{
    uint32_t rank = plan->peers.rank;
    return ccoll_only(ccoll_side(&plan->groups[CCOLL_ALL], 0, ccoll_output(plan, chunk, rank)),
                      rank);
}

#endif
