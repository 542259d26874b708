/*
 * Pipes: flow control, and the calls that send and receive whole messages. pipe_tiles.h moves the
 * data.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_H
#define CCOMM_DEVICE_IMPL_PIPE_H

#include <ccomm/device/impl/channel.h>
#include <ccomm/device/impl/pipe_tiles.h>

/*
 * Flow control. A message travels in parts of at most the capacity, through a ring of twice that.
 * The receiver returns credit as a count of the tiles that it has read. It may keep back a
 * capacity's worth, so it seldom pays for a release, and does so only just before it starts to
 * wait.
 *
 * A stream reuses the fields of a channel's state: `rounds_sent` and `rounds_taken` count tiles,
 * `signals_sent` is the credit last returned, `polls` counts the parts sent, and `signals_taken`
 * the parts received.
 */

CCOMM_INLINE uint64_t ccomm_impl_ring_words(ccomm_pipe_t pipe, uint32_t streams)
{
    return (uint64_t)streams * ccomm_impl_ring_tiles(pipe) *
           ((CCOMM_PIPE_TILE_BYTES + CCOMM_IMPL_TRAILER_BYTES) / sizeof(uint64_t));
}

/* The caller must have checked the index. */
CCOMM_INLINE ccomm_pipe_t ccomm_impl_pipe_at(ccomm_pipe_t pipe, uint32_t index)
{
    pipe.channel = ccomm_impl_channel_at(pipe.channel, index);
    pipe.inbound += ccomm_impl_ring_words(pipe, index);
    pipe.outbound += ccomm_impl_ring_words(pipe, index);
    pipe.stream += index;
    return pipe;
}

CCOMM_INLINE ccomm_pipe_t ccomm_pipe_at(ccomm_pipe_t pipe, uint32_t index)
{
    if (CCOMM_IMPL_LIKELY((index < pipe.channel.count) & ccomm_impl_is_compatible(pipe.channel)))
        return ccomm_impl_pipe_at(pipe, index);
    pipe.channel = ccomm_channel_at(pipe.channel, index);
    return pipe;
}

/* Checks the arguments, and narrows the pipe to the slice's stream. */
CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_open_message(ccomm_team_t team, ccomm_pipe_t pipe,
                                                          uint64_t bytes, uint64_t limit,
                                                          bool has_data)
{
    ccomm_pipe_message_t message = {
        pipe, ccomm_slice_range(team, bytes).bytes, 0, 0, 0, 0, {0, 0}, CCOMM_OK};
    bool slices_fit = (team.slice < team.slices) & (team.slices <= pipe.channel.count);
    bool is_compatible = ccomm_impl_is_compatible(pipe.channel);
    if (CCOMM_IMPL_LIKELY(slices_fit & (message.length <= limit) & has_data & is_compatible)) {
        message.pipe = ccomm_impl_pipe_at(pipe, team.slice);
        return message;
    }

    ccomm_impl_state_t *state = pipe.channel.state;
    message.status = !state || (slices_fit && !has_data) ? CCOMM_ERR_INVALID : CCOMM_ERR_RANGE;
    if (!is_compatible) {
        message.status = state ? CCOMM_ERR_MISMATCH : CCOMM_ERR_INVALID;
        ccomm_impl_refuse_version(state, CCOMM_IMPL_NEWER_HEADERS, CCOMM_LAYOUT_VERSION);
    } else if (slices_fit) {
        ccomm_impl_fail(state + team.slice, message.status,
                        has_data ? CCOMM_IMPL_PIPE_BYTES : CCOMM_IMPL_NULL_POINTER, message.length,
                        limit);
    } else {
        bool too_many = team.slice < team.slices;
        ccomm_impl_fail(state, message.status, CCOMM_IMPL_SLICE_INDEX,
                        too_many ? team.slices - 1 : team.slice,
                        too_many ? pipe.channel.count : team.slices);
    }
    return message;
}

/*
 * Hides the channel's pointers from the compiler, which would otherwise compute each word's address
 * ahead of time, and run out of registers.
 */
CCOMM_INLINE ccomm_channel_t ccomm_impl_message_channel(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = message->pipe.channel;
    CCOMM_IMPL_KEEP_POINTER(channel.state);
    CCOMM_IMPL_KEEP_POINTER(channel.inbox);
    CCOMM_IMPL_KEEP_POINTER(channel.outbox);
    return channel;
}

CCOMM_INLINE uint32_t ccomm_impl_part_tiles(const ccomm_pipe_message_t *message)
{
    return message->vectors / CCOMM_IMPL_TILE_VECTORS;
}

/*
 * Makes the request that puts the vectors, or the trailers, of some consecutive tiles from the
 * staging ring into the peer's ring.
 */
CCOMM_INLINE ccomm_impl_request_t ccomm_impl_tiles_request(ccomm_pipe_t pipe, uint32_t slot,
                                                           uint32_t tiles, bool trailers, bool last)
{
    /*
     * ThreadSanitizer cannot follow credit through another process, so a CPU asks for a packet
     * transfer, which reads each word atomically.
     */
    const uint32_t put = CCOMM_IMPL_ON_CPU ? CCOMM_IMPL_PACKETS : CCOMM_IMPL_PUT;
    CCOMM_IMPL_KEEP_NUMBER(pipe.stream);
    CCOMM_IMPL_KEEP_NUMBER(pipe.capacity);
    CCOMM_IMPL_KEEP_NUMBER(pipe.local_key);
    CCOMM_IMPL_KEEP_NUMBER(pipe.remote_key);
    uint64_t offset =
        ccomm_impl_ring_words(pipe, pipe.stream) * sizeof(uint64_t) +
        (trailers ? ccomm_impl_trailer_offset(pipe, slot) : ccomm_impl_vector_offset(slot, 0));
    uint32_t bytes = tiles * (trailers ? CCOMM_IMPL_TRAILER_BYTES : CCOMM_PIPE_TILE_BYTES);
    ccomm_ref_t remote = {0, 0, offset, pipe.remote_key, 0};
    ccomm_ref_t local = {0, 0, offset, pipe.local_key, 0};
    return ccomm_impl_copy_request(put | (last ? CCOMM_IMPL_THEN_SIGNAL : 0), remote, local, bytes);
}

/*
 * Puts the part through a port, in two pieces if it wraps, and signals. Each request is built only
 * once it has a slot, because it would take registers during the wait for one.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_put_tiles(const ccomm_pipe_message_t *message)
{
    uint32_t slot = ccomm_impl_first_slot(message);
    uint32_t left = ccomm_impl_part_tiles(message);
    CCOMM_IMPL_NO_UNROLL
    for (bool trailers = false; left; trailers = !trailers) {
        uint64_t position;
        ccomm_status_t status =
            ccomm_impl_fifo_reserve(ccomm_impl_message_channel(message), true, &position);
        if (status != CCOMM_OK)
            return status;
        uint32_t tiles = ccomm_impl_min(left, ccomm_impl_ring_tiles(message->pipe) - slot);
        ccomm_impl_fifo_push_at(ccomm_impl_message_channel(message), position,
                                ccomm_impl_tiles_request(message->pipe, slot, tiles, trailers,
                                                         trailers & (tiles == left)));
        if (trailers) {
            left -= tiles;
            slot = 0;
        }
    }
    return CCOMM_OK;
}

CCOMM_INLINE uint64_t ccomm_impl_credit_needed(const ccomm_pipe_message_t *message, uint32_t parts)
{
    return message->position + (uint64_t)parts * ccomm_impl_part_tiles(message) -
           ccomm_impl_ring_tiles(message->pipe);
}

/*
 * Gives the credit left after `parts` parts of this size, which is negative if there is too little.
 * The two counts differ by a ring at most, so their low halves are enough.
 */
CCOMM_INLINE int32_t ccomm_impl_spare_credit(const ccomm_pipe_message_t *message, uint32_t parts)
{
    return (int32_t)(message->credit - (uint32_t)ccomm_impl_credit_needed(message, parts));
}

/*
 * Finds where the next part starts. All members find the same position, but may differ in status.
 */
CCOMM_INLINE void ccomm_impl_load_part_state(ccomm_pipe_message_t *message, uint32_t bytes,
                                             bool sends)
{
    ccomm_impl_state_t *state = ccomm_impl_message_channel(message).state;
    message->position = ccomm_impl_load_cta(sends ? &state->rounds_sent : &state->rounds_taken);
    if (sends)
        message->credit = (uint32_t)ccomm_impl_load_cta(&state->known_credit);
    message->status = ccomm_impl_load_poison(state);
    message->vectors = ccomm_impl_count_vectors(bytes);
}

CCOMM_INLINE void ccomm_impl_begin_sending(ccomm_team_t team, ccomm_pipe_message_t *message,
                                           uint32_t bytes)
{
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    ccomm_impl_load_part_state(message, bytes, true);
    if (CCOMM_IMPL_LIKELY(ccomm_impl_spare_credit(message, 1) >= 0))
        return;
    if (team.rank == 0 && message->status == CCOMM_OK)
        message->status = ccomm_impl_await_slowly(channel.state, CCOMM_IMPL_AWAIT_TILE_CREDIT,
                                                  channel.inbox + CCOMM_IMPL_CREDIT_WORD,
                                                  ccomm_impl_credit_needed(message, 1));
    message->status = ccomm_team_agree(team, message->status);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_commit_sent_part(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    ccomm_impl_state_t *state = channel.state;
    uint64_t parts = ccomm_impl_load_cta(&state->polls) + 1;
    ccomm_impl_store_cta(&state->polls, parts);
    ccomm_impl_store_cta(&state->rounds_sent, message->position + ccomm_impl_part_tiles(message));
    /* The credit is fetched ahead of time, if another part of this size would need more. */
    if (ccomm_impl_spare_credit(message, 2) < 0)
        ccomm_impl_store_cta(&state->known_credit,
                             ccomm_impl_load_acquire(channel.inbox + CCOMM_IMPL_CREDIT_WORD));
    ccomm_status_t status =
        ccomm_impl_check_before_wait(state, CCOMM_OK, CCOMM_IMPL_AWAIT_TILE_CREDIT, parts);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || status != CCOMM_OK)
        return status;
    return ccomm_impl_put_tiles(message);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_end_sending(ccomm_team_t team,
                                                   const ccomm_pipe_message_t *message)
{
    ccomm_status_t status = ccomm_team_agree(team, message->status);
    if (status != CCOMM_OK)
        return ccomm_impl_record_if_closed(message->pipe.channel.state, status);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_commit_sent_part(message) : CCOMM_OK);
}

/*
 * Returns credit for all tiles before this part. It is a release, so the sender cannot overwrite
 * what the team has yet to read. If a port fails to post it, the next call reports that.
 */
CCOMM_INLINE void ccomm_impl_return_tile_credit(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    ccomm_impl_store_cta(&channel.state->signals_sent, message->position);
    if (channel.kind == CCOMM_CHANNEL_MEMORY) {
        ccomm_impl_store_release(channel.outbox + CCOMM_IMPL_CREDIT_WORD, message->position);
        return;
    }
    uint64_t position;
    if (ccomm_impl_fifo_reserve(channel, true, &position) != CCOMM_OK)
        return;
    ccomm_pipe_t pipe = message->pipe;
    CCOMM_IMPL_KEEP_NUMBER(pipe.stream);
    CCOMM_IMPL_KEEP_NUMBER(pipe.inbox_key);
    uint64_t word = (uint64_t)pipe.stream * CCOMM_IMPL_INBOX_WORDS + CCOMM_IMPL_CREDIT_WORD;
    ccomm_ref_t credit = {0, 0, word * sizeof word, pipe.inbox_key, 0};
    channel = ccomm_impl_message_channel(message);
    ccomm_impl_fifo_push_at(
        channel, position,
        ccomm_impl_value_request(credit, ccomm_impl_load_cta(&channel.state->signals_sent)));
}

CCOMM_INLINE ccomm_status_t ccomm_impl_count_received_part(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    ccomm_impl_state_t *state = channel.state;
    uint64_t parts = ccomm_impl_load_cta(&state->signals_taken) + 1;
    uint64_t end = message->position + ccomm_impl_part_tiles(message);
    uint32_t owed = (uint32_t)(end - ccomm_impl_load_cta(&state->signals_sent));
    ccomm_impl_store_cta(&state->signals_taken, parts);
    ccomm_impl_store_cta(&state->rounds_taken, end);
    if (owed > message->pipe.capacity / CCOMM_PIPE_TILE_BYTES)
        ccomm_impl_return_tile_credit(message);

    ccomm_status_t status =
        ccomm_impl_check_before_wait(state, CCOMM_OK, CCOMM_IMPL_AWAIT_TILE, parts);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || status != CCOMM_OK)
        return status;
    return ccomm_impl_await_slowly(state, CCOMM_IMPL_AWAIT_SIGNAL, channel.inbox, parts);
}

/* The counters are updated first, while the tiles are still on their way. */
CCOMM_INLINE void ccomm_impl_sync_and_count_part(ccomm_team_t team, ccomm_pipe_message_t *message)
{
    ccomm_team_sync(team);
    if (team.rank == 0)
        message->status =
            CCOMM_IMPL_LIKELY(message->status == CCOMM_OK)
                ? ccomm_impl_count_received_part(message)
                : ccomm_impl_record_if_closed(message->pipe.channel.state, message->status);
    if (message->pipe.channel.kind == CCOMM_CHANNEL_PORT)
        message->status = ccomm_team_agree(team, message->status);
}

CCOMM_INLINE void ccomm_impl_begin_receiving(ccomm_team_t team, ccomm_pipe_message_t *message,
                                             uint32_t bytes)
{
    ccomm_impl_load_part_state(message, bytes, false);
    ccomm_impl_sync_and_count_part(team, message);
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_open_for_steps(ccomm_team_t team, ccomm_pipe_t pipe,
                                                            uint64_t bytes)
{
    ccomm_pipe_message_t message = ccomm_impl_open_message(team, pipe, bytes, pipe.capacity, true);
    message.next_progress = ccomm_pipe_first_step(team, bytes, 1).progress;
    return message;
}

CCOMM_INLINE void ccomm_impl_check_steps(ccomm_pipe_message_t *message)
{
    if (CCOMM_IMPL_UNLIKELY(message->next_progress < message->vectors) &&
        message->status == CCOMM_OK)
        message->status = ccomm_impl_fail(
            message->pipe.channel.state, CCOMM_ERR_INVALID, CCOMM_IMPL_PIPE_STEPS, message->length,
            (uint64_t)message->next_progress * CCOMM_IMPL_VECTOR_BYTES);
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_begin_send(ccomm_team_t team, ccomm_pipe_t pipe,
                                                        uint64_t bytes)
{
    ccomm_pipe_message_t message = ccomm_impl_open_for_steps(team, pipe, bytes);
    if (message.status == CCOMM_OK)
        ccomm_impl_begin_sending(team, &message, (uint32_t)message.length);
    return message;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_end_send(ccomm_team_t team, ccomm_pipe_message_t *message)
{
    ccomm_impl_check_steps(message);
    return ccomm_impl_end_sending(team, message);
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_begin_receive(ccomm_team_t team, ccomm_pipe_t pipe,
                                                           uint64_t bytes)
{
    ccomm_pipe_message_t message = ccomm_impl_open_for_steps(team, pipe, bytes);
    if (message.status == CCOMM_OK)
        ccomm_impl_begin_receiving(team, &message, (uint32_t)message.length);
    return message;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_end_receive(ccomm_team_t team, ccomm_pipe_message_t *message)
{
    ccomm_impl_check_steps(message);
    return ccomm_team_agree(team, message->status);
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_flush(ccomm_team_t team, ccomm_pipe_t pipe)
{
    ccomm_pipe_message_t message = ccomm_impl_open_message(team, pipe, 0, 0, true);
    return message.status == CCOMM_OK ? ccomm_flush(team, message.pipe.channel) : message.status;
}

/*
 * The fast path. It serves a message that is one part of whole vectors, moved by whole warps on
 * mapped memory, with credit in hand and without wrapping around the ring. Each instruction and
 * each taken branch adds to such a message's latency, so it has code of its own. If a message turns
 * out not to qualify, that code leaves before it has had any effect.
 */

/* How many vectors a thread keeps in flight in a copy, unless the message is short. */
#define CCOMM_IMPL_PIPE_DEPTH 4u

CCOMM_INLINE bool ccomm_impl_has_fast_path(ccomm_team_t team, ccomm_pipe_t pipe)
{
    bool is_mapped = ccomm_impl_has_kind(pipe.channel, CCOMM_CHANNEL_MEMORY);
    return !CCOMM_IMPL_ON_CPU & is_mapped & (team.slice < team.slices) &
           (team.slices <= pipe.channel.count) & (team.size % CCOMM_IMPL_WARP_SIZE == 0);
}

/* Checks what the arguments can tell. Credit and wrapping are checked once the state is loaded. */
CCOMM_INLINE bool ccomm_impl_may_use_fast_path(ccomm_team_t team, ccomm_pipe_t pipe,
                                               const void *data, uint64_t bytes)
{
    uint32_t odd = (uint32_t)((uintptr_t)data | bytes) % CCOMM_IMPL_VECTOR_BYTES;
    bool has_path = ccomm_impl_has_fast_path(team, pipe);
    return has_path & (data != 0) & (odd == 0) &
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

/* Writes all of the member's steps, the first of which has been loaded into `vectors`. */
CCOMM_INLINE void ccomm_impl_write_steps(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                         const void *data, ccomm_vector_t *vectors)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_has_vectors(step))) {
        CCOMM_IMPL_NO_UNROLL
        for (;;) {
            ccomm_impl_write_step(message, step, vectors);
            if (!ccomm_impl_advance_step(&step))
                break;
            ccomm_impl_load_step(step, data, step.bytes, vectors);
        }
    }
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
    ccomm_impl_write_steps(message, step, data, vectors);
    return true;
}

/*
 * Receives steps until one has not arrived after brief polling, and gives 0 if all have arrived. A
 * warp may store part of that incomplete step, which the caller then receives again. A member whose
 * own vectors are missing stores nothing, because a cursor's team may use `data` until they come.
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
        if (CCOMM_IMPL_LIKELY(missing == 0))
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
CCOMM_INLINE ccomm_status_t ccomm_impl_receive_steps(ccomm_team_t team,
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

CCOMM_INLINE ccomm_status_t ccomm_impl_receive_fast(ccomm_team_t team,
                                                    ccomm_pipe_message_t *message, void *data,
                                                    uint64_t bytes)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_is_short_message(team, message)))
        return ccomm_impl_receive_steps(team, message, ccomm_impl_fast_step(team, bytes, 1), data);
    return ccomm_impl_receive_steps(team, message,
                                    ccomm_impl_fast_step(team, bytes, CCOMM_IMPL_PIPE_DEPTH), data);
}

/* The general path, which moves a message of any length and alignment part by part. */

/* A trailer has 62 bits for the length. */
#define CCOMM_IMPL_MAX_MESSAGE_BYTES (~(uint64_t)0 >> 2)

/* A message, with the caller's data, where its slice starts in that, and how much has moved. */
typedef struct ccomm_impl_transfer {
    ccomm_pipe_message_t message;
    char *data;
    uint64_t start;
    uint64_t done;
    bool sends;
} ccomm_impl_transfer_t;

CCOMM_INLINE ccomm_impl_transfer_t ccomm_impl_open_transfer(ccomm_team_t team, ccomm_pipe_t pipe,
                                                            const void *data, uint64_t bytes,
                                                            bool sends)
{
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_impl_transfer_t transfer = {ccomm_impl_open_message(team, pipe, bytes,
                                                              CCOMM_IMPL_MAX_MESSAGE_BYTES,
                                                              (data != 0) | (bytes == 0)),
                                      (char *)data, range.offset, 0, sends};
    return transfer;
}

CCOMM_INLINE bool ccomm_impl_transfer_step(ccomm_impl_transfer_t *transfer, ccomm_pipe_step_t step,
                                           uint32_t whole)
{
    ccomm_vector_t vectors[CCOMM_MAX_PIPE_DEPTH];
    if (transfer->sends) {
        ccomm_impl_load_step(step, transfer->data, whole, vectors);
        ccomm_impl_write_step(&transfer->message, step, vectors);
        return true;
    }
    ccomm_impl_read_step(&transfer->message, step, vectors);
    ccomm_impl_store_step(step, transfer->data, whole, vectors);
    return ccomm_impl_may_continue(&transfer->message, step);
}

CCOMM_INLINE void ccomm_impl_transfer_steps(ccomm_impl_transfer_t *transfer, ccomm_pipe_step_t step,
                                            uint32_t whole)
{
    CCOMM_IMPL_NO_UNROLL
    while (ccomm_impl_has_vectors(step) && ccomm_impl_transfer_step(transfer, step, whole))
        step = ccomm_pipe_next_step(step);
}

/* Whole vectors that whole warps move get deeper steps, and so have code of their own. */
CCOMM_INLINE void ccomm_impl_transfer_vectors(ccomm_team_t team, ccomm_impl_transfer_t *transfer,
                                              uint32_t bytes)
{
    uint32_t whole = ccomm_impl_whole_bytes(transfer->data, bytes);
    bool by_warps = ccomm_impl_has_warps(team);
    uint64_t offset = transfer->start + transfer->done;
    CCOMM_IMPL_KEEP_POINTER(offset);
    CCOMM_IMPL_KEEP_NUMBER(team.rank);
    CCOMM_IMPL_KEEP_NUMBER(team.size);
    if (by_warps & (whole == bytes))
        ccomm_impl_transfer_steps(
            transfer, ccomm_impl_first_step(team, offset, bytes, CCOMM_IMPL_PIPE_DEPTH, true),
            bytes);
    else
        ccomm_impl_transfer_steps(transfer, ccomm_impl_first_step(team, offset, bytes, 1, by_warps),
                                  whole);
}

/*
 * Narrows the pipe to the slice's stream once more, in a way that the compiler cannot merge with an
 * earlier time. Otherwise the stream's five pointers would stay in registers from then on.
 */
CCOMM_INLINE ccomm_pipe_t ccomm_impl_find_stream_again(ccomm_team_t team, ccomm_pipe_t pipe)
{
    CCOMM_IMPL_KEEP_NUMBER(team.slice);
    CCOMM_IMPL_KEEP_NUMBER(pipe.capacity);
    CCOMM_IMPL_KEEP_NUMBER(pipe.channel.ring_depth);
    CCOMM_IMPL_KEEP_NUMBER(pipe.channel.kind);
    return ccomm_impl_pipe_at(pipe, team.slice);
}

CCOMM_INLINE uint32_t ccomm_impl_next_part_bytes(const ccomm_impl_transfer_t *transfer)
{
    uint64_t left = transfer->message.length - transfer->done;
    uint32_t capacity = transfer->message.pipe.capacity;
    return left < capacity ? (uint32_t)left : capacity;
}

/* Moves the next part, and says whether to go on with another. */
CCOMM_INLINE bool ccomm_impl_transfer_part(ccomm_team_t team, ccomm_pipe_t pipe,
                                           ccomm_impl_transfer_t *transfer)
{
    ccomm_pipe_message_t *message = &transfer->message;
    message->pipe = ccomm_impl_find_stream_again(team, pipe);
    uint32_t bytes = ccomm_impl_next_part_bytes(transfer);
    if (transfer->sends)
        ccomm_impl_begin_sending(team, message, bytes);
    else
        ccomm_impl_begin_receiving(team, message, bytes);
    message->pipe = ccomm_impl_find_stream_again(team, pipe);
    ccomm_impl_transfer_vectors(team, transfer, bytes);
    message->pipe = ccomm_impl_find_stream_again(team, pipe);
    message->status = transfer->sends ? ccomm_impl_end_sending(team, message)
                                      : ccomm_team_agree(team, message->status);
    transfer->done += message->pipe.capacity;
    return (transfer->done < message->length) & (message->status == CCOMM_OK);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_run_transfer(ccomm_team_t team, ccomm_pipe_t pipe,
                                                    const void *data, uint64_t bytes, bool sends)
{
    ccomm_impl_transfer_t transfer = ccomm_impl_open_transfer(team, pipe, data, bytes, sends);
    bool more = transfer.message.status == CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    while (more)
        more = ccomm_impl_transfer_part(team, pipe, &transfer);
    return transfer.message.status;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_send(ccomm_team_t team, ccomm_pipe_t pipe, const void *data,
                                            uint64_t bytes)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_may_use_fast_path(team, pipe, data, bytes))) {
        ccomm_pipe_message_t message = ccomm_impl_open_fast(team, pipe, bytes);
        bool sent =
            CCOMM_IMPL_LIKELY(ccomm_impl_is_short_message(team, &message))
                ? ccomm_impl_send_fast(&message, ccomm_impl_fast_step(team, bytes, 1), data)
                : ccomm_impl_send_fast(
                      &message, ccomm_impl_fast_step(team, bytes, CCOMM_IMPL_PIPE_DEPTH), data);
        if (CCOMM_IMPL_LIKELY(sent))
            return ccomm_impl_end_sending(team, &message);
    }
    return ccomm_impl_run_transfer(team, pipe, data, bytes, true);
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_receive(ccomm_team_t team, ccomm_pipe_t pipe, void *data,
                                               uint64_t bytes)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_may_use_fast_path(team, pipe, data, bytes))) {
        ccomm_pipe_message_t message = ccomm_impl_open_fast(team, pipe, bytes);
        ccomm_impl_load_part_state(&message, (uint32_t)message.length, false);
        if (CCOMM_IMPL_LIKELY(ccomm_impl_spare_slots(&message) >= 0)) {
            ccomm_impl_sync_and_count_part(team, &message);
            return ccomm_impl_receive_fast(team, &message, data, bytes);
        }
    }
    return ccomm_impl_run_transfer(team, pipe, data, bytes, false);
}

/*
 * Takes up a message, whose arguments have been checked, at part number `part`. It finds the
 * slice's range anew, so that nothing but that number stays in registers from one part to the next.
 */
CCOMM_INLINE ccomm_impl_transfer_t ccomm_impl_resume_transfer(ccomm_team_t team, ccomm_pipe_t pipe,
                                                              const void *data, uint64_t bytes,
                                                              bool sends, uint64_t part)
{
    CCOMM_IMPL_KEEP_NUMBER(team.slices);
    CCOMM_IMPL_KEEP_POINTER(bytes);
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_impl_transfer_t transfer = {{pipe, range.bytes, 0, 0, 0, 0, {0, 0}, CCOMM_OK},
                                      (char *)data,
                                      range.offset,
                                      part * pipe.capacity,
                                      sends};
    return transfer;
}

CCOMM_INLINE bool ccomm_impl_has_later_part(ccomm_pipe_t pipe, uint64_t length, uint64_t part)
{
    CCOMM_IMPL_KEEP_POINTER(part);
    return (part + 1) * pipe.capacity < length;
}

/* Moves one part in one direction, and says whether that direction has more. */
CCOMM_INLINE bool ccomm_impl_take_turn(ccomm_team_t team, ccomm_pipe_t pipe, const void *data,
                                       uint64_t bytes, bool sends, uint64_t part,
                                       ccomm_status_t *status)
{
    ccomm_impl_transfer_t transfer =
        ccomm_impl_resume_transfer(team, pipe, data, bytes, sends, part);
    ccomm_impl_transfer_part(team, pipe, &transfer);
    *status = transfer.message.status;
    return ccomm_impl_has_later_part(pipe, transfer.message.length, part);
}

/* A failure poisons both streams, since the other direction may be in the middle of a message. */
CCOMM_INLINE ccomm_status_t ccomm_impl_poison_both(ccomm_pipe_t to, ccomm_pipe_t from,
                                                   ccomm_status_t status)
{
    ccomm_impl_fail(to.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
    ccomm_impl_fail(from.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
    return status;
}

/*
 * This cannot deadlock: a rank sends part n before it waits for part n, and a send needs only that
 * part n - 1 has been received.
 */
CCOMM_INLINE ccomm_status_t ccomm_pipe_send_receive(ccomm_team_t team, ccomm_pipe_t to,
                                                    const void *send_data, uint64_t send_bytes,
                                                    ccomm_pipe_t from, void *receive_data,
                                                    uint64_t receive_bytes)
{
    ccomm_pipe_message_t out =
        ccomm_impl_open_transfer(team, to, send_data, send_bytes, true).message;
    ccomm_pipe_message_t in =
        ccomm_impl_open_transfer(team, from, receive_data, receive_bytes, false).message;
    ccomm_status_t status = out.status != CCOMM_OK ? out.status : in.status;
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return ccomm_impl_poison_both(out.pipe, in.pipe, status);

    bool sending = true;
    bool receiving = true;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t part = 0; (sending | receiving) & (status == CCOMM_OK); part++) {
        if (sending)
            sending = ccomm_impl_take_turn(team, to, send_data, send_bytes, true, part, &status);
        if (receiving & (status == CCOMM_OK))
            receiving =
                ccomm_impl_take_turn(team, from, receive_data, receive_bytes, false, part, &status);
    }
    if (CCOMM_IMPL_LIKELY(status == CCOMM_OK))
        return CCOMM_OK;
    return ccomm_impl_poison_both(ccomm_impl_find_stream_again(team, to),
                                  ccomm_impl_find_stream_again(team, from), status);
}

#endif
