/* The general path, which moves a message of any length and alignment part by part. */
#ifndef CCOMM_DEVICE_IMPL_PIPE_COPY_H
#define CCOMM_DEVICE_IMPL_PIPE_COPY_H

#include <ccomm/device/impl/pipe_plain.h>

/* A trailer has 62 bits for the length. */
#define CCOMM_IMPL_MAX_MESSAGE_BYTES (~(uint64_t)0 >> 2)

/* A message, with the caller's data and how many bytes of it have been moved. */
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
    CCOMM_IMPL_KEEP_NUMBER(team.rank);
    CCOMM_IMPL_KEEP_NUMBER(team.size);
    if (by_warps & (whole == bytes))
        ccomm_impl_transfer_steps(
            transfer,
            ccomm_impl_first_step(team, transfer->done, bytes, CCOMM_IMPL_PIPE_DEPTH, true), bytes);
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

CCOMM_INLINE ccomm_status_t ccomm_impl_run_transfer(ccomm_team_t team, ccomm_pipe_t pipe,
                                                    const void *data, uint64_t bytes, bool sends)
{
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
            return CCOMM_IMPL_LIKELY(ccomm_impl_is_short_message(team, &message))
                       ? ccomm_impl_receive_fast(team, &message,
                                                 ccomm_impl_fast_step(team, bytes, 1), data)
                       : ccomm_impl_receive_fast(
                             team, &message,
                             ccomm_impl_fast_step(team, bytes, CCOMM_IMPL_PIPE_DEPTH), data);
        }
    }
    return ccomm_impl_run_transfer(team, pipe, data, bytes, false);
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
        /*
         * Both streams are poisoned, since the other direction may be in the middle of a message.
         */
        ccomm_impl_fail(out.message.pipe.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
        ccomm_impl_fail(in.message.pipe.channel.state, status, CCOMM_IMPL_PIPE_STEPS, 0, 0);
    }
    return status;
}

#endif
