/* Whole rounds: packing a team's slice of a buffer into packets, and unpacking it. */
#ifndef CCOMM_DEVICE_IMPL_PACKET_COPY_H
#define CCOMM_DEVICE_IMPL_PACKET_COPY_H

#include <ccomm/device/impl/packets.h>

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
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t next = whole + team.rank; next < round->count; next += team.size) {
        ccomm_impl_check_data(round, data);
        if (round->status != CCOMM_OK)
            return;
        ccomm_impl_store_packet(
            round, next, ccomm_impl_gather_bytes((const unsigned char *)data, round->bytes, next));
    }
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
    if (CCOMM_IMPL_LIKELY(ccomm_impl_end_receive_quickly(team, &round, fast)))
        return CCOMM_OK;
    ccomm_impl_unpack_rest(team, &round, data, steps, whole);
    return ccomm_impl_end_receive_slowly(team, &round);
}

#endif
