/* Pipes through cursors, at one end or at both. */
#include "pipe/ends.h"

enum {
    CAPACITY = 4096,
    LARGE = 32 << 10,
    SHORT_TIMEOUT_NS = 20000000,
};

static const crew_t crews[] = {
    {"a block", TEAM_BLOCK, 256, 3},
    {"a thread", TEAM_THREAD, 1, 1},
    {"a warp", TEAM_WARP, 64, 1},
    {"a block with a short warp", TEAM_BLOCK, 99, 2},
    {"three warps", TEAM_LATE_WARPS, 128, 2},
};

static ends_t open_cursors(rank_t *rank, size_t capacity, int streams)
{
    ends_t ends = ends_open(rank, capacity, streams);
    ends.traffic.by_cursor = true;
    return ends;
}

/* The ends take turns at using a cursor, which is still open when each kernel ends. */
static void run_with_and_without_cursors(ends_t *ends, unsigned rounds)
{
    ends->traffic.random_sizes = true;
    ends->traffic.rounds = rank_rounds(ends->rank, rounds);
    for (size_t i = 0; i < COUNT(crews) + 1; i++) {
        const crew_t *crew = &crews[(i + (size_t)ends->rank->index) % COUNT(crews)];
        check_note("%s", crew->name);
        ends->traffic.by_cursor = i % 3 != (size_t)ends->rank->index;
        ends->traffic.misaligned = i % 2;
        ends_run(ends, crew);
    }
    check_equal(ends_rounds_done(ends), (COUNT(crews) + 1) * ends->traffic.rounds);
}

static void cursors_and_plain_calls_serve_each_other(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    call_t send = {CALL_SEND, .bytes = 3 * CAPACITY};
    call_t receive = {CALL_RECEIVE, .bytes = 3 * CAPACITY};
    SET_CALLS(&ends, rank->index ? receive : send, rank->index ? send : receive,
              {CALL_WRITE, .bytes = CAPACITY}, {CALL_READ, .bytes = CAPACITY});
    run_with_and_without_cursors(&ends, 8);
}

static void cursors_of_slices_forward_from_registers(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 3);
    ends.traffic.sliced = true;
    if (rank->index == 0)
        SET_CALLS(&ends, {CALL_SEND, .bytes = 3 * CAPACITY},
                  {CALL_RECEIVE, 3 * CAPACITY, .flips = 1});
    else
        SET_CALLS(&ends, {CALL_FORWARD, .bytes = 3 * CAPACITY});
    run_with_and_without_cursors(&ends, 4);
}

/* No barrier lies between the pieces, so members get ahead of each other as far as credit allows.
 */
static void cursor_streams_for_many_laps(rank_t *rank)
{
    static const uint32_t pieces[] = {48, 1536, 1001, CAPACITY};
    ends_t ends = open_cursors(rank, CAPACITY, 1);
    for (size_t i = 0; i < COUNT(pieces); i++) {
        check_note("pieces of %u", pieces[i]);
        SET_CALLS(&ends,
                  {rank->index ? CALL_RECEIVE : CALL_SEND, pieces[i] * (uint64_t)24,
                   .piece_bytes = pieces[i]},
                  {CALL_CLOSE_CURSOR, .bytes = 0}, {CALL_FLUSH, .bytes = 0});
        ends_run(&ends, &crews[0]);
    }
}

static void capacity_never_waits_for_a_cursor(rank_t *rank)
{
    static const uint32_t pieces[] = {CAPACITY, 512, 2048, 1024, CAPACITY};
    ends_t ends = open_cursors(rank, CAPACITY, 1);
    for (size_t i = 0; i < COUNT(pieces); i++)
        RUN(&ends, {CALL_SEND, .bytes = 1}, {CALL_RECEIVE, .bytes = 1},
            {CALL_SEND, CAPACITY, .piece_bytes = pieces[i]},
            {CALL_RECEIVE, CAPACITY, .piece_bytes = pieces[i]});
}

static void cursor_keeps_its_failure(rank_t *rank)
{
    static const struct {
        call_t call;
        const char *mention;
    } rows[] = {
        {{CALL_SEND, 16, .expect = CCOMM_ERR_INVALID, .null_data = true}, "null"},
        {{CALL_RECEIVE, 16, .expect = CCOMM_ERR_INVALID, .null_data = true}, "null"},
        {{CALL_WRITE, CAPACITY + 1, .expect = CCOMM_ERR_RANGE}, "4097 bytes*takes 4096"},
        {{CALL_READ, CAPACITY + 1, .expect = CCOMM_ERR_RANGE}, "4097 bytes*takes 4096"},
        {{CALL_WRITE, CAPACITY, .expect = CCOMM_ERR_INVALID, .skips_a_step = true}, "every step"},
        {{CALL_RECEIVE, 32, .expect = CCOMM_ERR_MISMATCH}, "receives 32 bytes*sent 16"},
        {{CALL_SEND, LARGE, .expect = CCOMM_ERR_TIMEOUT}, "room to send"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_note("row %zu", i);
        ranks_connect(rank);
        ends_t ends = open_cursors(rank, CAPACITY, 1);
        ccomm_status_t status = rows[i].call.expect;
        RUN(&ends, {CALL_SEND, .bytes = 16}, {CALL_FLUSH, .bytes = 0});
        if (status == CCOMM_ERR_TIMEOUT)
            check_ok(ccomm_comm_set_timeout(rank->comm, SHORT_TIMEOUT_NS));
        RUN(&ends, rows[i].call, {CALL_SEND, 16, .expect = status},
            {CALL_RECEIVE, 16, .expect = status},
            {CALL_RECEIVE, 16, .expect = status, .bypasses_cursor = true});
        check_fails(ccomm_comm_error(rank->comm, NULL), status, rows[i].mention);
        RUN(&ends, {CALL_FORWARD, 16, .expect = status});
    }
}

static void plain_call_beside_a_cursor_is_reported(rank_t *rank)
{
    ends_t ends = open_cursors(rank, CAPACITY, 1);
    RUN(&ends, {CALL_SEND, .bytes = 16}, {CALL_RECEIVE, 16, .bypasses_cursor = true},
        {CALL_CLOSE_CURSOR, .bytes = 0});
    RUN(&ends, {CALL_SEND, 16, .bypasses_cursor = true}, {CALL_SEND, .bytes = 16},
        {CALL_CLOSE_CURSOR, .expect = CCOMM_ERR_INVALID});
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_INVALID, "close the cursor first");
}

static void cursor_needs_a_stream_for_each_slice(rank_t *rank)
{
    ends_t ends = open_cursors(rank, CAPACITY, 2);
    ends.traffic.sliced = true;
    ends.blocks = 3;
    RUN(&ends, {CALL_SEND, 1024, .expect = CCOMM_ERR_RANGE},
        {CALL_FORWARD, 1024, .expect = CCOMM_ERR_RANGE});
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_RANGE, "no slice 2");
}

const rank_test_t cursor_tests[] = {
    {RANK_TEST(cursors_and_plain_calls_serve_each_other), .kinds = BOTH_KINDS},
    {RANK_TEST(cursors_of_slices_forward_from_registers), .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_streams_for_many_laps), .kinds = BOTH_KINDS},
    {.name = "cursor_streams_across_2_to_the_32",
     .body = cursor_streams_for_many_laps,
     .kinds = BOTH_KINDS,
     .environment = "CCOMM_COUNTER_START=4294967289"},
    {RANK_TEST(capacity_never_waits_for_a_cursor), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_keeps_its_failure), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(plain_call_beside_a_cursor_is_reported), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(cursor_needs_a_stream_for_each_slice), .ranks = 1, .kinds = BOTH_KINDS},
    {0},
};
