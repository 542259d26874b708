/* A port's request ring: batches, many producers and back-pressure. */
#include <stdlib.h>

#include "channels/model.h"
#include "channels/suites.h"

static void batch_is_correct_whatever_it_reserved(rank_t *rank)
{
    static const struct {
        uint32_t reserved, used;
    } rows[] = {{0, 0}, {0, 5},   {3, 0},   {5, 5},  {8, 8}, {3, 7},
                {7, 3}, {40, 40}, {40, 11}, {9, 40}, {1, 1}, {UINT32_MAX, 9}};
    static const op_t ops[] = {OP_PUT, OP_PUT, OP_GET, OP_PUT_VALUE, OP_SIGNAL};
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 8});
    script_t *script = script_new(&pair);
    uint64_t at = 0;
    for (size_t row = 0; row < COUNT(rows); row++) {
        ADD(script, OP_BATCH_BEGIN, .value = rows[row].reserved);
        for (uint32_t i = 0; i < rows[row].used; i++, at += 64) {
            op_t op = ops[i % COUNT(ops)];
            step_t *step = op == OP_GET ? add_copy(script, &pair, op, SOURCE + at, FETCHED + at, 61)
                                        : add_copy(script, &pair, op, INBOX + at, SOURCE + at, 61);
            step->form = FORM_BATCH;
            step->value = scramble(at);
        }
        ADD(script, OP_BATCH_END);
    }
    run_against_model(&pair, &one_thread, script);
}

static void add_strided(script_t *script, const pair_t *pair, uint64_t to, uint64_t pitch,
                        uint32_t pieces)
{
    step_t *step = add_copy(script, pair, OP_PUT, to, SOURCE + 3, 61);
    step->form = FORM_BATCH;
    step->value = pitch;
    step->pieces = pieces;
}

static void strided_puts_span_laps_and_reservations(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 8});
    script_t *script = script_new(&pair);
    ADD(script, OP_BATCH_BEGIN, .value = 30);
    add_strided(script, &pair, INBOX, UINT64_MAX, 1);
    add_strided(script, &pair, INBOX + 100, 61, 21);
    add_strided(script, &pair, REGION_BYTES - 61 - 39 * 99, 99, 40);
    ADD(script, OP_BATCH_END);
    run_against_model(&pair, &one_thread, script);
}

static void strided_puts_past_the_end_write_nothing(rank_t *rank)
{
    /* The first is one byte too long. Twice the second wraps to an offset that is in range. */
    static const uint64_t pitches[] = {100, ((uint64_t)1 << 63) + 8};
    pair_t pair = pair_open(rank, (pair_options_t){.count = COUNT(pitches)});
    region_reset(&pair);
    for (uint32_t i = 0; i < COUNT(pitches) && rank->index == 0; i++) {
        script_t *script = script_new(&pair);
        ADD(script, OP_BATCH_BEGIN, .channel = i, .value = 3);
        add_strided(script, &pair, REGION_BYTES - 260, pitches[i], 3);
        ADD(script, OP_BATCH_END, .expect = CCOMM_ERR_RANGE);
        script_run(&pair, &one_thread, script);
    }
    ranks_meet(rank);
    check_region_untouched(&pair);
}

static void batch_covers_what_was_written_before_it(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 2});
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 100);
    add_fill(script, &pair, SOURCE, 4096);
    ADD(script, OP_BATCH_BEGIN, .value = 5);
    for (uint64_t at = 0; at < 4096; at += 1024)
        add_copy(script, &pair, OP_PUT, INBOX + at, SOURCE + at, 1024)->form = FORM_BATCH;
    ADD(script, OP_SIGNAL, .form = FORM_BATCH);
    ADD(script, OP_BATCH_END);
    ADD(script, OP_WAIT);
    add_verify(script, &pair, INBOX, 4096);
    add_handshake(script);
    script_run(&pair, &one_block, script);
}

/* Each item is a put, a value that overwrites the put's second word, and a signal. */
enum {
    ITEM_BYTES = 24,
    ITEM_REQUESTS = 3,
    OVERWRITTEN = 8
};

static void produce(const pair_t *pair, const layout_t *layout, uint32_t rounds, form_t form)
{
    script_t *script = script_new(pair);
    script->rounds = rounds;
    script->shares_channel = true;
    if (form == FORM_BATCH)
        ADD(script, OP_BATCH_BEGIN, .value = ITEM_REQUESTS);
    add_copy(script, pair, OP_PUT, INBOX, SOURCE, ITEM_BYTES);
    add_copy(script, pair, OP_PUT_VALUE, INBOX + OVERWRITTEN, 0, 0)->value = (uint64_t)1 << 63;
    ADD(script, OP_SIGNAL);
    if (form == FORM_BATCH)
        ADD(script, OP_BATCH_END);
    for (step_t *step = script->steps; step < script->steps + script->count; step++) {
        step->form = form;
        step->whole = true;
        step->team_stride = ITEM_BYTES;
        step->round_stride = ITEM_BYTES * layout_teams(layout);
    }
    script_run(pair, layout, script);
    RUN(pair, &one_thread, OP_FLUSH);
}

static void consume(const pair_t *pair, uint32_t producers, uint32_t items)
{
    script_t *script = script_new(pair);
    script->rounds = items;
    ADD(script, OP_WAIT);
    script_run(pair, &one_thread, script);
    RUN(pair, &one_thread, OP_POLL, .expect = CCOMM_PENDING);

    unsigned char *inbox = malloc(ZONE_BYTES);
    check(inbox);
    check_ok(ccomm_memory_read(pair->mine, INBOX, inbox, ZONE_BYTES));
    for (uint64_t at = 0; at < (uint64_t)items * ITEM_BYTES; at++) {
        uint64_t value = ((uint64_t)1 << 63) + at / ITEM_BYTES / producers;
        bool overwritten = at % ITEM_BYTES / 8 * 8 == OVERWRITTEN;
        check_equal(inbox[at], overwritten ? (unsigned char)(value >> at % 8 * 8)
                                           : pattern_byte(pattern_of(pair->peer), SOURCE + at));
    }
    free(inbox);
}

static void crowd_a_small_ring(rank_t *rank, form_t form)
{
    static const layout_t gpu_crowd = {"4096 threads", TEAM_THREAD, {16, {256}, 1}};
    static const layout_t cpu_crowd = {"16 threads", TEAM_THREAD, {16, {1}, 1}};
    bool gpu_produces = rank->on_gpu || rank->mixed;
    const layout_t *crowd = gpu_produces ? &gpu_crowd : &cpu_crowd;
    uint32_t rounds = gpu_produces ? 1 : rank_rounds(rank, 64);
    uint32_t most_rounds = ZONE_BYTES / ITEM_BYTES / layout_teams(crowd);
    rounds = rounds < most_rounds ? rounds : most_rounds;

    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 8});
    region_reset(&pair);
    if (rank->index == 0)
        produce(&pair, crowd, rounds, form);
    ranks_meet(rank);
    if (rank->index == 1)
        consume(&pair, layout_teams(crowd), layout_teams(crowd) * rounds);
}

static void crowded_ring_keeps_each_request_once_and_in_order(rank_t *rank)
{
    crowd_a_small_ring(rank, FORM_ANY_KIND);
}

static void crowded_ring_keeps_each_batch_once_and_in_order(rank_t *rank)
{
    crowd_a_small_ring(rank, FORM_BATCH);
}

/* An open batch holds up its ring, and the signal behind it, for as long as the test likes. */
static void other_channels_proceed_while_one_is_stalled(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = 2});
    script_t *script = script_new(&pair);
    ADD(script, OP_BATCH_BEGIN, .channel = 1, .value = 1);
    ADD(script, OP_SIGNAL, .channel = 1);
    add_exchange(script, &pair, 4099);
    ADD(script, OP_POLL, .channel = 1, .expect = CCOMM_PENDING);
    add_handshake(script);
    ADD(script, OP_BATCH_END);
    ADD(script, OP_WAIT, .channel = 1);
    script_run(&pair, &one_thread, script);
}

static void host_sees_what_was_posted_and_completed(rank_t *rank)
{
    enum {
        PUTS = 5
    };
    pair_t pair = pair_open(rank, (pair_options_t){.count = 2});
    script_t *script = script_new(&pair);
    for (uint64_t i = 0; i < PUTS; i++)
        add_copy(script, &pair, OP_PUT, INBOX + i * 8, SOURCE + i * 8, 8)->channel = 1;
    ADD(script, OP_FLUSH, .channel = 1);
    script_run(&pair, &one_thread, script);
    await(pair_info(&pair, 1).posted > PUTS);
    check_equal(pair_info(&pair, 1).posted, PUTS + 1);
    check_equal(pair_info(&pair, 1).completed, PUTS + 1);
    check_equal(pair_info(&pair, 0).posted, 0);
}

const rank_test_t batch_tests[] = {
    {RANK_TEST(batch_is_correct_whatever_it_reserved), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(strided_puts_span_laps_and_reservations), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(strided_puts_past_the_end_write_nothing), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(batch_covers_what_was_written_before_it), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(crowded_ring_keeps_each_request_once_and_in_order), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(crowded_ring_keeps_each_batch_once_and_in_order), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(other_channels_proceed_while_one_is_stalled), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(host_sees_what_was_posted_and_completed), .kinds = CCOMM_CHANNEL_PORT},
    {0},
};
