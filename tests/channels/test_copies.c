/* Which bytes puts and gets write, checked against the model. */
#include "channels/model.h"
#include "channels/suites.h"

/* Puts and gets the same shape at `*at` of their zones, and moves on, leaving a gap. */
static void add_put_and_get(script_t *script, const pair_t *pair, uint64_t *at, uint64_t from,
                            uint64_t misalignment, uint64_t bytes)
{
    add_copy(script, pair, OP_PUT, INBOX + *at + misalignment, SOURCE + from, bytes);
    add_copy(script, pair, OP_GET, SOURCE + from, FETCHED + *at + misalignment, bytes);
    *at += (bytes + 64) / 32 * 32;
    check(*at <= ZONE_BYTES);
}

static void odd_sizes_arrive_for_every_team(rank_t *rank)
{
    static const uint64_t sizes[] = {0, 1, 19, 128, 129, 4096, 4099};
    static const uint64_t misalignments[][2] = {{0, 0}, {1, 0}, {0, 3}, {5, 5}, {7, 12}, {8, 4}};
    pair_t pair = pair_open(rank, (pair_options_t){.count = MOST_TEAMS});
    for (const layout_t *const *layout = every_layout; *layout; layout++) {
        check_note("%s", (*layout)->name);
        script_t *script = script_new(&pair);
        uint64_t at = 0;
        for (size_t i = 0; i < COUNT(sizes); i++)
            for (size_t j = 0; j < COUNT(misalignments); j++)
                add_put_and_get(script, &pair, &at, misalignments[j][0], misalignments[j][1],
                                sizes[i]);
        add_put_and_get(script, &pair, &at, 16, 0, 70000);
        run_against_model(&pair, *layout, script);
    }
}

static void every_pair_of_alignments_arrives(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    uint64_t at = 0;
    for (uint64_t i = 0; i < 16 * 16; i++)
        add_put_and_get(script, &pair, &at, i / 16, i % 16, 1 + scramble(rank->seed + i) % 400);
    run_against_model(&pair, &one_block, script);
}

static void copies_reach_the_last_byte_of_a_region(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    add_copy(script, &pair, OP_PUT, REGION_BYTES - 100001, SOURCE + 2, 100001);
    add_copy(script, &pair, OP_PUT_SIGNAL, REGION_BYTES, REGION_BYTES, 0);
    run_against_model(&pair, &one_block, script);

    script = script_new(&pair);
    add_copy(script, &pair, OP_GET, SOURCE + 2, REGION_BYTES - 100001, 100001);
    run_against_model(&pair, &one_block, script);
}

static void kind_named_forms_do_the_same(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    script_t *script = script_new(&pair);
    add_copy(script, &pair, OP_PUT, INBOX + 1, SOURCE + 2, 4099);
    add_copy(script, &pair, OP_GET, SOURCE + 3, FETCHED + 4, 4099);
    add_copy(script, &pair, OP_PUT_SIGNAL, INBOX + 5000, SOURCE, 19);
    add_copy(script, &pair, OP_PUT_VALUE, INBOX + 6000, 0, 0)->value = ~(uint64_t)1;
    add_copy(script, &pair, OP_PUT_VALUE_RELAXED, INBOX + 6016, 0, 0)->value = ~(uint64_t)2;
    ADD(script, OP_SIGNAL);
    ADD(script, OP_SIGNAL_RELAXED);
    ADD(script, OP_FLUSH);
    ADD(script, OP_WAIT_RELAXED);
    for (uint32_t i = 0; i < script->count; i++)
        script->steps[i].form = rank->kind == CCOMM_CHANNEL_PORT ? FORM_PORT : FORM_MEMORY;
    run_against_model(&pair, &one_block, script);
}

/* Runs of copies are what a proxy merges. Each run keeps to one window of its zone. */
enum {
    WINDOW_BYTES = 16 << 10,
    LONGEST_RUN = 20,
    WIDEST_COPY = 300
};

typedef enum run_shape {
    RUN_ADJACENT,
    RUN_STRIDED,
    RUN_NEARLY_STRIDED,
    RUN_DESCENDING,
    RUN_ONE_SOURCE,
    RUN_OVERLAPPING, /* Source and target move together, so any order gives one result. */
    RUN_SCATTERED,
    RUN_SHAPES,
} run_shape_t;

typedef struct generator {
    script_t *script;
    const pair_t *pair;
    uint64_t state;
    form_t form;
} generator_t;

static uint64_t below(generator_t *generator, uint64_t bound)
{
    return scramble(generator->state++) % bound;
}

static void add_run(generator_t *generator, uint64_t window)
{
    run_shape_t shape = (run_shape_t)below(generator, RUN_SHAPES);
    uint64_t count = 1 + below(generator, LONGEST_RUN);
    uint64_t width = below(generator, 2) ? 256 : 2 + below(generator, WIDEST_COPY - 1);
    uint64_t source_stride = width + below(generator, 3) * 100;
    uint64_t target_stride = width + 1 + below(generator, 300);
    if (shape == RUN_ADJACENT || shape == RUN_OVERLAPPING)
        source_stride = target_stride = shape == RUN_ADJACENT ? width : width / 2;
    if (shape == RUN_ONE_SOURCE)
        source_stride = below(generator, 2);

    bool gets = below(generator, 3) == 0;
    uint64_t source = SOURCE + below(generator, ZONE_BYTES - WINDOW_BYTES);
    uint64_t target = (gets ? FETCHED : INBOX) + window * WINDOW_BYTES + below(generator, 32);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t row = shape == RUN_DESCENDING ? count - 1 - i : i;
        bool deviates = shape == RUN_NEARLY_STRIDED && below(generator, 4) == 0;
        uint64_t from = shape == RUN_SCATTERED ? below(generator, ZONE_BYTES - width)
                                               : source + row * source_stride;
        uint64_t to = target + row * target_stride + (deviates && below(generator, 2));
        uint64_t bytes = width - (deviates && below(generator, 2));
        add_copy(generator->script, generator->pair, gets ? OP_GET : OP_PUT, gets ? from : to,
                 gets ? to : from, bytes)
            ->form = generator->form;
    }
}

/* Each pass overwrites the last, which the signal or value between them makes legal. */
static void add_pass(generator_t *generator)
{
    script_t *script = generator->script;
    if (generator->form == FORM_BATCH)
        ADD(script, OP_BATCH_BEGIN, .value = below(generator, 160));
    for (uint64_t window = 0; window < ZONE_BYTES / WINDOW_BYTES; window++)
        add_run(generator, window);
    ADD(script, below(generator, 2) ? OP_SIGNAL : OP_PUT_VALUE, .form = generator->form,
        .remote = ccomm_ref_at(generator->pair->remote, INBOX + ZONE_BYTES - 8),
        .value = generator->state);
    if (generator->form == FORM_BATCH)
        ADD(script, OP_BATCH_END);
}

static void random_runs_of_copies_match_the_model(rank_t *rank)
{
    static const layout_t warp = {"a warp", TEAM_WARP, {1, {32}, 1}};
    pair_t pair = pair_open(rank, (pair_options_t){0});
    for (unsigned trial = 0; trial < rank_rounds(rank, 16); trial++) {
        check_note("seed %u, trial %u", (unsigned)rank->seed, trial);
        bool batched = rank->kind == CCOMM_CHANNEL_PORT && trial % 4 != 0;
        generator_t generator = {script_new(&pair), &pair, scramble(rank->seed << 32 | trial),
                                 batched ? FORM_BATCH : FORM_ANY_KIND};
        for (int pass = 0; pass < 6; pass++)
            add_pass(&generator);
        run_against_model(&pair, &warp, generator.script);
    }
}

/* Adjacent offsets must not be merged when they lie in different regions. */
static void adjacent_puts_from_two_regions_stay_apart(rank_t *rank)
{
    enum {
        ROWS = 16,
        WIDTH = 256
    };
    pair_t pair = pair_open(rank, (pair_options_t){0});
    pair_t other = pair_open(rank, (pair_options_t){0});
    region_reset(&pair);
    script_t *script = script_new(&pair);
    ADD(script, OP_BATCH_BEGIN, .value = ROWS);
    for (uint64_t at = 0; at < ROWS * WIDTH; at += WIDTH) {
        step_t *step = add_copy(script, &pair, OP_PUT, INBOX + at, SOURCE + at, WIDTH);
        step->form = FORM_BATCH;
        if (at != 0)
            step->local = ccomm_ref_at(other.local, SOURCE + at);
    }
    ADD(script, OP_BATCH_END);
    add_handshake(script);
    add_verify(script, &pair, INBOX, WIDTH);
    ADD(script, OP_VERIFY, .local = ccomm_ref_at(pair.local, INBOX + WIDTH),
        .bytes = (ROWS - 1) * WIDTH, .value = 0, .repeats_value = true);
    script_run(&pair, &one_thread, script);
}

/* No link takes an empty transfer, so the proxy must drop it. */
static void empty_puts_in_a_run_move_nothing(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    region_reset(&pair);
    script_t *script = script_new(&pair);
    ADD(script, OP_BATCH_BEGIN, .value = 16);
    for (uint64_t at = 0; at < 8 * 256; at += 256) {
        add_copy(script, &pair, OP_PUT, INBOX + at, SOURCE + at, 256)->form = FORM_BATCH;
        add_copy(script, &pair, OP_PUT, INBOX, SOURCE + 8, 0)->form = FORM_BATCH;
    }
    ADD(script, OP_BATCH_END);
    add_handshake(script);
    add_verify(script, &pair, INBOX, 8 * 256);
    script_run(&pair, &one_thread, script);
}

const rank_test_t copy_tests[] = {
    {RANK_TEST(odd_sizes_arrive_for_every_team), .kinds = BOTH_KINDS},
    {RANK_TEST(every_pair_of_alignments_arrives), .kinds = BOTH_KINDS},
    {RANK_TEST(copies_reach_the_last_byte_of_a_region), .kinds = BOTH_KINDS},
    {RANK_TEST(kind_named_forms_do_the_same), .kinds = BOTH_KINDS},
    {RANK_TEST(random_runs_of_copies_match_the_model), .kinds = BOTH_KINDS},
    {RANK_TEST(adjacent_puts_from_two_regions_stay_apart), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(empty_puts_in_a_run_move_nothing), .kinds = CCOMM_CHANNEL_PORT},
    {0},
};
