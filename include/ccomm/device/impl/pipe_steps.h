/*
 * Steps: which member handles which vectors of a message, and how they move from and to the
 * caller's memory.
 *
 * The writer of a tile must gather the top bit of each of its words. A whole warp does that by a
 * ballot, so each lane takes one vector from each of a step's consecutive tiles. In a smaller team,
 * and on the CPU, one member takes all of a tile. Either way, a step's vectors lie at constant
 * distances. Each half of a 64-lane wavefront counts as a warp here.
 *
 * A step's `progress` advances with its `first` vector, but starts where `first` would at a depth
 * of 1. A message does not know the depth, and uses `progress` to tell whether all steps were
 * taken. A step has `no_wrap` set if its message is known not to wrap around the ring.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_STEPS_H
#define CCOMM_DEVICE_IMPL_PIPE_STEPS_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/pipe.h>

CCOMM_STATIC_ASSERT(CCOMM_PIPE_TILE_BYTES == CCOMM_IMPL_TILE_VECTORS * sizeof(ccomm_vector_t));

/*
 * Stands for the first vector of a member that has none. It lies past any message, and its offset
 * in bytes still fits an int32_t.
 */
#define CCOMM_IMPL_NO_VECTOR ((uint32_t)(CCOMM_MAX_PIPE_BYTES / CCOMM_IMPL_VECTOR_BYTES))

/* The constant bound lets the compiler keep the vectors in registers. */
#define CCOMM_IMPL_EACH_VECTOR(index, step)                             \
    CCOMM_IMPL_UNROLL                                                   \
    for (uint32_t index = 0; (index) < CCOMM_MAX_PIPE_DEPTH; (index)++) \
        if ((index) < (step).depth)

CCOMM_INLINE bool ccomm_impl_has_warps(ccomm_team_t team)
{
    return CCOMM_IMPL_WARP_SIZE >= CCOMM_IMPL_TILE_VECTORS && team.size >= CCOMM_IMPL_TILE_VECTORS;
}

/*
 * Counts a message's vectors, with the padding of its last tile. An empty message has a tile too,
 * to carry its length.
 */
CCOMM_INLINE uint32_t ccomm_impl_count_vectors(uint32_t bytes)
{
    uint32_t tiles = (bytes + CCOMM_PIPE_TILE_BYTES - 1) / CCOMM_PIPE_TILE_BYTES;
    return (tiles > 1 ? tiles : 1) * CCOMM_IMPL_TILE_VECTORS;
}

CCOMM_INLINE uint32_t ccomm_impl_first_vector_by_warps(uint32_t rank, uint32_t depth)
{
    return rank + (rank - rank % CCOMM_IMPL_TILE_VECTORS) * (depth - 1);
}

CCOMM_INLINE ccomm_pipe_step_t ccomm_impl_first_step(ccomm_team_t team, uint64_t offset,
                                                     uint32_t bytes, uint32_t depth, bool by_warps)
{
    uint32_t members = by_warps ? team.size - team.size % CCOMM_IMPL_TILE_VECTORS : team.size;
    uint32_t progress = by_warps ? team.rank : team.rank * CCOMM_IMPL_TILE_VECTORS;
    if (team.rank >= members)
        progress = CCOMM_IMPL_NO_VECTOR;
    uint32_t first = by_warps && team.rank < members
                         ? ccomm_impl_first_vector_by_warps(progress, depth)
                         : progress;
    ccomm_pipe_step_t step = {offset, bytes,    ccomm_impl_count_vectors(bytes),
                              first,  progress, members,
                              depth,  by_warps, false};
    return step;
}

CCOMM_INLINE ccomm_pipe_step_t ccomm_pipe_first_step(ccomm_team_t team, uint64_t bytes,
                                                     uint32_t depth)
{
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_pipe_step_t step = ccomm_impl_first_step(team, range.offset, (uint32_t)range.bytes, depth,
                                                   ccomm_impl_has_warps(team));
    if (range.bytes > CCOMM_MAX_PIPE_BYTES || depth == 0 || CCOMM_MAX_PIPE_DEPTH % depth != 0)
        step.vectors = 0;
    return step;
}

CCOMM_INLINE bool ccomm_pipe_more(ccomm_pipe_step_t step)
{
    return step.progress < step.vectors;
}

/* The answer is the same for all lanes of a warp. A member's last step can be empty. */
CCOMM_INLINE bool ccomm_impl_has_vectors(ccomm_pipe_step_t step)
{
    return step.first < step.vectors;
}

CCOMM_INLINE ccomm_pipe_step_t ccomm_pipe_next_step(ccomm_pipe_step_t step)
{
    uint32_t distance = step.by_warps ? step.depth * step.members : step.depth;
    if (!step.by_warps && (step.first + distance) % CCOMM_IMPL_TILE_VECTORS == 0)
        distance += (step.members - 1) * CCOMM_IMPL_TILE_VECTORS;
    step.first += distance;
    step.progress += distance;
    return step;
}

/* Gives the bytes from the step's first vector to its vector `index`. */
CCOMM_INLINE uint32_t ccomm_impl_step_distance(ccomm_pipe_step_t step, uint32_t index)
{
    return index * (step.by_warps ? CCOMM_PIPE_TILE_BYTES : CCOMM_IMPL_VECTOR_BYTES);
}

CCOMM_INLINE uint32_t ccomm_impl_step_start(ccomm_pipe_step_t step, uint32_t index)
{
    return step.first * CCOMM_IMPL_VECTOR_BYTES + ccomm_impl_step_distance(step, index);
}

CCOMM_INLINE ccomm_range_t ccomm_pipe_step_range(ccomm_pipe_step_t step, uint32_t index)
{
    uint32_t start = ccomm_impl_step_start(step, index);
    uint32_t left = start < step.bytes ? step.bytes - start : 0;
    ccomm_range_t range = {step.offset + (step.bytes - left),
                           left < CCOMM_IMPL_VECTOR_BYTES ? left : CCOMM_IMPL_VECTOR_BYTES};
    return range;
}

/* These two move a vector that is misaligned, or has fewer than 16 bytes `left`. */

CCOMM_INLINE ccomm_vector_t ccomm_impl_gather_vector(const unsigned char *data, uint32_t left)
{
    ccomm_vector_t vector = {{0, 0, 0, 0}};
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_VECTOR_BYTES; i++)
        if (i < left)
            vector.words[i / 4] |= (uint32_t)data[i] << (i % 4 * 8);
    return vector;
}

CCOMM_INLINE void ccomm_impl_scatter_vector(unsigned char *data, uint32_t left,
                                            ccomm_vector_t vector)
{
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_VECTOR_BYTES; i++)
        if (i < left)
            data[i] = (unsigned char)(vector.words[i / 4] >> (i % 4 * 8));
}

/* Gives how many of the bytes can move as whole vectors. On a CPU they need no alignment. */
CCOMM_INLINE uint32_t ccomm_impl_whole_bytes(const void *data, uint32_t bytes)
{
    bool aligned = CCOMM_IMPL_ON_CPU || (uintptr_t)data % CCOMM_IMPL_VECTOR_BYTES == 0;
    return aligned ? bytes - bytes % CCOMM_IMPL_VECTOR_BYTES : 0;
}

CCOMM_INLINE ccomm_vector_t ccomm_impl_load_vector(const void *from)
{
    if (!CCOMM_IMPL_ON_CPU)
        return *(const ccomm_vector_t *)from;
    ccomm_vector_t vector;
    ccomm_impl_memcpy(&vector, from, sizeof vector);
    return vector;
}

CCOMM_INLINE void ccomm_impl_store_vector(void *to, ccomm_vector_t vector)
{
    if (CCOMM_IMPL_ON_CPU)
        ccomm_impl_memcpy(to, &vector, sizeof vector);
    else
        *(ccomm_vector_t *)to = vector;
}

/* Gives how far `bytes` reach beyond the start of the step's first vector. */
CCOMM_INLINE int32_t ccomm_impl_bytes_from_step(ccomm_pipe_step_t step, uint32_t bytes)
{
    return (int32_t)(bytes - ccomm_impl_step_start(step, 0));
}

CCOMM_INLINE void ccomm_impl_load_step(ccomm_pipe_step_t step, const void *data, uint32_t whole,
                                       ccomm_vector_t *vectors)
{
    const unsigned char *from = (const unsigned char *)data;
    uint64_t first = step.offset + ccomm_impl_step_start(step, 0);
    const ccomm_vector_t zeros = {{0, 0, 0, 0}};
    ccomm_impl_compiler_barrier();
    CCOMM_IMPL_EACH_VECTOR (i, step) {
        uint32_t distance = ccomm_impl_step_distance(step, i);
        vectors[i] = zeros;
        if ((int32_t)distance < ccomm_impl_bytes_from_step(step, whole))
            vectors[i] = ccomm_impl_load_vector(from + first + distance);
    }
    if (CCOMM_IMPL_UNLIKELY(whole != step.bytes)) {
        CCOMM_IMPL_EACH_VECTOR (i, step) {
            uint32_t start = ccomm_impl_step_start(step, i);
            if (start >= whole && start < step.bytes)
                vectors[i] =
                    ccomm_impl_gather_vector(from + step.offset + start, step.bytes - start);
        }
    }
    ccomm_impl_compiler_barrier();
}

CCOMM_INLINE void ccomm_impl_store_step(ccomm_pipe_step_t step, void *data, uint32_t whole,
                                        const ccomm_vector_t *vectors)
{
    unsigned char *to = (unsigned char *)data;
    uint64_t first = step.offset + ccomm_impl_step_start(step, 0);
    ccomm_impl_compiler_barrier();
    CCOMM_IMPL_EACH_VECTOR (i, step) {
        uint32_t distance = ccomm_impl_step_distance(step, i);
        if ((int32_t)distance < ccomm_impl_bytes_from_step(step, whole))
            ccomm_impl_store_vector(to + first + distance, vectors[i]);
    }
    if (CCOMM_IMPL_UNLIKELY(whole != step.bytes)) {
        CCOMM_IMPL_EACH_VECTOR (i, step) {
            uint32_t start = ccomm_impl_step_start(step, i);
            if (start >= whole && start < step.bytes)
                ccomm_impl_scatter_vector(to + step.offset + start, step.bytes - start, vectors[i]);
        }
    }
    ccomm_impl_compiler_barrier();
}

/*
 * A slice's offset is a multiple of the vector size, so these two can judge the alignment by `data`
 * alone.
 */

CCOMM_INLINE void ccomm_pipe_load(ccomm_pipe_step_t step, const void *data, ccomm_vector_t *vectors)
{
    ccomm_impl_load_step(step, data, ccomm_impl_whole_bytes(data, step.bytes), vectors);
}

CCOMM_INLINE void ccomm_pipe_store(ccomm_pipe_step_t step, void *data,
                                   const ccomm_vector_t *vectors)
{
    ccomm_impl_store_step(step, data, ccomm_impl_whole_bytes(data, step.bytes), vectors);
}

#endif
