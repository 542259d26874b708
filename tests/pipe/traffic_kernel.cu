#include <string.h>

#include "pipe/traffic.h"

enum {
    GUARD_BYTES = 32,
    GUARD = 0xa5,
    DEPTH = 2,
};

/* One team's view of one round. */
typedef struct turn {
    kernel_self_t self;
    const traffic_t *traffic;
    ccomm_team_t team;
    ccomm_pipe_t to;
    ccomm_pipe_t from;
    unsigned char *source;
    unsigned char *target;
    uint64_t key; /* The same at both ends. */
    ccomm_pipe_cursor_t cursor;
} turn_t;

CCOMM_INLINE uint64_t mix(uint64_t key, uint64_t index)
{
    uint64_t value = (key + index + 1) * 0x9e3779b97f4a7c15u;
    value = (value ^ value >> 31) * 0xbf58476d1ce4e5b9u;
    return value ^ value >> 29;
}

CCOMM_INLINE unsigned char byte_at(const turn_t *turn, uint64_t offset)
{
    uint64_t word = mix(turn->key, offset / 8);
    payload_t payload = turn->traffic->payload;
    if (payload != PAYLOAD_RANDOM)
        word = payload == PAYLOAD_TOP_BITS || payload == PAYLOAD_NANS ? 0x8000000080000000u : 0;
    if (payload == PAYLOAD_ONES || payload == PAYLOAD_NANS)
        word = ~word;
    return (unsigned char)(word >> (offset % 8 * 8));
}

/* Of every magnitude, and often at the edge of a vector or a tile. */
CCOMM_INLINE uint64_t choose_size(const turn_t *turn, uint64_t most)
{
    if (!turn->traffic->random_sizes)
        return most;
    uint32_t dice = (uint32_t)mix(turn->key, most);
    uint32_t bytes = (dice >> 8) % (uint32_t)(most + 1) >> (dice & 4 ? 0 : dice / 8 % 12);
    const uint32_t unit = dice & 1 ? 16 : CCOMM_PIPE_TILE_BYTES;
    return dice & 2 ? bytes - bytes % unit : bytes;
}

CCOMM_INLINE void prepare(const turn_t *turn, uint64_t sent, uint64_t received)
{
    ccomm_team_t team = turn->team;
    ccomm_range_t range = ccomm_slice_range(team, sent);
    for (uint64_t i = range.offset + team.rank; i < range.offset + range.bytes; i += team.size)
        turn->source[i] = byte_at(turn, i);
    range = ccomm_slice_range(team, received);
    for (uint64_t i = team.rank; i < range.bytes + GUARD_BYTES + GUARD_BYTES; i += team.size)
        (turn->target - GUARD_BYTES)[range.offset + i] = GUARD;
    ccomm_team_sync(team);
}

CCOMM_INLINE void verify(const turn_t *turn, uint64_t bytes, uint32_t flips)
{
    ccomm_team_t team = turn->team;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    for (uint64_t i = team.rank; i < range.bytes + GUARD_BYTES + GUARD_BYTES; i += team.size) {
        int64_t at = (int64_t)(range.offset + i) - GUARD_BYTES;
        unsigned char wanted = GUARD;
        if (i - GUARD_BYTES < range.bytes)
            wanted = byte_at(turn, (uint64_t)at) ^ (flips % 2 ? 0xff : 0);
        KERNEL_CHECK(turn->self, turn->target[at], wanted, (uint64_t)at);
    }
    ccomm_team_sync(team);
}

/* Makes a vector from where the step says that it lies. */
CCOMM_INLINE ccomm_vector_t make_vector(const turn_t *turn, ccomm_range_t range)
{
    ccomm_vector_t vector = {{0, 0, 0, 0}};
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = 0; i < range.bytes; i++)
        vector.words[i / 4] |= (uint32_t)byte_at(turn, range.offset + i) << (i % 4 * 8);
    return vector;
}

CCOMM_INLINE bool uses_cursor(const turn_t *turn, call_t call)
{
    return turn->traffic->by_cursor && !call.bypasses_cursor;
}

/* A cursor's send gives no status, so one that must fail is followed by a close. */
CCOMM_INLINE ccomm_status_t finish_cursor_send(turn_t *turn, call_t call)
{
    ccomm_team_sync(turn->team);
    return call.expect != CCOMM_OK ? ccomm_pipe_cursor_close(&turn->cursor) : CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t use_memory(turn_t *turn, call_t call, unsigned char *data,
                                       uint64_t bytes)
{
    bool by_cursor = uses_cursor(turn, call);
    bool sends = call.kind == CALL_SEND;
    ccomm_status_t status = CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        uint64_t piece = call.piece_bytes && call.piece_bytes < bytes ? call.piece_bytes : bytes;
        if (by_cursor && sends)
            ccomm_pipe_cursor_send(&turn->cursor, data, piece);
        else if (by_cursor)
            status = ccomm_pipe_cursor_receive(&turn->cursor, data, piece);
        else if (sends)
            status = ccomm_pipe_send(turn->team, turn->to, data, piece);
        else
            status = ccomm_pipe_receive(turn->team, turn->from, data, piece);
        if (status != CCOMM_OK || piece == bytes)
            return by_cursor && sends ? finish_cursor_send(turn, call) : status;
        data += piece;
        bytes -= piece;
    }
}

CCOMM_INLINE ccomm_status_t end_messages(turn_t *turn, call_t call, ccomm_pipe_message_t *messages)
{
    bool by_cursor = uses_cursor(turn, call);
    ccomm_status_t received = CCOMM_OK;
    ccomm_status_t sent = CCOMM_OK;
    if (call.kind != CALL_WRITE)
        received = by_cursor ? ccomm_pipe_cursor_end_receive(&turn->cursor, &messages[0])
                             : ccomm_pipe_end_receive(turn->team, &messages[0]);
    if (call.kind != CALL_READ && by_cursor) {
        ccomm_pipe_cursor_end_send(&turn->cursor, &messages[1]);
        sent = finish_cursor_send(turn, call);
    } else if (call.kind != CALL_READ) {
        sent = ccomm_pipe_end_send(turn->team, &messages[1]);
    }
    return received != CCOMM_OK ? received : sent;
}

CCOMM_INLINE ccomm_status_t use_registers(turn_t *turn, call_t call, uint64_t bytes)
{
    ccomm_team_t team = turn->team;
    bool by_cursor = uses_cursor(turn, call);
    bool reads = call.kind != CALL_WRITE;
    bool writes = call.kind != CALL_READ;
    ccomm_pipe_message_t messages[2];
    memset(messages, 0, sizeof messages);
    if (reads)
        messages[0] = by_cursor ? ccomm_pipe_cursor_begin_receive(&turn->cursor, bytes)
                                : ccomm_pipe_begin_receive(team, turn->from, bytes);
    if (writes)
        messages[1] = by_cursor ? ccomm_pipe_cursor_begin_send(&turn->cursor, bytes)
                                : ccomm_pipe_begin_send(team, turn->to, bytes);

    ccomm_pipe_step_t step = ccomm_pipe_first_step(team, bytes, DEPTH);
    if (call.bad_depth)
        step.vectors = ccomm_pipe_first_step(team, bytes, 3).vectors;
    if (call.skips_a_step)
        step = ccomm_pipe_next_step(step);
    for (; ccomm_pipe_more(step); step = ccomm_pipe_next_step(step)) {
        ccomm_vector_t vectors[DEPTH];
        if (reads) {
            if (!ccomm_pipe_read(&messages[0], step, vectors))
                break;
            ccomm_pipe_store(step, turn->target, vectors);
            for (uint32_t i = 0; i < DEPTH * 4; i++)
                vectors[i / 4].words[i % 4] ^= ~0u;
        } else {
            ccomm_pipe_load(step, turn->source, vectors);
            vectors[DEPTH - 1] = make_vector(turn, ccomm_pipe_step_range(step, DEPTH - 1));
        }
        if (writes)
            ccomm_pipe_write(&messages[1], step, vectors);
    }
    return end_messages(turn, call, messages);
}

CCOMM_INLINE ccomm_status_t make_call(turn_t *turn, call_t call)
{
    ccomm_team_t team = turn->team;
    uint64_t bytes = choose_size(turn, call.bytes);
    uint64_t received = call.kind == CALL_SENDRECV ? choose_size(turn, call.receive_bytes) : bytes;
    unsigned char *source = call.null_data ? NULL : turn->source;
    unsigned char *target = call.null_data ? NULL : turn->target;
    prepare(turn, bytes, received);

    ccomm_status_t status;
    if (call.kind == CALL_FLUSH)
        status = ccomm_pipe_flush(team, turn->to);
    else if (call.kind == CALL_CLOSE_CURSOR)
        status = ccomm_pipe_cursor_close(&turn->cursor);
    else if (call.kind == CALL_SEND || call.kind == CALL_RECEIVE)
        status = use_memory(turn, call, call.kind == CALL_SEND ? source : target, bytes);
    else if (call.kind == CALL_SENDRECV)
        status =
            ccomm_pipe_send_receive(team, turn->to, source, bytes, turn->from, target, received);
    else
        status = use_registers(turn, call, bytes);
    if (status == CCOMM_OK && call.kind != CALL_SEND && call.kind != CALL_WRITE)
        verify(turn, received, call.flips);
    return status;
}

/* Gives false to threads that are in no team. */
CCOMM_INLINE bool join_team(kernel_self_t self, team_kind_t kind, ccomm_team_t *team)
{
    uint32_t warp = CCOMM_IMPL_WARP_SIZE;
    *team = self.block;
    if (kind == TEAM_LATE_WARPS && !CCOMM_IMPL_ON_CPU) {
        *team = ccomm_team_warps(1, self.block.size / warp - 1, 1);
        return self.block.rank >= warp;
    }
    if (kind == TEAM_WARP || kind == TEAM_THREAD)
        *team = kind == TEAM_WARP ? ccomm_team_warp() : ccomm_team_thread();
    return self.block.rank < team->size;
}

/* Returns false once the traffic has ended. */
CCOMM_INLINE bool run_round(turn_t *turn, uint64_t round)
{
    const traffic_t *traffic = turn->traffic;
    uint32_t block = turn->self.block_index;
    bool shared = traffic->sliced || traffic->block_per_call;
    turn->key = mix(mix(traffic->seed, shared ? 0 : block), round);
    /* Each end has its own misalignments, and half of them are none. */
    uint64_t dice = traffic->misaligned ? mix(turn->key, (uintptr_t)traffic->buffers) : 0;
    unsigned char *buffers = traffic->buffers + (uint64_t)block * 2 * BUFFER_BYTES + GUARD_BYTES;
    turn->source = buffers + (dice & 16 ? dice % 16 : 0);
    turn->target = buffers + BUFFER_BYTES + (dice & 32 ? dice / 64 % 16 : 0);

    CCOMM_IMPL_NO_UNROLL
    for (uint32_t i = 0; i < MAX_CALLS && traffic->calls[i].kind != CALL_NOTHING; i++) {
        if (traffic->block_per_call && i != block)
            continue;
        ccomm_status_t status = make_call(turn, traffic->calls[i]);
        if ((status != CCOMM_OK && status == traffic->ends_with) ||
            !KERNEL_CHECK(turn->self, status, traffic->calls[i].expect, round * 10 + i))
            return false;
    }
    return true;
}

CCOMM_INLINE void run_traffic(kernel_self_t self, const traffic_t *traffic)
{
    turn_t turn;
    memset(&turn, 0, sizeof turn);
    turn.self = self;
    turn.traffic = traffic;
    if (!join_team(self, traffic->team, &turn.team))
        return;
    uint32_t stream = traffic->first_stream;
    if (traffic->sliced)
        turn.team = ccomm_team_slice(turn.team, self.block_index, self.block_count);
    else if (!traffic->block_per_call)
        stream += self.block_index;
    turn.to = ccomm_pipe_at(traffic->to, stream);
    turn.from = ccomm_pipe_at(traffic->from, stream);
    if (traffic->by_cursor)
        turn.cursor = ccomm_pipe_cursor_open(turn.team, turn.to);

    uint64_t first = traffic->next_round[self.block_index];
    uint64_t done = 0;
    while (done < traffic->rounds && run_round(&turn, first + done))
        done++;
    ccomm_team_sync(turn.team);
    if (turn.team.rank == 0)
        traffic->next_round[self.block_index] = first + done;
}

DEFINE_KERNEL(traffic_kernel, run_traffic, traffic_t);
