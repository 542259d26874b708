/*
 * A pipe's flow control. A message travels in parts of at most the capacity, through a ring of
 * twice that. The receiver may thus keep back a capacity's worth of credit, so it pays for a
 * release seldom, and only before it starts to wait.
 *
 * In a stream's state, `rounds_sent` and `rounds_taken` count tiles, `signals_sent` is the credit
 * last returned, and `polls` and `signals_taken` count the parts sent and received.
 */
#ifndef CCOMM_DEVICE_IMPL_PIPE_H
#define CCOMM_DEVICE_IMPL_PIPE_H

#include <ccomm/device/impl/channel.h>
#include <ccomm/device/impl/pipe_tiles.h>

CCOMM_INLINE uint64_t ccomm_impl_ring_words(ccomm_pipe_t pipe, uint32_t streams)
{
    return (uint64_t)streams * ccomm_impl_ring_tiles(pipe) * CCOMM_IMPL_TILE_PITCH_WORDS;
}

/* The caller has checked the index. */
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
    if (CCOMM_IMPL_LIKELY(index < pipe.channel.count))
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
    if (CCOMM_IMPL_LIKELY(slices_fit & (message.length <= limit) & has_data)) {
        message.pipe = ccomm_impl_pipe_at(pipe, team.slice);
        return message;
    }

    ccomm_impl_state_t *state = pipe.channel.state;
    message.status = slices_fit && has_data ? CCOMM_ERR_RANGE : CCOMM_ERR_INVALID;
    if (slices_fit) {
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

CCOMM_INLINE uint32_t ccomm_impl_part_tiles(const ccomm_pipe_message_t *message)
{
    return message->vectors / CCOMM_IMPL_TILE_VECTORS;
}

/* What follows is out of line, so that pipes on mapped memory pay little for the rare and ports. */

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_pipe_await(ccomm_impl_state_t *state, uint32_t cause,
                                                     const uint64_t *counter, uint64_t target)
{
    return ccomm_impl_await_count(state, cause, counter, target, true);
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_pipe_post(ccomm_impl_state_t *state, uint64_t *requests,
                                                    uint32_t depth, ccomm_impl_request_t request)
{
    ccomm_channel_t port = {state, 0, requests, 0, 0, 0, 1, CCOMM_CHANNEL_PORT, depth};
    uint64_t position;
    return ccomm_impl_post(port, request, true, &position);
}

/* Puts the part's tiles from the staging ring, in two pieces if they wrap, and signals. */
CCOMM_INLINE ccomm_status_t ccomm_impl_put_tiles(const ccomm_pipe_message_t *message)
{
    const uint64_t pitch = CCOMM_IMPL_TILE_PITCH_WORDS * sizeof(uint64_t);
    /* ThreadSanitizer cannot follow credit through another process, so a CPU has words loaded
     * whole. */
    const uint32_t put = CCOMM_IMPL_ON_CPU ? CCOMM_IMPL_PACKETS : CCOMM_IMPL_PUT;
    ccomm_pipe_t pipe = message->pipe;
    uint32_t ring_tiles = ccomm_impl_ring_tiles(pipe);
    uint32_t slot = ccomm_impl_first_tile(message) & (ring_tiles - 1);
    ccomm_status_t status = CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t left = ccomm_impl_part_tiles(message); left && status == CCOMM_OK; slot = 0) {
        uint32_t tiles = left < ring_tiles - slot ? left : ring_tiles - slot;
        uint64_t offset = ((uint64_t)pipe.stream * ring_tiles + slot) * pitch;
        left -= tiles;
        ccomm_ref_t remote = {0, 0, offset, pipe.remote_key, 0};
        ccomm_ref_t local = {0, 0, offset, pipe.local_key, 0};
        uint32_t command = put | (left ? 0 : CCOMM_IMPL_THEN_SIGNAL);
        status =
            ccomm_impl_pipe_post(pipe.channel.state, pipe.channel.outbox, pipe.channel.ring_depth,
                                 ccomm_impl_copy_request(command, remote, local, tiles * pitch));
    }
    return status;
}

CCOMM_INLINE uint64_t ccomm_impl_credit_needed(const ccomm_pipe_message_t *message, uint32_t parts)
{
    return message->position + (uint64_t)parts * ccomm_impl_part_tiles(message) -
           ccomm_impl_ring_tiles(message->pipe);
}

/* The two differ by a ring at most, so their low halves are enough. */
CCOMM_INLINE bool ccomm_impl_has_credit(const ccomm_pipe_message_t *message, uint32_t parts)
{
    return (int32_t)(message->credit - (uint32_t)ccomm_impl_credit_needed(message, parts)) >= 0;
}

CCOMM_INLINE void ccomm_impl_begin_sending(ccomm_team_t team, ccomm_pipe_message_t *message,
                                           uint32_t bytes)
{
    ccomm_channel_t channel = message->pipe.channel;
    message->position = ccomm_impl_load_own(&channel.state->rounds_sent);
    message->credit = (uint32_t)ccomm_impl_load_own(&channel.state->known_credit);
    message->status = ccomm_impl_poison(channel.state);
    message->vectors = ccomm_impl_count_vectors(bytes);
    if (CCOMM_IMPL_LIKELY(ccomm_impl_has_credit(message, 1)))
        return;
    if (team.rank == 0 && message->status == CCOMM_OK)
        message->status = ccomm_impl_pipe_await(channel.state, CCOMM_IMPL_AWAIT_TILE_CREDIT,
                                                channel.inbox + CCOMM_IMPL_CREDIT_WORD,
                                                ccomm_impl_credit_needed(message, 1));
    message->status = ccomm_team_agree(team, message->status);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_note_sent(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = message->pipe.channel;
    ccomm_impl_state_t *state = channel.state;
    uint64_t parts = ccomm_impl_load_own(&state->polls) + 1;
    ccomm_impl_store_own(&state->polls, parts);
    ccomm_impl_store_own(&state->rounds_sent, message->position + ccomm_impl_part_tiles(message));
    /* Fetched ahead of time, if another like it would need more. */
    if (!ccomm_impl_has_credit(message, 2))
        ccomm_impl_store_own(&state->known_credit,
                             ccomm_impl_load_acquire(channel.inbox + CCOMM_IMPL_CREDIT_WORD));
    ccomm_status_t status = ccomm_impl_admit(state, CCOMM_OK, CCOMM_IMPL_AWAIT_TILE_CREDIT, parts);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || status != CCOMM_OK)
        return status;
    return ccomm_impl_put_tiles(message);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_end_sending(ccomm_team_t team,
                                                   const ccomm_pipe_message_t *message)
{
    ccomm_status_t status = ccomm_team_agree(team, message->status);
    if (status != CCOMM_OK)
        return status;
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_note_sent(message) : CCOMM_OK);
}

/* Release: the team has read all before this part. A failed post shows in the next call. */
CCOMM_INLINE void ccomm_impl_return_tiles(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = message->pipe.channel;
    ccomm_impl_store_own(&channel.state->signals_sent, message->position);
    if (channel.kind == CCOMM_CHANNEL_MEMORY) {
        ccomm_impl_store_release(channel.outbox + CCOMM_IMPL_CREDIT_WORD, message->position);
        return;
    }
    uint64_t word =
        (uint64_t)message->pipe.stream * CCOMM_IMPL_INBOX_WORDS + CCOMM_IMPL_CREDIT_WORD;
    ccomm_ref_t credit = {0, 0, word * sizeof word, message->pipe.inbox_key, 0};
    ccomm_impl_pipe_post(channel.state, channel.outbox, channel.ring_depth,
                         ccomm_impl_value_request(credit, message->position));
}

CCOMM_INLINE ccomm_status_t ccomm_impl_note_awaited(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = message->pipe.channel;
    ccomm_impl_state_t *state = channel.state;
    uint64_t parts = ccomm_impl_load_own(&state->signals_taken) + 1;
    uint64_t end = message->position + ccomm_impl_part_tiles(message);
    uint32_t owed = (uint32_t)(end - ccomm_impl_load_own(&state->signals_sent));
    ccomm_impl_store_own(&state->signals_taken, parts);
    ccomm_impl_store_own(&state->rounds_taken, end);
    if (owed > message->pipe.capacity / CCOMM_PIPE_TILE_BYTES)
        ccomm_impl_return_tiles(message);

    ccomm_status_t status = ccomm_impl_admit(state, CCOMM_OK, CCOMM_IMPL_AWAIT_TILE, parts);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || status != CCOMM_OK)
        return status;
    return ccomm_impl_pipe_await(state, CCOMM_IMPL_AWAIT_SIGNAL, channel.inbox, parts);
}

/* The bookkeeping comes first, while the tiles are still on their way. */
CCOMM_INLINE void ccomm_impl_begin_receiving(ccomm_team_t team, ccomm_pipe_message_t *message,
                                             uint32_t bytes)
{
    ccomm_channel_t channel = message->pipe.channel;
    message->position = ccomm_impl_load_own(&channel.state->rounds_taken);
    message->status = ccomm_impl_poison(channel.state);
    message->vectors = ccomm_impl_count_vectors(bytes);
    ccomm_team_sync(team);
    if (team.rank == 0 && message->status == CCOMM_OK)
        message->status = ccomm_impl_note_awaited(message);
    if (channel.kind == CCOMM_CHANNEL_PORT)
        message->status = ccomm_team_agree(team, message->status);
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_open_for_steps(ccomm_team_t team, ccomm_pipe_t pipe,
                                                            uint64_t bytes)
{
    ccomm_pipe_message_t message = ccomm_impl_open_message(team, pipe, bytes, pipe.capacity, true);
    message.due = ccomm_pipe_first_step(team, bytes, 1).first;
    return message;
}

CCOMM_INLINE void ccomm_impl_check_steps(ccomm_pipe_message_t *message)
{
    if (CCOMM_IMPL_UNLIKELY(message->due < message->vectors) && message->status == CCOMM_OK)
        message->status =
            ccomm_impl_fail(message->pipe.channel.state, CCOMM_ERR_INVALID, CCOMM_IMPL_PIPE_STEPS,
                            message->length, (uint64_t)message->due * CCOMM_IMPL_VECTOR_BYTES);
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
