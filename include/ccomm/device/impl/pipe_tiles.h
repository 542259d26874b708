/*
 * The data path of a pipe, from the caller's memory through registers into a ring of tiles, and
 * back. pipe.h adds the flow control.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_TILES_H
#define CCOMM_DEVICE_IMPL_PIPE_TILES_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/spin.h>
#include <ccomm/device/pipe.h>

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

/*
 * Tiles: writing and reading them, in the format of layout.h. Every word of a tile is written and
 * awaited in every lap, so a word that shows this lap's bit cannot be left from two laps ago.
 */

/* The lap bit, as it lies in the high half of a word. */
#define CCOMM_IMPL_HIGH_LAP_BIT 0x80000000u

/* The slot of the ring that a tile takes, and the lap bit that it has there. */
typedef struct ccomm_impl_tile_slot {
    uint32_t slot;
    uint32_t lap;
} ccomm_impl_tile_slot_t;

/*
 * A run is a member's vectors `begin` to `end` of a step, with no wrap of the ring among them. A
 * step has one run, or two if it wraps.
 */
typedef struct ccomm_impl_run {
    char *vectors; /* The first of them. */
    uint32_t lap;
    uint32_t begin;
    uint32_t end;
} ccomm_impl_run_t;

/* The trailer that a member handles in a step. */
typedef struct ccomm_impl_trailer {
    uint64_t *words;
    uint32_t labels[2]; /* The high halves of the words: the lap and the message's length. */
} ccomm_impl_trailer_t;

CCOMM_INLINE uint32_t ccomm_impl_ring_tiles(ccomm_pipe_t pipe)
{
    return pipe.capacity / (CCOMM_PIPE_TILE_BYTES / CCOMM_IMPL_RING_CAPACITIES);
}

/* Gives the number of the message's first tile, in as many bits as its slot and lap depend on. */
CCOMM_INLINE uint32_t ccomm_impl_first_tile(const ccomm_pipe_message_t *message)
{
    return (uint32_t)message->position - message->pipe.origin;
}

CCOMM_INLINE uint32_t ccomm_impl_step_lane(ccomm_pipe_step_t step)
{
    return step.first % CCOMM_IMPL_TILE_VECTORS;
}

CCOMM_INLINE bool ccomm_impl_spans_tiles(ccomm_pipe_step_t step)
{
    return step.by_warps && step.depth > 1;
}

CCOMM_INLINE uint32_t ccomm_impl_min(uint32_t left, uint32_t right)
{
    return left < right ? left : right;
}

/* Gives how many of the step's vectors lie in the message. The caller has checked that one does. */
CCOMM_INLINE uint32_t ccomm_impl_step_count(const ccomm_pipe_message_t *message,
                                            ccomm_pipe_step_t step)
{
    if (!ccomm_impl_spans_tiles(step))
        return step.depth;
    return ccomm_impl_min(step.depth, message->vectors / CCOMM_IMPL_TILE_VECTORS -
                                          step.first / CCOMM_IMPL_TILE_VECTORS);
}

CCOMM_INLINE uint32_t ccomm_impl_first_slot(const ccomm_pipe_message_t *message)
{
    return ccomm_impl_first_tile(message) & (ccomm_impl_ring_tiles(message->pipe) - 1);
}

/* Finds the slot and the lap of the step's tile `index`. */
CCOMM_INLINE ccomm_impl_tile_slot_t ccomm_impl_locate_tile(const ccomm_pipe_message_t *message,
                                                           ccomm_pipe_step_t step, uint32_t index)
{
    uint32_t ring_tiles = ccomm_impl_ring_tiles(message->pipe);
    uint32_t later = step.first / CCOMM_IMPL_TILE_VECTORS + index;
    uint32_t tile = ccomm_impl_first_tile(message) + (step.no_wrap ? 0 : later);
    ccomm_impl_tile_slot_t place = {(tile & (ring_tiles - 1)) + (step.no_wrap ? later : 0),
                                    tile & ring_tiles ? 0 : CCOMM_IMPL_HIGH_LAP_BIT};
    return place;
}

/* These two give offsets in bytes from the start of the ring. */

CCOMM_INLINE uint32_t ccomm_impl_vector_offset(uint32_t slot, uint32_t lane)
{
    return slot * CCOMM_PIPE_TILE_BYTES + lane * CCOMM_IMPL_VECTOR_BYTES;
}

CCOMM_INLINE uint32_t ccomm_impl_trailer_offset(ccomm_pipe_t pipe, uint32_t slot)
{
    return pipe.capacity * CCOMM_IMPL_RING_CAPACITIES + slot * CCOMM_IMPL_TRAILER_BYTES;
}

/* Finds the run that starts with the step's vector `begin`. */
CCOMM_INLINE ccomm_impl_run_t ccomm_impl_find_run(const ccomm_pipe_message_t *message,
                                                  uint64_t *ring, ccomm_pipe_step_t step,
                                                  uint32_t begin)
{
    ccomm_impl_tile_slot_t place = ccomm_impl_locate_tile(message, step, begin);
    ccomm_impl_run_t run = {(char *)ring +
                                ccomm_impl_vector_offset(place.slot, ccomm_impl_step_lane(step)),
                            place.lap, begin, ccomm_impl_step_count(message, step)};
    if (ccomm_impl_spans_tiles(step) && !step.no_wrap && begin == 0)
        run.end = ccomm_impl_min(run.end, ccomm_impl_ring_tiles(message->pipe) - place.slot);
    return run;
}

/* Vector 0 needs no comparison with the end, because no run is empty. */
CCOMM_INLINE bool ccomm_impl_in_run(ccomm_impl_run_t run, uint32_t index)
{
    return index == 0 ? run.begin == 0 : (index >= run.begin) & (index < run.end);
}

CCOMM_INLINE uint64_t *ccomm_impl_run_vector(ccomm_impl_run_t run, ccomm_pipe_step_t step,
                                             uint32_t index)
{
    return (uint64_t *)(void *)(run.vectors + ((int64_t)ccomm_impl_step_distance(step, index) -
                                               ccomm_impl_step_distance(step, run.begin)));
}

CCOMM_INLINE uint64_t ccomm_impl_make_u64(uint32_t low, uint32_t high)
{
    return (uint64_t)high << 32 | low;
}

CCOMM_INLINE uint32_t ccomm_impl_high_half(uint64_t word)
{
    return (uint32_t)(word >> 32);
}

CCOMM_INLINE ccomm_impl_trailer_t ccomm_impl_find_trailer(const ccomm_pipe_message_t *message,
                                                          uint64_t *ring,
                                                          ccomm_impl_tile_slot_t place)
{
    ccomm_impl_trailer_t trailer = {
        (uint64_t *)(void *)((char *)ring + ccomm_impl_trailer_offset(message->pipe, place.slot)),
        {ccomm_impl_with_top_bit((uint32_t)message->length, place.lap),
         ccomm_impl_with_top_bit((uint32_t)(message->length >> 31), place.lap)}};
    return trailer;
}

/* Lane i handles the trailer of the step's tile i. The remaining lanes repeat the last trailer. */
CCOMM_INLINE ccomm_impl_trailer_t ccomm_impl_own_trailer(const ccomm_pipe_message_t *message,
                                                         uint64_t *ring, ccomm_pipe_step_t step)
{
    uint32_t last = ccomm_impl_spans_tiles(step) ? ccomm_impl_step_count(message, step) - 1 : 0;
    uint32_t index = ccomm_impl_min(ccomm_impl_step_lane(step), last);
    return ccomm_impl_find_trailer(message, ring, ccomm_impl_locate_tile(message, step, index));
}

/*
 * Collects in `message->top_bits` the payload bits for this member's trailer. Returns whether the
 * member must now write that trailer.
 */
CCOMM_INLINE bool ccomm_impl_gather_top_bits(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                             const ccomm_vector_t *vectors)
{
    uint32_t lane = ccomm_impl_step_lane(step);
    CCOMM_IMPL_EACH_VECTOR (i, step) {
        CCOMM_IMPL_UNROLL
        for (uint32_t word = 0; word < 2; word++) {
            uint32_t high = vectors[i].words[2 * word + 1];
            uint32_t bits = step.by_warps
                                ? ccomm_impl_warp_ballot((int32_t)high < 0)
                                : ccomm_impl_with_top_bit(message->top_bits[word] >> 1, high);
            if (!step.by_warps || i == 0 || i == lane)
                message->top_bits[word] = bits;
        }
    }
    return step.by_warps ? lane < ccomm_impl_step_count(message, step)
                         : lane + step.depth == CCOMM_IMPL_TILE_VECTORS;
}

/*
 * Sets the lap bits in the caller's vectors and stores them. Copies of the vectors would share
 * registers, so their stores would wait for each other.
 */
CCOMM_INLINE void ccomm_impl_write_run(ccomm_impl_run_t run, ccomm_pipe_step_t step,
                                       ccomm_vector_t *vectors, bool wanted)
{
    CCOMM_IMPL_EACH_VECTOR (i, step) {
        uint32_t *words = vectors[i].words;
        words[1] = ccomm_impl_with_top_bit(words[1], run.lap);
        words[3] = ccomm_impl_with_top_bit(words[3], run.lap);
        ccomm_impl_store_pair_if(
            wanted & ccomm_impl_in_run(run, i), ccomm_impl_run_vector(run, step, i),
            ccomm_impl_make_u64(words[0], words[1]), ccomm_impl_make_u64(words[2], words[3]));
    }
}

/*
 * Writes a step's vectors and trailers, and overwrites the top bits in `vectors`. Lanes may differ
 * in status, so those that have failed still take part in the ballots.
 */
CCOMM_INLINE void ccomm_impl_write_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                        ccomm_vector_t *vectors)
{
    uint64_t *ring = message->pipe.outbound;
    bool wanted = message->status == CCOMM_OK;
    bool complete = ccomm_impl_gather_top_bits(message, step, vectors);
    ccomm_impl_run_t run = ccomm_impl_find_run(message, ring, step, 0);
    ccomm_impl_write_run(run, step, vectors, wanted);
    ccomm_impl_trailer_t trailer = ccomm_impl_own_trailer(message, ring, step);
    ccomm_impl_store_pair_if(wanted & complete, trailer.words,
                             ccomm_impl_make_u64(message->top_bits[0], trailer.labels[0]),
                             ccomm_impl_make_u64(message->top_bits[1], trailer.labels[1]));
    if (CCOMM_IMPL_UNLIKELY(run.end < ccomm_impl_step_count(message, step)))
        ccomm_impl_write_run(ccomm_impl_find_run(message, ring, step, run.end), step, vectors,
                             wanted);
}

/* Gives a value whose top bit is clear once the vector has arrived. */
CCOMM_INLINE uint32_t ccomm_impl_stale_bits(ccomm_impl_pair_t vector, uint32_t lap)
{
    return (ccomm_impl_high_half(vector.first) ^ lap) | (ccomm_impl_high_half(vector.second) ^ lap);
}

/* Gives 0 once the trailer has arrived, and is from a message of the expected length. */
CCOMM_INLINE uint32_t ccomm_impl_wrong_labels(ccomm_impl_trailer_t trailer, ccomm_impl_pair_t seen)
{
    return (ccomm_impl_high_half(seen.first) ^ trailer.labels[0]) |
           (ccomm_impl_high_half(seen.second) ^ trailer.labels[1]);
}

CCOMM_INLINE uint64_t ccomm_impl_labelled_length(uint32_t low, uint32_t high)
{
    return (uint64_t)ccomm_impl_with_top_bit(high, 0) << 31 | ccomm_impl_with_top_bit(low, 0);
}

/*
 * Waits for one vector. If the sender gave another length, the trailer of the message's first tile
 * shows that. Members that wait for a later tile, which may never come, then see the poison.
 */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_await_vector(ccomm_impl_state_t *state,
                                                       const uint64_t *vector,
                                                       ccomm_impl_trailer_t trailer)
{
    uint32_t lap = trailer.labels[0] & CCOMM_IMPL_HIGH_LAP_BIT;
    ccomm_impl_spin_t spin = ccomm_impl_cold_spin_start();
    CCOMM_IMPL_NO_UNROLL
    do {
        ccomm_impl_pair_t seen = ccomm_impl_load_pair(trailer.words);
        bool arrived = (int32_t)ccomm_impl_stale_bits(ccomm_impl_load_pair(vector), lap) >= 0;
        if ((int32_t)ccomm_impl_stale_bits(seen, lap) < 0)
            continue;
        if (ccomm_impl_wrong_labels(trailer, seen))
            return ccomm_impl_fail(state, CCOMM_ERR_MISMATCH, CCOMM_IMPL_PIPE_LENGTH,
                                   ccomm_impl_labelled_length(trailer.labels[0], trailer.labels[1]),
                                   ccomm_impl_labelled_length(ccomm_impl_high_half(seen.first),
                                                              ccomm_impl_high_half(seen.second)));
        if (arrived)
            return CCOMM_OK;
    } while (ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_MESSAGE,
                                   ccomm_impl_labelled_length(trailer.labels[0], trailer.labels[1]),
                                   0));
    return spin.status;
}

CCOMM_INLINE void ccomm_impl_await_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step)
{
    ccomm_pipe_t pipe = message->pipe;
    CCOMM_IMPL_KEEP_NUMBER(step.first);
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = 0; i < ccomm_impl_step_count(message, step) && message->status == CCOMM_OK;
         i++) {
        ccomm_impl_tile_slot_t place = ccomm_impl_locate_tile(message, step, step.by_warps ? i : 0);
        uint32_t lane = ccomm_impl_step_lane(step) + (step.by_warps ? 0 : i);
        uint64_t word = ccomm_impl_vector_offset(place.slot, lane) / sizeof word;
        message->status =
            ccomm_impl_await_vector(pipe.channel.state, pipe.inbound + word,
                                    ccomm_impl_find_trailer(message, pipe.inbound, place));
    }
}

/* Loads a run's vectors, and gives 0 if all of them have arrived. */
CCOMM_INLINE uint32_t ccomm_impl_load_run(ccomm_impl_run_t run, ccomm_pipe_step_t step,
                                          ccomm_impl_pair_t *words)
{
    uint32_t stale = 0;
    CCOMM_IMPL_EACH_VECTOR (i, step)
        ccomm_impl_load_pair_if(ccomm_impl_in_run(run, i), ccomm_impl_run_vector(run, step, i),
                                &words[i]);
    CCOMM_IMPL_EACH_VECTOR (i, step)
        if (ccomm_impl_in_run(run, i))
            stale |= ccomm_impl_stale_bits(words[i], run.lap);
    return stale & CCOMM_IMPL_HIGH_LAP_BIT;
}

/* Polls briefly for a step's vectors and trailer, and gives 0 if all of them have arrived. */
CCOMM_INLINE uint32_t ccomm_impl_poll_step(const ccomm_pipe_message_t *message,
                                           ccomm_pipe_step_t step, ccomm_impl_pair_t *words,
                                           ccomm_impl_pair_t *trailer_words)
{
    /* Otherwise the step's addresses would stay in registers during the out-of-line wait. */
    CCOMM_IMPL_KEEP_NUMBER(step.first);
    uint64_t *ring = message->pipe.inbound;
    ccomm_impl_run_t run = ccomm_impl_find_run(message, ring, step, 0);
    ccomm_impl_trailer_t trailer = ccomm_impl_own_trailer(message, ring, step);
    const ccomm_impl_pair_t zeros = {0, 0};
    CCOMM_IMPL_EACH_VECTOR (i, step)
        words[i] = zeros;

    uint32_t missing;
    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK;
    CCOMM_IMPL_NO_UNROLL
    do {
        *trailer_words = ccomm_impl_load_pair(trailer.words);
        missing = ccomm_impl_load_run(run, step, words);
        missing |= ccomm_impl_wrong_labels(trailer, *trailer_words) | (uint32_t)message->status;
    } while ((missing != 0) & (--polls != 0));

    if (CCOMM_IMPL_UNLIKELY(run.end < ccomm_impl_step_count(message, step)))
        missing |=
            ccomm_impl_load_run(ccomm_impl_find_run(message, ring, step, run.end), step, words);
    return missing;
}

/* Puts the payload's top bits back in place of the lap bits. */
CCOMM_INLINE void ccomm_impl_decode_step(ccomm_pipe_step_t step, const ccomm_impl_pair_t *words,
                                         ccomm_impl_pair_t trailer, ccomm_vector_t *vectors)
{
    CCOMM_IMPL_EACH_VECTOR (i, step) {
        uint32_t lane = ccomm_impl_step_lane(step) + (step.by_warps ? 0 : i);
        CCOMM_IMPL_UNROLL
        for (uint32_t word = 0; word < 2; word++) {
            uint64_t seen = word ? words[i].second : words[i].first;
            uint32_t bits = (uint32_t)(word ? trailer.second : trailer.first);
            if (ccomm_impl_spans_tiles(step))
                bits = ccomm_impl_warp_shuffle(bits, i);
            vectors[i].words[2 * word] = (uint32_t)seen;
            vectors[i].words[2 * word + 1] = ccomm_impl_with_top_bit(
                ccomm_impl_high_half(seen), bits << (CCOMM_IMPL_TILE_VECTORS - 1 - lane));
        }
    }
}

/*
 * Blocks for a step's vectors. The loop that usually sees them arrive holds nothing else, and
 * longer waits go on out of line. A lane that fails only sets its status and does not leave,
 * because the other lanes need its trailer.
 */
CCOMM_INLINE void ccomm_impl_read_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                       ccomm_vector_t *vectors)
{
    ccomm_impl_pair_t words[CCOMM_MAX_PIPE_DEPTH];
    ccomm_impl_pair_t trailer;
    CCOMM_IMPL_NO_UNROLL
    while (CCOMM_IMPL_UNLIKELY(ccomm_impl_poll_step(message, step, words, &trailer) != 0) &&
           message->status == CCOMM_OK)
        ccomm_impl_await_step(message, step);
    ccomm_impl_decode_step(step, words, trailer, vectors);
}

/* Says whether the member may go on. The lanes of a warp all go on, or all stop. */
CCOMM_INLINE bool ccomm_impl_may_continue(const ccomm_pipe_message_t *message,
                                          ccomm_pipe_step_t step)
{
    bool failed = message->status != CCOMM_OK;
    return !(step.by_warps ? ccomm_impl_warp_any(failed) : failed);
}

/*
 * Returns whether the step has vectors in the message. If it is the step that the message expects
 * next, the message counts it, so that the end can tell whether all were taken.
 */
CCOMM_INLINE bool ccomm_impl_count_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step)
{
    if (step.progress == message->next_progress)
        message->next_progress = ccomm_pipe_next_step(step).progress;
    return step.first < message->vectors;
}

/* Makes `by_warps` a constant, so that the compiler can work out the step's distances. */
CCOMM_INLINE ccomm_pipe_step_t ccomm_impl_specialize_step(ccomm_pipe_step_t step, bool by_warps)
{
    step.by_warps = by_warps;
    return step;
}

CCOMM_INLINE void ccomm_pipe_write(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                   const ccomm_vector_t *vectors)
{
    if (!ccomm_impl_count_step(message, step))
        return;
    ccomm_vector_t copies[CCOMM_MAX_PIPE_DEPTH];
    CCOMM_IMPL_EACH_VECTOR (i, step)
        copies[i] = vectors[i];
    if (CCOMM_IMPL_LIKELY(step.by_warps))
        ccomm_impl_write_step(message, ccomm_impl_specialize_step(step, true), copies);
    else
        ccomm_impl_write_step(message, ccomm_impl_specialize_step(step, false), copies);
}

CCOMM_INLINE bool ccomm_pipe_read(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                  ccomm_vector_t *vectors)
{
    const ccomm_vector_t zeros = {{0, 0, 0, 0}};
    if (!ccomm_impl_count_step(message, step)) {
        CCOMM_IMPL_EACH_VECTOR (i, step)
            vectors[i] = zeros;
    } else if (CCOMM_IMPL_LIKELY(step.by_warps)) {
        ccomm_impl_read_step(message, ccomm_impl_specialize_step(step, true), vectors);
    } else {
        ccomm_impl_read_step(message, ccomm_impl_specialize_step(step, false), vectors);
    }
    return ccomm_impl_may_continue(message, step);
}

#endif
