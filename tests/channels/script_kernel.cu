/* Runs a script. A failed check's detail is the round times 10000, plus the step. */
#include <string.h>

#include "channels/script.h"

#define DETAIL_PER_ROUND 10000u
#define WORD_BYTES 8u

/* One step as one team sees it in one round. */
typedef struct call {
    const step_t *step;
    ccomm_team_t team;
    ccomm_channel_t channel;
    ccomm_ref_t remote;
    ccomm_ref_t local;
    uint64_t bytes;
    uint64_t value;
    bool by_cursor;
} call_t;

CCOMM_INLINE ccomm_team_t join_team(kernel_self_t self, team_kind_t kind)
{
    uint32_t thread = self.block.rank;
    uint32_t index = 0;
    ccomm_team_t team = self.block;
    if (kind == TEAM_THREAD) {
        index = thread;
        team = ccomm_team_thread();
    } else if (kind == TEAM_WARP) {
        index = thread / 32;
        team = ccomm_team_warp();
    } else if (kind == TEAM_WARP_PAIR) {
        index = thread / 64;
        team = ccomm_team_warps(index * 2, 2, index + 1);
    }
    uint32_t count = teams_per_block(kind, self.block.size);
    return ccomm_team_slice(team, self.block_index * count + index, self.block_count * count);
}

CCOMM_INLINE call_t prepare(const script_t *script, const step_t *step, ccomm_team_t team,
                            uint64_t round)
{
    uint32_t index = step->channel + (script->shares_channel ? 0 : team.slice);
    uint64_t shift = (uint64_t)team.slice * step->team_stride + round * step->round_stride;
    call_t call = {
        step,
        step->whole ? ccomm_team_slice(team, 0, 1)
                    : ccomm_team_slice(team, team.slice + script->slice_shift, team.slices),
        index ? ccomm_channel_at(script->channel, index) : script->channel,
        ccomm_ref_at(step->remote, shift),
        ccomm_ref_at(step->local, shift),
        script->size_seed ? scramble(script->size_seed + round) % (step->bytes + 1) : step->bytes,
        step->value + round,
        script->by_cursor && !step->bypasses_cursor,
    };
    return call;
}

#define DEFINE_FORM(name, prefix)                                                               \
    CCOMM_INLINE ccomm_status_t name(call_t call)                                               \
    {                                                                                           \
        switch (call.step->op) {                                                                \
        case OP_PUT:                                                                            \
            return prefix##put(call.team, call.channel, call.remote, call.local, call.bytes);   \
        case OP_GET:                                                                            \
            return prefix##get(call.team, call.channel, call.local, call.remote, call.bytes);   \
        case OP_PUT_SIGNAL:                                                                     \
            return prefix##put_signal(call.team, call.channel, call.remote, call.local,         \
                                      call.bytes);                                              \
        case OP_PUT_VALUE:                                                                      \
            return prefix##put_value(call.team, call.channel, call.remote, call.value);         \
        case OP_PUT_VALUE_RELAXED:                                                              \
            return prefix##put_value_relaxed(call.team, call.channel, call.remote, call.value); \
        case OP_SIGNAL:                                                                         \
            return prefix##signal(call.team, call.channel);                                     \
        case OP_SIGNAL_RELAXED:                                                                 \
            return prefix##signal_relaxed(call.team, call.channel);                             \
        default:                                                                                \
            return prefix##flush(call.team, call.channel);                                      \
        }                                                                                       \
    }

DEFINE_FORM(call_any_kind, ccomm_)
DEFINE_FORM(call_memory, ccomm_mem_)
DEFINE_FORM(call_port, ccomm_port_)

CCOMM_INLINE void add_to_batch(call_t call, ccomm_port_batch_t *batch)
{
    if (call.step->pieces != 0)
        ccomm_port_batch_put_strided(batch, call.remote, call.step->value, call.local, call.bytes,
                                     call.bytes, call.step->pieces);
    else if (call.step->op == OP_PUT)
        ccomm_port_batch_put(batch, call.remote, call.local, call.bytes);
    else if (call.step->op == OP_GET)
        ccomm_port_batch_get(batch, call.local, call.remote, call.bytes);
    else if (call.step->op == OP_PUT_VALUE)
        ccomm_port_batch_put_value(batch, call.remote, call.value);
    else
        ccomm_port_batch_signal(batch);
}

CCOMM_INLINE ccomm_status_t call_form(call_t call, ccomm_port_batch_t *batch)
{
    if (call.step->form == FORM_ANY_KIND)
        return call_any_kind(call);
    if (call.step->form == FORM_MEMORY)
        return call_memory(call);
    if (call.step->form == FORM_PORT)
        return call_port(call);
    if (call.team.rank == 0)
        add_to_batch(call, batch);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t call_poll(call_t call)
{
    ccomm_status_t status;
    do
        status = ccomm_poll(call.team, call.channel);
    while (status == CCOMM_PENDING && call.step->op == OP_POLL_LOOP);
    return status;
}

CCOMM_INLINE uint32_t word_count(call_t call, ccomm_range_t range)
{
    return (uint32_t)((range.bytes + WORD_BYTES - 1) / WORD_BYTES + call.step->value);
}

/* A cursor's send gives no status, so one that must fail is followed by a close. */
CCOMM_INLINE ccomm_status_t status_of_send(call_t call, ccomm_packet_cursor_t *cursor)
{
    return call.step->expect != CCOMM_OK ? ccomm_packet_cursor_close(cursor) : CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t send_words(call_t call, ccomm_packets_t packets,
                                       ccomm_packet_cursor_t *cursor)
{
    ccomm_range_t range = ccomm_slice_range(call.team, call.bytes);
    const unsigned char *data = (const unsigned char *)call.local.address + range.offset;
    ccomm_packet_round_t round = call.by_cursor
                                     ? ccomm_packet_cursor_begin_send(cursor, call.bytes)
                                     : ccomm_packets_begin_send(call.team, packets, call.bytes);
    for (uint32_t i = call.team.rank; i < word_count(call, range); i += call.team.size) {
        uint64_t word = 0;
        for (uint32_t at = i * WORD_BYTES; at < (i + 1) * WORD_BYTES && at < range.bytes; at++)
            word |= (uint64_t)data[at] << at % WORD_BYTES * 8;
        ccomm_packets_write(&round, i, word);
    }
    if (!call.by_cursor)
        return ccomm_packets_end_send(call.team, &round);
    ccomm_packet_cursor_end_send(cursor, &round);
    return status_of_send(call, cursor);
}

/* Backwards, and each word once for each of its bytes, since any order and count are allowed. */
CCOMM_INLINE ccomm_status_t receive_words(call_t call, ccomm_packets_t packets,
                                          ccomm_packet_cursor_t *cursor)
{
    ccomm_range_t range = ccomm_slice_range(call.team, call.bytes);
    unsigned char *data = (unsigned char *)call.local.address + range.offset;
    ccomm_packet_round_t round = call.by_cursor
                                     ? ccomm_packet_cursor_begin_receive(cursor, call.bytes)
                                     : ccomm_packets_begin_receive(call.team, packets, call.bytes);
    uint32_t bytes = word_count(call, range) * WORD_BYTES;
    for (uint32_t i = call.team.rank; i < bytes; i += call.team.size) {
        uint32_t at = bytes - 1 - i;
        uint64_t word = ccomm_packets_read(&round, at / WORD_BYTES);
        if (at < range.bytes)
            data[at] = (unsigned char)(word >> at % WORD_BYTES * 8);
    }
    return call.by_cursor ? ccomm_packet_cursor_end_receive(cursor, &round)
                          : ccomm_packets_end_receive(call.team, &round);
}

CCOMM_INLINE unsigned char wanted_byte(call_t call, uint64_t at)
{
    if (call.step->repeats_value)
        return (unsigned char)(call.step->value >> at % WORD_BYTES * 8);
    return pattern_byte(call.value, at);
}

CCOMM_INLINE ccomm_status_t fill(call_t call)
{
    ccomm_range_t range = ccomm_slice_range(call.team, call.bytes);
    unsigned char *data = (unsigned char *)call.local.address;
    for (uint64_t i = call.team.rank; i < range.bytes; i += call.team.size)
        data[range.offset + i] = wanted_byte(call, range.offset + i);
    return CCOMM_OK;
}

/* Backwards, so that members read what others wrote, and the last bytes to arrive come first. */
CCOMM_INLINE ccomm_status_t verify(kernel_self_t self, call_t call)
{
    ccomm_range_t range = ccomm_slice_range(call.team, call.bytes);
    const unsigned char *data = (const unsigned char *)call.local.address;
    for (uint64_t i = call.team.rank; i < range.bytes; i += call.team.size) {
        uint64_t at = range.offset + range.bytes - 1 - i;
        if (!KERNEL_CHECK(self, data[at], wanted_byte(call, at), at))
            break;
    }
    ccomm_team_sync(call.team);
    return CCOMM_OK;
}

CCOMM_INLINE ccomm_status_t run_call(kernel_self_t self, const script_t *script, call_t call,
                                     ccomm_port_batch_t *batch, ccomm_packet_cursor_t *cursor)
{
    const step_t *step = call.step;
    ccomm_team_t team = call.team;
    switch (step->op) {
    case OP_PUT_MAILBOX:
        return ccomm_team_agree(
            team, team.rank == 0 ? ccomm_put_mailbox(call.channel, (uint32_t)call.bytes, call.value)
                                 : CCOMM_OK);
    case OP_WAIT:
        return ccomm_wait(team, call.channel);
    case OP_WAIT_RELAXED:
        return ccomm_wait_relaxed(team, call.channel);
    case OP_WAIT_UNTIL:
        return ccomm_wait_until(team, call.channel, (const uint64_t *)call.local.address,
                                step->compare, call.value);
    case OP_TRY_WAIT:
        return ccomm_try_wait(team, call.channel, step->value);
    case OP_POLL:
    case OP_POLL_LOOP:
        return call_poll(call);
    case OP_BATCH_BEGIN:
        if (team.rank == 0)
            *batch = ccomm_port_batch_begin(call.channel, (uint32_t)step->value);
        return CCOMM_OK;
    case OP_BATCH_END:
        return ccomm_team_agree(team, team.rank == 0 ? ccomm_port_batch_end(batch) : CCOMM_OK);
    case OP_SEND:
        if (!call.by_cursor)
            return ccomm_packets_send(team, script->packets, call.local.address, call.bytes);
        ccomm_packet_cursor_send(cursor, call.local.address, call.bytes);
        return status_of_send(call, cursor);
    case OP_RECEIVE:
        if (call.by_cursor)
            return ccomm_packet_cursor_receive(cursor, call.local.address, call.bytes);
        return ccomm_packets_receive(team, script->packets, call.local.address, call.bytes);
    case OP_SEND_WORDS:
        return send_words(call, script->packets, cursor);
    case OP_RECEIVE_WORDS:
        return receive_words(call, script->packets, cursor);
    case OP_FLUSH_PACKETS:
        return ccomm_packets_flush(team, script->packets);
    case OP_CLOSE_CURSOR:
        return ccomm_packet_cursor_close(cursor);
    case OP_BLOCKS_SYNC:
        return ccomm_blocks_sync(team, script->blocks);
    case OP_TEAM_SYNC:
        ccomm_team_sync(team);
        return CCOMM_OK;
    case OP_AGREE:
        return ccomm_team_agree(
            team,
            (ccomm_status_t)(team.rank + 1 == team.size ? step->value : team.rank % step->value));
    case OP_FILL:
        return fill(call);
    case OP_VERIFY:
        return verify(self, call);
    case OP_DELAY:
        if (team.rank + CCOMM_IMPL_WARP_SIZE >= team.size)
            kernel_delay(step->value);
        return CCOMM_OK;
    default:
        return call_form(call, batch);
    }
}

/* Says whether the script goes on. */
CCOMM_INLINE bool run_round(kernel_self_t self, const script_t *script, ccomm_team_t team,
                            uint64_t round, ccomm_packet_cursor_t *cursor)
{
    ccomm_port_batch_t batch = {script->channel, 0, 0, 0, 0, 0, 0, CCOMM_ERR_INVALID};
    for (uint32_t i = 0; i < script->count; i++) {
        const step_t *step = &script->steps[i];
        if (step->first_team_only && team.slice != 0)
            continue;
        ccomm_status_t status =
            run_call(self, script, prepare(script, step, team, round), &batch, cursor);
        if (status != step->expect && status != CCOMM_OK && status == script->ends_with)
            return false;
        if (!KERNEL_CHECK(self, status, step->expect, round * DETAIL_PER_ROUND + i))
            return false;
    }
    return true;
}

CCOMM_INLINE void run_script(kernel_self_t self, const script_t *script)
{
    ccomm_team_t team = join_team(self, script->team);
    uint64_t first = script->next_round ? script->next_round[team.slice] : 0;
    /* A cursor on a handle of zeros fails, and touches nothing. */
    ccomm_packets_t packets = script->packets;
    if (!script->by_cursor)
        memset(&packets, 0, sizeof packets);
    ccomm_packet_cursor_t cursor = ccomm_packet_cursor_open(
        ccomm_team_slice(team, team.slice + script->slice_shift, team.slices), packets);
    for (uint64_t round = first; round - first < script->rounds; round++)
        if (!run_round(self, script, team, round, &cursor))
            return;
    KERNEL_CHECK(self, CCOMM_OK, script->ends_with, script->rounds * DETAIL_PER_ROUND);

    ccomm_team_sync(team);
    if (script->next_round && team.rank == 0)
        script->next_round[team.slice] = first + script->rounds;
}

DEFINE_KERNEL(script_kernel, run_script, script_t);
