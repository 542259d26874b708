/*
 * A team's copy between two mapped ranges of any size and alignment. It moves 16-byte vectors, with
 * several loads in flight in each thread. A copy is "skewed" if its source and target are aligned
 * differently.
 */
#ifndef CCOMM_DEVICE_IMPL_COPY_H
#define CCOMM_DEVICE_IMPL_COPY_H

#include <ccomm/device/impl/team.h>

/*
 * How many loads a thread keeps in flight. With eight, 256 threads use an SM's full bandwidth only
 * while the memory is otherwise idle. Twelve would take all of a kernel's 64 registers.
 */
#define CCOMM_IMPL_COPY_DEPTH 10u

/*
 * Warps that copy by themselves are usually many, and share a kernel with other work. So each keeps
 * fewer loads in flight, and leaves the other registers to its caller.
 */
#define CCOMM_IMPL_WARP_COPY_DEPTH 7u
#define CCOMM_IMPL_WARP_SKEWED_DEPTH 2u

#define CCOMM_IMPL_SKEWED_DEPTH 4u
#define CCOMM_IMPL_FIRST_DEPTH 4u
#define CCOMM_IMPL_VECTOR_BYTES 16u
#define CCOMM_IMPL_LINE_BYTES 128u

typedef struct __attribute__((aligned(16))) ccomm_impl_vector {
#ifdef __HIP_DEVICE_COMPILE__
    /* An array would be copied through the stack. */
    uint32_t words __attribute__((vector_size(16)));
#else
    uint32_t words[4];
#endif
} ccomm_impl_vector_t;

/* Copies vectors 0, stride, 2 * stride and so on: `depth` at most, and those below `count`. */
CCOMM_INLINE void ccomm_impl_copy_step(ccomm_impl_vector_t *to, const ccomm_impl_vector_t *from,
                                       uint32_t stride, int32_t count, uint32_t depth)
{
    ccomm_impl_vector_t held[CCOMM_IMPL_COPY_DEPTH] = {{{0}}};
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        if ((int32_t)(i * stride) < count)
            held[i] = from[(uint64_t)i * stride];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        if ((int32_t)(i * stride) < count)
            to[(uint64_t)i * stride] = held[i];
}

/* Takes steps that start `span` vectors apart, for as long as any vectors are `left`. */
CCOMM_INLINE void ccomm_impl_copy_steps(ccomm_impl_vector_t *to, const ccomm_impl_vector_t *from,
                                        int64_t left, uint32_t stride, uint32_t span)
{
    const uint32_t depth = CCOMM_IMPL_COPY_DEPTH;
    CCOMM_IMPL_NO_UNROLL
    for (; left > (int64_t)(depth - 1) * stride; left -= span) {
        ccomm_impl_copy_step(to, from, stride, (int32_t)(depth * stride), depth);
        to += span;
        from += span;
    }
    /* Predicates cost issue slots, so the shallower step is faster where it is enough. */
    if (left > (int64_t)4 * stride)
        ccomm_impl_copy_step(to, from, stride, (int32_t)left, depth - 1);
    else if (left > 0)
        ccomm_impl_copy_step(to, from, stride, (int32_t)left, 4);
}

/* A small loop of steps that all have predicates. No step reaches more than `span` vectors on. */
CCOMM_INLINE void ccomm_impl_copy_checked_steps(ccomm_impl_vector_t *to,
                                                const ccomm_impl_vector_t *from, uint32_t first,
                                                uint64_t count, uint32_t stride, uint32_t span,
                                                uint32_t depth)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t at = first; at < count; at += span)
        ccomm_impl_copy_step(to + at, from + at, stride,
                             (int32_t)(count - at < span ? count - at : span), depth);
}

/*
 * In each step, every whole warp of `lanes` members takes a consecutive run of vectors. A member's
 * vectors then lie at constant distances, and their addresses take no registers. A short warp takes
 * part only if it is the whole team.
 */
CCOMM_INLINE void ccomm_impl_copy_vectors(ccomm_team_t team, uint32_t lanes,
                                          ccomm_impl_vector_t *to, const ccomm_impl_vector_t *from,
                                          uint64_t count)
{
    const uint32_t depth = CCOMM_IMPL_COPY_DEPTH;
    uint32_t members = team.size - team.size % lanes;
    uint32_t first = team.rank * depth - team.rank % lanes * (depth - 1);
    if (team.kind == CCOMM_IMPL_THREAD) {
        ccomm_impl_copy_steps(to, from, (int64_t)count, 1, depth);
    } else if (team.kind == CCOMM_IMPL_WARP) {
        uint32_t span = members != 0 ? CCOMM_IMPL_WARP_COPY_DEPTH * lanes : team.size;
        ccomm_impl_copy_checked_steps(to, from, team.rank, count, lanes, span,
                                      CCOMM_IMPL_WARP_COPY_DEPTH);
    } else if (team.kind != CCOMM_IMPL_WARPS && members == 0) {
        ccomm_impl_copy_checked_steps(to, from, team.rank, count, team.size, 4 * team.size, 4);
    } else if ((team.rank < members) & (first < count)) {
        ccomm_impl_copy_steps(to + first, from + first, (int64_t)(count - first), lanes,
                              members * depth);
    }
}

/*
 * While the memory is busy, a small block has too few registers to cover its latency. So a long put
 * takes the even cache lines in one step, with loads that make L2 fetch the odd lines too, and
 * takes those in the next step, from L2. A separate prefetch would do the same, but its requests
 * would share the SM's way to L2 with the stores, which nearly fill it.
 *
 * Both ranges start at a cache line, and `members` is a multiple of 32. This copies only whole
 * pairs of steps, and leaves in its arguments what remains.
 */
CCOMM_INLINE void ccomm_impl_copy_line_pairs(uint32_t member, uint32_t members, char **to,
                                             const char **from, uint64_t *bytes)
{
    const uint32_t lanes = 32;
    const uint32_t stride = 2 * lanes * CCOMM_IMPL_VECTOR_BYTES;
    const uint32_t span = members / lanes * CCOMM_IMPL_COPY_DEPTH * stride;
    uint32_t in_warp = member % lanes * CCOMM_IMPL_VECTOR_BYTES;
    uint32_t first = member / lanes * CCOMM_IMPL_COPY_DEPTH * stride + 2 * in_warp -
                     in_warp % CCOMM_IMPL_LINE_BYTES;
    CCOMM_IMPL_NO_UNROLL
    for (; *bytes >= span; *bytes -= span, *to += span, *from += span) {
        CCOMM_IMPL_UNROLL
        for (uint32_t odd = 0; odd < 2; odd++) {
            uint64_t at = first + (uint64_t)odd * CCOMM_IMPL_LINE_BYTES;
            ccomm_impl_vector_t held[CCOMM_IMPL_COPY_DEPTH];
            CCOMM_IMPL_UNROLL
            for (uint32_t i = 0; i < CCOMM_IMPL_COPY_DEPTH; i++)
                ccomm_impl_load_with_neighbour(held[i].words, *from + at + (uint64_t)i * stride);
            CCOMM_IMPL_UNROLL
            for (uint32_t i = 0; i < CCOMM_IMPL_COPY_DEPTH; i++)
                *(ccomm_impl_vector_t *)(void *)(*to + at + (uint64_t)i * stride) = held[i];
        }
    }
}

CCOMM_INLINE bool ccomm_impl_may_pair_lines(ccomm_team_t team, const char *to, const char *from)
{
    bool several_warps = (team.kind == CCOMM_IMPL_BLOCK) | (team.kind == CCOMM_IMPL_WARPS);
    bool aligned = ((uintptr_t)to | (uintptr_t)from) % CCOMM_IMPL_LINE_BYTES == 0;
    return several_warps && ccomm_impl_can_step(team) && aligned &&
           ccomm_impl_has_neighbour_loads(from);
}

/* Gives the 16 bytes that start `skew` bytes into `low` and continue in `high`. */
CCOMM_INLINE ccomm_impl_vector_t ccomm_impl_realign(ccomm_impl_vector_t low,
                                                    ccomm_impl_vector_t high, uint32_t skew)
{
    uint32_t words[8] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                         high.words[0], high.words[1], high.words[2], high.words[3]};
    /* These loops select, because indexing by a variable would put the array in local memory. */
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < 6; i++)
        words[i] = skew & 8 ? words[i + 2] : words[i];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < 5; i++)
        words[i] = skew & 4 ? words[i + 1] : words[i];

    ccomm_impl_vector_t result;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < 4; i++)
        result.words[i] = ccomm_impl_funnel_shift(words[i], words[i + 1], (skew & 3) * 8);
    return result;
}

/*
 * Builds each target vector from the two aligned source vectors that it overlaps, and so reads
 * `count` + 1 of them.
 */
CCOMM_INLINE void ccomm_impl_copy_skewed(uint32_t member, uint32_t members, ccomm_impl_vector_t *to,
                                         const ccomm_impl_vector_t *from, uint32_t skew,
                                         uint64_t count, uint32_t depth)
{
    const uint32_t span = depth * members;
    uint64_t at = member;
    CCOMM_IMPL_NO_UNROLL
    for (; at + span - members < count; at += span) {
        ccomm_impl_vector_t held[CCOMM_IMPL_SKEWED_DEPTH];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_SKEWED_DEPTH; i++)
            if (i < depth)
                held[i] =
                    ccomm_impl_realign(from[at + i * members], from[at + i * members + 1], skew);
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_SKEWED_DEPTH; i++)
            if (i < depth)
                to[at + i * members] = held[i];
    }
    CCOMM_IMPL_NO_UNROLL
    for (; at < count; at += members)
        to[at] = ccomm_impl_realign(from[at], from[at + 1], skew);
}

/*
 * Does one member's part of a copy, where a whole warp has `lanes`. It touches no byte outside the
 * two ranges.
 */
CCOMM_INLINE void ccomm_impl_copy_interleaved(ccomm_team_t team, uint32_t lanes, char *to,
                                              const char *from, uint64_t bytes)
{
    uint32_t member = team.rank;
    uint32_t members = team.size;
    bool by_warp = team.kind == CCOMM_IMPL_WARP;
    const uint32_t odd = CCOMM_IMPL_VECTOR_BYTES - 1;
    if (CCOMM_IMPL_UNLIKELY((uint32_t)((uintptr_t)to | (uintptr_t)from | bytes) & odd)) {
        uint32_t skew = (uint32_t)((uintptr_t)from - (uintptr_t)to) & odd;
        /*
         * A skewed copy reads up to a vector past each end of its body, so the head and the tail,
         * which go byte by byte, each take a vector more.
         */
        uint32_t margin = skew ? CCOMM_IMPL_VECTOR_BYTES : 0;
        uint32_t head = ((uint32_t)(0 - (uintptr_t)to) & odd) + margin;
        uint64_t body = bytes > head + margin ? (bytes - head - margin) & ~(uint64_t)odd : 0;
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t i = member; i < (uint32_t)(bytes - body); i += members) {
            uint64_t at = i < head ? i : i + body;
            to[at] = from[at];
        }
        if (body == 0)
            return;
        to += head;
        from += head;
        bytes = body;
        if (skew) {
            /* NOLINTBEGIN(clang-analyzer-core.NullPointerArithm): only empty ranges are null. */
            ccomm_impl_copy_skewed(member, members, (ccomm_impl_vector_t *)(void *)to,
                                   (const ccomm_impl_vector_t *)(const void *)(from - skew), skew,
                                   bytes / CCOMM_IMPL_VECTOR_BYTES,
                                   by_warp ? CCOMM_IMPL_WARP_SKEWED_DEPTH
                                           : CCOMM_IMPL_SKEWED_DEPTH);
            /* NOLINTEND(clang-analyzer-core.NullPointerArithm) */
            return;
        }
    }
    ccomm_impl_copy_vectors(team, lanes, (ccomm_impl_vector_t *)(void *)to,
                            (const ccomm_impl_vector_t *)(const void *)from,
                            bytes / CCOMM_IMPL_VECTOR_BYTES);
}

/*
 * Copies the first step of an aligned range if that is `allowed`, and gives the bytes that the team
 * moved. It has no branch, because a branch takes as long as a dozen other instructions.
 */
CCOMM_INLINE uint32_t ccomm_impl_copy_first(ccomm_team_t team, bool allowed, char *to,
                                            const char *from, uint64_t bytes)
{
    uint32_t odd = (uint32_t)((uintptr_t)to | (uintptr_t)from | bytes) % CCOMM_IMPL_VECTOR_BYTES;
    uint32_t most = team.size * CCOMM_IMPL_FIRST_DEPTH * CCOMM_IMPL_VECTOR_BYTES;
    uint32_t moved = bytes < most ? (uint32_t)bytes : most;
    moved = (allowed & ccomm_impl_can_step(team) & (odd == 0)) ? moved : 0;
    uint32_t first = ccomm_impl_first_item(team, CCOMM_IMPL_FIRST_DEPTH);
    ccomm_impl_copy_step(
        (ccomm_impl_vector_t *)(void *)to + first,
        (const ccomm_impl_vector_t *)(const void *)from + first, ccomm_impl_item_stride(team),
        (int32_t)(moved / CCOMM_IMPL_VECTOR_BYTES - first), CCOMM_IMPL_FIRST_DEPTH);
    return moved;
}

/*
 * Copies the team's slice if that is `allowed`, and does not synchronise. L2 does not keep a peer's
 * memory, so `fetches_ahead` suits only a source of this rank's own.
 */
CCOMM_INLINE void ccomm_impl_copy_if(bool allowed, ccomm_team_t team, void *to, const void *from,
                                     uint64_t bytes, bool fetches_ahead)
{
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    if (CCOMM_IMPL_ON_CPU) {
        /* A CPU thread is fastest on a range of its own. */
        ccomm_range_t part =
            ccomm_slice_range(ccomm_team_slice(team, team.rank, team.size), range.bytes);
        uint64_t at = range.offset + part.offset;
        if (allowed && part.bytes != 0)
            ccomm_impl_memcpy((char *)to + at, (const char *)from + at, part.bytes);
        return;
    }
    char *target = (char *)to + range.offset;
    const char *source = (const char *)from + range.offset;
    ccomm_impl_compiler_barrier();
    uint32_t moved = ccomm_impl_copy_first(team, allowed, target, source, range.bytes);
    if (allowed & (moved != range.bytes)) {
        /*
         * Otherwise a caller's loop would compute ahead all that a long copy needs, and keep it in
         * registers even for short ones.
         */
        CCOMM_IMPL_KEEP_NUMBER(team.rank);
        CCOMM_IMPL_KEEP_NUMBER(moved);
        CCOMM_IMPL_KEEP_NUMBER(team.size);
        uint64_t left = range.bytes - moved;
        target += moved;
        source += moved;
        if (fetches_ahead && ccomm_impl_may_pair_lines(team, target, source))
            ccomm_impl_copy_line_pairs(team.rank, team.size, &target, &source, &left);
        ccomm_impl_copy_interleaved(team, CCOMM_IMPL_WARP_SIZE, target, source, left);
    }
    ccomm_impl_compiler_barrier();
}

CCOMM_INLINE void ccomm_impl_copy(ccomm_team_t team, void *to, const void *from, uint64_t bytes)
{
    ccomm_impl_copy_if(true, team, to, from, bytes, false);
}

#endif
