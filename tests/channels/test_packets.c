/* Rounds of packets. */
#include "channels/model.h"
#include "channels/suites.h"

enum {
    SLICE_BYTES = 16 << 10,
    BUFFER_BYTES = MOST_TEAMS * SLICE_BYTES
};

static pair_t open_packets(rank_t *rank)
{
    return pair_open(rank, (pair_options_t){.count = MOST_TEAMS, .packet_bytes = BUFFER_BYTES});
}

static void odd_rounds_arrive_for_every_team(rank_t *rank)
{
    static const uint64_t sizes[] = {4099, 0, 1, 8, 19, 2048, 4096, SLICE_BYTES};
    pair_t pair = open_packets(rank);
    for (const layout_t *const *layout = every_layout; *layout; layout++) {
        check_note("%s", (*layout)->name);
        script_t *script = script_new(&pair);
        uint64_t at = 0;
        for (size_t i = 0; i < COUNT(sizes); i++) {
            bool odd = (i + (size_t)(layout - every_layout)) % 3 == 0;
            add_local(script, &pair, OP_SEND, SOURCE + at + (odd ? 3 : 0), sizes[i]);
            add_local(script, &pair, OP_RECEIVE, INBOX + at + (odd ? 0 : i % 2), sizes[i]);
            at += (sizes[i] + 32) / 16 * 16;
        }
        run_against_model(&pair, *layout, script);
    }
}

static void words_and_whole_rounds_are_interchangeable(rank_t *rank)
{
    static const uint64_t sizes[] = {5, 1000, 4099};
    pair_t pair = open_packets(rank);
    const layout_t *layouts[] = {&one_block, &three_blocks};
    for (size_t layout = 0; layout < COUNT(layouts); layout++) {
        script_t *script = script_new(&pair);
        for (uint64_t i = 0; i < 3 * COUNT(sizes); i++) {
            add_local(script, &pair, i % 3 == 0 ? OP_SEND : OP_SEND_WORDS, SOURCE + i,
                      sizes[i / 3]);
            add_local(script, &pair, i % 3 == 1 ? OP_RECEIVE : OP_RECEIVE_WORDS, INBOX + i * 8192,
                      sizes[i / 3]);
        }
        run_against_model(&pair, layouts[layout], script);
    }
}

static void round_fills_the_whole_buffer(rank_t *rank)
{
    /* No multiple of the slices' alignment, so the library must round each slice up. */
    enum {
        BYTES = 3 * 4096 + 1
    };
    pair_t pair = pair_open(rank, (pair_options_t){.count = 3, .packet_bytes = BYTES});
    script_t *script = script_new(&pair);
    script->rounds = 4;
    add_packet_exchange(script, &pair, BYTES);
    script_run(&pair, &three_blocks, script);
}

static void unequal_teams_exchange_varying_sizes(rank_t *rank)
{
    static const layout_t three_warps = {"three warps", TEAM_WARP, {1, {80}, 1}};
    pair_t pair = open_packets(rank);
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 200);
    script->size_seed = rank->seed;
    add_packet_exchange(script, &pair, 6000);
    /* A slice's range moves with the size, so teams must keep to one round together. */
    ADD(script, OP_BLOCKS_SYNC);
    script_give_barrier(script, rank, 3);
    ranks_meet(rank);
    script_run(&pair, rank->index == 0 ? &three_blocks : &three_warps, script);
}

static void one_way_stream_waits_for_a_slow_receiver(rank_t *rank)
{
    pair_t pair = open_packets(rank);
    script_t *script = script_new(&pair);
    script->rounds = rank_rounds(rank, 200) + 4;
    script->size_seed = rank->seed;
    if (rank->index == 0) {
        add_fill(script, &pair, SOURCE, 2000);
        add_local(script, &pair, OP_SEND, SOURCE, 2000);
    } else {
        ADD(script, OP_DELAY, .value = 50000);
        add_local(script, &pair, OP_RECEIVE, INBOX, 2000);
        add_verify(script, &pair, INBOX, 2000);
    }
    script_run(&pair, rank->index == 0 ? &one_thread : &one_block, script);
}

static void sender_is_two_rounds_ahead_without_a_receiver(rank_t *rank)
{
    pair_t pair = open_packets(rank);
    region_reset(&pair);
    RUN(&pair, &one_block, OP_SEND, .local = pair.local, .bytes = 100);
    RUN(&pair, &one_block, OP_SEND, .local = pair.local, .bytes = 200);
    ranks_meet(rank);
    script_t *script = script_new(&pair);
    for (uint64_t bytes = 100; bytes <= 200; bytes += 100) {
        add_local(script, &pair, OP_RECEIVE, INBOX + bytes, bytes);
        add_verify(script, &pair, INBOX + bytes, bytes);
    }
    script_run(&pair, &one_block, script);
}

static void relay_sees_a_failed_read_before_it_writes(rank_t *rank)
{
    pair_t pair = open_packets(rank);
    ccomm_team_t thread = ccomm_team_thread();
    uint64_t word;
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(20)));
    if (rank->index == 0) {
        ccomm_packet_round_t in = ccomm_packets_begin_receive(thread, pair.packets, sizeof word);
        ccomm_packet_round_t out = ccomm_packets_begin_send(thread, pair.packets, sizeof word);
        ccomm_packets_read(&in, 0);
        check_equal(in.status, CCOMM_ERR_TIMEOUT);
        check_equal(ccomm_packets_end_receive(thread, &in), CCOMM_ERR_TIMEOUT);
        ccomm_packets_end_send(thread, &out);
    }
    ranks_meet(rank);
    if (rank->index == 1)
        check_equal(ccomm_packets_receive(thread, pair.packets, &word, sizeof word),
                    CCOMM_ERR_TIMEOUT);
}

const rank_test_t packet_tests[] = {
    {RANK_TEST(odd_rounds_arrive_for_every_team), .kinds = BOTH_KINDS},
    {RANK_TEST(words_and_whole_rounds_are_interchangeable), .kinds = BOTH_KINDS},
    {RANK_TEST(round_fills_the_whole_buffer), .kinds = BOTH_KINDS},
    {RANK_TEST(unequal_teams_exchange_varying_sizes), .kinds = BOTH_KINDS},
    {RANK_TEST(one_way_stream_waits_for_a_slow_receiver), .kinds = BOTH_KINDS},
    {RANK_TEST(sender_is_two_rounds_ahead_without_a_receiver), .kinds = BOTH_KINDS},
    {RANK_TEST(relay_sees_a_failed_read_before_it_writes), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_CPU},
    {0},
};
