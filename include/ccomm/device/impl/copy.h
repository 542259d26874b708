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
#define CCOMM_IMPL_SKEWED_DEPTH 4u
#define CCOMM_IMPL_FIRST_DEPTH 4u
#define CCOMM_IMPL_VECTOR_BYTES 16u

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

CCOMM_INLINE void ccomm_impl_copy_vectors(uint32_t member, uint32_t members,
                                          ccomm_impl_vector_t *to, const ccomm_impl_vector_t *from,
                                          uint64_t count)
{
    if (member >= count)
        return;
    to += member;
    from += member;
    if (count <= members) {
        *to = *from;
        return;
    }

    const uint32_t span = CCOMM_IMPL_COPY_DEPTH * members;
    int64_t left = (int64_t)(count - member);
    CCOMM_IMPL_NO_UNROLL
    for (; left > (int64_t)(span - members); left -= span) {
        ccomm_impl_vector_t held[CCOMM_IMPL_COPY_DEPTH];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_COPY_DEPTH; i++)
            held[i] = from[(uint64_t)i * members];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_COPY_DEPTH; i++)
            to[(uint64_t)i * members] = held[i];
        to += span;
        from += span;
    }
    /* Predicates cost issue slots, so the shallower step is faster where it is enough. */
    if (left > (int64_t)4 * members)
        ccomm_impl_copy_step(to, from, members, (int32_t)left, CCOMM_IMPL_COPY_DEPTH - 1);
    else if (left > 0)
        ccomm_impl_copy_step(to, from, members, (int32_t)left, 4);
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
                                         uint64_t count)
{
    const uint32_t span = CCOMM_IMPL_SKEWED_DEPTH * members;
    uint64_t at = member;
    CCOMM_IMPL_NO_UNROLL
    for (; at + span - members < count; at += span) {
        ccomm_impl_vector_t held[CCOMM_IMPL_SKEWED_DEPTH];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_SKEWED_DEPTH; i++)
            held[i] = ccomm_impl_realign(from[at + i * members], from[at + i * members + 1], skew);
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_SKEWED_DEPTH; i++)
            to[at + i * members] = held[i];
    }
    CCOMM_IMPL_NO_UNROLL
    for (; at < count; at += members)
        to[at] = ccomm_impl_realign(from[at], from[at + 1], skew);
}

/* Does one member's part of a copy. It touches no byte outside the two ranges. */
CCOMM_INLINE void ccomm_impl_copy_interleaved(uint32_t member, uint32_t members, char *to,
                                              const char *from, uint64_t bytes)
{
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
                                   bytes / CCOMM_IMPL_VECTOR_BYTES);
            /* NOLINTEND(clang-analyzer-core.NullPointerArithm) */
            return;
        }
    }
    ccomm_impl_copy_vectors(member, members, (ccomm_impl_vector_t *)(void *)to,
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

/* Copies the team's slice if that is `allowed`, and does not synchronise. */
CCOMM_INLINE void ccomm_impl_copy_if(bool allowed, ccomm_team_t team, void *to, const void *from,
                                     uint64_t bytes)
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
    if (allowed & (moved != range.bytes))
        ccomm_impl_copy_interleaved(team.rank, team.size, target + moved, source + moved,
                                    range.bytes - moved);
    ccomm_impl_compiler_barrier();
}

CCOMM_INLINE void ccomm_impl_copy(ccomm_team_t team, void *to, const void *from, uint64_t bytes)
{
    ccomm_impl_copy_if(true, team, to, from, bytes);
}

#endif
