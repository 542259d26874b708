/* What signals, values, flushes and barriers cover, checked by the kernel as each round arrives. */
#include "channels/pair.h"
#include "channels/suites.h"

enum {
    BYTES = 4099
};

static void signal_covers_the_put_of_every_team(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = MOST_TEAMS});
    for (const layout_t *const *layout = every_layout; *layout; layout++) {
        check_note("%s", (*layout)->name);
        pair_exchange(&pair, *layout, rank_rounds(rank, 30));
        ranks_meet(rank);
    }
}

static void signal_never_overtakes_a_delayed_warp(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 50);
    if (rank->index == 1) {
        ADD(script, OP_WAIT);
        add_verify(script, &pair, INBOX, 8192);
    } else if (rank->kind == CCOMM_CHANNEL_MEMORY) {
        add_fill(script, &pair, SOURCE, 8192);
        ADD(script, OP_DELAY, .value = 300000);
        add_copy(script, &pair, OP_PUT_SIGNAL, INBOX, SOURCE, 8192);
    } else {
        /* Over a port the warp only writes the source, and the post must wait for that. */
        ADD(script, OP_DELAY, .value = 300000);
        add_local(script, &pair, OP_FILL, SOURCE, 8192)->value = pattern_of(0);
        add_copy(script, &pair, OP_PUT_SIGNAL, INBOX, SOURCE, 8192)->form = FORM_PORT;
    }
    add_handshake(script);
    script_run(&pair, &one_block, script);
}

static void signal_covers_plain_stores_to_the_peer(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 100);
    ADD(script, OP_DELAY, .value = rank->index == 0 ? 100000 : 0);
    ADD(script, OP_FILL, .local = ccomm_ref_at(pair.remote, INBOX), .bytes = BYTES,
        .value = pattern_of(rank->index));
    ADD(script, OP_SIGNAL);
    ADD(script, OP_WAIT);
    add_verify(script, &pair, INBOX, BYTES);
    add_handshake(script);
    script_run(&pair, &one_block, script);
}

static void value_covers_earlier_puts(rank_t *rank)
{
    enum {
        FLAGS = INBOX + 8192
    };
    pair_t pair = pair_open(rank, (pair_options_t){.count = 3});
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 100);
    add_fill(script, &pair, SOURCE, BYTES);
    add_copy(script, &pair, OP_PUT, INBOX, SOURCE, BYTES);
    ADD(script, OP_PUT_VALUE, .remote = ccomm_ref_at(pair.remote, FLAGS), .value = 1,
        .team_stride = 8);
    ADD(script, OP_WAIT_UNTIL, .local = ccomm_ref_at(pair.local, FLAGS), .value = 1,
        .team_stride = 8);
    add_verify(script, &pair, INBOX, BYTES);
    add_handshake(script);
    script_run(&pair, &three_blocks, script);
}

static void many_teams_wait_for_one_value(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    script->shares_channel = true;
    if (rank->index == 0) {
        ADD(script, OP_DELAY, .value = MILLISECONDS(2));
        add_fill(script, &pair, SOURCE, BYTES);
        add_copy(script, &pair, OP_PUT, INBOX + 8, SOURCE, BYTES);
        add_copy(script, &pair, OP_PUT_VALUE, INBOX, 0, 0)->value = 7;
    } else {
        add_local(script, &pair, OP_WAIT_UNTIL, INBOX, 0)->value = 7;
        add_verify(script, &pair, INBOX + 8, BYTES);
    }
    script_run(&pair, rank->index == 0 ? &one_block : &three_blocks, script);
}

static void flush_frees_the_source(rank_t *rank)
{
    enum {
        LONG_BYTES = 32 << 10
    };
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 30);
    add_fill(script, &pair, SOURCE, LONG_BYTES);
    add_copy(script, &pair, OP_PUT, INBOX, SOURCE, LONG_BYTES);
    ADD(script, OP_FLUSH);
    add_fill(script, &pair, SOURCE, LONG_BYTES)->value = 0;
    add_handshake(script);
    add_verify(script, &pair, INBOX, LONG_BYTES);
    add_handshake(script);
    script_run(&pair, &one_block, script);
}

static script_t *start_get_rounds(const pair_t *pair)
{
    script_t *script = script_new(pair);
    script->rounds = rank_rounds(pair->rank, 60);
    add_fill(script, pair, SOURCE, BYTES);
    add_handshake(script);
    add_copy(script, pair, OP_GET, SOURCE, FETCHED, BYTES);
    return script;
}

static void get_has_landed_after_a_flush(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = start_get_rounds(&pair);
    ADD(script, OP_FLUSH);
    add_verify(script, &pair, FETCHED, BYTES);
    add_handshake(script);
    script_run(&pair, &one_block, script);
}

static void signal_covers_an_earlier_get(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = start_get_rounds(&pair);
    ADD(script, OP_SIGNAL);
    ADD(script, OP_WAIT);
    add_fill(script, &pair, SOURCE, BYTES)->value = 0;
    ADD(script, OP_FLUSH);
    add_verify(script, &pair, FETCHED, BYTES);
    script_run(&pair, &one_block, script);
}

static void one_signal_covers_all_blocks_after_their_barrier(rank_t *rank)
{
    static const layout_t blocks = {"four blocks", TEAM_BLOCK, {4, {96}, 1}};
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    script_give_barrier(script, rank, (int)layout_teams(&blocks));
    ranks_meet(rank);

    script->rounds = rank_rounds(rank, 60);
    script->shares_channel = true;
    add_fill(script, &pair, SOURCE, BYTES);
    add_copy(script, &pair, OP_PUT, INBOX, SOURCE, BYTES);
    for (int phase = 0; phase < 2; phase++) {
        ADD(script, OP_BLOCKS_SYNC);
        ADD(script, OP_SIGNAL, .first_team_only = true);
        ADD(script, OP_WAIT, .first_team_only = true);
        ADD(script, OP_FLUSH, .first_team_only = true);
        ADD(script, OP_BLOCKS_SYNC);
        if (phase == 0)
            add_verify(script, &pair, INBOX, BYTES)->whole = true;
    }
    script_run(&pair, &blocks, script);
}

static void special_payloads_arrive_bit_for_bit(rank_t *rank)
{
    /* Zeros, ones, negative zeros and NaNs of both widths, then flags of these very rounds. */
    static const uint64_t payloads[] = {
        0,
        ~(uint64_t)0,
        0x8000000080000000u,
        0x8000000000000000u,
        0x7fc000017fa00000u,
        0x7ff0000000000001u,
        0x700000007u,
        0x800000008u,
        0xa0000000au,
        0x900000009u,
    };
    pair_t pair = pair_open(rank, (pair_options_t){.packet_bytes = 1024});
    script_t *script = script_new(&pair);
    for (size_t i = 0; i < COUNT(payloads); i++) {
        uint32_t first = script->count;
        add_packet_exchange(script, &pair, 1024);
        add_exchange(script, &pair, 1024);
        for (step_t *step = &script->steps[first]; step < &script->steps[script->count]; step++) {
            step->repeats_value = true;
            step->value = payloads[i];
        }
    }
    script_run(&pair, &one_block, script);
}

const rank_test_t ordering_tests[] = {
    {RANK_TEST(signal_covers_the_put_of_every_team), .kinds = BOTH_KINDS},
    {RANK_TEST(signal_never_overtakes_a_delayed_warp), .kinds = BOTH_KINDS},
    {RANK_TEST(signal_covers_plain_stores_to_the_peer), .kinds = CCOMM_CHANNEL_MEMORY},
    {RANK_TEST(value_covers_earlier_puts), .kinds = BOTH_KINDS},
    {RANK_TEST(many_teams_wait_for_one_value), .kinds = BOTH_KINDS},
    {RANK_TEST(flush_frees_the_source), .kinds = BOTH_KINDS},
    {RANK_TEST(get_has_landed_after_a_flush), .kinds = BOTH_KINDS},
    {RANK_TEST(signal_covers_an_earlier_get), .kinds = BOTH_KINDS},
    {RANK_TEST(one_signal_covers_all_blocks_after_their_barrier), .kinds = BOTH_KINDS},
    {RANK_TEST(special_payloads_arrive_bit_for_bit), .kinds = BOTH_KINDS},
    {0},
};
