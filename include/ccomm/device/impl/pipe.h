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
#ifndef CCOMM_DEVICE_IMPL_PIPE_H
#define CCOMM_DEVICE_IMPL_PIPE_H

#include <ccomm/device/impl/channel.h>
#include <ccomm/device/impl/pipe_tiles.h>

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

#endif
