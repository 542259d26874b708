/*
 * Packets, the low-latency (LL) protocol: each word carries 32 bits of payload and the round's
 * flag, so the receiver polls the data itself. Each slice's buffer has two halves, which even and
 * odd rounds use in turn. Each slice also has a channel, whose semaphore counts the rounds that the
 * peer has consumed. That count is the sender's credit.
 *
 * Returning credit needs no fence, because it depends on loads that have already returned. The
 * exception is when the flag wraps. A word that only long rounds reach could then still hold the
 * new flag from 2^31 rounds ago. So the receiver clears each half before the wrap, and returns that
 * credit with a release.
 */
#ifndef CCOMM_DEVICE_IMPL_PACKETS_H
#define CCOMM_DEVICE_IMPL_PACKETS_H

#include <ccomm/device/impl/channel.h>
#include <ccomm/device/packets.h>

/* A packet is two words, and carries eight bytes. */
#define CCOMM_IMPL_PACKET_PAYLOAD 8u

CCOMM_INLINE uint32_t ccomm_impl_half_words(ccomm_packets_t packets)
{
    return packets.slice_bytes / CCOMM_IMPL_PACKET_PAYLOAD * 2;
}

CCOMM_INLINE bool ccomm_impl_round_fits(ccomm_team_t team, ccomm_packets_t packets, uint64_t bytes)
{
    return (team.slice < team.slices) & (team.slices <= packets.channel.count) &
           (bytes <= (uint64_t)packets.slice_bytes * team.slices);
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_refuse_round(ccomm_impl_state_t *first, uint32_t slice,
                                                       uint32_t slices, uint32_t channels,
                                                       uint32_t slice_bytes, uint64_t bytes)
{
    if (!first)
        return CCOMM_ERR_INVALID;
    if (slice >= slices)
        return ccomm_impl_fail(first, CCOMM_ERR_RANGE, CCOMM_IMPL_SLICE_INDEX, slice, slices);
    if (slices > channels)
        return ccomm_impl_fail(first, CCOMM_ERR_RANGE, CCOMM_IMPL_SLICE_INDEX, slices - 1,
                               channels);
    return ccomm_impl_fail(first + slice, CCOMM_ERR_RANGE, CCOMM_IMPL_PACKET_BYTES, bytes,
                           (uint64_t)slice_bytes * slices);
}

/* Finds the slice's part of the data, and the flag and the half that go with the round's number. */
CCOMM_INLINE void ccomm_impl_place_round(ccomm_team_t team, ccomm_packets_t packets, uint64_t bytes,
                                         bool sending, ccomm_packet_round_t *round)
{
    bool fits = ccomm_impl_round_fits(team, packets, bytes);
    uint32_t slice = fits ? team.slice : 0;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    round->start = (uint32_t)range.offset;
    round->bytes = fits ? (uint32_t)range.bytes : 0;
    round->count = (round->bytes + CCOMM_IMPL_PACKET_PAYLOAD - 1) / CCOMM_IMPL_PACKET_PAYLOAD;
    round->flag = ((uint32_t)round->number & CCOMM_IMPL_ROUND_MASK) + 1;
    round->offset = (slice * 2 + ((uint32_t)round->number & 1)) * ccomm_impl_half_words(packets);
    round->words = (sending ? packets.outbound : packets.inbound) + round->offset;
}

/*
 * Reads the slice's state, with no branch. A round that does not fit has no packets and no state,
 * and ccomm_impl_refuse_round() must give it its status.
 */
CCOMM_INLINE ccomm_packet_round_t ccomm_impl_open_round(ccomm_team_t team, ccomm_packets_t packets,
                                                        uint64_t bytes, bool sending)
{
    ccomm_packet_round_t round = {packets, 0, 0, 0, 0, 0, 0, 0, 0, CCOMM_ERR_INVALID};
    bool fits = ccomm_impl_round_fits(team, packets, bytes);
    round.packets.channel = ccomm_impl_channel_at(packets.channel, fits ? team.slice : 0);
    ccomm_impl_state_t *state = round.packets.channel.state;
    if (fits) {
        round.status = ccomm_impl_load_poison(state);
        round.number = ccomm_impl_load_cta(sending ? &state->rounds_sent : &state->rounds_taken);
        if (sending)
            round.credit = ccomm_impl_load_cta(&state->known_credit);
    }
    /* The version is checked beside the loads, where it delays nothing. */
    if (!ccomm_impl_is_compatible(packets.channel))
        round.status = CCOMM_ERR_INVALID;
    ccomm_impl_place_round(team, packets, bytes, sending, &round);
    return round;
}

CCOMM_INLINE void ccomm_impl_check_round(ccomm_team_t team, ccomm_packets_t packets, uint64_t bytes,
                                         ccomm_packet_round_t *round)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_round_fits(team, packets, bytes)))
        round->status = ccomm_impl_refuse_round(packets.channel.state, team.slice, team.slices,
                                                packets.channel.count, packets.slice_bytes, bytes);
}

/* Gives the status of a round that has failed. If its handle is to blame, it records that. */
CCOMM_INLINE ccomm_status_t ccomm_impl_explain_round(const ccomm_packet_round_t *round,
                                                     ccomm_status_t status)
{
    if (status == CCOMM_ERR_INVALID)
        return ccomm_impl_refuse_kind(round->packets.channel);
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_packets_flush(ccomm_team_t team, ccomm_packets_t packets)
{
    if (!ccomm_impl_round_fits(team, packets, 0))
        return ccomm_impl_refuse_round(packets.channel.state, team.slice, team.slices,
                                       packets.channel.count, packets.slice_bytes, 0);
    return ccomm_flush(team, ccomm_impl_channel_at(packets.channel, team.slice));
}

/*
 * Whether the cached credit lets the round start. The first two rounds after the flag's wrap never
 * rely on it, because they must acquire the receiver's clearing of the buffer.
 */
CCOMM_INLINE bool ccomm_impl_may_send(const ccomm_packet_round_t *round)
{
    return (round->status == CCOMM_OK) & (round->flag > 2) &
           ((int32_t)((uint32_t)round->credit + 1 - (uint32_t)round->number) >= 0);
}

/*
 * Each member waits for credit by itself, because usually none has to wait, and a barrier would add
 * to every round.
 */
CCOMM_INLINE void ccomm_impl_poll_for_credit(ccomm_team_t team, ccomm_packet_round_t *round)
{
    ccomm_channel_t channel = round->packets.channel;
    uint64_t needed = round->number - 1;
    if (round->flag <= 2 || !ccomm_impl_poll_briefly(channel.inbox, needed, false))
        round->status =
            ccomm_impl_await_slowly(channel.state, CCOMM_IMPL_AWAIT_CREDIT, channel.inbox, needed);
    /*
     * Otherwise the cached credit of a slice that only sends would grow so old that it looked new
     * again, since only its low 32 bits are compared.
     */
    if (round->status == CCOMM_OK && team.rank == 0)
        ccomm_impl_store_cta(&channel.state->known_credit, needed);
}

CCOMM_INLINE void ccomm_impl_await_credit(ccomm_team_t team, ccomm_packets_t packets,
                                          uint64_t bytes, ccomm_packet_round_t *round)
{
    ccomm_impl_check_round(team, packets, bytes, round);
    if (round->status == CCOMM_OK)
        ccomm_impl_poll_for_credit(team, round);
}

CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_send(ccomm_team_t team,
                                                           ccomm_packets_t packets, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes, true);
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_may_send(&round)))
        ccomm_impl_await_credit(team, packets, bytes, &round);
    return round;
}

CCOMM_INLINE void ccomm_impl_store_packet_if(bool condition, uint64_t *words, uint32_t flag,
                                             uint64_t value)
{
    uint64_t flag_bits = (uint64_t)flag << 32;
    ccomm_impl_store_pair_if(condition, words, flag_bits | (uint32_t)value,
                             flag_bits | value >> 32);
}

CCOMM_INLINE void ccomm_impl_store_packet(const ccomm_packet_round_t *round, uint32_t index,
                                          uint64_t value)
{
    ccomm_impl_store_packet_if(true, round->words + (uint64_t)index * 2, round->flag, value);
}

CCOMM_INLINE ccomm_impl_pair_t ccomm_impl_load_packet(const ccomm_packet_round_t *round,
                                                      uint32_t index)
{
    return ccomm_impl_load_pair(round->words + (uint64_t)index * 2);
}

/* Gives 0 once both words of the packet have arrived. */
CCOMM_INLINE uint32_t ccomm_impl_packet_missing(ccomm_impl_pair_t packet, uint32_t flag)
{
    return ((uint32_t)(packet.first >> 32) ^ flag) | ((uint32_t)(packet.second >> 32) ^ flag);
}

CCOMM_INLINE uint64_t ccomm_impl_packet_payload(ccomm_impl_pair_t packet)
{
    return (uint32_t)packet.first | packet.second << 32;
}

CCOMM_INLINE bool ccomm_impl_packet_usable(ccomm_packet_round_t *round, uint32_t index)
{
    if (CCOMM_IMPL_UNLIKELY(index >= round->count) && round->status == CCOMM_OK)
        round->status = ccomm_impl_fail(round->packets.channel.state, CCOMM_ERR_RANGE,
                                        CCOMM_IMPL_PACKET_INDEX, index, round->count);
    return round->status == CCOMM_OK;
}

CCOMM_INLINE void ccomm_packets_write(ccomm_packet_round_t *round, uint32_t index, uint64_t value)
{
    if (ccomm_impl_packet_usable(round, index))
        ccomm_impl_store_packet(round, index, value);
}

/* This is out of line, so that packets on mapped memory do not pay for a port's code. */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_fifo_push_for_packets(ccomm_impl_state_t *state,
                                                                uint64_t *ring, uint32_t ring_depth,
                                                                uint64_t command, uint64_t offset,
                                                                uint64_t keys, bool release)
{
    ccomm_channel_t port = {state, 0, ring, 0, 0, 0, 1, CCOMM_CHANNEL_PORT, ring_depth};
    ccomm_impl_request_t request = {command, offset, offset, keys};
    uint64_t position;
    return ccomm_impl_fifo_push(port, request, release, &position);
}

/* Makes the request by which a port copies the round from the staging area to the peer. */
CCOMM_INLINE ccomm_impl_request_t ccomm_impl_round_request(const ccomm_packet_round_t *round)
{
    uint64_t bytes = (uint64_t)round->count * sizeof(ccomm_impl_pair_t);
    uint64_t offset = round->offset * sizeof(uint64_t);
    ccomm_impl_request_t request = {
        CCOMM_IMPL_PACKETS | bytes << CCOMM_IMPL_BYTES_SHIFT, offset, offset,
        round->packets.remote_key | (uint64_t)round->packets.local_key << 32};
    return request;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_finish_sending(const ccomm_packet_round_t *round)
{
    ccomm_channel_t channel = round->packets.channel;
    ccomm_impl_store_cta(&channel.state->rounds_sent, round->number + 1);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || round->count == 0)
        return ccomm_impl_check_before_wait(channel.state, CCOMM_OK, CCOMM_IMPL_AWAIT_CREDIT,
                                            round->number + 1);

    ccomm_impl_request_t request = ccomm_impl_round_request(round);
    return ccomm_impl_fifo_push_for_packets(channel.state, channel.outbox, channel.ring_depth,
                                            request.command, request.remote, request.keys, true);
}

CCOMM_INLINE ccomm_status_t ccomm_packets_end_send(ccomm_team_t team, ccomm_packet_round_t *round)
{
    ccomm_status_t status = ccomm_team_agree(team, round->status);
    if (status != CCOMM_OK)
        return ccomm_impl_explain_round(round, status);
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_finish_sending(round) : CCOMM_OK);
}

/* The last member updates the counters, because in a small round it has no packets to move. */
CCOMM_INLINE bool ccomm_impl_updates_counters(ccomm_team_t team)
{
    return team.rank == team.size - 1;
}

/* The counters are updated first, while the packets are still on their way. */
CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_receive(ccomm_team_t team,
                                                              ccomm_packets_t packets,
                                                              uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes, false);
    ccomm_impl_check_round(team, packets, bytes, &round);
    ccomm_channel_t channel = round.packets.channel;
    ccomm_team_sync(team);
    if (ccomm_impl_updates_counters(team) && round.status == CCOMM_OK) {
        /* The credit is fetched now, so that a reply finds it in the nearest cache. */
        round.credit = ccomm_impl_load_relaxed(channel.inbox);
        ccomm_impl_store_cta(&channel.state->rounds_taken, round.number + 1);
        round.status = ccomm_impl_check_before_wait(channel.state, CCOMM_OK,
                                                    CCOMM_IMPL_AWAIT_PACKET, round.number + 1);
    }
    return round;
}

/* Returns once the packet has arrived. It then stays in place until the round ends. */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_await_packet(ccomm_impl_state_t *state,
                                                       const uint64_t *words, uint64_t number)
{
    uint32_t flag = ((uint32_t)number & CCOMM_IMPL_ROUND_MASK) + 1;
    ccomm_impl_spin_t spin = ccomm_impl_cold_spin_start();
    CCOMM_IMPL_NO_UNROLL
    while (ccomm_impl_packet_missing(ccomm_impl_load_pair(words), flag))
        if (!ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_PACKET, number + 1, number))
            return spin.status;
    return CCOMM_OK;
}

CCOMM_INLINE uint64_t ccomm_packets_read(ccomm_packet_round_t *round, uint32_t index)
{
    if (!ccomm_impl_packet_usable(round, index))
        return 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK; polls != 0; polls--) {
        ccomm_impl_pair_t packet = ccomm_impl_load_packet(round, index);
        if (!ccomm_impl_packet_missing(packet, round->flag))
            return ccomm_impl_packet_payload(packet);
    }
    round->status = ccomm_impl_await_packet(round->packets.channel.state,
                                            round->words + (uint64_t)index * 2, round->number);
    return round->status == CCOMM_OK
               ? ccomm_impl_packet_payload(ccomm_impl_load_packet(round, index))
               : 0;
}

/*
 * If a port fails to post the credit, this round has still arrived, so only the next call reports
 * that, through the poison.
 */
CCOMM_INLINE void ccomm_impl_return_credit(const ccomm_packet_round_t *round, bool release)
{
    ccomm_channel_t channel = round->packets.channel;
    if (channel.kind == CCOMM_CHANNEL_PORT)
        ccomm_impl_fifo_push_for_packets(channel.state, channel.outbox, channel.ring_depth,
                                         CCOMM_IMPL_THEN_SIGNAL, 0, 0, release);
    else if (release)
        ccomm_impl_store_release(channel.outbox, round->number + 1);
    else
        ccomm_impl_store_relaxed(channel.outbox, round->number + 1);
}

CCOMM_INLINE bool ccomm_impl_round_wraps(const ccomm_packet_round_t *round)
{
    return round->flag >= CCOMM_IMPL_ROUND_MASK;
}

CCOMM_INLINE bool ccomm_impl_round_is_fast(const ccomm_packet_round_t *round)
{
    return (round->status == CCOMM_OK) & !ccomm_impl_round_wraps(round) &
           (round->packets.channel.kind == CCOMM_CHANNEL_MEMORY);
}

/*
 * Ends the round, and returns true, if it is `fast` for all members. Only one vote and one branch
 * then lie between the last packet and a reply.
 */
CCOMM_INLINE bool ccomm_impl_end_receive_quickly(ccomm_team_t team,
                                                 const ccomm_packet_round_t *round, bool fast)
{
    fast = !ccomm_impl_team_any(team, !fast);
    if (fast & ccomm_impl_updates_counters(team))
        ccomm_impl_store_relaxed(round->packets.channel.outbox, round->number + 1);
    return fast;
}

/* Leaves the credit that the receive has fetched where the next send looks for it. */
CCOMM_INLINE void ccomm_impl_cache_credit(ccomm_team_t team, const ccomm_packet_round_t *round)
{
    if (ccomm_impl_updates_counters(team) & (round->status == CCOMM_OK))
        ccomm_impl_store_cta(&round->packets.channel.state->known_credit, round->credit);
}

/* Gives the peer back the room of a round that every member has read. */
CCOMM_INLINE void ccomm_impl_free_round(ccomm_team_t team, const ccomm_packet_round_t *round)
{
    bool wraps = ccomm_impl_round_wraps(round);
    if (wraps) {
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t i = team.rank; i < ccomm_impl_half_words(round->packets); i += team.size)
            ccomm_impl_store_relaxed(round->words + i, 0);
        ccomm_team_sync(team);
    }
    if (team.rank == 0)
        ccomm_impl_return_credit(round, wraps);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_end_receive_slowly(ccomm_team_t team,
                                                          const ccomm_packet_round_t *round)
{
    ccomm_status_t status = ccomm_team_agree(team, round->status);
    if (status != CCOMM_OK)
        return ccomm_impl_explain_round(round, status);
    ccomm_impl_free_round(team, round);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_packets_end_receive(ccomm_team_t team,
                                                      ccomm_packet_round_t *round)
{
    ccomm_impl_cache_credit(team, round);
    if (CCOMM_IMPL_LIKELY(
            ccomm_impl_end_receive_quickly(team, round, ccomm_impl_round_is_fast(round))))
        return CCOMM_OK;
    return ccomm_impl_end_receive_slowly(team, round);
}

/* Whole rounds: packing a team's slice of a buffer into packets, and unpacking it. */

/* How many packets a member keeps in flight: in a short round, a long receive and a long send. */
#define CCOMM_IMPL_SHORT_PACKET_DEPTH 2u
#define CCOMM_IMPL_PACKET_DEPTH 4u
#define CCOMM_IMPL_LONG_PACKET_DEPTH 8u

/* A member's remaining steps: the next starts at packet `first`, and none goes past `end`. */
typedef struct {
    uint32_t first;
    uint32_t end;
} ccomm_impl_packet_steps_t;

CCOMM_INLINE bool ccomm_impl_is_short_round(ccomm_team_t team, uint32_t whole)
{
    return whole <= CCOMM_IMPL_SHORT_PACKET_DEPTH * team.size;
}

/*
 * In a short round, `end` is the end of this member's own packets. The deeper steps that take over
 * after a stall then touch no other member's.
 */
CCOMM_INLINE ccomm_impl_packet_steps_t ccomm_impl_packet_steps(ccomm_team_t team, uint32_t whole)
{
    ccomm_impl_packet_steps_t steps = {ccomm_impl_first_item(team, CCOMM_IMPL_PACKET_DEPTH), whole};
    if (ccomm_impl_is_short_round(team, whole)) {
        steps.first = ccomm_impl_first_item(team, CCOMM_IMPL_SHORT_PACKET_DEPTH);
        uint32_t end = steps.first + CCOMM_IMPL_SHORT_PACKET_DEPTH * ccomm_impl_item_stride(team);
        steps.end = end < whole ? end : whole;
    }
    return steps;
}

/*
 * If `ready`, sends at most `depth` packets between `first` and `end`. The loads start without
 * waiting for `ready` to be known.
 */
CCOMM_INLINE void ccomm_impl_pack_step(const ccomm_packet_round_t *round, const void *data,
                                       uint32_t first, uint32_t stride, uint32_t end,
                                       uint32_t depth, bool ready)
{
    int32_t left = (int32_t)(end - first);
    if (CCOMM_IMPL_ON_CPU && left <= 0)
        return;
    const uint64_t *source = (const uint64_t *)data + first;
    CCOMM_IMPL_KEEP_POINTER(source);
    uint64_t held[CCOMM_IMPL_LONG_PACKET_DEPTH];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        held[i] = (int32_t)(i * stride) < left ? source[(uint64_t)i * stride] : 0;
    uint64_t *words = round->words + (uint64_t)first * 2;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        ccomm_impl_store_packet_if(ready & ((int32_t)(i * stride) < left),
                                   words + (uint64_t)i * stride * 2, round->flag, held[i]);
}

/* Returns false if some packet did not come after brief polling. It then stores nothing. */
CCOMM_INLINE bool ccomm_impl_unpack_step(ccomm_team_t team, const ccomm_packet_round_t *round,
                                         void *data, ccomm_impl_packet_steps_t steps,
                                         uint32_t depth)
{
    uint32_t stride = ccomm_impl_item_stride(team);
    int32_t left = (int32_t)(steps.end - steps.first);
    if (CCOMM_IMPL_ON_CPU && left <= 0)
        return true;
    const uint64_t *words = round->words + (uint64_t)steps.first * 2;
    uint64_t *target = (uint64_t *)data + steps.first;
    CCOMM_IMPL_KEEP_POINTER(target);
    CCOMM_IMPL_KEEP_NUMBER(left);
    ccomm_impl_pair_t held[CCOMM_IMPL_PACKET_DEPTH];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        held[i].first = held[i].second = (uint64_t)round->flag << 32;

    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK / depth;
    uint32_t missing;
    CCOMM_IMPL_NO_UNROLL
    do {
        missing = 0;
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            ccomm_impl_load_pair_if((int32_t)(i * stride) < left, words + (uint64_t)i * stride * 2,
                                    &held[i]);
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            missing |= ccomm_impl_packet_missing(held[i], round->flag);
    } while ((missing != 0) & (--polls != 0));

    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        if ((missing == 0) & ((int32_t)(i * stride) < left))
            target[(uint64_t)i * stride] = ccomm_impl_packet_payload(held[i]);
    return missing == 0;
}

/*
 * Reads the payload of packet `index` byte by byte, for data that is misaligned or ends inside it.
 */
CCOMM_IMPL_COLD uint64_t ccomm_impl_gather_bytes(const unsigned char *data, uint32_t bytes,
                                                 uint32_t index)
{
    uint32_t start = index * CCOMM_IMPL_PACKET_PAYLOAD;
    uint64_t value = 0;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_PACKET_PAYLOAD; i++)
        if (start + i < bytes)
            value |= (uint64_t)data[start + i] << (8 * i);
    return value;
}

CCOMM_IMPL_COLD void ccomm_impl_scatter_bytes(unsigned char *data, uint32_t bytes, uint32_t index,
                                              uint64_t value)
{
    uint32_t start = index * CCOMM_IMPL_PACKET_PAYLOAD;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_PACKET_PAYLOAD; i++)
        if (start + i < bytes)
            data[start + i] = (unsigned char)(value >> (8 * i));
}

/* Gives how many packets can move in steps, as whole aligned words. The rest go byte by byte. */
CCOMM_INLINE uint32_t ccomm_impl_whole_packets(ccomm_team_t team, const ccomm_packet_round_t *round,
                                               const void *data)
{
    bool usable = (data != 0) & ((uintptr_t)data % CCOMM_IMPL_PACKET_PAYLOAD == 0) &
                  ccomm_impl_can_step(team);
    return usable ? round->bytes / CCOMM_IMPL_PACKET_PAYLOAD : 0;
}

CCOMM_INLINE void *ccomm_impl_slice_data(const ccomm_packet_round_t *round, const void *data)
{
    return data ? (char *)data + round->start : 0;
}

CCOMM_INLINE void ccomm_impl_check_data(ccomm_packet_round_t *round, const void *data)
{
    if (!data && round->status == CCOMM_OK)
        round->status = ccomm_impl_fail(round->packets.channel.state, CCOMM_ERR_INVALID,
                                        CCOMM_IMPL_NULL_POINTER, 0, 0);
}

CCOMM_INLINE void ccomm_impl_pack_first(ccomm_team_t team, const ccomm_packet_round_t *round,
                                        const void *data, uint32_t whole, bool ready)
{
    ccomm_impl_pack_step(round, data, ccomm_impl_first_item(team, CCOMM_IMPL_SHORT_PACKET_DEPTH),
                         ccomm_impl_item_stride(team), whole, CCOMM_IMPL_SHORT_PACKET_DEPTH, ready);
}

/* Sends the packets from `whole` on, byte by byte. */
CCOMM_INLINE void ccomm_impl_pack_bytes(ccomm_team_t team, ccomm_packet_round_t *round,
                                        const void *data, uint32_t whole)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t next = whole + team.rank; next < round->count; next += team.size) {
        ccomm_impl_check_data(round, data);
        if (round->status != CCOMM_OK)
            return;
        ccomm_impl_store_packet(
            round, next, ccomm_impl_gather_bytes((const unsigned char *)data, round->bytes, next));
    }
}

/*
 * These steps send packets in the order of their indices, so that the receiver can follow closely.
 */
CCOMM_INLINE void ccomm_impl_pack_rest(ccomm_team_t team, ccomm_packet_round_t *round,
                                       const void *data, uint32_t whole)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t next = CCOMM_IMPL_SHORT_PACKET_DEPTH * team.size + team.rank;
         next < whole && round->status == CCOMM_OK;
         next += CCOMM_IMPL_LONG_PACKET_DEPTH * team.size)
        ccomm_impl_pack_step(round, data, next, team.size, whole, CCOMM_IMPL_LONG_PACKET_DEPTH,
                             true);
    ccomm_impl_pack_bytes(team, round, data, whole);
}

/* The first step, which is all of a short round, leaves before any branch. */
CCOMM_INLINE ccomm_status_t ccomm_packets_send(ccomm_team_t team, ccomm_packets_t packets,
                                               const void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes, true);
    data = ccomm_impl_slice_data(&round, data);
    uint32_t whole = ccomm_impl_whole_packets(team, &round, data);
    bool ready = ccomm_impl_may_send(&round);
    ccomm_impl_compiler_barrier();
    ccomm_impl_pack_first(team, &round, data, whole, ready);
    if (!(ready & (whole == round.count) & ccomm_impl_is_short_round(team, whole))) {
        /*
         * Members may have read different credit, so each one that was not ready repeats its own
         * first step.
         */
        if (CCOMM_IMPL_UNLIKELY(!ready)) {
            ccomm_impl_await_credit(team, packets, bytes, &round);
            ccomm_impl_pack_first(team, &round, data, whole, round.status == CCOMM_OK);
        }
        ccomm_impl_pack_rest(team, &round, data, whole);
    }
    ccomm_impl_compiler_barrier();
    return ccomm_packets_end_send(team, &round);
}

/* Takes steps for as long as their packets come after brief polling. */
CCOMM_INLINE void ccomm_impl_unpack_steps(ccomm_team_t team, const ccomm_packet_round_t *round,
                                          void *data, ccomm_impl_packet_steps_t *steps)
{
    bool arrived;
    CCOMM_IMPL_NO_UNROLL
    do {
        arrived = ccomm_impl_unpack_step(team, round, data, *steps, CCOMM_IMPL_PACKET_DEPTH);
        steps->first += arrived ? CCOMM_IMPL_PACKET_DEPTH * team.size : 0;
    } while (arrived & (steps->first < steps->end));
}

/*
 * Unpacks what arrives after brief polling. Returns true if the member has nothing left to unpack,
 * and the round can end on the fast path.
 */
CCOMM_INLINE bool ccomm_impl_unpack_briefly(ccomm_team_t team, const ccomm_packet_round_t *round,
                                            void *data, uint32_t whole,
                                            ccomm_impl_packet_steps_t *steps)
{
    *steps = ccomm_impl_packet_steps(team, whole);
    uint32_t finish =
        (ccomm_impl_round_is_fast(round) & (whole == round->count)) ? steps->end : ~0u;
    CCOMM_IMPL_KEEP_NUMBER(finish);
    ccomm_impl_compiler_barrier();
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_is_short_round(team, whole)))
        ccomm_impl_unpack_steps(team, round, data, steps);
    else if (ccomm_impl_unpack_step(team, round, data, *steps, CCOMM_IMPL_SHORT_PACKET_DEPTH))
        steps->first = steps->end;
    ccomm_impl_compiler_barrier();
    return steps->first >= finish;
}

CCOMM_INLINE void ccomm_impl_unpack_rest(ccomm_team_t team, ccomm_packet_round_t *round, void *data,
                                         ccomm_impl_packet_steps_t steps, uint32_t whole)
{
    uint32_t stride = ccomm_impl_item_stride(team);
    CCOMM_IMPL_NO_UNROLL
    while (steps.first < steps.end && round->status == CCOMM_OK) {
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_PACKET_DEPTH; i++)
            if (steps.first + i * stride < steps.end)
                ccomm_packets_read(round, steps.first + i * stride);
        if (round->status == CCOMM_OK)
            ccomm_impl_unpack_steps(team, round, data, &steps);
    }
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t next = whole + team.rank; next < round->count && round->status == CCOMM_OK;
         next += team.size) {
        ccomm_impl_check_data(round, data);
        uint64_t value = ccomm_packets_read(round, next);
        if (round->status == CCOMM_OK)
            ccomm_impl_scatter_bytes((unsigned char *)data, round->bytes, next, value);
    }
    ccomm_impl_compiler_barrier();
}

CCOMM_INLINE ccomm_status_t ccomm_packets_receive(ccomm_team_t team, ccomm_packets_t packets,
                                                  void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_packets_begin_receive(team, packets, bytes);
    data = ccomm_impl_slice_data(&round, data);
    uint32_t whole = round.status == CCOMM_OK ? ccomm_impl_whole_packets(team, &round, data) : 0;
    ccomm_impl_packet_steps_t steps;
    bool fast = ccomm_impl_unpack_briefly(team, &round, data, whole, &steps);
    ccomm_impl_cache_credit(team, &round);
    if (CCOMM_IMPL_LIKELY(ccomm_impl_end_receive_quickly(team, &round, fast)))
        return CCOMM_OK;
    ccomm_impl_unpack_rest(team, &round, data, steps, whole);
    return ccomm_impl_end_receive_slowly(team, &round);
}

#endif
