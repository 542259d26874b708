/* What survives a peer that leaves, and what a survivor learns. */
#include "channels/model.h"
#include "channels/suites.h"

enum {
    LAST_WORDS_BYTES = 100003
};

static void send_last_words(const pair_t *pair)
{
    script_t *script = script_new(pair);
    add_fill(script, pair, SOURCE, LAST_WORDS_BYTES);
    add_copy(script, pair, OP_PUT, INBOX, SOURCE, LAST_WORDS_BYTES);
    ADD(script, OP_SIGNAL);
    ADD(script, OP_FLUSH);
    script_run(pair, &one_block, script);
}

static void receive_last_words(const pair_t *pair)
{
    /* The departure is known before the first wait starts, and the signal must still win. */
    await(pair_info(pair, 0).status != CCOMM_OK);
    script_t *script = script_new(pair);
    ADD(script, OP_WAIT);
    add_verify(script, pair, INBOX, LAST_WORDS_BYTES);
    ADD(script, OP_WAIT, .expect = CCOMM_ERR_PEER_LOST);
    script_run(pair, &one_block, script);
    check_fails(ccomm_comm_error(pair->rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 1");
}

static void flushed_put_and_signal_outlive_a_close(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    if (rank->index == 0) {
        receive_last_words(&pair);
        return;
    }
    send_last_words(&pair);
    check_ok(ccomm_channel_set_close(pair.set));
}

/* An abort, unlike a close, gives the proxy no time of its own. */
static void flushed_packets_outlive_an_abort(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.packet_bytes = LAST_WORDS_BYTES});
    script_t *script = script_new(&pair);
    ranks_meet(rank);
    if (rank->index == 0) {
        await(pair_info(&pair, 0).status != CCOMM_OK);
        add_local(script, &pair, OP_RECEIVE, INBOX, LAST_WORDS_BYTES);
        add_verify(script, &pair, INBOX, LAST_WORDS_BYTES);
    } else {
        add_fill(script, &pair, SOURCE, LAST_WORDS_BYTES);
        add_local(script, &pair, OP_SEND, SOURCE, LAST_WORDS_BYTES);
        ADD(script, OP_FLUSH_PACKETS);
    }
    script_run(&pair, &one_block, script);
    check_ok(ccomm_comm_abort(rank->comm));
}

static void flushed_put_and_signal_outlive_a_destroy(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    if (rank->index == 0) {
        receive_last_words(&pair);
        return;
    }
    send_last_words(&pair);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
}

static void flushed_put_and_signal_outlive_an_exit(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){0});
    if (rank->index == 1) {
        send_last_words(&pair);
        rank_end(rank, RANK_EXITS_AT_ONCE);
    }
    receive_last_words(&pair);
}

static void peer_killed_while_written_to_is_named_and_others_go_on(rank_t *rank)
{
    pair_t self = pair_open(rank, (pair_options_t){.with_self = true});
    pair_t pair = pair_open(rank, (pair_options_t){0});
    if (rank->index == 1) {
        RUN(&pair, &one_thread, OP_WAIT);
        rank_end(rank, RANK_IS_KILLED);
    }
    script_t *script = script_new(&pair);
    script->rounds = UINT64_MAX;
    script->ends_with = CCOMM_ERR_PEER_LOST;
    add_copy(script, &pair, OP_PUT_SIGNAL, INBOX, SOURCE, ZONE_BYTES);
    ADD(script, OP_FLUSH);
    ADD(script, OP_TRY_WAIT, .value = 100000, .expect = CCOMM_PENDING);
    script_run(&pair, &one_block, script);

    ccomm_error_t error = CCOMM_ERROR_INIT;
    check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_PEER_LOST, "rank 1");
    check_equal(error.peer, 1);
    pair_check_copies(&self);
}

/* Rank 0 has a channel to each of the others. Only rank 2 leaves. */
static void lost_peer_fails_only_the_channels_to_it(rank_t *rank)
{
    rank->peer = (int[]){1, 0, 2}[rank->index];
    pair_t kept = pair_open(rank, (pair_options_t){0});
    rank->peer = (int[]){2, 1, 0}[rank->index];
    pair_t lost = pair_open(rank, (pair_options_t){0});
    if (rank->index == 2)
        check_ok(ccomm_comm_abort(rank->comm));
    if (rank->index == 0) {
        RUN(&lost, &one_block, OP_WAIT, .expect = CCOMM_ERR_PEER_LOST);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "rank 2");
    }
    ranks_meet(rank);
    if (rank->index != 2)
        pair_exchange(&kept, &one_block, 3);
}

const rank_test_t departure_tests[] = {
    {RANK_TEST(flushed_put_and_signal_outlive_a_close), .kinds = BOTH_KINDS},
    {RANK_TEST(flushed_put_and_signal_outlive_a_destroy), .kinds = BOTH_KINDS},
    {RANK_TEST(flushed_packets_outlive_an_abort), .kinds = BOTH_KINDS},
    {RANK_TEST(lost_peer_fails_only_the_channels_to_it), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(flushed_put_and_signal_outlive_an_exit), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(peer_killed_while_written_to_is_named_and_others_go_on), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_PROCESSES},
    {0},
};
