/* Signals, values and the waits for them. */
#include "channels/model.h"
#include "channels/suites.h"

static void signals_are_counted_and_none_is_invented(rank_t *rank)
{
    enum {
        SIGNALS = 100
    };
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 8});
    script_t *script = script_new(&pair);
    for (int i = 0; i < SIGNALS; i++)
        ADD(script, i % 2 ? OP_SIGNAL : OP_SIGNAL_RELAXED);
    static const op_t takers[] = {OP_WAIT, OP_WAIT_RELAXED, OP_POLL_LOOP, OP_TRY_WAIT};
    for (size_t i = 0; i < SIGNALS; i++)
        ADD(script, takers[i % COUNT(takers)], .value = CCOMM_NEVER);
    ADD(script, OP_TRY_WAIT, .value = MILLISECONDS(2), .expect = CCOMM_PENDING);
    script_run(&pair, &one_block, script);
}

static void poll_and_try_wait_can_be_retried(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    /* Shorter than the try-wait, which must take no notice of it. */
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(1)));
    script_t *script = script_new(&pair);
    for (int i = 0; i < 600; i++)
        ADD(script, OP_POLL, .expect = CCOMM_PENDING);
    ADD(script, OP_TRY_WAIT, .value = 0, .expect = CCOMM_PENDING);
    ADD(script, OP_TRY_WAIT, .value = MILLISECONDS(10), .expect = CCOMM_PENDING);
    script_run(&pair, &one_block, script);

    ranks_meet(rank);
    RUN(&pair, &one_block, OP_SIGNAL);
    RUN(&pair, &one_block, OP_POLL_LOOP);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void channels_of_a_set_count_apart(rank_t *rank)
{
    enum {
        CHANNELS = 33
    };
    pair_t pair = pair_open(rank, (pair_options_t){.count = CHANNELS, .ring_depth = 4});
    script_t *script = script_new(&pair);
    for (uint32_t i = 0; i < CHANNELS; i++)
        for (uint32_t signal = 0; signal < i % 4; signal++)
            ADD(script, OP_SIGNAL, .channel = i);
    script_run(&pair, &one_thread, script);

    /* From a later handle, so that the host's indexing must agree with the kernel's. */
    check_ok(ccomm_channel_set_handle(pair.set, 1, &pair.channel));
    check_equal(pair.channel.count, CHANNELS - 1);
    script = script_new(&pair);
    for (uint32_t i = 1; i < CHANNELS; i++)
        for (uint32_t signal = 0; signal < i % 4; signal++)
            ADD(script, OP_WAIT, .channel = i - 1);
    for (uint32_t i = 1; i < CHANNELS; i++)
        ADD(script, OP_POLL, .channel = i - 1, .expect = CCOMM_PENDING);
    script_run(&pair, &one_thread, script);
}

static void values_keep_all_64_bits(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 8});
    script_t *script = script_new(&pair);
    for (uint64_t bit = 0; bit <= 64; bit++) {
        uint64_t value = bit < 64 ? (uint64_t)1 << bit : 0;
        ccomm_ref_t words = ccomm_ref_at(pair.remote, INBOX + bit * 24);
        ADD(script, OP_PUT_VALUE, .remote = words, .value = value);
        ADD(script, OP_PUT_VALUE_RELAXED, .remote = ccomm_ref_at(words, 8), .value = ~value);
    }
    run_against_model(&pair, &one_block, script);
}

static void wait_until_compares_unsigned_words(rank_t *rank)
{
    const uint64_t high = (uint64_t)1 << 63;
    const struct {
        ccomm_compare_t compare;
        uint64_t value, unmet, met;
    } rows[] = {
        {CCOMM_CMP_EQ, 5, high | 5, 5}, {CCOMM_CMP_NE, 5, 5, high | 5},
        {CCOMM_CMP_GE, 5, 4, 5},        {CCOMM_CMP_GE, high, 5, high + 1},
        {CCOMM_CMP_GT, 5, 5, high},     {CCOMM_CMP_LE, 5, high, 5},
        {CCOMM_CMP_LT, high, high, 5},
    };
    pair_t pair = pair_open(rank, (pair_options_t){0});
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_note("row %zu", i);
        check_ok(ccomm_memory_write(pair.mine, INBOX, &rows[i].unmet, sizeof(uint64_t)));
        ranks_meet(rank);
        script_t *script = script_new(&pair);
        ccomm_ref_t word = ccomm_ref_at(pair.local, INBOX);
        if (rank->index == 0) {
            ADD(script, OP_WAIT);
            ADD(script, OP_DELAY, .value = MILLISECONDS(1));
            add_copy(script, &pair, OP_PUT_VALUE, INBOX, 0, 0)->value = rows[i].met;
        } else {
            ADD(script, OP_SIGNAL);
            ADD(script, OP_WAIT_UNTIL, .local = word, .compare = rows[i].compare,
                .value = rows[i].value);
            ADD(script, OP_VERIFY, .local = word, .bytes = 8, .value = rows[i].met,
                .repeats_value = true);
        }
        add_handshake(script);
        script_run(&pair, &one_block, script);
    }
}

static void signal_as_set_up_ends_arrives_on_a_recycled_semaphore(rank_t *rank)
{
    ccomm_memory_t *region = region_alloc(rank, REGION_BYTES, CCOMM_MEMORY_DEVICE);
    for (unsigned i = 0; i < rank_rounds(rank, 20); i++) {
        pair_t pair = pair_open(rank, (pair_options_t){.region = region, .hurried = true});
        script_t *script = script_new(&pair);
        bool leads = (int)(i % 2) == rank->index;
        ADD(script, leads ? OP_POLL : OP_WAIT, .expect = leads ? CCOMM_PENDING : CCOMM_OK);
        if (!leads)
            ADD(script, OP_POLL, .expect = CCOMM_PENDING);
        ADD(script, OP_SIGNAL);
        if (leads)
            ADD(script, OP_WAIT);
        /* Left untaken, for the next set to inherit if it could. */
        ADD(script, OP_SIGNAL);
        ADD(script, OP_FLUSH);
        script_run(&pair, &one_thread, script);
        ranks_meet(rank);
        check_ok(ccomm_channel_set_close(pair.set));
        check_ok(ccomm_memory_close(pair.theirs));
    }
}

static void mailboxes_start_empty_and_keep_all_64_bits(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.count = 2});
    const uint64_t *mailbox = ccomm_mailbox(pair.channel);
    for (uint64_t is_set = 0; is_set < 2; is_set++) {
        script_t *script = script_new(&pair);
        for (uint32_t i = 0; i < 2 * CCOMM_MAILBOX_WORDS; i++) {
            uint32_t channel = i / CCOMM_MAILBOX_WORDS;
            uint32_t index = i % CCOMM_MAILBOX_WORDS;
            uint64_t value = is_set * ~(uint64_t)i;
            ccomm_ref_t word = {(void *)&mailbox[channel * CCOMM_MAILBOX_PITCH + index],
                                .bytes = 8};
            if (is_set)
                ADD(script, OP_PUT_MAILBOX, .channel = channel, .bytes = index, .value = value);
            ADD(script, OP_WAIT_UNTIL, .local = word, .compare = CCOMM_CMP_EQ, .value = value);
        }
        ADD(script, OP_POLL, .expect = CCOMM_PENDING);
        script_run(&pair, &one_block, script);
        ranks_meet(rank);
    }
    RUN(&pair, &one_block, OP_PUT_MAILBOX, .bytes = CCOMM_MAILBOX_WORDS, .expect = CCOMM_ERR_RANGE);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, "a mailbox has 8 words");
}

static void team_agrees_on_the_highest_status(rank_t *rank)
{
    pair_t pair = {.rank = rank};
    for (const layout_t *const *layout = every_layout; *layout; layout++) {
        check_note("%s", (*layout)->name);
        script_t *script = script_new(&pair);
        script->shares_channel = true;
        for (ccomm_status_t status = CCOMM_PENDING; status <= CCOMM_ERR_LINK; status++)
            ADD(script, OP_AGREE, .value = status, .expect = status);
        script_run(&pair, *layout, script);
    }
}

const rank_test_t signal_tests[] = {
    {RANK_TEST(team_agrees_on_the_highest_status), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(signals_are_counted_and_none_is_invented), .kinds = BOTH_KINDS},
    {RANK_TEST(poll_and_try_wait_can_be_retried), .kinds = BOTH_KINDS},
    {RANK_TEST(channels_of_a_set_count_apart), .kinds = BOTH_KINDS},
    {RANK_TEST(values_keep_all_64_bits), .kinds = BOTH_KINDS},
    {RANK_TEST(mailboxes_start_empty_and_keep_all_64_bits), .kinds = BOTH_KINDS,
     .environment = "CCOMM_COUNTER_START=1000"},
    {RANK_TEST(wait_until_compares_unsigned_words), .kinds = BOTH_KINDS},
    {RANK_TEST(signal_as_set_up_ends_arrives_on_a_recycled_semaphore), .kinds = BOTH_KINDS},
    {0},
};
