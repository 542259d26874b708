/* Packing a team's slice of plain bytes into a round of packets, and unpacking it. */
#ifndef CCOMM_DEVICE_IMPL_PACKET_COPY_H
#define CCOMM_DEVICE_IMPL_PACKET_COPY_H

#include <ccomm/device/impl/packets.h>

/* Packets that a thread keeps in flight. */
#define CCOMM_IMPL_PACKET_DEPTH 8u
#define CCOMM_IMPL_FIRST_PACKETS 2u

/*
 * A step moves packets first, first + stride and so on: `depth` at most, and those below `count`.
 * Loads past the end repeat the first instead, which is cheaper than leaving them out.
 */
CCOMM_INLINE uint32_t ccomm_impl_step_index(uint32_t first, uint32_t offset, uint32_t count)
{
    return offset == 0 || first + offset < count ? first + offset : first;
}

/* Takes as many full steps as there are, and gives the index after them. */
CCOMM_INLINE uint32_t ccomm_impl_pack_steps(ccomm_team_t team, const ccomm_packet_round_t *round,
                                            const uint64_t *data, uint32_t next, uint32_t count,
                                            uint32_t depth)
{
    CCOMM_IMPL_NO_UNROLL
    for (; next + (depth - 1) * team.size < count; next += depth * team.size) {
        uint64_t held[CCOMM_IMPL_PACKET_DEPTH];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            held[i] = data[next + i * team.size];
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            ccomm_impl_store_packet(round, next + i * team.size, held[i]);
    }
    return next;
}

/* Gives the index after the step, or `first` if its packets did not all come after brief polling.
 */
CCOMM_INLINE uint32_t ccomm_impl_unpack_step(const ccomm_packet_round_t *round, uint64_t *data,
                                             uint32_t first, uint32_t stride, uint32_t count,
                                             uint32_t depth)
{
    ccomm_impl_pair_t held[CCOMM_IMPL_PACKET_DEPTH];
    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK / depth;
    uint32_t missing;
    CCOMM_IMPL_NO_UNROLL
    do {
        missing = 0;
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            held[i] =
                ccomm_impl_load_packet(round, ccomm_impl_step_index(first, i * stride, count));
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < depth; i++)
            missing |= ccomm_impl_packet_missing(held[i], round->flag);
    } while ((missing != 0) & (--polls != 0));

    uint32_t next = first;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < depth; i++) {
        if ((missing == 0) & (i == 0 || first + i * stride < count)) {
            data[first + i * stride] = ccomm_impl_packet_payload(held[i]);
            next += stride;
        }
    }
    return next;
}

/* For packet `index` of data that is misaligned, or ends inside it. */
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

/* How many packets can move as whole, aligned words. */
CCOMM_INLINE uint32_t ccomm_impl_whole_packets(const ccomm_packet_round_t *round, const void *data)
{
    bool usable = (data != 0) & ((uintptr_t)data % CCOMM_IMPL_PACKET_PAYLOAD == 0);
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

/*
 * A member's first packets, which are all of a small round, leave before any branch. Gives the
 * index after those that did.
 */
CCOMM_INLINE uint32_t ccomm_impl_pack_first(ccomm_team_t team, const ccomm_packet_round_t *round,
                                            const void *data, bool ready)
{
    uint32_t whole = ccomm_impl_whole_packets(round, data);
    uint64_t held[CCOMM_IMPL_FIRST_PACKETS];
    ccomm_impl_forget_types();
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_FIRST_PACKETS; i++) {
        uint32_t index = team.rank + i * team.size;
        held[i] = index < whole ? ((const uint64_t *)data)[index] : 0;
    }
    uint32_t next = team.rank;
    CCOMM_IMPL_UNROLL
    for (uint32_t i = 0; i < CCOMM_IMPL_FIRST_PACKETS; i++) {
        if (ready & (team.rank + i * team.size < whole)) {
            ccomm_impl_store_packet(round, team.rank + i * team.size, held[i]);
            next += team.size;
        }
    }
    return next;
}

CCOMM_INLINE void ccomm_impl_pack_rest(ccomm_team_t team, ccomm_packet_round_t *round,
                                       const void *data, uint32_t next)
{
    if (next < round->count && round->status == CCOMM_OK) {
        const uint64_t *words = (const uint64_t *)data;
        uint32_t whole = ccomm_impl_whole_packets(round, data);
        next = ccomm_impl_pack_steps(team, round, words, next, whole, CCOMM_IMPL_PACKET_DEPTH);
        next = ccomm_impl_pack_steps(team, round, words, next, whole, 2);
        next = ccomm_impl_pack_steps(team, round, words, next, whole, 1);
        ccomm_impl_check_data(round, data);
        CCOMM_IMPL_NO_UNROLL
        for (; next < round->count && round->status == CCOMM_OK; next += team.size)
            ccomm_impl_store_packet(
                round, next,
                ccomm_impl_gather_bytes((const unsigned char *)data, round->bytes, next));
    }
    ccomm_impl_forget_types();
}

CCOMM_INLINE void ccomm_packets_pack(ccomm_team_t team, ccomm_packet_round_t *round,
                                     const void *data)
{
    data = ccomm_impl_slice_data(round, data);
    ccomm_impl_pack_rest(team, round, data,
                         ccomm_impl_pack_first(team, round, data, round->status == CCOMM_OK));
}

/* Begin, pack and end, but with the first loads of data beside those of the state. */
CCOMM_INLINE ccomm_status_t ccomm_packets_send(ccomm_team_t team, ccomm_packets_t packets,
                                               const void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_impl_open_round(team, packets, bytes, true);
    data = ccomm_impl_slice_data(&round, data);
    bool ready = ccomm_impl_may_send(&round);
    uint32_t next = ccomm_impl_pack_first(team, &round, data, ready);
    if (CCOMM_IMPL_UNLIKELY(!ready))
        ccomm_impl_await_credit(team, packets, bytes, &round);
    ccomm_impl_pack_rest(team, &round, data, next);
    return ccomm_packets_end_send(team, &round);
}

/* Gives the member's first packet that is not whole or did not come after brief polling. */
CCOMM_INLINE uint32_t ccomm_impl_unpack_whole(ccomm_team_t team, const ccomm_packet_round_t *round,
                                              uint64_t *words, uint32_t next, uint32_t whole)
{
    if (whole <= team.size)
        return ccomm_impl_unpack_step(round, words, next, team.size, whole, 1);
    if (whole <= 2 * team.size)
        return ccomm_impl_unpack_step(round, words, next, team.size, whole, 2);
    uint32_t first;
    CCOMM_IMPL_NO_UNROLL
    do {
        first = next;
        next = ccomm_impl_unpack_step(round, words, first, team.size, whole,
                                      CCOMM_IMPL_PACKET_DEPTH / 2);
    } while ((next != first) & (next < whole));
    return next;
}

CCOMM_INLINE void ccomm_packets_unpack(ccomm_team_t team, ccomm_packet_round_t *round, void *data)
{
    data = ccomm_impl_slice_data(round, data);
    uint32_t whole = ccomm_impl_whole_packets(round, data);
    ccomm_impl_forget_types();
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t next = team.rank; (next < round->count) & (round->status == CCOMM_OK);
         next += team.size) {
        if (next < whole)
            next = ccomm_impl_unpack_whole(team, round, (uint64_t *)data, next, whole);
        if (CCOMM_IMPL_LIKELY(next >= round->count))
            break;
        ccomm_impl_check_data(round, data);
        uint64_t value = ccomm_packet_read(round, next);
        if (round->status == CCOMM_OK)
            ccomm_impl_scatter_bytes((unsigned char *)data, round->bytes, next, value);
    }
    ccomm_impl_forget_types();
}

CCOMM_INLINE ccomm_status_t ccomm_packets_receive(ccomm_team_t team, ccomm_packets_t packets,
                                                  void *data, uint64_t bytes)
{
    ccomm_packet_round_t round = ccomm_packets_begin_receive(team, packets, bytes);
    ccomm_packets_unpack(team, &round, data);
    return ccomm_packets_end_receive(team, &round);
}

#endif
