/* Packing a team's slice of plain bytes into a round of packets, and unpacking it. */
#ifndef CCOMM_DEVICE_IMPL_PACKET_COPY_H
#define CCOMM_DEVICE_IMPL_PACKET_COPY_H

#include <ccomm/device/impl/packets.h>

/* Packets that a thread keeps in flight. */
#define CCOMM_IMPL_PACKET_DEPTH 8u

/*
 * A step moves packets first, first + stride and so on: `depth` at most, and those below `count`.
 * Loads past the end repeat the first instead, which is cheaper than leaving them out.
 */
CCOMM_INLINE uint32_t ccomm_impl_step_index(uint32_t first, uint32_t offset, uint32_t count)
{
    return offset == 0 || first + offset < count ? first + offset : first;
}

CCOMM_INLINE void ccomm_impl_pack_step(const ccomm_packet_round_t *round, const uint64_t *data,
                                       uint32_t first, uint32_t stride, uint32_t count,
                                       uint32_t depth)
{
    uint64_t held[CCOMM_IMPL_PACKET_DEPTH];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        held[i] = data[ccomm_impl_step_index(first, i * stride, count)];
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        if (i == 0 || first + i * stride < count)
            ccomm_impl_store_packet(round, first + i * stride, held[i]);
}

CCOMM_INLINE void ccomm_impl_unpack_step(ccomm_packet_round_t *round, uint64_t *data,
                                         uint32_t first, uint32_t stride, uint32_t count,
                                         uint32_t depth)
{
    ccomm_impl_pair_t held[CCOMM_IMPL_PACKET_DEPTH];
    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        uint32_t missing = 0;
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            held[i] =
                ccomm_impl_load_packet(round, ccomm_impl_step_index(first, i * stride, count));
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            missing |= ccomm_impl_packet_missing(held[i], round->flag);
        if (!missing)
            break;
        if (!ccomm_impl_await_packets_again(&spin, round))
            return;
    }
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++)
        if (i == 0 || first + i * stride < count)
            data[first + i * stride] = ccomm_impl_packet_payload(held[i]);
}

/* For packet `index` of data that is misaligned, or ends inside it. */
CCOMM_INLINE uint64_t ccomm_impl_gather_bytes(const unsigned char *data, uint32_t bytes,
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

CCOMM_INLINE void ccomm_impl_scatter_bytes(unsigned char *data, uint32_t bytes, uint32_t index,
                                           uint64_t value)
{
    uint32_t start = index * CCOMM_IMPL_PACKET_PAYLOAD;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_PACKET_PAYLOAD; i++)
        if (start + i < bytes)
            data[start + i] = (unsigned char)(value >> (8 * i));
}

/* How many packets can move as whole, aligned words. */
CCOMM_INLINE uint32_t ccomm_impl_whole_packets(const void *data, uint32_t bytes)
{
    return (uintptr_t)data % CCOMM_IMPL_PACKET_PAYLOAD ? 0 : bytes / CCOMM_IMPL_PACKET_PAYLOAD;
}

CCOMM_INLINE void ccomm_impl_pack(ccomm_team_t team, const ccomm_packet_round_t *round,
                                  const void *data, uint32_t bytes)
{
    const uint64_t *words = (const uint64_t *)data;
    uint32_t whole = ccomm_impl_whole_packets(data, bytes);
    if (team.rank < whole) {
        if (whole <= team.size) {
            ccomm_impl_pack_step(round, words, team.rank, team.size, whole, 1);
        } else if (whole <= 2 * team.size) {
            ccomm_impl_pack_step(round, words, team.rank, team.size, whole, 2);
        } else {
            CCOMM_IMPL_NO_UNROLL
            for (uint32_t i = team.rank; i < whole; i += CCOMM_IMPL_PACKET_DEPTH * team.size)
                ccomm_impl_pack_step(round, words, i, team.size, whole, CCOMM_IMPL_PACKET_DEPTH);
        }
    }
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = whole + team.rank; CCOMM_IMPL_UNLIKELY(i < round->count); i += team.size)
        ccomm_impl_store_packet(round, i,
                                ccomm_impl_gather_bytes((const unsigned char *)data, bytes, i));
}

CCOMM_INLINE void ccomm_impl_unpack(ccomm_team_t team, ccomm_packet_round_t *round, void *data,
                                    uint32_t bytes)
{
    uint64_t *words = (uint64_t *)data;
    uint32_t whole = ccomm_impl_whole_packets(data, bytes);
    if (team.rank < whole) {
        if (whole <= team.size) {
            ccomm_impl_unpack_step(round, words, team.rank, team.size, whole, 1);
        } else if (whole <= 2 * team.size) {
            ccomm_impl_unpack_step(round, words, team.rank, team.size, whole, 2);
        } else {
            const uint32_t depth = CCOMM_IMPL_PACKET_DEPTH / 2;
            CCOMM_IMPL_NO_UNROLL
            for (uint32_t i = team.rank; i < whole && round->status == CCOMM_OK;
                 i += depth * team.size)
                ccomm_impl_unpack_step(round, words, i, team.size, whole, depth);
        }
    }
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = whole + team.rank; CCOMM_IMPL_UNLIKELY(i < round->count); i += team.size) {
        uint64_t value = ccomm_packet_read(round, i);
        if (round->status != CCOMM_OK)
            return;
        ccomm_impl_scatter_bytes((unsigned char *)data, bytes, i, value);
    }
}

CCOMM_INLINE bool ccomm_impl_round_has_data(ccomm_packet_round_t *round, const void *data,
                                            uint64_t bytes)
{
    if (CCOMM_IMPL_UNLIKELY(!data) && bytes != 0 && round->status == CCOMM_OK)
        round->status = ccomm_impl_fail(round->packets.channel.state, CCOMM_ERR_INVALID,
                                        CCOMM_IMPL_NULL_POINTER, bytes, 0);
    return data && round->status == CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t ccomm_packets_send(ccomm_team_t team, ccomm_packets_t packets,
                                               const void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_packets_begin_send(team, packets, bytes);
    if (ccomm_impl_round_has_data(&round, data, bytes)) {
        ccomm_range_t range = ccomm_slice_range(team, bytes);
        ccomm_impl_forget_types();
        ccomm_impl_pack(team, &round, (const char *)data + range.offset, (uint32_t)range.bytes);
        ccomm_impl_forget_types();
    }
    return ccomm_packets_end_send(team, &round);
}

CCOMM_INLINE ccomm_status_t ccomm_packets_receive(ccomm_team_t team, ccomm_packets_t packets,
                                                  void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_packets_begin_receive(team, packets, bytes);
    if (ccomm_impl_round_has_data(&round, data, bytes)) {
        ccomm_range_t range = ccomm_slice_range(team, bytes);
        ccomm_impl_forget_types();
        ccomm_impl_unpack(team, &round, (char *)data + range.offset, (uint32_t)range.bytes);
        ccomm_impl_forget_types();
    }
    return ccomm_packets_end_receive(team, &round);
}

#endif
