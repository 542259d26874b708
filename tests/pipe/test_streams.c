/* What pipes deliver. */
#include "pipe/ends.h"

enum {
    SMALL = 4096,
    LARGE = 32 << 10,
};

static const crew_t crews[] = {
    {"a large block", TEAM_BLOCK, 512, 3},
    {"a thread", TEAM_THREAD, 1, 1},
    {"a warp", TEAM_WARP, 64, 1},
    {"a block with a short warp", TEAM_BLOCK, 99, 2},
    {"a short warp", TEAM_WARP, 7, 1},
    {"three warps", TEAM_LATE_WARPS, 128, 2},
    {"a block of 5 threads", TEAM_BLOCK, 5, 3},
};

static ends_t open_random(rank_t *rank, size_t capacity, int streams, unsigned rounds)
{
    ends_t ends = ends_open(rank, capacity, streams);
    ends.traffic.random_sizes = ends.traffic.misaligned = true;
    ends.traffic.rounds = rank_rounds(rank, rounds);
    return ends;
}

static void run_with_unequal_teams(const ends_t *ends)
{
    for (size_t i = 0; i < COUNT(crews); i++) {
        const crew_t *crew = &crews[(i + (size_t)ends->rank->index) % COUNT(crews)];
        check_note("%s", crew->name);
        ends_run(ends, crew);
    }
    check_equal(ends_rounds_done(ends), COUNT(crews) * ends->traffic.rounds);
}

static void random_messages_cross_unequal_teams(rank_t *rank)
{
    ends_t ends = open_random(rank, LARGE, 1, 12);
    call_t send = {CALL_SEND, .bytes = MAX_MESSAGE_BYTES};
    call_t receive = {CALL_RECEIVE, .bytes = MAX_MESSAGE_BYTES};
    SET_CALLS(&ends, rank->index ? receive : send, rank->index ? send : receive);
    run_with_unequal_teams(&ends);
}

static void registers_and_memory_serve_each_other(rank_t *rank)
{
    ends_t ends = open_random(rank, LARGE, 1, 12);
    SET_CALLS(&ends, {rank->index ? CALL_SEND : CALL_WRITE, .bytes = LARGE},
              {rank->index ? CALL_RECEIVE : CALL_READ, .bytes = LARGE},
              {CALL_WRITE, .bytes = SMALL}, {CALL_READ, .bytes = SMALL});
    run_with_unequal_teams(&ends);
}

static void sender_runs_many_laps_ahead_of_no_reply(rank_t *rank)
{
    ends_t ends = open_random(rank, 1024, 1, 400);
    SET_CALLS(&ends, {rank->index ? CALL_RECEIVE : CALL_SEND, .bytes = 3000});
    ends_run(&ends, &whole_block);
    check_equal(ends_rounds_done(&ends), ends.traffic.rounds);
}

static void special_payloads_arrive_bit_for_bit(rank_t *rank)
{
    ends_t ends = ends_open(rank, SMALL, 1);
    ends.traffic.rounds = 5;
    SET_CALLS(&ends, {CALL_SENDRECV, SMALL, .receive_bytes = SMALL});
    for (payload_t payload = PAYLOAD_ZEROS; payload < PAYLOAD_KINDS; payload++) {
        check_note("payload %d", payload);
        ends.traffic.payload = payload;
        ends_run(&ends, &crews[rank->index]);
    }
}

static void send_receive_takes_unequal_directions_beyond_the_capacity(rank_t *rank)
{
    const uint64_t sizes[] = {MAX_MESSAGE_BYTES, 20001};
    ends_t ends = open_random(rank, SMALL, 2, 20);
    SET_CALLS(&ends, {CALL_SENDRECV, sizes[rank->index], .receive_bytes = sizes[rank->peer]});
    ends_run(&ends, &whole_block);
}

static void ring_of_unequal_pipes_sends_and_receives_at_once(rank_t *rank)
{
    const size_t capacities[] = {512, SMALL, 2048};
    ends_t ends =
        ends_open_ring(rank, capacities[rank->index], capacities[(rank->index + 2) % 3], 1);
    ends.traffic.rounds = 2;
    SET_CALLS(&ends, {CALL_SENDRECV, 10007, .receive_bytes = 10007});
    ends_run(&ends, &crews[rank->index]);
}

static void values_travel_around_a_ring_in_registers(rank_t *rank)
{
    ends_t ends = open_random(rank, LARGE, 1, 6);
    if (rank->index == 0)
        SET_CALLS(&ends, {CALL_SEND, .bytes = LARGE}, {CALL_RECEIVE, LARGE, .flips = 2});
    else
        SET_CALLS(&ends, {CALL_FORWARD, LARGE, .flips = (uint32_t)rank->index - 1});
    run_with_unequal_teams(&ends);
}

static void slices_share_a_message(rank_t *rank)
{
    ends_t ends = open_random(rank, SMALL, 3, 30);
    ends.traffic.sliced = true;
    SET_CALLS(&ends, {CALL_SENDRECV, LARGE, .receive_bytes = LARGE},
              {CALL_WRITE, .bytes = SMALL * (uint64_t)3},
              {CALL_READ, .bytes = SMALL * (uint64_t)3});
    ends_run(&ends, &crews[(size_t)rank->index * 2]);
}

static void one_team_sends_while_another_receives(rank_t *rank)
{
    ends_t ends = open_random(rank, SMALL, 1, 60);
    ends.blocks = 2;
    ends.traffic.block_per_call = true;
    SET_CALLS(&ends, {CALL_SEND, .bytes = LARGE}, {CALL_RECEIVE, .bytes = LARGE});
    ends_run(&ends, &whole_block);
}

/* Each batch leaves the receiver with another amount of credit kept back. */
static void capacity_never_waits_for_the_receiver(rank_t *rank)
{
    static const struct {
        uint64_t bytes;
        uint64_t count;
    } batches[] = {{SMALL, 1}, {0, 8},     {1, 1},   {SMALL, 1}, {513, 4},
                   {1, 7},     {SMALL, 1}, {512, 8}, {2048, 2},  {SMALL, 1}};
    ends_t ends = ends_open(rank, SMALL - 1000, 1);
    check_equal(ends.traffic.to.capacity, SMALL);
    for (size_t i = 0; i < COUNT(batches); i++) {
        ends.traffic.rounds = batches[i].count;
        if (rank->index == 0)
            RUN(&ends, {CALL_SEND, .bytes = batches[i].bytes});
        ranks_meet(rank);
        if (rank->index == 1)
            RUN(&ends, {CALL_RECEIVE, .bytes = batches[i].bytes});
        ranks_meet(rank);
    }
}

static void rank_sends_to_itself(rank_t *rank)
{
    ends_t ends = open_random(rank, SMALL, 1, 20);
    RUN(&ends, {CALL_SENDRECV, LARGE, .receive_bytes = LARGE});
}

/* On the CPU there are no graphs, and every launch is eager. */
static void replay_among_eager_launches(rank_t *rank)
{
    ends_t ends = open_random(rank, 1024, 1, 1);
    ends.traffic.rounds = 1;
    SET_CALLS(&ends, {CALL_SENDRECV, 2500, .receive_bytes = 2500});
    launch_t *launch = ends_start(&ends, &whole_block);
    launch_wait(launch);
    ranks_meet(rank);
    launch_capture(launch);
    ranks_meet(rank);

    unsigned launches = 16 + rank_rounds(rank, rank->on_gpu || rank->mixed ? 1100 : 40);
    for (unsigned i = 1; i < launches; i++) {
        check_note("launch %u", i);
        launch_again(launch, (i + (unsigned)rank->index) % 7 != 0);
        launch_wait(launch);
    }
    ranks_meet(rank);
    launch_finish(launch);
    check_equal(ends_rounds_done(&ends), launches);
}

#define REPLAY(title, start)              \
    {.name = "replay_across_" title,      \
     .body = replay_among_eager_launches, \
     .kinds = BOTH_KINDS,                 \
     .environment = "CCOMM_COUNTER_START=" start}

const rank_test_t stream_tests[] = {
    {RANK_TEST(random_messages_cross_unequal_teams), .kinds = BOTH_KINDS},
    {RANK_TEST(registers_and_memory_serve_each_other), .kinds = BOTH_KINDS},
    {RANK_TEST(sender_runs_many_laps_ahead_of_no_reply), .kinds = BOTH_KINDS},
    {RANK_TEST(special_payloads_arrive_bit_for_bit), .kinds = BOTH_KINDS},
    {RANK_TEST(send_receive_takes_unequal_directions_beyond_the_capacity), .kinds = BOTH_KINDS},
    {RANK_TEST(ring_of_unequal_pipes_sends_and_receives_at_once), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(values_travel_around_a_ring_in_registers), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(slices_share_a_message), .kinds = BOTH_KINDS},
    {RANK_TEST(one_team_sends_while_another_receives), .kinds = BOTH_KINDS},
    {RANK_TEST(capacity_never_waits_for_the_receiver), .kinds = BOTH_KINDS},
    {RANK_TEST(rank_sends_to_itself), .ranks = 1, .kinds = BOTH_KINDS},
    REPLAY("2_to_the_31", "2147483641"),
    REPLAY("2_to_the_32", "4294967289"),
    REPLAY("2_to_the_63", "9223372036854775801"),
    REPLAY("2_to_the_64", "-7"),
    {0},
};
