/* Counters that wrap, and graphs that replay across the wrap. */
#include "channels/pair.h"
#include "channels/suites.h"

#define BELOW_2_TO_THE_31 "CCOMM_COUNTER_START=2147483640"
#define BELOW_2_TO_THE_32 "CCOMM_COUNTER_START=4294967288"
#define BELOW_2_TO_THE_64 "CCOMM_COUNTER_START=-8"

enum {
    ROUNDS_TO_WRAP = 8
};

/* On the CPU there are no graphs, and every launch is eager. */
static void replay_among_eager_launches(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.ring_depth = 4, .packet_bytes = 1024});
    script_t *script = script_new(&pair);
    script->next_round = ccomm_ref_at(pair.local, REGION_BYTES - 8).address;
    script->size_seed = rank->seed;
    add_exchange(script, &pair, 1000);
    add_packet_exchange(script, &pair, 1000);
    launch_t *launch = script_start(&pair, &one_block, script);
    launch_wait(launch);
    ranks_meet(rank);
    launch_capture(launch);
    ranks_meet(rank);

    unsigned launches =
        ROUNDS_TO_WRAP + rank_rounds(rank, rank->on_gpu || rank->mixed ? 1200 : 100);
    for (unsigned i = 1; i < launches; i++) {
        check_note("launch %u", i);
        launch_again(launch, (i + (unsigned)rank->index) % 7 != 0);
        launch_wait(launch);
    }
    ranks_meet(rank);
    launch_finish(launch);
    uint64_t rounds;
    check_ok(ccomm_memory_read(pair.mine, REGION_BYTES - 8, &rounds, sizeof rounds));
    check_equal(rounds, launches);
}

static void wait_across_the_wrap_needs_a_signal(rank_t *rank)
{
    pair_t pair = pair_open(rank, (pair_options_t){.with_self = true});
    script_t *script = script_new(&pair);
    script->rounds = 2 * ROUNDS_TO_WRAP;
    ADD(script, OP_POLL, .expect = CCOMM_PENDING);
    ADD(script, OP_SIGNAL);
    ADD(script, OP_WAIT);
    script_run(&pair, &one_thread, script);
}

/* Plants what long rounds would have left 2^31 rounds ago, and then keeps rounds short till then.
 */
static void packets_from_before_the_wrap_are_not_taken_again(rank_t *rank)
{
    enum {
        BYTES = 1024,
        HALF_BYTES = 2 * BYTES
    };
    pair_t pair = pair_open(rank, (pair_options_t){.packet_bytes = BYTES});
    check_equal(pair.packets.slice_bytes, BYTES);
    for (uint64_t half = 0; half < 2; half++)
        RUN(&pair, &one_block, OP_FILL, .bytes = HALF_BYTES, .value = (half + 1) << 32,
            .local = ccomm_ref_at(ccomm_local(pair.packets.inbound), half * HALF_BYTES),
            .repeats_value = true);
    ranks_meet(rank);

    script_t *script = script_new(&pair);
    for (int round = 0; round < ROUNDS_TO_WRAP + 2; round++) {
        uint64_t bytes = round < ROUNDS_TO_WRAP ? 8 : BYTES;
        if (rank->index == 0 && round >= ROUNDS_TO_WRAP)
            ADD(script, OP_DELAY, .value = MILLISECONDS(5));
        add_packet_exchange(script, &pair, bytes);
    }
    script_run(&pair, &one_block, script);
}

#define WRAP_TEST(title, function, start) \
    .name = (title), .body = (function), .kinds = BOTH_KINDS, .environment = (start)

const rank_test_t wrap_tests[] = {
    {WRAP_TEST("replays_cross_the_31_bit_wrap", replay_among_eager_launches, BELOW_2_TO_THE_31)},
    {WRAP_TEST("replays_cross_the_32_bit_wrap", replay_among_eager_launches, BELOW_2_TO_THE_32)},
    {WRAP_TEST("replays_cross_the_64_bit_wrap", replay_among_eager_launches, BELOW_2_TO_THE_64)},
    {RANK_TEST(wait_across_the_wrap_needs_a_signal), .ranks = 1, .kinds = BOTH_KINDS,
     .environment = BELOW_2_TO_THE_64},
    {RANK_TEST(packets_from_before_the_wrap_are_not_taken_again), .kinds = BOTH_KINDS,
     .environment = BELOW_2_TO_THE_31},
    {0},
};
