/* Sending plain bytes through a pipe and receiving them, part by part. */
#ifndef CCOMM_DEVICE_IMPL_PIPE_COPY_H
#define CCOMM_DEVICE_IMPL_PIPE_COPY_H

#include <ccomm/device/impl/pipe.h>

/* Vectors that a thread keeps in flight. */
#define CCOMM_IMPL_SEND_DEPTH 2u
#define CCOMM_IMPL_RECEIVE_DEPTH 2u

/* A trailer has 62 bits for the length. */
#define CCOMM_IMPL_MAX_MESSAGE_BYTES (~(uint64_t)0 >> 2)

/* A message, and how far it has come in the caller's memory. */
typedef struct ccomm_impl_transfer {
    ccomm_pipe_message_t message;
    char *data;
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
                                      (char *)data, 0, sends};
    if (transfer.message.status == CCOMM_OK && range.offset != 0)
        transfer.data += range.offset;
    return transfer;
}

CCOMM_INLINE bool ccomm_impl_transfer_step(ccomm_impl_transfer_t *transfer, ccomm_pipe_step_t step,
                                           uint32_t whole)
{
    ccomm_vector_t vectors[CCOMM_PIPE_MAX_DEPTH];
    if (transfer->sends) {
        ccomm_impl_load_step(step, transfer->data, whole, vectors);
        ccomm_impl_write_step(&transfer->message, step, vectors);
        return true;
    }
    if (!ccomm_impl_read_step(&transfer->message, step, vectors))
        return false;
    ccomm_impl_store_step(step, transfer->data, whole, vectors);
    return true;
}

CCOMM_INLINE void ccomm_impl_transfer_steps(ccomm_impl_transfer_t *transfer, ccomm_pipe_step_t step,
                                            uint32_t whole)
{
    CCOMM_IMPL_NO_UNROLL
    while (ccomm_pipe_more(step) && ccomm_impl_transfer_step(transfer, step, whole))
        step = ccomm_pipe_next_step(step);
}

/* Whole vectors by whole warps have code of their own. */
CCOMM_INLINE void ccomm_impl_transfer_vectors(ccomm_team_t team, ccomm_impl_transfer_t *transfer,
                                              uint32_t bytes)
{
    uint32_t depth = transfer->sends ? CCOMM_IMPL_SEND_DEPTH : CCOMM_IMPL_RECEIVE_DEPTH;
    uint32_t whole = ccomm_impl_whole_bytes(transfer->data, bytes);
    bool by_warps = ccomm_impl_has_warps(team);
    team.rank = ccomm_impl_opaque(team.rank);
    team.size = ccomm_impl_opaque(team.size);
    if (by_warps & (whole == bytes))
        ccomm_impl_transfer_steps(
            transfer, ccomm_impl_first_step(team, transfer->done, bytes, depth, true), bytes);
    else
        ccomm_impl_transfer_steps(
            transfer, ccomm_impl_first_step(team, transfer->done, bytes, 1, by_warps), whole);
}

/* Moves the next part, and says whether to go on with another. */
CCOMM_INLINE bool ccomm_impl_transfer_part(ccomm_team_t team, ccomm_impl_transfer_t *transfer)
{
    ccomm_pipe_message_t *message = &transfer->message;
    uint64_t left = message->length - transfer->done;
    uint32_t bytes = left < message->pipe.capacity ? (uint32_t)left : message->pipe.capacity;
    if (transfer->sends)
        ccomm_impl_begin_sending(team, message, bytes);
    else
        ccomm_impl_begin_receiving(team, message, bytes);
    ccomm_impl_transfer_vectors(team, transfer, bytes);
    message->status = transfer->sends ? ccomm_impl_end_sending(team, message)
                                      : ccomm_team_agree(team, message->status);
    transfer->done += message->pipe.capacity;
    return (transfer->done < message->length) & (message->status == CCOMM_OK);
}

/*
 * A short message is at most one whole vector for each lane, on mapped memory. Each instruction
 * adds to its latency, so it has a path with no loop and no further check.
 */
CCOMM_INLINE bool ccomm_impl_is_short(ccomm_team_t team, ccomm_pipe_t pipe, const void *data,
                                      uint64_t bytes)
{
    uint32_t lanes = team.size - team.size % CCOMM_IMPL_TILE_VECTORS;
    uint32_t most = lanes * CCOMM_IMPL_VECTOR_BYTES;
    uint32_t odd = (uint32_t)((uintptr_t)data | bytes) % CCOMM_IMPL_VECTOR_BYTES;
    return !CCOMM_IMPL_ON_CPU & (pipe.channel.kind == CCOMM_CHANNEL_MEMORY) &
           (team.slice < team.slices) & (team.slices <= pipe.channel.count) & (data != 0) &
           (odd == 0) &
           (ccomm_slice_range(team, bytes).bytes - 1 <
            (most < pipe.capacity ? most : pipe.capacity));
}

CCOMM_INLINE ccomm_status_t ccomm_impl_move_short(ccomm_team_t team, ccomm_pipe_t pipe,
                                                  const void *data, uint64_t bytes, bool sends)
{
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    uint32_t mine = (uint32_t)range.bytes;
    pipe.channel.kind = CCOMM_CHANNEL_MEMORY;
    ccomm_pipe_message_t message = {
        ccomm_impl_pipe_at(pipe, team.slice), mine, 0, 0, 0, 0, {0, 0}, CCOMM_OK};
    ccomm_pipe_step_t step = ccomm_impl_first_step(team, range.offset, mine, 1, true);
    step.first = team.rank;
    ccomm_vector_t vectors[CCOMM_PIPE_MAX_DEPTH];
    if (sends) {
        ccomm_impl_load_step(step, data, mine, vectors);
        ccomm_impl_begin_sending(team, &message, mine);
        if (ccomm_pipe_more(step))
            ccomm_impl_write_step(&message, step, vectors);
        return ccomm_impl_end_sending(team, &message);
    }
    ccomm_impl_begin_receiving(team, &message, mine);
    if (ccomm_pipe_more(step) && ccomm_impl_read_step(&message, step, vectors))
        ccomm_impl_store_step(step, (void *)data, mine, vectors);
    return ccomm_team_agree(team, message.status);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_run_transfer(ccomm_team_t team, ccomm_pipe_t pipe,
                                                    const void *data, uint64_t bytes, bool sends)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_is_short(team, pipe, data, bytes)))
        return ccomm_impl_move_short(team, pipe, data, bytes, sends);
    ccomm_impl_transfer_t transfer = ccomm_impl_open_transfer(team, pipe, data, bytes, sends);
    bool more = transfer.message.status == CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    while (more)
        more = ccomm_impl_transfer_part(team, &transfer);
    return transfer.message.status;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_send(ccomm_team_t team, ccomm_pipe_t pipe, const void *data,
                                            uint64_t bytes)
{
    return ccomm_impl_run_transfer(team, pipe, data, bytes, true);
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_receive(ccomm_team_t team, ccomm_pipe_t pipe, void *data,
                                               uint64_t bytes)
{
    return ccomm_impl_run_transfer(team, pipe, data, bytes, false);
}

/* Part n is sent before part n is awaited, and its sender needs only part n - 1 to be received. */
CCOMM_INLINE ccomm_status_t ccomm_pipe_sendrecv(ccomm_team_t team, ccomm_pipe_t to,
                                                const void *send_data, uint64_t send_bytes,
                                                ccomm_pipe_t from, void *receive_data,
                                                uint64_t receive_bytes)
{
    ccomm_impl_transfer_t out = ccomm_impl_open_transfer(team, to, send_data, send_bytes, true);
    ccomm_impl_transfer_t in =
        ccomm_impl_open_transfer(team, from, receive_data, receive_bytes, false);
    bool sending = true;
    bool receiving = true;
    CCOMM_IMPL_NO_UNROLL
    while ((sending | receiving) & (out.message.status == CCOMM_OK) &
           (in.message.status == CCOMM_OK)) {
        if (sending)
            sending = ccomm_impl_transfer_part(team, &out);
        if (receiving & (out.message.status == CCOMM_OK))
            receiving = ccomm_impl_transfer_part(team, &in);
    }
    ccomm_status_t status = out.message.status != CCOMM_OK ? out.message.status : in.message.status;
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK)) {
        /* The other direction may be left in the middle of its message. */
        ccomm_impl_fail(out.message.pipe.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
        ccomm_impl_fail(in.message.pipe.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
    }
    return status;
}

#endif
