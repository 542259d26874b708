/*
 * Writing and reading a pipe's tiles, whose format is in layout.h. All words of a tile are written
 * and awaited in every lap, so a word that shows this lap's bit cannot be from two laps ago.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_TILES_H
#define CCOMM_DEVICE_IMPL_PIPE_TILES_H

#include <ccomm/device/impl/pipe_steps.h>
#include <ccomm/device/impl/spin.h>

/* A word's lap bit, as its high half sees it. */
#define CCOMM_IMPL_HIGH_LAP_BIT 0x80000000u

/* One vector's place in a ring. */
typedef struct ccomm_impl_place {
    uint64_t *vector;
    uint32_t lane;
    uint32_t lap;
} ccomm_impl_place_t;

CCOMM_INLINE uint32_t ccomm_impl_ring_tiles(ccomm_pipe_t pipe)
{
    return pipe.capacity / (CCOMM_PIPE_TILE_BYTES / CCOMM_IMPL_RING_CAPACITIES);
}

/* How many tiles came before the message, as far as their place and lap depend on it. */
CCOMM_INLINE uint32_t ccomm_impl_first_tile(const ccomm_pipe_message_t *message)
{
    return (uint32_t)message->position - message->pipe.origin;
}

CCOMM_INLINE ccomm_impl_place_t ccomm_impl_locate(const ccomm_pipe_message_t *message,
                                                  uint64_t *ring, ccomm_pipe_step_t step,
                                                  uint32_t index)
{
    uint32_t ring_tiles = ccomm_impl_ring_tiles(message->pipe);
    uint32_t tile = ccomm_impl_first_tile(message) + step.first / CCOMM_IMPL_TILE_VECTORS +
                    (step.by_warps ? index * (step.members / CCOMM_IMPL_TILE_VECTORS) : 0);
    uint32_t lane = step.first % CCOMM_IMPL_TILE_VECTORS + (step.by_warps ? 0 : index);
    uint32_t offset = (tile & (ring_tiles - 1)) * CCOMM_IMPL_TILE_PITCH_WORDS * sizeof *ring +
                      lane * CCOMM_IMPL_VECTOR_BYTES;
    ccomm_impl_place_t place = {(uint64_t *)(void *)((char *)ring + offset), lane,
                                tile & ring_tiles ? 0 : CCOMM_IMPL_HIGH_LAP_BIT};
    return place;
}

CCOMM_INLINE uint64_t *ccomm_impl_trailer(uint64_t *vector, uint32_t lane)
{
    return vector + (CCOMM_IMPL_TRAILER_WORD - lane * 2);
}

/* The same for all lanes of a warp. The caller has checked the step's first vector. */
CCOMM_INLINE bool ccomm_impl_in_message(const ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                        uint32_t index)
{
    return index == 0 || ccomm_impl_step_vector(step, index) < message->vectors;
}

CCOMM_INLINE uint64_t ccomm_impl_join(uint32_t low, uint32_t high)
{
    return (uint64_t)high << 32 | low;
}

CCOMM_INLINE uint32_t ccomm_impl_high(uint64_t word)
{
    return (uint32_t)(word >> 32);
}

/* `high`, with the top bit of `donor` for its own. */
CCOMM_INLINE uint32_t ccomm_impl_with_top(uint32_t high, uint32_t donor)
{
    return (high & ~CCOMM_IMPL_HIGH_LAP_BIT) | (donor & CCOMM_IMPL_HIGH_LAP_BIT);
}

/* The high half of the trailer's word 0 or 1. */
CCOMM_INLINE uint32_t ccomm_impl_label(uint64_t length, uint32_t word, uint32_t lap)
{
    return ccomm_impl_with_top((uint32_t)(length >> (31 * word)), lap);
}

CCOMM_INLINE void ccomm_impl_write_vector(ccomm_pipe_message_t *message, ccomm_impl_place_t place,
                                          ccomm_vector_t vector, bool by_warps, bool wanted)
{
    uint32_t displaced[2];
    CCOMM_IMPL_UNROLL
    for (uint32_t word = 0; word < 2; word++) {
        uint32_t high = vector.words[2 * word + 1];
        if (by_warps)
            displaced[word] = ccomm_impl_warp_ballot((int32_t)high < 0);
        else
            displaced[word] = message->displaced[word] =
                ccomm_impl_with_top(message->displaced[word] >> 1, high);
    }
    if (CCOMM_IMPL_UNLIKELY(!wanted))
        return;
    ccomm_impl_store_pair(
        place.vector,
        ccomm_impl_join(vector.words[0], ccomm_impl_with_top(vector.words[1], place.lap)),
        ccomm_impl_join(vector.words[2], ccomm_impl_with_top(vector.words[3], place.lap)));
    const uint32_t last = CCOMM_IMPL_TILE_VECTORS - 1;
    if (place.lane == last)
        ccomm_impl_store_pair(
            ccomm_impl_trailer(place.vector, last),
            ccomm_impl_join(displaced[0], ccomm_impl_label(message->length, 0, place.lap)),
            ccomm_impl_join(displaced[1], ccomm_impl_label(message->length, 1, place.lap)));
}

/* Lanes may differ in status, so those that have failed still vote. */
CCOMM_INLINE void ccomm_impl_write_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                        const ccomm_vector_t *vectors)
{
    CCOMM_IMPL_EACH_VECTOR (i, step)
        ccomm_impl_write_vector(
            message, ccomm_impl_locate(message, message->pipe.outbound, step, i), vectors[i],
            step.by_warps, (message->status == CCOMM_OK) & ccomm_impl_in_message(message, step, i));
}

/* Zero once the vector and its trailer have arrived, from a message of the right length. */
CCOMM_INLINE uint32_t ccomm_impl_vector_missing(uint64_t length, uint32_t lap,
                                                ccomm_impl_pair_t vector, ccomm_impl_pair_t trailer)
{
    uint32_t stale = (ccomm_impl_high(vector.first) ^ lap) | (ccomm_impl_high(vector.second) ^ lap);
    return (stale & CCOMM_IMPL_HIGH_LAP_BIT) |
           (ccomm_impl_high(trailer.first) ^ ccomm_impl_label(length, 0, lap)) |
           (ccomm_impl_high(trailer.second) ^ ccomm_impl_label(length, 1, lap));
}

CCOMM_INLINE ccomm_vector_t ccomm_impl_restore(ccomm_impl_pair_t vector, ccomm_impl_pair_t trailer,
                                               uint32_t lane)
{
    uint32_t shift = CCOMM_IMPL_TILE_VECTORS - 1 - lane;
    ccomm_vector_t restored = {
        {(uint32_t)vector.first,
         ccomm_impl_with_top(ccomm_impl_high(vector.first), (uint32_t)trailer.first << shift),
         (uint32_t)vector.second,
         ccomm_impl_with_top(ccomm_impl_high(vector.second), (uint32_t)trailer.second << shift)}};
    return restored;
}

/*
 * Waits for one vector. A wrong length shows in the message's first tile. Those who wait for a
 * later one, which may never come, then see the poison.
 */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_await_vector(ccomm_impl_state_t *state, uint64_t *vector,
                                                       uint32_t lane, uint32_t lap, uint64_t length,
                                                       uint64_t position)
{
    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    CCOMM_IMPL_NO_UNROLL
    do {
        ccomm_impl_pair_t trailer = ccomm_impl_load_pair(ccomm_impl_trailer(vector, lane));
        if (!ccomm_impl_vector_missing(length, lap, ccomm_impl_load_pair(vector), trailer))
            return CCOMM_OK;
        uint32_t low = ccomm_impl_high(trailer.first) ^ lap;
        uint32_t high = ccomm_impl_high(trailer.second) ^ lap;
        uint64_t sent = (uint64_t)high << 31 | low;
        if ((int32_t)(low | high) >= 0 && sent != length)
            return ccomm_impl_fail(state, CCOMM_ERR_MISMATCH, CCOMM_IMPL_PIPE_LENGTH, length, sent);
    } while (ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_TILE, position + 1, position));
    return spin.status;
}

CCOMM_INLINE void ccomm_impl_await_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = 0; i < step.depth && message->status == CCOMM_OK; i++) {
        ccomm_impl_place_t place = ccomm_impl_locate(message, message->pipe.inbound, step, i);
        if (ccomm_impl_in_message(message, step, i))
            message->status =
                ccomm_impl_await_vector(message->pipe.channel.state, place.vector, place.lane,
                                        place.lap, message->length, message->position);
    }
}

CCOMM_INLINE bool ccomm_impl_poll_step(const ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                       ccomm_vector_t *vectors)
{
    ccomm_impl_place_t places[CCOMM_PIPE_MAX_DEPTH];
    ccomm_impl_pair_t words[CCOMM_PIPE_MAX_DEPTH];
    ccomm_impl_pair_t trailers[CCOMM_PIPE_MAX_DEPTH];
    /* Loads past the end repeat the first, which is cheaper than leaving them out. */
    CCOMM_IMPL_EACH_VECTOR (i, step)
        places[i] = ccomm_impl_locate(message, message->pipe.inbound, step,
                                      ccomm_impl_in_message(message, step, i) ? i : 0);

    uint32_t missing;
    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK;
    CCOMM_IMPL_NO_UNROLL
    do {
        CCOMM_IMPL_EACH_VECTOR (i, step) {
            words[i] = ccomm_impl_load_pair(places[i].vector);
            trailers[i] =
                ccomm_impl_load_pair(ccomm_impl_trailer(places[i].vector, places[i].lane));
        }
        missing = (uint32_t)message->status;
        CCOMM_IMPL_EACH_VECTOR (i, step)
            missing |=
                ccomm_impl_vector_missing(message->length, places[i].lap, words[i], trailers[i]);
    } while ((missing != 0) & (--polls != 0));

    CCOMM_IMPL_EACH_VECTOR (i, step)
        vectors[i] = ccomm_impl_restore(words[i], trailers[i], places[i].lane);
    return missing == 0;
}

/* The loop that usually sees the arrival holds nothing else. Longer waits go on out of line. */
CCOMM_INLINE bool ccomm_impl_read_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                       ccomm_vector_t *vectors)
{
    CCOMM_IMPL_NO_UNROLL
    while (CCOMM_IMPL_UNLIKELY(!ccomm_impl_poll_step(message, step, vectors))) {
        ccomm_impl_await_step(message, step);
        if (message->status != CCOMM_OK)
            return false;
    }
    return true;
}

/* Whether the step lies in the message. The one that is due brings the message's end nearer. */
CCOMM_INLINE bool ccomm_impl_take_step(ccomm_pipe_message_t *message, ccomm_pipe_step_t step)
{
    if (step.first == message->due)
        message->due = ccomm_pipe_next_step(step).first;
    return step.first < message->vectors;
}

CCOMM_INLINE void ccomm_pipe_write(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                   const ccomm_vector_t *vectors)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_take_step(message, step)))
        ccomm_impl_write_step(message, step, vectors);
}

CCOMM_INLINE bool ccomm_pipe_read(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                  ccomm_vector_t *vectors)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_take_step(message, step)))
        return false;
    bool failed = !ccomm_impl_read_step(message, step, vectors);
    return !(step.by_warps ? ccomm_impl_warp_any(failed) : failed);
}

#endif
