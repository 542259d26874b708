/*
 * Dense packets, which carry data between the ranks of a node with no fence and no barrier.
 *
 * They are NCCL's LL128 protocol in spirit: flags travel with the data, but take little of the
 * bandwidth. Unlike LL128, they rely on no store wider than 8 bytes arriving whole. A dense packet
 * has eight words of data, and the top bit of each word is replaced by a flag. A trailer of two
 * bytes carries the eight displaced bits, and a flag of its own.
 *
 * Each packet of a block's slots counts its own rounds, and in each round every member of the node
 * sends that packet to every other. A member that sends round n + 1 has read round n, so it is
 * enough to alternate between two slots. Each use of a slot writes the whole packet and inverts its
 * flags, so nothing ever needs to be cleared.
 *
 * The first half of this file moves one packet. The second half sends, unpacks and reduces ranges
 * of packets.
 */
#ifndef CCOMM_COLLECTIVES_DENSE_PROTOCOL_H
#define CCOMM_COLLECTIVES_DENSE_PROTOCOL_H

#include <ccomm/collectives/reduce.h>

typedef struct ccoll_dense_packet {
    uint64_t words[CCOLL_DENSE_WORDS];
} ccoll_dense_packet_t;

/*
 * A range of a block's packets, in whole tiles. `ahead` is added to each packet's count of rounds.
 */
typedef struct ccoll_dense_range {
    uint32_t first;
    uint32_t end;
    uint32_t ahead;
} ccoll_dense_range_t;

/*
 * Where one packet lies in any member's slots in one round, and the flag that it has in that round.
 */
typedef struct ccoll_dense_location {
    uint32_t data;
    uint32_t trailer;
    uint64_t flag;
} ccoll_dense_location_t;

CCOMM_INLINE uint32_t ccoll_dense_packets_for(uint64_t bytes)
{
    return ((uint32_t)bytes + CCOLL_TILE_BYTES - 1) / CCOLL_TILE_BYTES * CCOLL_TILE_PACKETS;
}

/* The offset of a packet's first 16 bytes. The rest follow in the next rows of its tile. */
CCOMM_INLINE uint32_t ccoll_dense_start(uint32_t packet)
{
    return packet / CCOLL_TILE_PACKETS * CCOLL_TILE_BYTES + packet % CCOLL_TILE_PACKETS * 16;
}

CCOMM_INLINE uint32_t ccoll_dense_word_at(uint32_t start, uint32_t word)
{
    return start + word / 2 * CCOLL_TILE_ROW_BYTES + word % 2 * CCOLL_WORD_BYTES;
}

/*
 * The calling thread's first packet in a range. Within a call, a packet always belongs to the same
 * thread, because the flow control relies on that thread's program order.
 */
CCOMM_INLINE uint32_t ccoll_first_own_dense(ccomm_team_t team, ccoll_dense_range_t packets)
{
    if (packets.first == 0)
        return team.rank;
    return packets.first + (team.rank + team.size - packets.first % team.size) % team.size;
}

#define CCOLL_EACH_OWN_DENSE_PACKET(block, packets)                                              \
    CCOLL_NO_UNROLL                                                                              \
    for (uint32_t packet = ccoll_first_own_dense((block).team, packets); packet < (packets).end; \
         packet += (block).team.size)

/* Each packet's count of rounds. They lie in the slots that this rank would have for itself. */
CCOMM_INLINE uint8_t *ccoll_dense_rounds(const ccoll_block_t *block)
{
    return block->plan->dense_rounds +
           2 * block->index * block->plan->scopes[CCOLL_NODE].slot_bytes;
}

CCOMM_INLINE ccoll_dense_location_t ccoll_locate_dense(const ccoll_block_t *block, uint32_t packet,
                                                       uint32_t round)
{
    uint32_t slot = (2 * block->index + (round & 1)) * block->plan->scopes[CCOLL_NODE].slot_bytes;
    ccoll_dense_location_t location = {slot + ccoll_dense_start(packet),
                                       slot + block->plan->dense_packets * CCOLL_DENSE_BYTES +
                                           packet * CCOLL_TRAILER_BYTES,
                                       round & 2 ? 0 : CCOLL_DENSE_FLAG};
    return location;
}

CCOMM_INLINE uint64_t *ccoll_word_in(char *slots, uint32_t at)
{
    return (uint64_t *)(void *)(slots + at);
}

CCOMM_INLINE void ccoll_send_dense(char *slots, ccoll_dense_location_t location,
                                   const ccoll_dense_packet_t *packet)
{
    uint64_t *data = ccoll_word_in(slots, location.data);
    uint32_t bits = 0;
    CCOLL_EACH(CCOLL_DENSE_WORDS) bits = bits << 1 | (uint32_t)(packet->words[i] >> 63);
    CCOLL_EACH(CCOLL_DENSE_WORDS / 2)
    ccomm_store_words(data + i * (CCOLL_TILE_ROW_BYTES / CCOLL_WORD_BYTES),
                      (packet->words[2 * i] & ~CCOLL_DENSE_FLAG) | location.flag,
                      (packet->words[2 * i + 1] & ~CCOLL_DENSE_FLAG) | location.flag);
    ccoll_store_trailer(slots + location.trailer,
                        (uint16_t)(location.flag >> CCOLL_TRAILER_SHIFT | bits));
}

/* Loads a packet once, and says whether all of it had arrived. */
CCOMM_INLINE bool ccoll_read_dense(char *slots, ccoll_dense_location_t location,
                                   ccoll_dense_packet_t *packet)
{
    const uint64_t *data = ccoll_word_in(slots, location.data);
    CCOLL_EACH(CCOLL_DENSE_WORDS / 2)
    {
        ccomm_words_t pair = ccomm_load_words(data + i * (CCOLL_TILE_ROW_BYTES / CCOLL_WORD_BYTES));
        packet->words[2 * i] = pair.first;
        packet->words[2 * i + 1] = pair.second;
    }
    uint64_t bits = ccoll_load_trailer(slots + location.trailer);
    uint64_t late = bits << CCOLL_TRAILER_SHIFT ^ location.flag;
    CCOLL_EACH(CCOLL_DENSE_WORDS)
    {
        late |= packet->words[i] ^ location.flag;
        packet->words[i] =
            (packet->words[i] & ~CCOLL_DENSE_FLAG) | (bits << (56 + i) & CCOLL_DENSE_FLAG);
    }
    return (late & CCOLL_DENSE_FLAG) == 0;
}

/* The slow path of a wait for a packet, which also checks for timeouts and failures. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_dense(const ccomm_plan_t *plan, uint32_t index,
                                               uint32_t member, ccoll_dense_location_t location)
{
    const ccoll_peer_slots_t *peer_slots = &plan->scopes[CCOLL_NODE].peer_slots[member];
    uint32_t flags = (uint32_t)ccomm_load_words(ccoll_block_state(plan, index)).first;
    ccoll_call_t call = ccoll_current_call(plan, index, flags);
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccoll_dense_packet_t packet;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 1;
         status == CCOMM_OK && !ccoll_read_dense(peer_slots->in, location, &packet); polls++)
        if (polls % CCOLL_POLLS_PER_CHECK == 0)
            status = ccoll_check_stall(plan, &call, peer_slots->rank, &stall);
    return status;
}

/* Gives false if the packet has not arrived after CCOLL_POLLS tries. */
CCOMM_INLINE bool ccoll_poll_dense(const ccoll_block_t *block, uint32_t member,
                                   ccoll_dense_location_t location, ccoll_dense_packet_t *packet)
{
    char *slots = block->plan->scopes[CCOLL_NODE].peer_slots[member].in;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; !ccoll_read_dense(slots, location, packet); polls++)
        if (polls == CCOLL_POLLS)
            return false;
    return true;
}

/* Waits for a packet: first by plain polling, and then on the slow path. */
CCOMM_INLINE ccomm_status_t ccoll_receive_dense(const ccoll_block_t *block, uint32_t member,
                                                ccoll_dense_location_t location,
                                                ccoll_dense_packet_t *packet)
{
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK && !ccoll_poll_dense(block, member, location, packet))
        status = ccoll_await_dense(block->plan, block->index, member, location);
    return status;
}

CCOMM_INLINE bool ccoll_is_whole_dense(const char *buffer, uint32_t bytes, uint32_t start)
{
    return (uintptr_t)buffer % sizeof(ccoll_vector_t) == 0 &&
           ccoll_dense_word_at(start, CCOLL_DENSE_WORDS - 1) + CCOLL_WORD_BYTES <= bytes;
}

CCOLL_OUTLINE uint64_t ccoll_load_unaligned(const char *from, uint32_t bytes, uint32_t at)
{
    return at < bytes ? ccoll_load(from + at, bytes - at) : 0;
}

CCOLL_OUTLINE void ccoll_store_unaligned(char *to, uint32_t bytes, uint32_t at, uint64_t word)
{
    if (at < bytes)
        ccoll_store(to + at, bytes - at, word);
}

/*
 * Loads the data of the packet that begins at `start` in a buffer of `bytes`. Whatever lies past
 * the buffer's end reads as zero.
 */
CCOMM_INLINE ccoll_dense_packet_t ccoll_load_dense(const char *from, uint32_t bytes, uint32_t start)
{
    ccoll_dense_packet_t packet;
    if (!ccoll_is_whole_dense(from, bytes, start)) {
        CCOLL_EACH(CCOLL_DENSE_WORDS)
        packet.words[i] = ccoll_load_unaligned(from, bytes, ccoll_dense_word_at(start, i));
        return packet;
    }
    CCOLL_EACH(CCOLL_DENSE_WORDS / 2)
    {
        ccoll_vector_t vector = ccoll_load_streaming(from + start + i * CCOLL_TILE_ROW_BYTES);
        packet.words[2 * i] = vector.words[0];
        packet.words[2 * i + 1] = vector.words[1];
    }
    return packet;
}

CCOMM_INLINE void ccoll_store_dense(char *to, uint32_t bytes, uint32_t start,
                                    const ccoll_dense_packet_t *packet)
{
    if (!ccoll_is_whole_dense(to, bytes, start)) {
        CCOLL_EACH(CCOLL_DENSE_WORDS)
        ccoll_store_unaligned(to, bytes, ccoll_dense_word_at(start, i), packet->words[i]);
        return;
    }
    CCOLL_EACH(CCOLL_DENSE_WORDS / 2)
    {
        ccoll_vector_t vector = {{packet->words[2 * i], packet->words[2 * i + 1]}};
        ccoll_store_streaming(to + start + i * CCOLL_TILE_ROW_BYTES, vector);
    }
}

/*
 * The data that a range of packets carries for one member. It may be shorter than the range, or
 * empty.
 */
typedef struct ccoll_span_s {
    char *address;
    uint32_t bytes;
} ccoll_span_t;

CCOMM_INLINE ccoll_span_t ccoll_span(const char *address, uint64_t bytes)
{
    ccoll_span_t span = {(char *)address, (uint32_t)bytes};
    return span;
}

CCOMM_INLINE ccoll_span_t ccoll_input_span(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                           uint32_t rank)
{
    return ccoll_span(plan->send + ccoll_input(plan, chunk, rank).offset, chunk.bytes);
}

CCOMM_INLINE ccoll_span_t ccoll_output_span(const ccomm_plan_t *plan, ccomm_range_t chunk,
                                            uint32_t rank)
{
    return ccoll_span(ccoll_output(plan, chunk, rank), chunk.bytes);
}

CCOMM_INLINE ccoll_dense_packet_t ccoll_load_dense_input(const ccomm_plan_t *plan,
                                                         ccoll_span_t from, uint32_t start,
                                                         bool scales)
{
    ccoll_dense_packet_t packet = ccoll_load_dense(from.address, from.bytes, start);
    if (scales) {
        uint64_t factor = ccoll_factor(plan);
        CCOLL_EACH(CCOLL_DENSE_WORDS)
        packet.words[i] = ccoll_scale(plan->type, packet.words[i], factor);
    }
    return packet;
}

CCOMM_INLINE void ccoll_send_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                         uint32_t member, ccoll_span_t from, bool scales)
{
    char *slots = block->plan->scopes[CCOLL_NODE].peer_slots[member].out;
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t round = ccoll_dense_rounds(block)[packet] + packets.ahead;
        ccoll_dense_packet_t data = ccoll_load_dense_input(
            block->plan, from, ccoll_dense_start(packet - packets.first), scales);
        ccoll_send_dense(slots, ccoll_locate_dense(block, packet, round), &data);
    }
}

CCOMM_INLINE ccomm_status_t ccoll_unpack_dense_range(const ccoll_block_t *block,
                                                     ccoll_dense_range_t packets, uint32_t member,
                                                     ccoll_span_t to)
{
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t round = ccoll_dense_rounds(block)[packet] + packets.ahead;
        ccoll_dense_packet_t data;
        ccomm_status_t status =
            ccoll_receive_dense(block, member, ccoll_locate_dense(block, packet, round), &data);
        if (status != CCOMM_OK)
            return status;
        ccoll_store_dense(to.address, to.bytes, ccoll_dense_start(packet - packets.first), &data);
    }
    return CCOMM_OK;
}

/*
 * Copies the part that this rank sends to itself, with each thread taking the same bytes as usual.
 */
CCOMM_INLINE void ccoll_copy_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                         ccoll_span_t from, ccoll_span_t to)
{
    if (from.address == to.address)
        return;
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    {
        uint32_t start = ccoll_dense_start(packet - packets.first);
        ccoll_dense_packet_t data = ccoll_load_dense(from.address, from.bytes, start);
        ccoll_store_dense(to.address, to.bytes, start, &data);
    }
}

/* Advances the packets' counts past the round that `packets` names. */
CCOMM_INLINE void ccoll_end_dense_round(const ccoll_block_t *block, ccoll_dense_range_t packets)
{
    CCOLL_EACH_OWN_DENSE_PACKET(*block, packets)
    ccoll_dense_rounds(block)[packet] += (uint8_t)(packets.ahead + 1);
}

/* Where the result of a reduction goes. */
typedef enum ccoll_result_mode {
    /* To this rank's output alone. */
    CCOLL_RESULT_LOCAL,
    /* To this rank's output, and to every other member as the next round of packets. */
    CCOLL_RESULT_SEND,
    CCOLL_RESULT_ZERO_COPY, /* Straight into every member's output. */
    /* Unrounded, as whole words of the wide form, for another node to finish. */
    CCOLL_RESULT_PARTIAL,
} ccoll_result_mode_t;

/* A reduction of the other members' packets and this rank's `own` input into `to`. */
typedef struct ccoll_reduction {
    ccoll_span_t own;
    char *to;
    ccoll_result_mode_t result_mode;
} ccoll_reduction_t;

/*
 * Sums one word of a packet again from scaled inputs, for an average that has overflowed. The
 * packets of all members have arrived.
 */
CCOLL_OUTLINE ccoll_scaled_t ccoll_scaled_dense_word(const ccomm_plan_t *plan,
                                                     ccoll_dense_location_t location, uint64_t own,
                                                     uint32_t index)
{
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_scaled_t scaled = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        ccoll_dense_packet_t packet;
        packet.words[index] = own;
        if (member != node->self)
            ccoll_read_dense(node->peer_slots[member].in, location, &packet);
        scaled = ccoll_add_scaled(plan->type, scaled, ccoll_widen(plan->type, packet.words[index]),
                                  plan->peers.size, false);
    }
    return scaled;
}

/*
 * Reduces one packet from all members, in their order. It gives false, and has had no effect, if a
 * packet is late, or if an average overflows and `fixes_overflow` is not set. The caller handles
 * both cases, because a call in this loop would spill the sums.
 *
 * The loops over words have no pragma, so the compiler unrolls them only if the type is a constant.
 */
CCOMM_INLINE bool ccoll_reduce_dense(const ccoll_block_t *block, uint32_t packet, uint32_t start,
                                     ccoll_reduction_t work, ccomm_type_t type, ccomm_op_t op,
                                     bool fixes_overflow)
{
    const ccoll_scope_t *node = &block->plan->scopes[CCOLL_NODE];
    uint32_t round = ccoll_dense_rounds(block)[packet];
    ccoll_dense_location_t location = ccoll_locate_dense(block, packet, round);
    /* The fast path only sums floats, so it need not treat the first member apart. */
    ccoll_wide_t result[CCOLL_DENSE_WORDS];
    for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++)
        result[i] = ccoll_widen(type, ccoll_neutral_word(type));
    ccoll_dense_packet_t data;
    CCOLL_NO_UNROLL
    for (uint32_t member = 0; member < node->size; member++) {
        if (member == node->self)
            data = ccoll_load_dense_input(block->plan, work.own, start,
                                          op == CCOMM_OP_PREMULTIPLIED_SUM);
        else if (!ccoll_poll_dense(block, member, location, &data))
            return false;
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++) {
            ccoll_wide_t wide = ccoll_widen(type, data.words[i]);
            if (fixes_overflow && member == 0)
                result[i] = wide;
            else
                ccoll_apply_op(type, op, &result[i], wide);
        }
    }
    uint32_t divisor = ccoll_divisor(block->plan);
    if (!fixes_overflow && ccoll_may_overflow(type, divisor)) {
        bool has_overflowed = false;
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++)
            has_overflowed |= ccoll_has_overflowed(type, result[i], divisor);
        if (has_overflowed)
            return false;
    }
    for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++) {
        uint32_t at = ccoll_dense_word_at(start, i);
        if (fixes_overflow && ccoll_has_overflowed(type, result[i], divisor)) {
            uint64_t own = ccoll_load_unaligned(work.own.address, work.own.bytes, at);
            ccoll_scaled_t scaled = ccoll_scaled_dense_word(block->plan, location, own, i);
            if (work.result_mode == CCOLL_RESULT_PARTIAL)
                result[i] = ccoll_encode_partial(type, result[i], scaled);
            else
                data.words[i] = ccoll_finish_mean(type, result[i], scaled, divisor);
        } else if (fixes_overflow && work.result_mode != CCOLL_RESULT_PARTIAL) {
            data.words[i] = ccoll_finish(type, result[i], divisor);
        }
    }
    if (work.result_mode == CCOLL_RESULT_PARTIAL) {
        for (uint32_t i = 0; i < CCOLL_DENSE_WORDS; i++)
            if (ccoll_dense_word_at(start, i) < work.own.bytes)
                ccoll_store_wide(work.to, ccoll_dense_word_at(start, i), ccoll_widening(type),
                                 result[i]);
        return true;
    }
    for (uint32_t i = 0; !fixes_overflow && i < CCOLL_DENSE_WORDS; i++)
        data.words[i] = ccoll_finish(type, result[i], divisor);
    location = ccoll_locate_dense(block, packet, round + 1);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.result_mode == CCOLL_RESULT_SEND && turn < node->size - 1; turn++)
        ccoll_send_dense(node->peer_slots[ccoll_member_at(node, turn)].out, location, &data);
    CCOLL_NO_UNROLL
    for (uint32_t turn = 0; work.result_mode == CCOLL_RESULT_ZERO_COPY && turn < node->size - 1;
         turn++)
        ccoll_store_dense(ccoll_found_buffers(block)[ccoll_member_at(node, turn)].output +
                              (work.to - block->plan->receive),
                          work.own.bytes, start, &data);
    ccoll_store_dense(work.to, work.own.bytes, start, &data);
    return true;
}

/*
 * The fast path: sums this thread's packets from `*packet` on. It leaves `*packet` at the first one
 * that needs the slow path.
 */
CCOMM_INLINE void ccoll_sum_dense_range(const ccoll_block_t *block, ccoll_dense_range_t packets,
                                        uint32_t *packet, ccoll_reduction_t work, ccomm_type_t type)
{
    CCOLL_NO_UNROLL
    while (*packet < packets.end &&
           ccoll_reduce_dense(block, *packet, ccoll_dense_start(*packet - packets.first), work,
                              type, CCOMM_OP_SUM, false))
        *packet += block->team.size;
}

/*
 * The slow path: waits for one packet from all members, and reduces it for any type and operator.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_reduce_dense_generic(ccoll_block_t block, uint32_t packet,
                                                        uint32_t start, ccoll_reduction_t work)
{
    const ccomm_plan_t *plan = block.plan;
    const ccoll_scope_t *node = &plan->scopes[CCOLL_NODE];
    ccoll_dense_location_t location =
        ccoll_locate_dense(&block, packet, ccoll_dense_rounds(&block)[packet]);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK &&
           !ccoll_reduce_dense(&block, packet, start, work, plan->type, plan->op, true)) {
        CCOLL_NO_UNROLL
        for (uint32_t member = 0; member < node->size && status == CCOMM_OK; member++)
            if (member != node->self)
                status = ccoll_await_dense(plan, block.index, member, location);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_reduce_dense_range(const ccoll_block_t *block,
                                                     ccoll_dense_range_t packets,
                                                     ccoll_reduction_t work)
{
    ccomm_type_t type = block->plan->type;
    bool is_fast = ccoll_is_common_sum(block->plan);
    uint32_t packet = ccoll_first_own_dense(block->team, packets);
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (; packet < packets.end && status == CCOMM_OK; packet += block->team.size) {
        if (is_fast && type == CCOMM_FLOAT32)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_FLOAT32);
        else if (is_fast && type == CCOMM_BFLOAT16)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_BFLOAT16);
        else if (is_fast)
            ccoll_sum_dense_range(block, packets, &packet, work, CCOMM_FLOAT16);
        if (packet < packets.end)
            status = ccoll_reduce_dense_generic(*block, packet,
                                                ccoll_dense_start(packet - packets.first), work);
    }
    return status;
}

#endif
