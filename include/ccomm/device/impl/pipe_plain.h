/*
 * The fast path. It serves a message that is one part of whole vectors, moved by whole warps on
 * mapped memory, with credit in hand and without wrapping around the ring. Each instruction and
 * each taken branch adds to such a message's latency, so it has code of its own. If a message turns
 * out not to qualify, that code leaves before it has had any effect.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_PLAIN_H
#define CCOMM_DEVICE_IMPL_PIPE_PLAIN_H

#include <ccomm/device/impl/pipe.h>

/* How many vectors a thread keeps in flight in a copy, unless the message is short. */
#define CCOMM_IMPL_PIPE_DEPTH 4u

/* Checks what the arguments can tell. Credit and wrapping are checked once the state is loaded. */
CCOMM_INLINE bool ccomm_impl_may_use_fast_path(ccomm_team_t team, ccomm_pipe_t pipe,
                                               const void *data, uint64_t bytes)
{
    uint32_t odd = (uint32_t)((uintptr_t)data | bytes) % CCOMM_IMPL_VECTOR_BYTES |
                   team.size % CCOMM_IMPL_WARP_SIZE;
    bool is_mapped = ccomm_impl_has_kind(pipe.channel, CCOMM_CHANNEL_MEMORY);
    return !CCOMM_IMPL_ON_CPU & is_mapped & (team.slice < team.slices) &
           (team.slices <= pipe.channel.count) & (data != 0) & (odd == 0) &
           (ccomm_slice_range(team, bytes).bytes - 1 < pipe.capacity);
}

/* Counts the slots between the end of the part and that of the ring. Negative if the part wraps. */
CCOMM_INLINE int32_t ccomm_impl_spare_slots(const ccomm_pipe_message_t *message)
{
    return (int32_t)(ccomm_impl_ring_tiles(message->pipe) - ccomm_impl_part_tiles(message) -
                     ccomm_impl_first_slot(message));
}

/*
 * Moves to the next step, and returns whether there is one. A short message has a depth of 1, and
 * only one step.
 */
CCOMM_INLINE bool ccomm_impl_advance_step(ccomm_pipe_step_t *step)
{
    *step = ccomm_pipe_next_step(*step);
    return step->depth > 1 && ccomm_impl_has_vectors(*step);
}

/*
 * Writes the tiles and returns true, or has no effect. The first load of the data overlaps the
 * loads of the state.
 */
CCOMM_INLINE bool ccomm_impl_send_fast(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                       const void *data)
{
    ccomm_vector_t vectors[CCOMM_MAX_PIPE_DEPTH];
    ccomm_impl_load_part_state(message, step.bytes, true);
    ccomm_impl_load_step(step, data, step.bytes, vectors);
    if (CCOMM_IMPL_UNLIKELY(
            (ccomm_impl_spare_credit(message, 1) | ccomm_impl_spare_slots(message)) < 0))
        return false;
    if (CCOMM_IMPL_LIKELY(ccomm_impl_has_vectors(step))) {
        CCOMM_IMPL_NO_UNROLL
        for (;;) {
            ccomm_impl_write_step(message, step, vectors);
            if (!ccomm_impl_advance_step(&step))
                break;
            ccomm_impl_load_step(step, data, step.bytes, vectors);
        }
    }
    return true;
}

/*
 * Receives steps until one has not arrived after brief polling, and gives 0 if all have arrived. It
 * stores even that incomplete step, which the caller then receives again.
 */
CCOMM_INLINE uint32_t ccomm_impl_receive_arrived_steps(const ccomm_pipe_message_t *message,
                                                       ccomm_pipe_step_t *step, void *data)
{
    CCOMM_IMPL_NO_UNROLL
    do {
        ccomm_impl_pair_t words[CCOMM_MAX_PIPE_DEPTH];
        ccomm_impl_pair_t trailer;
        ccomm_vector_t vectors[CCOMM_MAX_PIPE_DEPTH];
        uint32_t missing = ccomm_impl_poll_step(message, *step, words, &trailer);
        ccomm_impl_decode_step(*step, words, trailer, vectors);
        ccomm_impl_store_step(*step, data, step->bytes, vectors);
        if (step->depth == 1)
            return missing;
        if (CCOMM_IMPL_UNLIKELY(ccomm_impl_warp_any(missing != 0)))
            return 1;
    } while (ccomm_impl_advance_step(step));
    return 0;
}

/*
 * One vote ends the message, and also tells the team whether any member must wait longer or has
 * failed.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_receive_fast(ccomm_team_t team,
                                                    ccomm_pipe_message_t *message,
                                                    ccomm_pipe_step_t step, void *data)
{
    uint32_t pending = ccomm_impl_has_vectors(step);
    CCOMM_IMPL_NO_UNROLL
    do {
        if (CCOMM_IMPL_LIKELY(pending))
            pending = ccomm_impl_receive_arrived_steps(message, &step, data);
        if (CCOMM_IMPL_LIKELY(
                !ccomm_impl_team_any(team, (pending | (uint32_t)message->status) != 0)))
            return CCOMM_OK;
        if (pending)
            ccomm_impl_await_step(message, step);
        message->status = ccomm_team_agree(team, message->status);
    } while (message->status == CCOMM_OK);
    return message->status;
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_open_fast(ccomm_team_t team, ccomm_pipe_t pipe,
                                                       uint64_t bytes)
{
    pipe.channel.kind = CCOMM_CHANNEL_MEMORY;
    ccomm_pipe_message_t message = {ccomm_impl_pipe_at(pipe, team.slice),
                                    (uint32_t)ccomm_slice_range(team, bytes).bytes,
                                    0,
                                    0,
                                    0,
                                    0,
                                    {0, 0},
                                    CCOMM_OK};
    return message;
}

/* A message is short if it has at most one vector for each member. */
CCOMM_INLINE bool ccomm_impl_is_short_message(ccomm_team_t team,
                                              const ccomm_pipe_message_t *message)
{
    return (uint32_t)message->length <= team.size * CCOMM_IMPL_VECTOR_BYTES;
}

/* Makes the first step for a team of whole warps, with no checks for members outside them. */
CCOMM_INLINE ccomm_pipe_step_t ccomm_impl_fast_step(ccomm_team_t team, uint64_t bytes,
                                                    uint32_t depth)
{
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_pipe_step_t step =
        ccomm_impl_first_step(team, range.offset, (uint32_t)range.bytes, depth, true);
    step.members = team.size;
    step.first = ccomm_impl_first_vector_by_warps(team.rank, depth);
    step.no_wrap = true;
    return step;
}

#endif
