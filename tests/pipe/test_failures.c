/* How pipes fail: unequal lengths, misuse, deadlines, aborts and lost peers. */
#include "pipe/ends.h"

enum {
    CAPACITY = 4096,
    SHORT_TIMEOUT_NS = 20000000,
};

static void check_error(const rank_t *rank, ccomm_status_t status, const char *mention)
{
    check_fails(ccomm_comm_error(rank->comm, NULL), status, mention);
}

static void check_poisoned(ends_t *ends, ccomm_status_t status)
{
    ends->traffic.rounds = 1;
    RUN(ends, {CALL_SEND, 8, .expect = status}, {CALL_RECEIVE, 8, .expect = status},
        {CALL_FORWARD, 8, .expect = status}, {CALL_FLUSH, .expect = status});
}

static void unequal_lengths_are_detected(rank_t *rank)
{
    static const uint64_t lengths[][2] = {{100, 101},        {0, 1},         {1, 0},
                                          {16, CAPACITY},    {CAPACITY, 16}, {5000, CAPACITY},
                                          {CAPACITY, 50000}, {6000, 6001}};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        check_note("row %zu", i);
        ends_t ends = ends_open(rank, CAPACITY, 1);
        uint64_t bytes = lengths[i][rank->index];
        if (rank->index == 0) {
            RUN(&ends, {CALL_SEND, .bytes = bytes}, {CALL_FLUSH, .bytes = 0});
        } else {
            RUN(&ends,
                {i % 4 == 1 ? CALL_READ : CALL_RECEIVE, bytes, .expect = CCOMM_ERR_MISMATCH});
            check_error(rank, CCOMM_ERR_MISMATCH, "pipe stream*receives 101 bytes*rank 0 sent 100");
            check_poisoned(&ends, CCOMM_ERR_MISMATCH);
        }
        ranks_meet(rank);
    }
}

static void misuse_is_refused_and_poisons(rank_t *rank)
{
    static const struct {
        call_t call;
        const char *mention;
    } rows[] = {
        {{CALL_SEND, 8, .expect = CCOMM_ERR_INVALID, .null_data = true}, "null"},
        {{CALL_RECEIVE, 8, .expect = CCOMM_ERR_INVALID, .null_data = true}, "null"},
        {{CALL_SENDRECV, 0, 8, .expect = CCOMM_ERR_INVALID, .null_data = true}, "null"},
        {{CALL_WRITE, CAPACITY + 1, .expect = CCOMM_ERR_RANGE}, "4097 bytes*takes 4096"},
        {{CALL_READ, CAPACITY + 1, .expect = CCOMM_ERR_RANGE}, "4097 bytes*takes 4096"},
        {{CALL_WRITE, CAPACITY, .expect = CCOMM_ERR_INVALID, .skips_a_step = true}, "every step"},
        {{CALL_READ, CAPACITY, .expect = CCOMM_ERR_INVALID, .skips_a_step = true}, "every step"},
        {{CALL_WRITE, 8, .expect = CCOMM_ERR_INVALID, .bad_depth = true}, "depth"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_note("row %zu", i);
        ranks_connect(rank);
        ends_t ends = ends_open(rank, CAPACITY, 1);
        RUN(&ends, {CALL_SEND, .bytes = CAPACITY}, {CALL_FLUSH, .bytes = 0}, rows[i].call);
        check_error(rank, rows[i].call.expect, rows[i].mention);
        check_poisoned(&ends, rows[i].call.expect);
    }
}

static void stream_past_the_end_is_refused(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 2);
    ends.traffic.first_stream = 2;
    ends.blocks = 1;
    check_poisoned(&ends, CCOMM_ERR_INVALID);
    check_error(rank, CCOMM_ERR_RANGE, "index 2");
    ends.traffic.first_stream = 0;
    RUN(&ends, {CALL_SENDRECV, 100, .receive_bytes = 100});
}

static void more_slices_than_streams_are_refused(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 2);
    ends.traffic.sliced = true;
    ends.blocks = 3;
    RUN(&ends, {CALL_SEND, 1000, .expect = CCOMM_ERR_RANGE});
    check_error(rank, CCOMM_ERR_RANGE, "no slice 2");
}

static void receive_times_out_and_refuses_the_late_message(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    if (rank->index == 0) {
        check_ok(ccomm_comm_set_timeout(rank->comm, SHORT_TIMEOUT_NS));
        RUN(&ends, {CALL_RECEIVE, CAPACITY, .expect = CCOMM_ERR_TIMEOUT});
        check_error(rank, CCOMM_ERR_TIMEOUT, "from rank 1 on pipe stream");
    }
    ranks_meet(rank);
    if (rank->index == 1)
        RUN(&ends, {CALL_SEND, .bytes = 8}, {CALL_FLUSH, .bytes = 0});
    ranks_meet(rank);
    if (rank->index == 0)
        check_poisoned(&ends, CCOMM_ERR_TIMEOUT);
}

static void send_times_out_without_a_receiver(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    check_ok(ccomm_comm_set_timeout(rank->comm, SHORT_TIMEOUT_NS));
    RUN(&ends, {CALL_SEND, MAX_MESSAGE_BYTES, .expect = CCOMM_ERR_TIMEOUT});
    check_error(rank, CCOMM_ERR_TIMEOUT, "room to send to rank*ccomm_pipe_send_receive");
}

static void abort_ends_traffic_that_never_stalls(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    ends.traffic.rounds = UINT64_MAX;
    ends.traffic.ends_with = CCOMM_ERR_ABORTED;
    SET_CALLS(&ends, {CALL_SENDRECV, 8, .receive_bytes = 8});
    launch_t *launch = ends_start(&ends, &whole_block);
    sleep_us(2000);
    check(launch_is_running(launch));
    check_ok(ccomm_comm_abort(rank->comm));
    launch_finish(launch);
}

static void abort_ends_both_ends_waits(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    ccomm_status_t status = rank->index ? CCOMM_ERR_PEER_LOST : CCOMM_ERR_ABORTED;
    SET_CALLS(&ends, {CALL_FORWARD, CAPACITY, .expect = status});
    launch_t *launch = ends_start(&ends, &whole_block);
    ranks_meet(rank);
    if (rank->index == 0)
        check_ok(ccomm_comm_abort(rank->comm));
    launch_finish(launch);
    check_error(rank, status, "");
}

static void flushed_message_outlives_a_close(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    if (rank->index == 1) {
        RUN(&ends, {CALL_SEND, .bytes = CAPACITY}, {CALL_FLUSH, .bytes = 0});
        check_ok(ccomm_pipe_set_close(ends.set));
        check_fails(ccomm_pipe_set_handle(ends.set, &ends.traffic.to), CCOMM_ERR_INVALID,
                    "pipe set");
    }
    ranks_meet(rank);
    if (rank->index == 0) {
        RUN(&ends, {CALL_RECEIVE, .bytes = CAPACITY},
            {CALL_RECEIVE, 8, .expect = CCOMM_ERR_PEER_LOST});
        check_error(rank, CCOMM_ERR_PEER_LOST, "rank 1 closed");
    }
}

static void killed_receiver_is_named(rank_t *rank)
{
    ends_t ends = ends_open(rank, CAPACITY, 1);
    if (rank->index == 1) {
        RUN(&ends, {CALL_RECEIVE, .bytes = 10000});
        rank_end(rank, RANK_IS_KILLED);
    }
    ends.traffic.rounds = UINT64_MAX;
    ends.traffic.ends_with = CCOMM_ERR_PEER_LOST;
    RUN(&ends, {CALL_SEND, .bytes = 10000});
    check_error(rank, CCOMM_ERR_PEER_LOST, "rank 1");
}

static ccomm_status_t try_to_open(const rank_t *rank, size_t capacity)
{
    ccomm_setup_t *setup;
    ccomm_pipe_set_t *set;
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_pipe(setup, rank->peer, capacity, NULL, &set);
    return ccomm_setup_finish(setup);
}

static void set_up_refuses_bad_and_unequal_capacities(rank_t *rank)
{
    check_fails(try_to_open(rank, 0), CCOMM_ERR_INVALID, "a pipe of 0 bytes");
    check_fails(try_to_open(rank, CCOMM_MAX_PIPE_BYTES + 1), CCOMM_ERR_LIMIT, "give 1 to");
    check_fails(try_to_open(rank, rank->index ? 512 : 1024), CCOMM_ERR_MISMATCH, "same size");
    check_ok(try_to_open(rank, 1));
}

const rank_test_t failure_tests[] = {
    {RANK_TEST(unequal_lengths_are_detected), .kinds = BOTH_KINDS},
    {RANK_TEST(misuse_is_refused_and_poisons), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(stream_past_the_end_is_refused), .kinds = BOTH_KINDS},
    {RANK_TEST(more_slices_than_streams_are_refused), .kinds = BOTH_KINDS},
    {RANK_TEST(receive_times_out_and_refuses_the_late_message), .kinds = BOTH_KINDS},
    {RANK_TEST(send_times_out_without_a_receiver), .kinds = BOTH_KINDS},
    {RANK_TEST(abort_ends_traffic_that_never_stalls), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(abort_ends_both_ends_waits), .kinds = BOTH_KINDS},
    {RANK_TEST(flushed_message_outlives_a_close), .kinds = BOTH_KINDS},
    {RANK_TEST(killed_receiver_is_named), .kinds = BOTH_KINDS, .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(set_up_refuses_bad_and_unequal_capacities)},
    {0},
};
