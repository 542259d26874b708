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

typedef struct ccoll_cell {
    uint64_t words[CCOLL_CELL_WORDS];
} ccoll_cell_t;

/* Whole tiles of a lane's cells, in the round that is `ahead` of their counts by so many. */
typedef struct ccoll_cells {
    uint32_t first;
    uint32_t end;
    uint32_t ahead;
} ccoll_cells_t;

/* Where one cell's round lies in the slots of any link. */
typedef struct ccoll_place_s {
    uint32_t data;
    uint32_t tail;
    uint64_t flag;
} ccoll_place_t;

CCOMM_INLINE uint32_t ccoll_cells_for(uint64_t bytes)
{
    return ((uint32_t)bytes + CCOLL_TILE_BYTES - 1) / CCOLL_TILE_BYTES * CCOLL_TILE_CELLS;
}

CCOMM_INLINE uint32_t ccoll_cell_start(uint32_t cell)
{
    return cell / CCOLL_TILE_CELLS * CCOLL_TILE_BYTES + cell % CCOLL_TILE_CELLS * 16;
}

CCOMM_INLINE uint32_t ccoll_cell_word_at(uint32_t start, uint32_t word)
{
    return start + word / 2 * CCOLL_TILE_ROW_BYTES + word % 2 * CCOLL_WORD_BYTES;
}

/* A cell always falls to the same member, whose program order is the flow control. */
CCOMM_INLINE uint32_t ccoll_first_own_cell(ccomm_team_t team, ccoll_cells_t cells)
{
    if (cells.first == 0)
        return team.rank;
    return cells.first + (team.rank + team.size - cells.first % team.size) % team.size;
}

#define CCOLL_EACH_OWN_CELL(lane, cells)                                               \
    CCOLL_NO_UNROLL                                                                    \
    for (uint32_t cell = ccoll_first_own_cell((lane).team, cells); cell < (cells).end; \
         cell += (lane).team.size)

/* The counts lie in the slots that this rank would have had for itself. */
CCOMM_INLINE uint8_t *ccoll_cell_counts(const ccoll_lane_t *lane)
{
    return lane->plan->cell_counts + 2 * lane->index * lane->plan->groups[CCOLL_NODE].slot_bytes;
}

CCOMM_INLINE ccoll_place_t ccoll_place(const ccoll_lane_t *lane, uint32_t cell, uint32_t round)
{
    uint32_t slot = (2 * lane->index + (round & 1)) * lane->plan->groups[CCOLL_NODE].slot_bytes;
    ccoll_place_t place = {slot + ccoll_cell_start(cell),
                           slot + lane->plan->cells * CCOLL_CELL_BYTES + cell * CCOLL_TAIL_BYTES,
                           round & 2 ? 0 : CCOLL_CELL_FLAG};
    return place;
}

CCOMM_INLINE uint64_t *ccoll_word_in(char *slots, uint32_t at)
{
    return (uint64_t *)(void *)(slots + at);
}

CCOMM_INLINE void ccoll_send_cell(char *slots, ccoll_place_t place, const ccoll_cell_t *cell)
{
    uint64_t *data = ccoll_word_in(slots, place.data);
    uint32_t bits = 0;
    CCOLL_EACH(CCOLL_CELL_WORDS) bits = bits << 1 | (uint32_t)(cell->words[i] >> 63);
    CCOLL_EACH(CCOLL_CELL_WORDS / 2)
    ccomm_store_words(data + i * (CCOLL_TILE_ROW_BYTES / CCOLL_WORD_BYTES),
                      (cell->words[2 * i] & ~CCOLL_CELL_FLAG) | place.flag,
                      (cell->words[2 * i + 1] & ~CCOLL_CELL_FLAG) | place.flag);
    ccoll_store_tail(slots + place.tail, (uint16_t)(place.flag >> CCOLL_TAIL_SHIFT | bits));
}

CCOMM_INLINE bool ccoll_read_cell(char *slots, ccoll_place_t place, ccoll_cell_t *cell)
{
    const uint64_t *data = ccoll_word_in(slots, place.data);
    CCOLL_EACH(CCOLL_CELL_WORDS / 2)
    {
        ccomm_words_t pair = ccomm_load_words(data + i * (CCOLL_TILE_ROW_BYTES / CCOLL_WORD_BYTES));
        cell->words[2 * i] = pair.first;
        cell->words[2 * i + 1] = pair.second;
    }
    uint64_t bits = ccoll_load_tail(slots + place.tail);
    uint64_t late = bits << CCOLL_TAIL_SHIFT ^ place.flag;
    CCOLL_EACH(CCOLL_CELL_WORDS)
    {
        late |= cell->words[i] ^ place.flag;
        cell->words[i] = (cell->words[i] & ~CCOLL_CELL_FLAG) | (bits << (56 + i) & CCOLL_CELL_FLAG);
    }
    return (late & CCOLL_CELL_FLAG) == 0;
}

/* Waits for a cell with checks, once polling alone has gone on for too long. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_cell(const ccomm_plan_t *plan, uint32_t index,
                                              uint32_t member, ccoll_place_t place)
{
    const ccoll_link_t *link = &plan->groups[CCOLL_NODE].links[member];
    uint32_t flags = (uint32_t)ccomm_load_words(ccoll_lane_state(plan, index)).first;
    ccoll_call_t call = ccoll_current_call(plan, index, flags);
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccoll_cell_t cell;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 1; status == CCOMM_OK && !ccoll_read_cell(link->in, place, &cell);
         polls++)
        if (polls % CCOLL_POLLS_PER_CHECK == 0)
            status = ccoll_check_stall(plan, &call, link->rank, &stall);
    return status;
}

/* Gives false if the cell is late. */
CCOMM_INLINE bool ccoll_poll_cell(const ccoll_lane_t *lane, uint32_t member, ccoll_place_t place,
                                  ccoll_cell_t *cell)
{
    char *slots = lane->plan->groups[CCOLL_NODE].links[member].in;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; !ccoll_read_cell(slots, place, cell); polls++)
        if (polls == CCOLL_POLLS)
            return false;
    return true;
}

/* Polls for a while, and then lets a bounded wait take over. */
CCOMM_INLINE ccomm_status_t ccoll_receive_cell(const ccoll_lane_t *lane, uint32_t member,
                                               ccoll_place_t place, ccoll_cell_t *cell)
{
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    while (status == CCOMM_OK && !ccoll_poll_cell(lane, member, place, cell))
        status = ccoll_await_cell(lane->plan, lane->index, member, place);
    return status;
}

CCOMM_INLINE bool ccoll_is_whole_cell(const char *buffer, uint32_t bytes, uint32_t start)
{
    return (uintptr_t)buffer % sizeof(ccoll_vector_t) == 0 &&
           ccoll_cell_word_at(start, CCOLL_CELL_WORDS - 1) + CCOLL_WORD_BYTES <= bytes;
}

CCOLL_OUTLINE uint64_t ccoll_load_ragged(const char *from, uint32_t bytes, uint32_t at)
{
    return at < bytes ? ccoll_load(from + at, bytes - at) : 0;
}

CCOLL_OUTLINE void ccoll_store_ragged(char *to, uint32_t bytes, uint32_t at, uint64_t word)
{
    if (at < bytes)
        ccoll_store(to + at, bytes - at, word);
}

/* The cell that begins at `start` in a buffer of `bytes`, with zeros for what lies beyond. */
CCOMM_INLINE ccoll_cell_t ccoll_load_cell(const char *from, uint32_t bytes, uint32_t start)
{
    ccoll_cell_t cell;
    if (!ccoll_is_whole_cell(from, bytes, start)) {
        CCOLL_EACH(CCOLL_CELL_WORDS)
        cell.words[i] = ccoll_load_ragged(from, bytes, ccoll_cell_word_at(start, i));
        return cell;
    }
    CCOLL_EACH(CCOLL_CELL_WORDS / 2)
    {
        ccoll_vector_t vector = ccoll_load_once(from + start + i * CCOLL_TILE_ROW_BYTES);
        cell.words[2 * i] = vector.words[0];
        cell.words[2 * i + 1] = vector.words[1];
    }
    return cell;
}

CCOMM_INLINE void ccoll_store_cell(char *to, uint32_t bytes, uint32_t start,
                                   const ccoll_cell_t *cell)
{
    if (!ccoll_is_whole_cell(to, bytes, start)) {
        CCOLL_EACH(CCOLL_CELL_WORDS)
        ccoll_store_ragged(to, bytes, ccoll_cell_word_at(start, i), cell->words[i]);
        return;
    }
    CCOLL_EACH(CCOLL_CELL_WORDS / 2)
    {
        ccoll_vector_t vector = {{cell->words[2 * i], cell->words[2 * i + 1]}};
        ccoll_store_once(to + start + i * CCOLL_TILE_ROW_BYTES, vector);
    }
}

#endif
