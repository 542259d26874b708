/*
 * Cursors. Each member counts the rounds or the tiles for itself, so no member needs another's
 * result before it goes on. packets.h and pipe.h move the data.
 *
 * One member also adds each call to the counter in the channel's state, and does not wait for that.
 * The state is therefore right even if the cursor is never closed. And because it adds and does not
 * store, the state and the cursor disagree once another call has moved the same counter.
 *
 * Members may differ in credit, and in status until they next vote. So neither may decide whether
 * the team meets at a barrier, or which member moves which data.
 */
#ifndef CCOMM_DEVICE_IMPL_CURSOR_H
#define CCOMM_DEVICE_IMPL_CURSOR_H

#include <ccomm/device/cursor.h>
#include <ccomm/device/impl/packets.h>
#include <ccomm/device/impl/pipe.h>

/* A cursor's `calls` has a bit for each direction that it has used, and a count above them. */
#define CCOMM_IMPL_HAS_SENT 1u
#define CCOMM_IMPL_HAS_RECEIVED 2u
#define CCOMM_IMPL_ONE_CALL 4u

/*
 * Loads the counters, unless `status` says that the handle is unusable. The barrier at the end
 * keeps the first call from changing them before every member has done so.
 */
CCOMM_INLINE ccomm_cursor_state_t ccomm_impl_open_cursor(ccomm_team_t team, ccomm_channel_t channel,
                                                         ccomm_status_t status)
{
    /* Otherwise each call would work these out anew from the thread's three indices. */
    CCOMM_IMPL_KEEP_NUMBER(team.rank);
    CCOMM_IMPL_KEEP_NUMBER(team.size);
    ccomm_cursor_state_t cursor = {team, 0, 0, 0, 0, status};
    if (status == CCOMM_OK) {
        cursor.sent = ccomm_impl_load_cta(&channel.state->rounds_sent);
        cursor.taken = ccomm_impl_load_cta(&channel.state->rounds_taken);
        cursor.credit = (uint32_t)ccomm_impl_load_cta(&channel.state->known_credit);
        status = ccomm_impl_record_if_closed(channel.state, ccomm_impl_load_poison(channel.state));
    }
    cursor.status = ccomm_team_agree(team, status);
    return cursor;
}

CCOMM_INLINE void ccomm_impl_keep_failure(ccomm_cursor_state_t *cursor, ccomm_status_t status)
{
    if (cursor->status == CCOMM_OK)
        cursor->status = status;
}

/* Keeps a status on which the members have agreed, and gives it. */
CCOMM_INLINE ccomm_status_t ccomm_impl_keep_agreed(ccomm_cursor_state_t *cursor,
                                                   ccomm_status_t status)
{
    if (CCOMM_IMPL_UNLIKELY(status != CCOMM_OK))
        cursor->status = status;
    return status;
}

/* Looks for poison, and for counters that another call has moved. */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_check_cursor(ccomm_impl_state_t *state, uint32_t sent,
                                                       uint32_t taken, uint32_t calls)
{
    ccomm_status_t poison = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
    if (poison != CCOMM_OK)
        return ccomm_impl_record_if_closed(state, poison);
    bool others_sent = (uint32_t)ccomm_impl_load_gpu(&state->rounds_sent) != sent;
    bool others_received = (uint32_t)ccomm_impl_load_gpu(&state->rounds_taken) != taken;
    if ((others_sent && (calls & CCOMM_IMPL_HAS_SENT)) ||
        (others_received && (calls & CCOMM_IMPL_HAS_RECEIVED)))
        return ccomm_impl_fail(state, CCOMM_ERR_INVALID, CCOMM_IMPL_STALE_CURSOR, 0, 0);
    return CCOMM_OK;
}

CCOMM_INLINE bool ccomm_impl_keeps_state(const ccomm_cursor_state_t *cursor)
{
    return ccomm_impl_updates_counters(cursor->team) & (cursor->status == CCOMM_OK);
}

/* Counts a call that moves `count` rounds or tiles. `cause` names its wait, in case of an abort. */
CCOMM_INLINE void ccomm_impl_advance_cursor(ccomm_cursor_state_t *cursor, ccomm_impl_state_t *state,
                                            bool sends, uint32_t count, uint32_t cause)
{
    if (sends)
        cursor->sent += count;
    else
        cursor->taken += count;
    cursor->calls += CCOMM_IMPL_ONE_CALL;
    cursor->calls |= sends ? CCOMM_IMPL_HAS_SENT : CCOMM_IMPL_HAS_RECEIVED;
    if (!ccomm_impl_keeps_state(cursor))
        return;
    ccomm_impl_add(sends ? &state->rounds_sent : &state->rounds_taken, count);
    if (CCOMM_IMPL_LIKELY(cursor->calls / CCOMM_IMPL_ONE_CALL % CCOMM_IMPL_WAITS_PER_CHECK != 0))
        return;
    cursor->status = ccomm_impl_check_cursor(state, (uint32_t)cursor->sent, (uint32_t)cursor->taken,
                                             cursor->calls);
    if (cursor->status == CCOMM_OK)
        cursor->status = ccomm_impl_check_abort(state, cause, sends ? cursor->sent : cursor->taken);
}

/* `first` is the state of the handle's first slice. */
CCOMM_INLINE ccomm_status_t ccomm_impl_close_cursor(ccomm_cursor_state_t *cursor,
                                                    ccomm_impl_state_t *first)
{
    if (ccomm_impl_keeps_state(cursor))
        cursor->status = ccomm_impl_check_cursor(first + cursor->team.slice, (uint32_t)cursor->sent,
                                                 (uint32_t)cursor->taken, cursor->calls);
    cursor->status = ccomm_team_agree(cursor->team, cursor->status);
    return cursor->status;
}

/*
 * Packets. Between a round's arrival and the reply lie one vote and the first step of a send, and
 * there each instruction counts. A cursor that must not take that step holds back its own credit,
 * so that a single comparison decides.
 *
 * The compiler would compute ahead of the caller's loop all that any path needs, and run out of
 * registers. So every other path starts by hiding its inputs.
 */

CCOMM_INLINE ccomm_packet_cursor_t ccomm_impl_hide_cursor(const ccomm_packet_cursor_t *cursor)
{
    ccomm_packet_cursor_t hidden = *cursor;
    CCOMM_IMPL_KEEP_NUMBER(hidden.state.team.rank);
    CCOMM_IMPL_KEEP_NUMBER(hidden.state.team.size);
    CCOMM_IMPL_KEEP_NUMBER(hidden.state.team.slice);
    CCOMM_IMPL_KEEP_NUMBER(hidden.packets.slice_bytes);
    return hidden;
}

CCOMM_INLINE void ccomm_impl_hold_back_credit(ccomm_cursor_state_t *cursor)
{
    cursor->credit = (uint32_t)cursor->sent - 2;
}

/* The first two rounds after the flag's wrap must acquire the receiver's clearing of the buffer. */
CCOMM_INLINE bool ccomm_impl_may_trust_credit(const ccomm_cursor_state_t *cursor)
{
    return (cursor->status == CCOMM_OK) & (((uint32_t)cursor->sent & CCOMM_IMPL_ROUND_MASK) >= 2);
}

CCOMM_INLINE bool ccomm_impl_has_credit(const ccomm_cursor_state_t *cursor)
{
    return (int32_t)(cursor->credit + 1 - (uint32_t)cursor->sent) >= 0;
}

CCOMM_INLINE ccomm_packet_cursor_t ccomm_packet_cursor_open(ccomm_team_t team,
                                                            ccomm_packets_t packets)
{
    ccomm_status_t status = CCOMM_OK;
    ccomm_channel_t channel = packets.channel;
    bool usable = ccomm_impl_has_kind(channel, CCOMM_IMPL_EITHER_KIND);
    bool too_many = team.slice < team.slices;
    if (CCOMM_IMPL_LIKELY(usable & ccomm_impl_round_fits(team, packets, 0)))
        channel = ccomm_impl_channel_at(channel, team.slice);
    else
        status = ccomm_impl_refuse(channel, usable ? CCOMM_IMPL_SLICE_INDEX : CCOMM_IMPL_WRONG_KIND,
                                   too_many ? team.slices - 1 : team.slice,
                                   too_many ? channel.count : team.slices);
    uint32_t short_bytes = CCOMM_IMPL_SHORT_PACKET_DEPTH * CCOMM_IMPL_PACKET_PAYLOAD * team.size;
    /* A slice's share is rounded up to this alignment, and must then still be short. */
    if (team.slices != 1)
        short_bytes -= short_bytes % CCOMM_IMPL_SLICE_ALIGNMENT;
    if (status != CCOMM_OK || !ccomm_impl_can_step(team))
        short_bytes = 0;
    ccomm_packet_cursor_t cursor = {packets, ccomm_impl_open_cursor(team, channel, status),
                                    ccomm_impl_first_item(team, CCOMM_IMPL_SHORT_PACKET_DEPTH),
                                    ccomm_impl_min(short_bytes, packets.slice_bytes)};
    CCOMM_IMPL_KEEP_NUMBER(cursor.first);
    CCOMM_IMPL_KEEP_NUMBER(cursor.short_bytes);
    if (!ccomm_impl_may_trust_credit(&cursor.state))
        ccomm_impl_hold_back_credit(&cursor.state);
    return cursor;
}

/* A round that does not fit has no packets, and ccomm_impl_check_cursor_round() must refuse it. */
CCOMM_INLINE ccomm_packet_round_t ccomm_impl_next_round(const ccomm_packet_cursor_t *cursor,
                                                        uint64_t bytes, bool sending)
{
    const ccomm_cursor_state_t *state = &cursor->state;
    bool exists = ccomm_impl_round_fits(state->team, cursor->packets, 0);
    ccomm_packet_round_t round = {cursor->packets, 0, 0, 0, 0, 0, 0, 0, 0, state->status};
    round.packets.channel =
        ccomm_impl_channel_at(cursor->packets.channel, exists ? state->team.slice : 0);
    round.number = sending ? state->sent : state->taken;
    ccomm_impl_place_round(state->team, cursor->packets, bytes, sending, &round);
    return round;
}

CCOMM_INLINE void ccomm_impl_check_cursor_round(ccomm_team_t team, uint64_t bytes,
                                                ccomm_packet_round_t *round)
{
    uint64_t most = (uint64_t)round->packets.slice_bytes * team.slices;
    if (CCOMM_IMPL_UNLIKELY(bytes > most) && round->status == CCOMM_OK)
        round->status = ccomm_impl_fail(round->packets.channel.state, CCOMM_ERR_RANGE,
                                        CCOMM_IMPL_PACKET_BYTES, bytes, most);
}

CCOMM_INLINE ccomm_packet_round_t ccomm_packet_cursor_begin_send(ccomm_packet_cursor_t *cursor,
                                                                 uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_next_round(cursor, bytes, true);
    ccomm_impl_check_cursor_round(cursor->state.team, bytes, &round);
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_credit(&cursor->state)) && round.status == CCOMM_OK)
        ccomm_impl_poll_for_credit(cursor->state.team, &round);
    return round;
}

/* The request is built only once it has a slot, because it would take registers during the wait. */
CCOMM_INLINE ccomm_status_t ccomm_impl_post_round(ccomm_packet_round_t round)
{
    uint64_t position;
    ccomm_status_t status = ccomm_impl_fifo_reserve(round.packets.channel, true, &position);
    CCOMM_IMPL_KEEP_NUMBER(round.count);
    CCOMM_IMPL_KEEP_NUMBER(round.offset);
    if (status == CCOMM_OK)
        ccomm_impl_fifo_push_at(round.packets.channel, position, ccomm_impl_round_request(&round));
    return status;
}

CCOMM_INLINE void ccomm_packet_cursor_end_send(ccomm_packet_cursor_t *cursor,
                                               ccomm_packet_round_t *round)
{
    ccomm_cursor_state_t *state = &cursor->state;
    ccomm_channel_t channel = round->packets.channel;
    ccomm_impl_keep_failure(state, round->status);
    if (channel.kind == CCOMM_CHANNEL_PORT) {
        state->status = ccomm_team_agree(state->team, state->status);
        if (ccomm_impl_keeps_state(state) && round->count != 0)
            state->status = ccomm_impl_post_round(*round);
    }
    ccomm_impl_advance_cursor(state, channel.state, true, 1, CCOMM_IMPL_AWAIT_CREDIT);
    ccomm_impl_hold_back_credit(state);
    /* Nothing waits for this load until the next send. */
    if (ccomm_impl_may_trust_credit(state))
        state->credit = (uint32_t)ccomm_impl_load_relaxed(channel.inbox);
}

/* A long round goes in the steps of its receiver, which can then follow closely. */
CCOMM_INLINE ccomm_status_t ccomm_impl_cursor_pack(ccomm_packet_cursor_t cursor, const void *data,
                                                   uint64_t bytes)
{
    ccomm_team_t team = cursor.state.team;
    CCOMM_IMPL_KEEP_POINTER(data);
    CCOMM_IMPL_KEEP_POINTER(bytes);
    ccomm_packet_round_t round = ccomm_packet_cursor_begin_send(&cursor, bytes);
    data = ccomm_impl_slice_data(&round, data);
    uint32_t whole = ccomm_impl_whole_packets(team, &round, data);
    CCOMM_IMPL_NO_UNROLL
    for (ccomm_impl_packet_steps_t steps = ccomm_impl_packet_steps(team, whole);
         steps.first < steps.end && round.status == CCOMM_OK;
         steps.first += CCOMM_IMPL_PACKET_DEPTH * team.size)
        ccomm_impl_pack_step(&round, data, steps.first, ccomm_impl_item_stride(team), steps.end,
                             CCOMM_IMPL_PACKET_DEPTH, true);
    ccomm_impl_pack_bytes(team, &round, data, whole);
    return round.status;
}

/* Sends this member's share of a short round of whole words and returns true, or has no effect. */
CCOMM_INLINE bool ccomm_impl_cursor_pack_short(const ccomm_packet_cursor_t *cursor,
                                               const void *data, uint64_t bytes)
{
    ccomm_team_t team = cursor->state.team;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    uint64_t most = (uint64_t)cursor->short_bytes * team.slices;
    bool whole = (data != 0) & (((uintptr_t)data | bytes) % CCOMM_IMPL_PACKET_PAYLOAD == 0);
    if (!(whole & (bytes - 1 < most) & ccomm_impl_has_credit(&cursor->state)))
        return false;

    uint32_t number = (uint32_t)cursor->state.sent;
    ccomm_packet_round_t round = {cursor->packets, 0, 0, 0, 0, 0, 0, 0, 0, CCOMM_OK};
    round.flag = (number & CCOMM_IMPL_ROUND_MASK) + 1;
    round.offset = (team.slice * 2 + (number & 1)) * ccomm_impl_half_words(cursor->packets);
    round.words = cursor->packets.outbound + round.offset;
    CCOMM_IMPL_KEEP_NUMBER(round.flag);
    ccomm_impl_pack_step(
        &round, (const char *)data + range.offset, cursor->first, ccomm_impl_item_stride(team),
        (uint32_t)range.bytes / CCOMM_IMPL_PACKET_PAYLOAD, CCOMM_IMPL_SHORT_PACKET_DEPTH, true);
    return true;
}

/* Members may differ in credit, but both paths give each member the same packets. */
CCOMM_INLINE void ccomm_packet_cursor_send(ccomm_packet_cursor_t *cursor, const void *data,
                                           uint64_t bytes)
{
    ccomm_impl_compiler_barrier();
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_cursor_pack_short(cursor, data, bytes)))
        cursor->state.status = ccomm_impl_cursor_pack(ccomm_impl_hide_cursor(cursor), data, bytes);
    ccomm_impl_compiler_barrier();

    ccomm_packet_cursor_t hidden = ccomm_impl_hide_cursor(cursor);
    CCOMM_IMPL_KEEP_POINTER(bytes);
    ccomm_packet_round_t round = ccomm_impl_next_round(&hidden, bytes, true);
    ccomm_packet_cursor_end_send(cursor, &round);
}

CCOMM_INLINE ccomm_packet_round_t ccomm_packet_cursor_begin_receive(ccomm_packet_cursor_t *cursor,
                                                                    uint64_t bytes)
{
    ccomm_cursor_state_t *state = &cursor->state;
    ccomm_packet_cursor_t hidden = ccomm_impl_hide_cursor(cursor);
    CCOMM_IMPL_KEEP_POINTER(bytes);
    ccomm_packet_round_t round = ccomm_impl_next_round(&hidden, bytes, false);
    ccomm_impl_check_cursor_round(state->team, bytes, &round);
    state->status = round.status;
    ccomm_impl_advance_cursor(state, round.packets.channel.state, false, 1,
                              CCOMM_IMPL_AWAIT_PACKET);
    round.status = state->status;
    return round;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_cursor_end_slowly(ccomm_cursor_state_t *cursor,
                                                         ccomm_team_t team,
                                                         const ccomm_packet_round_t *round)
{
    ccomm_status_t status = ccomm_team_agree(team, round->status);
    if (status != CCOMM_OK) {
        cursor->status = status;
        ccomm_impl_hold_back_credit(cursor);
        return status;
    }
    ccomm_impl_free_round(team, round);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_end_receive(ccomm_packet_cursor_t *cursor,
                                                            ccomm_packet_round_t *round)
{
    ccomm_team_t team = cursor->state.team;
    if (CCOMM_IMPL_LIKELY(
            ccomm_impl_end_receive_quickly(team, round, ccomm_impl_round_is_fast(round))))
        return CCOMM_OK;
    return ccomm_impl_cursor_end_slowly(&cursor->state, team, round);
}

CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_receive(ccomm_packet_cursor_t *cursor, void *data,
                                                        uint64_t bytes)
{
    ccomm_team_t team = ccomm_impl_hide_cursor(cursor).state.team;
    ccomm_packet_round_t round = ccomm_packet_cursor_begin_receive(cursor, bytes);
    CCOMM_IMPL_KEEP_POINTER(data);
    data = ccomm_impl_slice_data(&round, data);
    uint32_t whole = round.status == CCOMM_OK ? ccomm_impl_whole_packets(team, &round, data) : 0;
    ccomm_impl_packet_steps_t steps;
    bool fast = ccomm_impl_unpack_briefly(team, &round, data, whole, &steps);
    /* The round carries any failure to the vote, which then sets the status. */
    cursor->state.status = CCOMM_OK;
    if (CCOMM_IMPL_LIKELY(ccomm_impl_end_receive_quickly(team, &round, fast)))
        return CCOMM_OK;
    ccomm_impl_unpack_rest(team, &round, data, steps, whole);
    return ccomm_impl_cursor_end_slowly(&cursor->state, team, &round);
}

CCOMM_INLINE ccomm_status_t ccomm_packet_cursor_close(ccomm_packet_cursor_t *cursor)
{
    ccomm_cursor_state_t *state = &cursor->state;
    ccomm_impl_state_t *first = cursor->packets.channel.state;
    /* This spares the next send a look at the inbox. */
    if (ccomm_impl_keeps_state(state) && (state->calls & CCOMM_IMPL_HAS_SENT))
        ccomm_impl_store_cta(&first[state->team.slice].known_credit, state->credit);
    if (ccomm_impl_close_cursor(state, first) != CCOMM_OK)
        ccomm_impl_hold_back_credit(state);
    return state->status;
}

/* Pipes. As with packets, a short send has a path of its own, and the others hide their inputs. */

/* Gives the stream's next message in one direction, for the fast path of pipe.h. */
CCOMM_INLINE ccomm_pipe_message_t ccomm_impl_next_message(const ccomm_pipe_cursor_t *cursor,
                                                          uint64_t bytes, bool sends)
{
    ccomm_pipe_message_t message = ccomm_impl_open_fast(cursor->state.team, cursor->pipe, bytes);
    message.position = sends ? cursor->state.sent : cursor->state.taken;
    message.credit = cursor->state.credit;
    message.vectors = ccomm_impl_count_vectors((uint32_t)message.length);
    message.status = cursor->state.status;
    return message;
}

/*
 * Works out ahead of time how long the next message may be, to go in one step with no wait and no
 * wrap. The lanes of a warp write a tile together, so they must find the same length.
 */
CCOMM_INLINE void ccomm_impl_prepare_short_send(ccomm_pipe_cursor_t *cursor)
{
    ccomm_team_t team = cursor->state.team;
    cursor->short_bytes = 0;
    if (!ccomm_impl_has_fast_path(team, cursor->pipe))
        return;
    ccomm_pipe_message_t none = ccomm_impl_next_message(cursor, 0, true);
    none.vectors = 0;
    int32_t credit = ccomm_impl_spare_credit(&none, 1);
    uint32_t tiles =
        credit > 0 ? ccomm_impl_min((uint32_t)credit, (uint32_t)ccomm_impl_spare_slots(&none)) : 0;
    uint32_t own = ccomm_impl_min(ccomm_impl_min(tiles * CCOMM_PIPE_TILE_BYTES, none.pipe.capacity),
                                  team.size * CCOMM_IMPL_VECTOR_BYTES);
    uint32_t common = ccomm_impl_warp_shuffle(own, 0);
    cursor->short_bytes = ccomm_impl_warp_any(own < common) ? 0 : common;
}

CCOMM_INLINE void ccomm_impl_hide_pipe_cursor(ccomm_pipe_cursor_t *cursor)
{
    CCOMM_IMPL_KEEP_NUMBER(cursor->state.team.rank);
    CCOMM_IMPL_KEEP_NUMBER(cursor->state.team.size);
    CCOMM_IMPL_KEEP_NUMBER(cursor->state.team.slice);
}

CCOMM_INLINE ccomm_pipe_cursor_t ccomm_pipe_cursor_open(ccomm_team_t team, ccomm_pipe_t pipe)
{
    ccomm_pipe_message_t empty = ccomm_impl_open_message(team, pipe, 0, 0, true);
    ccomm_channel_t channel = empty.pipe.channel;
    uint64_t returned =
        empty.status == CCOMM_OK ? ccomm_impl_load_cta(&channel.state->signals_sent) : 0;
    ccomm_pipe_cursor_t cursor = {pipe, ccomm_impl_open_cursor(team, channel, empty.status),
                                  (uint32_t)returned, 0};
    ccomm_impl_prepare_short_send(&cursor);
    return cursor;
}

/* Each member waits for credit by itself, because usually none has to wait. */
CCOMM_INLINE void ccomm_impl_cursor_begin_sending(const ccomm_pipe_cursor_t *cursor,
                                                  ccomm_pipe_message_t *message, uint32_t bytes)
{
    message->position = cursor->state.sent;
    message->credit = cursor->state.credit;
    message->status = cursor->state.status;
    message->vectors = ccomm_impl_count_vectors(bytes);
    if (CCOMM_IMPL_LIKELY(ccomm_impl_spare_credit(message, 1) >= 0) || message->status != CCOMM_OK)
        return;
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    message->status = ccomm_impl_await_slowly(channel.state, CCOMM_IMPL_AWAIT_TILE_CREDIT,
                                              channel.inbox + CCOMM_IMPL_CREDIT_WORD,
                                              ccomm_impl_credit_needed(message, 1));
}

CCOMM_INLINE void ccomm_impl_cursor_end_sending(ccomm_pipe_cursor_t *cursor,
                                                const ccomm_pipe_message_t *message)
{
    ccomm_cursor_state_t *state = &cursor->state;
    ccomm_impl_keep_failure(state, message->status);
    if (message->pipe.channel.kind == CCOMM_CHANNEL_PORT) {
        state->status = ccomm_team_agree(state->team, state->status);
        if (ccomm_impl_keeps_state(state))
            state->status = ccomm_impl_put_tiles(message);
    }
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    ccomm_impl_advance_cursor(state, channel.state, true, ccomm_impl_part_tiles(message),
                              CCOMM_IMPL_AWAIT_TILE_CREDIT);
    if ((ccomm_impl_spare_credit(message, 2) >= 0) | (state->status != CCOMM_OK))
        return;
    /*
     * The state's copy is refreshed too. Otherwise it could grow so old that it looked new again to
     * the plain calls, which compare only its low 32 bits.
     */
    uint64_t credit = ccomm_impl_load_acquire(channel.inbox + CCOMM_IMPL_CREDIT_WORD);
    state->credit = (uint32_t)credit;
    if (ccomm_impl_updates_counters(state->team))
        ccomm_impl_store_cta(&channel.state->known_credit, credit);
}

/* Over a port, a signal announces each part. */
CCOMM_INLINE ccomm_status_t ccomm_impl_await_part(const ccomm_pipe_message_t *message)
{
    ccomm_channel_t channel = ccomm_impl_message_channel(message);
    uint64_t parts = ccomm_impl_load_cta(&channel.state->signals_taken) + 1;
    ccomm_impl_store_cta(&channel.state->signals_taken, parts);
    return ccomm_impl_await_slowly(channel.state, CCOMM_IMPL_AWAIT_SIGNAL, channel.inbox, parts);
}

/* The barrier that ended the last receive lets this one return credit for all earlier tiles. */
CCOMM_INLINE void ccomm_impl_cursor_begin_receiving(ccomm_pipe_cursor_t *cursor,
                                                    ccomm_pipe_message_t *message, uint32_t bytes)
{
    ccomm_cursor_state_t *state = &cursor->state;
    message->position = state->taken;
    message->vectors = ccomm_impl_count_vectors(bytes);
    ccomm_impl_advance_cursor(state, ccomm_impl_message_channel(message).state, false,
                              ccomm_impl_part_tiles(message), CCOMM_IMPL_AWAIT_TILE);
    if ((uint32_t)state->taken - cursor->returned >
        message->pipe.capacity / CCOMM_PIPE_TILE_BYTES) {
        cursor->returned = (uint32_t)message->position;
        if (ccomm_impl_keeps_state(state))
            ccomm_impl_return_tile_credit(message);
    }
    if (message->pipe.channel.kind == CCOMM_CHANNEL_PORT) {
        if (ccomm_impl_keeps_state(state))
            state->status = ccomm_impl_await_part(message);
        state->status = ccomm_team_agree(state->team, state->status);
    }
    message->status = state->status;
}

CCOMM_INLINE void ccomm_impl_cursor_send_fast(ccomm_pipe_message_t *message, ccomm_pipe_step_t step,
                                              const void *data)
{
    ccomm_vector_t vectors[CCOMM_MAX_PIPE_DEPTH];
    ccomm_impl_load_step(step, data, step.bytes, vectors);
    ccomm_impl_write_steps(message, step, data, vectors);
}

CCOMM_INLINE bool ccomm_impl_cursor_is_fast(const ccomm_pipe_cursor_t *cursor, const void *data,
                                            uint64_t bytes, const ccomm_pipe_message_t *message)
{
    bool may = ccomm_impl_may_use_fast_path(cursor->state.team, cursor->pipe, data, bytes);
    return may & (ccomm_impl_spare_slots(message) >= 0);
}

/* The general path, as in ccomm_impl_run_transfer(). */
CCOMM_INLINE void ccomm_impl_cursor_transfer(ccomm_pipe_cursor_t *cursor, const void *data,
                                             uint64_t bytes, bool sends)
{
    ccomm_cursor_state_t *state = &cursor->state;
    ccomm_team_t team = state->team;
    ccomm_status_t refusal =
        ccomm_impl_open_transfer(team, cursor->pipe, data, bytes, sends).message.status;
    bool more = ccomm_impl_keep_agreed(state, refusal) == CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t part = 0; more; part++) {
        ccomm_impl_transfer_t transfer =
            ccomm_impl_resume_transfer(team, cursor->pipe, data, bytes, sends, part);
        ccomm_pipe_message_t *message = &transfer.message;
        uint32_t part_bytes = ccomm_impl_next_part_bytes(&transfer);
        message->pipe = ccomm_impl_find_stream_again(team, cursor->pipe);
        if (sends)
            ccomm_impl_cursor_begin_sending(cursor, message, part_bytes);
        else
            ccomm_impl_cursor_begin_receiving(cursor, message, part_bytes);
        message->pipe = ccomm_impl_find_stream_again(team, cursor->pipe);
        ccomm_impl_transfer_vectors(team, &transfer, part_bytes);
        message->pipe = ccomm_impl_find_stream_again(team, cursor->pipe);
        state->status = message->status;
        if (sends)
            ccomm_impl_cursor_end_sending(cursor, message);
        more = ccomm_impl_has_later_part(cursor->pipe, message->length, part);
        if (more | !sends)
            state->status = ccomm_team_agree(team, state->status);
        more &= state->status == CCOMM_OK;
    }
}

/* Warps may differ in credit, but both short paths give each member the same vector. */
CCOMM_INLINE void ccomm_pipe_cursor_send(ccomm_pipe_cursor_t *cursor, const void *data,
                                         uint64_t bytes)
{
    ccomm_team_t team = cursor->state.team;
    ccomm_pipe_message_t message = ccomm_impl_next_message(cursor, bytes, true);
    bool whole = (data != 0) & (((uintptr_t)data | bytes) % CCOMM_IMPL_VECTOR_BYTES == 0);
    if (CCOMM_IMPL_LIKELY(whole &
                          (ccomm_slice_range(team, bytes).bytes - 1 < cursor->short_bytes))) {
        ccomm_impl_cursor_send_fast(&message, ccomm_impl_fast_step(team, bytes, 1), data);
    } else {
        ccomm_impl_hide_pipe_cursor(cursor);
        CCOMM_IMPL_KEEP_POINTER(bytes);
        team = cursor->state.team;
        message = ccomm_impl_next_message(cursor, bytes, true);
        if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_cursor_is_fast(cursor, data, bytes, &message))) {
            ccomm_impl_cursor_transfer(cursor, data, bytes, true);
            ccomm_impl_prepare_short_send(cursor);
            return;
        }
        ccomm_impl_cursor_begin_sending(cursor, &message, (uint32_t)message.length);
        if (ccomm_impl_is_short_message(team, &message))
            ccomm_impl_cursor_send_fast(&message, ccomm_impl_fast_step(team, bytes, 1), data);
        else
            ccomm_impl_cursor_send_fast(
                &message, ccomm_impl_fast_step(team, bytes, CCOMM_IMPL_PIPE_DEPTH), data);
    }
    ccomm_impl_cursor_end_sending(cursor, &message);
    ccomm_impl_prepare_short_send(cursor);
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_receive(ccomm_pipe_cursor_t *cursor, void *data,
                                                      uint64_t bytes)
{
    ccomm_impl_hide_pipe_cursor(cursor);
    CCOMM_IMPL_KEEP_POINTER(bytes);
    ccomm_pipe_message_t message = ccomm_impl_next_message(cursor, bytes, false);
    if (CCOMM_IMPL_LIKELY(ccomm_impl_cursor_is_fast(cursor, data, bytes, &message))) {
        ccomm_impl_cursor_begin_receiving(cursor, &message, (uint32_t)message.length);
        cursor->state.status = ccomm_impl_receive_fast(cursor->state.team, &message, data, bytes);
    } else {
        ccomm_impl_cursor_transfer(cursor, data, bytes, false);
    }
    return cursor->state.status;
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_cursor_begin_send(ccomm_pipe_cursor_t *cursor,
                                                               uint64_t bytes)
{
    ccomm_pipe_message_t message =
        ccomm_impl_open_for_steps(cursor->state.team, cursor->pipe, bytes);
    if (ccomm_impl_keep_agreed(&cursor->state, message.status) == CCOMM_OK)
        ccomm_impl_cursor_begin_sending(cursor, &message, (uint32_t)message.length);
    return message;
}

CCOMM_INLINE void ccomm_pipe_cursor_end_send(ccomm_pipe_cursor_t *cursor,
                                             ccomm_pipe_message_t *message)
{
    ccomm_impl_check_steps(message);
    ccomm_impl_cursor_end_sending(cursor, message);
    ccomm_impl_prepare_short_send(cursor);
}

CCOMM_INLINE ccomm_pipe_message_t ccomm_pipe_cursor_begin_receive(ccomm_pipe_cursor_t *cursor,
                                                                  uint64_t bytes)
{
    ccomm_pipe_message_t message =
        ccomm_impl_open_for_steps(cursor->state.team, cursor->pipe, bytes);
    if (ccomm_impl_keep_agreed(&cursor->state, message.status) == CCOMM_OK)
        ccomm_impl_cursor_begin_receiving(cursor, &message, (uint32_t)message.length);
    return message;
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_end_receive(ccomm_pipe_cursor_t *cursor,
                                                          ccomm_pipe_message_t *message)
{
    return ccomm_impl_keep_agreed(&cursor->state,
                                  ccomm_pipe_end_receive(cursor->state.team, message));
}

CCOMM_INLINE ccomm_status_t ccomm_pipe_cursor_close(ccomm_pipe_cursor_t *cursor)
{
    return ccomm_impl_close_cursor(&cursor->state, cursor->pipe.channel.state);
}

#endif
