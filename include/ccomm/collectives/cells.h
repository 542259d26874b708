/*
 * Cells: 64 bytes that prove their own arrival, and pass between the ranks of a node with no fence
 * and no barrier. The top bit of each word is a flag, and a tail of two bytes, with a flag of its
 * own, carries the displaced bits.
 *
 * Each cell of a lane counts its own rounds, in each of which every member sends it to every other.
 * Whoever sends round n + 1 has read round n, so two buffers in turn are enough. Every use of a
 * buffer writes the whole cell and flips its flags, so nothing is ever cleared.
 */
#ifndef CCOMM_COLLECTIVES_CELLS_H
#define CCOMM_COLLECTIVES_CELLS_H

#include <ccomm/collectives/combine.h>

typedef struct ccoll_dense_packet {
    uint64_t words[CCOLL_DENSE_WORDS];
} ccoll_dense_packet_t;

/* Whole tiles of a lane's cells, in the round that is `ahead` of their counts by so many. */
typedef struct ccoll_dense_range {
    uint32_t first;
    uint32_t end;
    uint32_t ahead;
} ccoll_dense_range_t;

/* Where one cell's round lies in the slots of any link. */
typedef struct ccoll_dense_location {
    uint32_t data;
    uint32_t trailer;
    uint64_t flag;
} ccoll_dense_location_t;

CCOMM_INLINE uint32_t ccoll_dense_packets_for(uint64_t bytes)
{
    return ((uint32_t)bytes + CCOLL_TILE_BYTES - 1) / CCOLL_TILE_BYTES * CCOLL_TILE_PACKETS;
}

CCOMM_INLINE uint32_t ccoll_dense_start(uint32_t packet)
{
    return packet / CCOLL_TILE_PACKETS * CCOLL_TILE_BYTES + packet % CCOLL_TILE_PACKETS * 16;
}

CCOMM_INLINE uint32_t ccoll_dense_word_at(uint32_t start, uint32_t word)
{
    return start + word / 2 * CCOLL_TILE_ROW_BYTES + word % 2 * CCOLL_WORD_BYTES;
}

/* A cell always falls to the same member, whose program order is the flow control. */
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

/* The counts lie in the slots that this rank would have had for itself. */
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

/* Waits for a cell with checks, once polling alone has gone on for too long. */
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

/* Gives false if the cell is late. */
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

/* Polls for a while, and then lets a bounded wait take over. */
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

/* The cell that begins at `start` in a buffer of `bytes`, with zeros for what lies beyond. */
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

#endif
