/*
 * The building blocks for protocols of the user's own: words, mailboxes, waits, parts of a pipe,
 * and ways to fail.
 */
#ifndef CCOMM_DEVICE_IMPL_RAW_H
#define CCOMM_DEVICE_IMPL_RAW_H

#include <ccomm/device/impl/copy.h>
#include <ccomm/device/impl/fault.h>
#include <ccomm/device/impl/pipe.h>
#include <ccomm/device/raw.h>

CCOMM_INLINE void ccomm_copy(ccomm_team_t team, void *to, const void *from, uint64_t bytes)
{
    ccomm_impl_copy(team, to, from, bytes);
}

CCOMM_INLINE ccomm_words_t ccomm_load_words(const uint64_t *words)
{
    ccomm_impl_pair_t pair = ccomm_impl_load_pair(words);
    ccomm_words_t loaded = {pair.first, pair.second};
    return loaded;
}

CCOMM_INLINE void ccomm_store_words(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_pair(words, first, second);
}

CCOMM_INLINE const uint64_t *ccomm_mailbox(ccomm_channel_t channel)
{
    return channel.inbox ? channel.inbox + CCOMM_IMPL_MAILBOX_WORD : 0;
}

CCOMM_INLINE uint64_t *ccomm_peer_mailbox(ccomm_channel_t channel)
{
    return ccomm_impl_has_kind(channel, CCOMM_CHANNEL_MEMORY)
               ? channel.outbox + CCOMM_IMPL_MAILBOX_WORD
               : 0;
}

CCOMM_INLINE ccomm_status_t ccomm_put_mailbox(ccomm_channel_t channel, uint32_t index,
                                              uint64_t value)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    if (CCOMM_IMPL_UNLIKELY(index >= CCOMM_MAILBOX_WORDS))
        return ccomm_impl_refuse(channel, CCOMM_IMPL_MAILBOX_INDEX, index, CCOMM_MAILBOX_WORDS);
    if (channel.kind == CCOMM_CHANNEL_PORT) {
        uint64_t position;
        return ccomm_impl_fifo_push(channel, ccomm_impl_mailbox_request(index, value), true,
                                    &position);
    }
    ccomm_status_t status = ccomm_impl_load_poison(channel.state);
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return ccomm_impl_record_if_closed(channel.state, status);
    ccomm_impl_store_release(ccomm_peer_mailbox(channel) + index, value);
    return CCOMM_OK;
}

CCOMM_INLINE void ccomm_name_call(ccomm_channel_t channel, ccomm_call_t call, uint64_t bytes)
{
    const uint64_t most = ((uint64_t)1 << CCOMM_IMPL_CALL_SHIFT) - 1;
    if (ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND))
        ccomm_impl_store_gpu(&channel.state->call,
                             (uint64_t)call << CCOMM_IMPL_CALL_SHIFT | (bytes & most));
}

CCOMM_INLINE ccomm_status_t ccomm_wait_briefly(ccomm_channel_t channel)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND)))
        return ccomm_impl_refuse_kind(channel);
    ccomm_impl_state_t *state = channel.state;
    ccomm_status_t status = ccomm_impl_load_poison(state);
    uint64_t expected = ccomm_impl_load_cta(&state->signals_taken) + 1;
    status = ccomm_impl_check_before_wait(state, status, CCOMM_IMPL_AWAIT_SIGNAL, expected);
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        return ccomm_impl_record_if_closed(state, status);
    if (!ccomm_impl_poll_briefly(channel.inbox, expected, true))
        return CCOMM_PENDING;
    ccomm_impl_store_cta(&state->signals_taken, expected);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_check_stall(ccomm_channel_t channel, uint64_t *since)
{
    if (!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND))
        return ccomm_impl_refuse_kind(channel);
    uint64_t now = ccomm_impl_clock();
    if (*since == 0)
        *since = now;
    return ccomm_impl_check_stall(channel.state, CCOMM_IMPL_AWAIT_VALUE, now - *since, 0, 0);
}

CCOMM_INLINE ccomm_status_t ccomm_fail_wait(ccomm_channel_t channel, ccomm_status_t reason,
                                            ccomm_call_t call, uint64_t bytes)
{
    ccomm_name_call(channel, call, bytes);
    return ccomm_impl_fail(
        channel.state, reason,
        call == CCOMM_CALL_SEND ? CCOMM_IMPL_AWAIT_TILE_CREDIT : CCOMM_IMPL_AWAIT_SIGNAL, 0, 0);
}

CCOMM_INLINE bool ccomm_is_aborted(ccomm_channel_t channel)
{
    const ccomm_impl_host_state_t *host_state = channel.state ? channel.state->host_state : 0;
    return !host_state || ccomm_impl_load_relaxed(&host_state->stop) == CCOMM_ERR_ABORTED;
}

/* Finds where the stream's next part starts. The call that moves it checks for poison. */
CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_next_part(ccomm_pipe_t stream, uint32_t bytes,
                                                       bool sends)
{
    ccomm_pipe_message_t part = {stream, 0, 0, 0, 0, 0, {0, 0}, CCOMM_OK};
    ccomm_impl_load_part_state(&part, bytes, sends);
    return part;
}

CCOMM_INLINE bool ccomm_pipe_has_room(ccomm_pipe_t stream, uint32_t bytes)
{
    if (!ccomm_impl_has_kind(stream.channel, CCOMM_IMPL_EITHER_KIND))
        return false;
    ccomm_pipe_message_t part = ccomm_impl_next_part(stream, bytes, true);
    if (ccomm_impl_spare_credit(&part, 1) >= 0)
        return true;
    uint64_t credit = ccomm_impl_load_acquire(stream.channel.inbox + CCOMM_IMPL_CREDIT_WORD);
    ccomm_impl_store_cta(&stream.channel.state->known_credit, credit);
    part.credit = (uint32_t)credit;
    return ccomm_impl_spare_credit(&part, 1) >= 0;
}

CCOMM_INLINE bool ccomm_pipe_peek(ccomm_pipe_t stream, uint64_t *label)
{
    ccomm_channel_t channel = stream.channel;
    if (!ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND))
        return false;
    /* Over a port, a part's words can be trusted only once its signal has arrived. */
    if (channel.kind == CCOMM_CHANNEL_PORT &&
        !ccomm_impl_has_reached(channel.inbox,
                                ccomm_impl_load_cta(&channel.state->signals_taken) + 1, true))
        return false;
    ccomm_pipe_message_t part = ccomm_impl_next_part(stream, 0, false);
    ccomm_impl_tile_slot_t place = ccomm_impl_locate_tile(
        &part, ccomm_impl_first_step(ccomm_team_thread(), 0, 0, 1, false), 0);
    ccomm_impl_pair_t seen =
        ccomm_impl_load_pair(ccomm_impl_find_trailer(&part, stream.inbound, place).words);
    *label = ccomm_impl_labelled_length(ccomm_impl_high_half(seen.first),
                                        ccomm_impl_high_half(seen.second));
    return (int32_t)ccomm_impl_stale_bits(seen, place.lap) >= 0;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_move_part(ccomm_team_t team, ccomm_pipe_t stream, void *data,
                                                 uint32_t bytes, uint64_t label, bool sends)
{
    ccomm_impl_transfer_t part = {
        ccomm_impl_open_message(team, stream, bytes, stream.capacity, (data != 0) | (bytes == 0)),
        (char *)data, 0, 0, sends};
    if (part.message.status != CCOMM_OK)
        return part.message.status;
    part.message.length = label;
    if (sends)
        ccomm_impl_begin_sending(team, &part.message, bytes);
    else
        ccomm_impl_begin_receiving(team, &part.message, bytes);
    part.message.pipe = ccomm_impl_find_stream_again(team, stream);
    ccomm_impl_transfer_vectors(team, &part, bytes);
    part.message.pipe = ccomm_impl_find_stream_again(team, stream);
    return sends ? ccomm_impl_end_sending(team, &part.message)
                 : ccomm_team_agree(team, part.message.status);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_count(ccomm_channel_t channel, uint64_t count,
                                               uint64_t capacity)
{
    return ccomm_impl_refuse(channel, CCOMM_IMPL_OVER_CAPACITY, count, capacity);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_overlap(ccomm_channel_t channel)
{
    return ccomm_impl_refuse(channel, CCOMM_IMPL_OVERLAP, 0, 0);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_plan(ccomm_channel_t channel, uint32_t version)
{
    return ccomm_impl_refuse_version(channel.state, CCOMM_IMPL_OTHER_PLAN, version);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_length(ccomm_channel_t channel, uint64_t bytes,
                                                uint64_t sent_bytes)
{
    return ccomm_impl_fail(channel.state, CCOMM_ERR_MISMATCH, CCOMM_IMPL_OTHER_LENGTH, bytes,
                           sent_bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_call(ccomm_channel_t channel, uint32_t call,
                                              uint64_t bytes, uint32_t peers_call,
                                              uint64_t peers_bytes)
{
    ccomm_name_call(channel, (ccomm_call_t)((call >> CCOMM_CALL_COLLECTIVE_SHIFT & 15) + 1), bytes);
    return ccomm_impl_fail(channel.state, CCOMM_ERR_MISMATCH, CCOMM_IMPL_OTHER_CALL,
                           ccomm_impl_make_u64(call, peers_call), peers_bytes);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_skipped(ccomm_channel_t channel)
{
    return ccomm_impl_fail(channel.state, CCOMM_ERR_MISMATCH, CCOMM_IMPL_SKIPPED_CALL, 0, 0);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_failed_peer(ccomm_channel_t channel, ccomm_status_t status)
{
    return ccomm_impl_fail(channel.state,
                           status == CCOMM_ERR_MISMATCH ? status : CCOMM_ERR_PEER_LOST,
                           CCOMM_IMPL_FAILED_PEER, 0, status);
}

CCOMM_INLINE ccomm_status_t ccomm_refuse_after_failure(ccomm_channel_t channel,
                                                       ccomm_status_t status)
{
    return ccomm_impl_fail(channel.state, status, CCOMM_IMPL_AFTER_FAILURE, 0, 0);
}

#endif
