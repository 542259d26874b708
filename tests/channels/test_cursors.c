/* Packets through cursors, at one end or at both. */
#include "channels/model.h"
#include "channels/suites.h"

enum {
    SLICE_BYTES = 16 << 10,
    SHORT_BYTES = 1024,
    /* More calls than a cursor makes between two looks at the channel's state. */
    MANY_CALLS = 1100,
};

static script_t *cursor_script(const pair_t *pair, bool by_cursor)
{
    script_t *script = script_new(pair);
    script->by_cursor = by_cursor;
    return script;
}

static pair_t open_short(rank_t *rank, bool with_self)
{
    return pair_open(rank, (pair_options_t){.packet_bytes = SHORT_BYTES, .with_self = with_self});
}

/* The ends take turns at using a cursor, and leave every other one open when the kernel ends. */
static void cursors_and_plain_calls_serve_each_other(rank_t *rank)
{
    static const uint64_t sizes[] = {4099, 0, 1, 8, 32, 2048, 4096, SLICE_BYTES};
    pair_t pair = pair_open(
        rank, (pair_options_t){.count = MOST_TEAMS, .packet_bytes = MOST_TEAMS * SLICE_BYTES});
    for (size_t turn = 0; every_layout[turn]; turn++) {
        check_note("%s", every_layout[turn]->name);
        script_t *script = cursor_script(&pair, turn % 3 != (size_t)rank->index);
        uint64_t at = 0;
        for (size_t i = 0; i < COUNT(sizes); i++) {
            size_t way = (i + turn) % 5;
            add_local(script, &pair, way == 0 ? OP_SEND_WORDS : OP_SEND,
                      SOURCE + at + (way == 1 ? 3 : 0), sizes[i]);
            add_local(script, &pair, way == 2 ? OP_RECEIVE_WORDS : OP_RECEIVE,
                      INBOX + at + (way == 3), sizes[i]);
            at += (sizes[i] + 32) / 16 * 16;
        }
        if (script->by_cursor && turn % 2)
            ADD(script, OP_CLOSE_CURSOR);
        run_against_model(&pair, every_layout[turn], script);
    }
}

/* No barrier lies between the sends, so members get ahead of each other as far as credit allows. */
static void cursor_waits_for_a_slow_receiver(rank_t *rank)
{
    pair_t pair = open_short(rank, false);
    script_t *script = cursor_script(&pair, true);
    const uint64_t sizes[] = {8, SHORT_BYTES, 0, 40, 1001, 16, 16, SHORT_BYTES};
    script->rounds = rank_rounds(rank, 20);
    for (uint64_t i = 0; i < COUNT(sizes) && rank->index == 0; i++)
        add_fill(script, &pair, SOURCE + i * SHORT_BYTES, sizes[i])->value += i << 20;
    for (uint64_t i = 0; i < COUNT(sizes); i++) {
        if (i % 3 == (uint64_t)rank->index)
            ADD(script, OP_DELAY, .value = 50000);
        add_local(script, &pair, rank->index ? OP_RECEIVE : OP_SEND, i * SHORT_BYTES, sizes[i]);
        if (rank->index == 1)
            add_verify(script, &pair, i * SHORT_BYTES, sizes[i])->value += i << 20;
    }
    ADD(script, OP_CLOSE_CURSOR);
    ADD(script, OP_FLUSH_PACKETS);
    script_run(&pair, &one_block, script);
}

static void cursor_crosses_the_wrap(rank_t *rank)
{
    pair_t pair = open_short(rank, false);
    script_t *script = cursor_script(&pair, true);
    script->rounds = 24;
    script->size_seed = rank->seed;
    add_packet_exchange(script, &pair, 40);
    ADD(script, OP_CLOSE_CURSOR);
    script_run(&pair, &one_block, script);
}

static void cursor_shares_a_slice_with_calls_in_the_other_direction(rank_t *rank)
{
    pair_t pair = open_short(rank, true);
    for (op_t plain = OP_SEND; plain <= OP_RECEIVE; plain++) {
        script_t *script = cursor_script(&pair, true);
        script->rounds = 5;
        add_packet_exchange(script, &pair, 100);
        for (uint32_t i = 0; i < script->count; i++)
            script->steps[i].bypasses_cursor = script->steps[i].op == plain;
        ADD(script, OP_CLOSE_CURSOR);
        script_run(&pair, &one_block, script);
    }
}

static void plain_call_beside_a_cursor_is_reported(rank_t *rank)
{
    for (op_t op = OP_SEND; op <= OP_RECEIVE; op++) {
        ranks_connect(rank);
        pair_t pair = open_short(rank, true);
        script_t *script = cursor_script(&pair, true);
        ADD(script, op, .local = pair.local, .bypasses_cursor = true);
        ADD(script, op, .local = pair.local);
        ADD(script, OP_CLOSE_CURSOR, .expect = CCOMM_ERR_INVALID);
        script_run(&pair, &one_block, script);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID,
                    "close the cursor first");
    }
}

/* Rank 1 would receive whatever the failed cursor still sent. */
static void cursor_that_was_refused_sends_no_more(rank_t *rank)
{
    static const struct {
        step_t step;
        const char *mention;
    } rows[] = {
        {{.op = OP_SEND, .bytes = SHORT_BYTES + 8, .expect = CCOMM_ERR_RANGE}, "1032*1024"},
        {{.op = OP_RECEIVE, .bytes = SHORT_BYTES + 1, .expect = CCOMM_ERR_RANGE}, "1025*1024"},
        {{.op = OP_SEND_WORDS, .value = 1, .expect = CCOMM_ERR_RANGE}, "index 0"},
        {{.op = OP_SEND, .bytes = 8, .expect = CCOMM_ERR_INVALID}, "null"},
        {{.op = OP_RECEIVE, .bytes = 8, .expect = CCOMM_ERR_TIMEOUT}, "packet round"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_note("row %zu", i);
        ranks_connect(rank);
        pair_t pair = open_short(rank, false);
        ccomm_status_t status = rows[i].step.expect;
        /* This leaves the next cursor with credit, and so on the fast path. */
        script_t *script = cursor_script(&pair, true);
        script->rounds = 3;
        add_packet_exchange(script, &pair, 8);
        ADD(script, OP_CLOSE_CURSOR);
        script_run(&pair, &one_block, script);
        ranks_meet(rank);
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(10)));
        if (rank->index == 0) {
            script = cursor_script(&pair, true);
            step_t *step = script_add(script, rows[i].step);
            if (status != CCOMM_ERR_INVALID)
                step->local = pair.local;
            add_local(script, &pair, OP_SEND, SOURCE, 8)->expect = status;
            add_local(script, &pair, OP_RECEIVE, INBOX, 0)->expect = status;
            script_run(&pair, &one_block, script);
            check_fails(ccomm_comm_error(rank->comm, NULL), status, rows[i].mention);
        }
        ranks_meet(rank);
        if (rank->index == 1)
            RUN(&pair, &one_block, OP_RECEIVE, .local = pair.local, .bytes = 8,
                .expect = CCOMM_ERR_TIMEOUT);
        ranks_meet(rank);
    }
}

static void check_cursor_fails(const pair_t *pair, uint32_t slice_shift, ccomm_status_t status)
{
    script_t *script = cursor_script(pair, true);
    script->slice_shift = slice_shift;
    for (op_t op = OP_SEND; op <= OP_RECEIVE_WORDS; op++)
        add_local(script, pair, op, SOURCE, 8)->expect = status;
    script_run(pair, &one_block, script);
}

static void cursor_on_a_bad_handle_fails(rank_t *rank)
{
    pair_t pair = open_short(rank, true);
    check_cursor_fails(&pair, 1, CCOMM_ERR_RANGE);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, "no slice 1");
    /* The slice is now poisoned. */
    check_cursor_fails(&pair, 0, CCOMM_ERR_RANGE);
    pair.packets = (ccomm_packets_t){0};
    check_cursor_fails(&pair, 0, CCOMM_ERR_INVALID);
}

/* Empty rounds never wait, so only the cursor's own looks can notice. */
static void cursor_that_never_waits_notices_poison_and_an_abort(rank_t *rank)
{
    for (int aborts = 0; aborts < 2; aborts++) {
        ranks_connect(rank);
        pair_t pair = open_short(rank, true);
        script_t *script = cursor_script(&pair, true);
        for (int i = 0; i < MANY_CALLS; i++)
            ADD(script, OP_RECEIVE, .local = pair.local);
        script->ends_with = aborts ? CCOMM_ERR_ABORTED : CCOMM_ERR_RANGE;
        if (aborts) {
            check_ok(ccomm_comm_abort(rank->comm));
        } else {
            script->steps[0] = (step_t){.op = OP_SEND,
                                        .bytes = SHORT_BYTES + 1,
                                        .bypasses_cursor = true,
                                        .expect = CCOMM_ERR_RANGE};
        }
        script_run(&pair, &one_thread, script);
    }
}

#define WRAP_TEST(title, start)           \
    {.name = "cursor_crosses_the_" title, \
     .body = cursor_crosses_the_wrap,     \
     .kinds = BOTH_KINDS,                 \
     .environment = "CCOMM_COUNTER_START=" start}

const rank_test_t cursor_tests[] = {
    {RANK_TEST(cursors_and_plain_calls_serve_each_other), .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_waits_for_a_slow_receiver), .kinds = BOTH_KINDS},
    WRAP_TEST("31_bit_wrap", "2147483640"),
    WRAP_TEST("64_bit_wrap", "-8"),
    {RANK_TEST(cursor_shares_a_slice_with_calls_in_the_other_direction), .ranks = 1,
     .kinds = BOTH_KINDS},
    {RANK_TEST(plain_call_beside_a_cursor_is_reported), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_that_was_refused_sends_no_more), .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_on_a_bad_handle_fails), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_that_never_waits_notices_poison_and_an_abort), .ranks = 1,
     .kinds = CCOMM_CHANNEL_MEMORY},
    {0},
};
