/*
 * Rounds of packets. Each slice has two halves, which even and odd rounds use in turn, and a
 * channel whose inbox counts the rounds that the peer has consumed.
 *
 * That credit needs no ordering: it depends on loads that have already returned. The exception is
 * the flag's wrap. A word that only a long round reaches could hold the new flag from 2^31 rounds
 * ago, so the receiver clears each half before the wrap, and releases that to the sender.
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

/* Checks the arguments, and narrows the channel to the slice's. A refused round has no state. */
CCOMM_INLINE ccomm_packet_round_t ccomm_impl_open_round(ccomm_team_t team, ccomm_packets_t packets,
                                                        uint64_t bytes)
{
    ccomm_packet_round_t round = {packets, 0, 0, 0, 0, 0, 0, CCOMM_OK};
    bool slices_fit = (team.slice < team.slices) & (team.slices <= packets.channel.count);
    uint64_t capacity = (uint64_t)packets.slice_bytes * team.slices;
    if (CCOMM_IMPL_LIKELY(slices_fit & (bytes <= capacity))) {
        uint32_t mine = (uint32_t)ccomm_slice_range(team, bytes).bytes;
        round.count = (mine + CCOMM_IMPL_PACKET_PAYLOAD - 1) / CCOMM_IMPL_PACKET_PAYLOAD;
        round.packets.channel = ccomm_impl_channel_at(packets.channel, team.slice);
        return round;
    }

    ccomm_impl_state_t *state = packets.channel.state;
    if (slices_fit) {
        round.status = CCOMM_ERR_RANGE;
        ccomm_impl_fail(state + team.slice, round.status, CCOMM_IMPL_PACKET_BYTES, bytes, capacity);
    } else {
        bool too_many = team.slice < team.slices;
        round.status = CCOMM_ERR_INVALID;
        ccomm_impl_fail(state, round.status, CCOMM_IMPL_SLICE_INDEX,
                        too_many ? team.slices - 1 : team.slice,
                        too_many ? packets.channel.count : team.slices);
    }
    round.packets.channel.state = 0;
    return round;
}

CCOMM_INLINE void ccomm_impl_number_round(ccomm_team_t team, ccomm_packet_round_t *round,
                                          uint64_t *buffer, const uint64_t *counter)
{
    round->status = ccomm_impl_poison(round->packets.channel.state);
    round->number = ccomm_impl_load_own(counter);
    round->flag = ((uint32_t)round->number & CCOMM_IMPL_ROUND_MASK) + 1;
    round->offset =
        (team.slice * 2 + ((uint32_t)round->number & 1)) * ccomm_impl_half_words(round->packets);
    round->words = buffer + round->offset;
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_await_cleared(ccomm_impl_state_t *state,
                                                        const uint64_t *inbox, uint64_t needed)
{
    return ccomm_impl_await_count(state, CCOMM_IMPL_AWAIT_CREDIT, inbox, needed, true);
}

/* Members wait for credit one by one, because usually none has to and a barrier would cost. */
CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_send(ccomm_team_t team,
                                                           ccomm_packets_t packets, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes);
    if (round.status != CCOMM_OK)
        return round;
    ccomm_channel_t channel = round.packets.channel;
    uint64_t credit = ccomm_impl_load_own(&channel.state->known_credit);
    ccomm_impl_number_round(team, &round, packets.outbound, &channel.state->rounds_sent);

    uint64_t needed = round.number - 1;
    bool wrapped = round.flag <= 2;
    if (CCOMM_IMPL_LIKELY(ccomm_impl_reached(credit, needed) & !wrapped) ||
        round.status != CCOMM_OK)
        return round;
    round.status = wrapped ? ccomm_impl_await_cleared(channel.state, channel.inbox, needed)
                           : ccomm_impl_await_count(channel.state, CCOMM_IMPL_AWAIT_CREDIT,
                                                    channel.inbox, needed, false);
    return round;
}

CCOMM_INLINE void ccomm_impl_store_packet(const ccomm_packet_round_t *round, uint32_t index,
                                          uint64_t value)
{
    uint64_t flag = (uint64_t)round->flag << 32;
    ccomm_impl_store_pair(round->words + (uint64_t)index * 2, flag | (uint32_t)value,
                          flag | value >> 32);
}

CCOMM_INLINE ccomm_impl_pair_t ccomm_impl_load_packet(const ccomm_packet_round_t *round,
                                                      uint32_t index)
{
    return ccomm_impl_load_pair(round->words + (uint64_t)index * 2);
}

/* Zero once both words have arrived. */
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

CCOMM_INLINE void ccomm_packet_write(ccomm_packet_round_t *round, uint32_t index, uint64_t value)
{
    if (ccomm_impl_packet_usable(round, index))
        ccomm_impl_store_packet(round, index, value);
}

/* Out of line, so that packets on mapped memory do not pay for a port's code. */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_post_for_packets(ccomm_impl_state_t *state,
                                                           uint64_t *ring, uint32_t ring_depth,
                                                           uint64_t command, uint64_t offset,
                                                           uint64_t keys, bool release)
{
    ccomm_channel_t port = {state, 0, ring, 0, 0, 0, 1, CCOMM_CHANNEL_PORT, ring_depth};
    ccomm_impl_request_t request = {command, offset, offset, keys};
    uint64_t position;
    return ccomm_impl_post(port, request, release, &position);
}

CCOMM_INLINE ccomm_status_t ccomm_impl_finish_sending(const ccomm_packet_round_t *round)
{
    ccomm_channel_t channel = round->packets.channel;
    ccomm_impl_store_own(&channel.state->rounds_sent, round->number + 1);
    if (channel.kind == CCOMM_CHANNEL_MEMORY || round->count == 0)
        return ccomm_impl_admit(channel.state, CCOMM_OK, CCOMM_IMPL_AWAIT_CREDIT,
                                round->number + 1);

    uint64_t bytes = (uint64_t)round->count * sizeof(ccomm_impl_pair_t);
    return ccomm_impl_post_for_packets(
        channel.state, channel.outbox, channel.ring_depth,
        CCOMM_IMPL_PACKETS | bytes << CCOMM_IMPL_BYTES_SHIFT, round->offset * sizeof(uint64_t),
        round->packets.remote_key | (uint64_t)round->packets.local_key << 32, true);
}

CCOMM_INLINE ccomm_status_t ccomm_packets_end_send(ccomm_team_t team, ccomm_packet_round_t *round)
{
    ccomm_status_t status = ccomm_team_agree(team, round->status);
    if (status != CCOMM_OK)
        return status;
    return ccomm_team_agree(team, team.rank == 0 ? ccomm_impl_finish_sending(round) : CCOMM_OK);
}

/* The bookkeeping comes first, while the packets are still on their way. */
CCOMM_INLINE ccomm_packet_round_t ccomm_packets_begin_receive(ccomm_team_t team,
                                                              ccomm_packets_t packets,
                                                              uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes);
    if (round.status != CCOMM_OK)
        return round;
    ccomm_channel_t channel = round.packets.channel;
    ccomm_impl_number_round(team, &round, packets.inbound, &channel.state->rounds_taken);
    ccomm_team_sync(team);
    if (team.rank == 0) {
        /* Fetched for the reply, which then finds its credit in the nearest cache. */
        round.credit = ccomm_impl_load_relaxed(channel.inbox);
        ccomm_impl_store_own(&channel.state->rounds_taken, round.number + 1);
        round.status = ccomm_impl_admit(channel.state, round.status, CCOMM_IMPL_AWAIT_PACKET,
                                        round.number + 1);
    }
    return round;
}

CCOMM_INLINE bool ccomm_impl_await_packets_again(ccomm_impl_spin_t *spin,
                                                 ccomm_packet_round_t *round)
{
    if (ccomm_impl_spin_again(spin, round->packets.channel.state, CCOMM_IMPL_AWAIT_PACKET,
                              round->number + 1, round->number))
        return true;
    round->status = spin->status;
    return false;
}

CCOMM_INLINE uint64_t ccomm_packet_read(ccomm_packet_round_t *round, uint32_t index)
{
    if (!ccomm_impl_packet_usable(round, index))
        return 0;
    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        ccomm_impl_pair_t packet = ccomm_impl_load_packet(round, index);
        if (!ccomm_impl_packet_missing(packet, round->flag))
            return ccomm_impl_packet_payload(packet);
        if (!ccomm_impl_await_packets_again(&spin, round))
            return 0;
    }
}

/* If a port cannot take the credit, the poison tells the next call: this round has arrived. */
CCOMM_INLINE void ccomm_impl_return_credit(const ccomm_packet_round_t *round, bool release)
{
    ccomm_channel_t channel = round->packets.channel;
    if (channel.kind == CCOMM_CHANNEL_PORT)
        ccomm_impl_post_for_packets(channel.state, channel.outbox, channel.ring_depth,
                                    CCOMM_IMPL_THEN_SIGNAL, 0, 0, release);
    else if (release)
        ccomm_impl_store_release(channel.outbox, round->number + 1);
    else
        ccomm_impl_store_relaxed(channel.outbox, round->number + 1);
}

CCOMM_INLINE ccomm_status_t ccomm_packets_end_receive(ccomm_team_t team,
                                                      ccomm_packet_round_t *round)
{
    if (team.rank == 0 && round->status == CCOMM_OK)
        ccomm_impl_store_own(&round->packets.channel.state->known_credit, round->credit);
    ccomm_status_t status = ccomm_team_agree(team, round->status);
    if (status != CCOMM_OK)
        return status;

    bool wraps = round->flag >= CCOMM_IMPL_ROUND_MASK;
    if (CCOMM_IMPL_UNLIKELY(wraps)) {
        CCOMM_IMPL_NO_UNROLL
        for (uint32_t i = team.rank; i < ccomm_impl_half_words(round->packets); i += team.size)
            ccomm_impl_store_relaxed(round->words + i, 0);
        ccomm_team_sync(team);
    }
    if (team.rank == 0)
        ccomm_impl_return_credit(round, wraps);
    return CCOMM_OK;
}

#endif
