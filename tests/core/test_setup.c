/* Batches: their orders, their disagreements, and their ends. */
#include <stdlib.h>
#include <string.h>

#include "core/setup.h"
#include "core/suites.h"
#include "core/wire.h"

static int previous_of(const rank_t *rank)
{
    return (rank->index + rank->size - 1) % rank->size;
}

static void connect_ring_in_own_order(rank_t *rank)
{
    int peers[2] = {rank->peer, previous_of(rank)};
    wire_t wires[2];
    ccomm_setup_t *setup = begin_batch(rank, 7);
    for (int i = 0; i < 2; i++)
        wire_post(rank, setup, peers[(i + rank->index / 2) % 2], &wires[i]);
    check_ok(ccomm_setup_finish(setup));
    wires_check(rank, wires, 2);
}

static void ring_of_two_connects_in_any_order(rank_t *rank)
{
    connect_ring_in_own_order(rank);
}

static void ring_of_five_connects_in_any_order(rank_t *rank)
{
    connect_ring_in_own_order(rank);
}

static void *finish_well(void *setup)
{
    check_ok(ccomm_setup_finish(setup));
    return NULL;
}

/* Each edge of the ring has a batch of its own, tagged by the rank that it leaves. */
static void post_edges(const rank_t *rank, ccomm_setup_t *setups[2], wire_t wires[2])
{
    setups[0] = begin_batch(rank, (uint32_t)rank->index);
    setups[1] = begin_batch(rank, (uint32_t)previous_of(rank));
    wire_post(rank, setups[0], rank->peer, &wires[0]);
    wire_post(rank, setups[1], previous_of(rank), &wires[1]);
}

static void ring_connects_from_a_thread_for_each_edge(rank_t *rank)
{
    ccomm_setup_t *setups[2];
    wire_t wires[2];
    post_edges(rank, setups, wires);
    pthread_t other = thread_start(finish_well, setups[0]);
    finish_well(setups[1]);
    pthread_join(other, NULL);
    wires_check(rank, wires, 2);
}

static void finishing_one_batch_advances_the_others(rank_t *rank)
{
    ccomm_setup_t *setups[2];
    wire_t wires[2];
    post_edges(rank, setups, wires);
    check_ok(ccomm_setup_start(setups[1]));
    finish_well(setups[0]);
    finish_well(setups[1]);
    wires_check(rank, wires, 2);
}

static void one_thread_drives_several_ranks_of_one_context(rank_t *rank)
{
    enum {
        RANKS = 2
    };
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.size = RANKS;
    rank_t ranks[RANKS] = {*rank, *rank};
    check_ok(ccomm_comm_start(rank->context, &config, &ranks[0].comm));
    check_equal(ccomm_comm_test(ranks[0].comm), CCOMM_PENDING);
    check_fails(ccomm_comm_barrier(ranks[0].comm), CCOMM_ERR_INVALID, "still joining");
    config.rank = 1;
    check_ok(ccomm_comm_start(rank->context, &config, &ranks[1].comm));

    ccomm_setup_t *setups[RANKS];
    wire_t wires[RANKS];
    for (int i = 0; i < RANKS; i++) {
        await(ccomm_comm_test(ranks[i].comm) != CCOMM_PENDING);
        setups[i] = begin_batch(&ranks[i], 0);
        wire_post(&ranks[i], setups[i], 1 - i, &wires[i]);
    }
    for (int i = 0; setups[0] || setups[1]; i = 1 - i) {
        ccomm_status_t status = setups[i] ? ccomm_setup_test(setups[i]) : CCOMM_PENDING;
        sleep_us(50);
        if (status == CCOMM_PENDING)
            continue;
        check_ok(status);
        setups[i] = NULL;
    }
    /* One kernel plays both ends, so both are rank 0 to the check. */
    wires[0].peer = 0;
    wires_check(rank, wires, RANKS);
}

static void uninvolved_rank_takes_no_part(rank_t *rank)
{
    wire_t wire;
    bool involved = rank->index != 0;
    if (involved)
        wire = wire_open(rank, 3 - rank->index);
    else
        check_ok(ccomm_setup_finish(begin_batch(rank, 0)));
    wires_check(rank, &wire, involved);
}

static void batch_can_name_its_own_rank_among_others(rank_t *rank)
{
    wire_t wires[2];
    ccomm_setup_t *setup = begin_batch(rank, UINT32_MAX);
    wire_post(rank, setup, 0, &wires[0]);
    wire_post(rank, setup, 1, &wires[1]);
    check_ok(ccomm_comm_send(rank->comm, rank->peer, UINT32_MAX, "own", 4));
    check_ok(ccomm_setup_finish(setup));
    wires_check(rank, wires, 2);
    char text[4];
    check_ok(ccomm_comm_receive(rank->comm, rank->peer, UINT32_MAX, text, sizeof text));
}

/* What one end posts besides a wire. */
typedef struct extras {
    int shares;
    int imports;
    ccomm_channel_kind_t kind;
    int channels;
    size_t packet_bytes;
    int slices;
    bool closes_its_region;
} extras_t;

static ccomm_status_t finish_with(rank_t *rank, const extras_t *extras)
{
    wire_t wire;
    ccomm_packet_buffer_t *buffer = NULL;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, rank->peer, &wire);
    ccomm_channel_config_t config = {sizeof config, extras->kind, .count = extras->channels};
    if (extras->shares)
        check_ok(ccomm_setup_share(setup, rank->peer, wire.mine));
    if (extras->imports)
        check_ok(ccomm_setup_import(setup, rank->peer, &wire.theirs));
    if (extras->channels)
        check_ok(ccomm_setup_channels(setup, rank->peer, &config, &wire.set));
    config.count = extras->slices;
    if (extras->packet_bytes)
        check_ok(
            ccomm_setup_packet_buffer(setup, rank->peer, extras->packet_bytes, &config, &buffer));
    if (extras->closes_its_region)
        check_ok(ccomm_memory_close(wire.mine));
    ccomm_status_t status = ccomm_setup_finish(setup);
    check(!wire.theirs && !wire.set && !buffer);
    return status;
}

static void both_ends_report_a_disagreement_and_can_correct_it(rank_t *rank)
{
    static const struct {
        const char *mention;
        extras_t ends[2];
    } cases[] = {
        {"rank 0 shares 2", {{.shares = 1}, {0}}},
        {"rank 1 imports 2", {{0}, {.imports = 1}}},
        {"channel sets", {{.channels = 1}, {0}}},
        {"packet buffers", {{0}, {.packet_bytes = 8}}},
        {"same kind and count", {{.channels = 1}, {.channels = 2}}},
        {"same kind and count", {{.channels = 1}, {.channels = 1, .kind = CCOMM_CHANNEL_PORT}}},
        {"same kind and count", {{.packet_bytes = 8}, {.packet_bytes = 8, .slices = 2}}},
        {"same size", {{.packet_bytes = 8}, {.packet_bytes = 9}}},
        {"is closed", {{.closes_its_region = true}, {0}}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_note("case %zu", i);
        check_fails(finish_with(rank, &cases[i].ends[rank->index]),
                    cases[i].ends[0].closes_its_region ? CCOMM_ERR_INVALID : CCOMM_ERR_MISMATCH,
                    cases[i].mention);
        wire_t wire = wire_open(rank, rank->peer);
        wires_check(rank, &wire, 1);
        wire_close(&wire);
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void payloads_arrive_in_order_and_only_on_success(rank_t *rank)
{
    int sent = rank->index;
    int received[3] = {-1, -1, -1};
    ccomm_setup_t *setup = begin_batch(rank, 0);
    for (int i = 0; i < 3; i++, sent += 10) {
        int peer = i == 2 ? rank->index : rank->peer;
        check_ok(ccomm_setup_send(setup, peer, &sent, sizeof sent));
        check_ok(ccomm_setup_receive(setup, peer, &received[i], sizeof sent));
    }
    check_ok(ccomm_setup_send(setup, rank->peer, NULL, 0));
    check_ok(ccomm_setup_receive(setup, rank->peer, NULL, 0));
    check_ok(ccomm_setup_start(setup));
    check_equal(received[2], -1);
    finish_well(setup);
    check_equal(received[0], rank->peer);
    check_equal(received[1], rank->peer + 10);
    check_equal(received[2], rank->index + 20);
}

/* Trades `value`, and with `extra` also posts a receive of that length and a send of one byte. */
static ccomm_status_t trade(rank_t *rank, int value, size_t extra, int *received)
{
    char bytes[2] = "";
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_send(setup, rank->peer, &value, sizeof value));
    check_ok(ccomm_setup_receive(setup, rank->peer, received, sizeof *received));
    if (extra) {
        check_ok(ccomm_setup_send(setup, rank->peer, bytes, 1));
        check_ok(ccomm_setup_receive(setup, rank->peer, bytes, extra));
    }
    return ccomm_setup_finish(setup);
}

static void payloads_of_a_failed_batch_are_never_delivered(rank_t *rank)
{
    int received = -1;
    size_t index = (size_t)rank->index;
    check_fails(trade(rank, 1, index, &received), CCOMM_ERR_MISMATCH, "payloads");
    check_fails(trade(rank, 2, index + 1, &received), CCOMM_ERR_MISMATCH, "1 bytes*one of 2");
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_send(setup, rank->peer, &received, sizeof received));
    check_fails(ccomm_setup_receive(setup, rank->peer, NULL, 1), CCOMM_ERR_INVALID, "is null");
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_INVALID, "is null");
    check_equal(received, -1);
    check_ok(trade(rank, 3, 0, &received));
    check_equal(received, 3);
}

static void payloads_are_carried_up_to_their_limit(rank_t *rank)
{
    const size_t most = CCOMM_MAX_SETUP_BYTES;
    char *data = malloc(most);
    memset(data, rank->index, most);
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_fails(ccomm_setup_receive(setup, 0, data, SIZE_MAX), CCOMM_ERR_LIMIT, "the limit is");
    check_ok(ccomm_setup_send(setup, 0, data, most));
    check_fails(ccomm_setup_send(setup, 0, data, 1), CCOMM_ERR_LIMIT, "the limit is");
    check_equal(ccomm_setup_finish(setup), CCOMM_ERR_LIMIT);

    setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_send(setup, rank->peer, data, most));
    check_ok(ccomm_setup_receive(setup, rank->peer, data, most));
    finish_well(setup);
    for (size_t i = 0; i < most; i++)
        check_equal(data[i], rank->peer);
    free(data);
}

static void ranks_that_force_different_links_open_no_port(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.link = rank->index == 0 ? CCOMM_LINK_DMA : CCOMM_LINK_TCP;
    reconnect(rank, &config);
    check_fails(finish_with(rank, &(extras_t){0}), CCOMM_ERR_MISMATCH, "same CCOMM_LINK");
    rank->kind = CCOMM_CHANNEL_MEMORY;
    wire_t wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
}

static void peer_that_succeeded_learns_that_the_batch_failed_elsewhere(rank_t *rank)
{
    wire_t wires[2];
    if (rank->index == 0) {
        ccomm_setup_t *setup = begin_batch(rank, 0);
        wire_post(rank, setup, 1, &wires[0]);
        wire_post(rank, setup, 2, &wires[1]);
        check_fails(ccomm_setup_finish(setup), CCOMM_ERR_MISMATCH, "rank 2");
        check(!wires[0].set && !wires[0].theirs);
    } else if (rank->index == 1) {
        wires[0] = wire_open(rank, 0);
        check_ok(ccomm_comm_send(rank->comm, 2, 0, NULL, 0));
        await(channel_info(wires[0].set).status == CCOMM_ERR_PEER_LOST);
        wire_close(&wires[0]);
    } else {
        check_ok(ccomm_comm_receive(rank->comm, 1, 0, NULL, 0));
        rank->peer = 0;
        check_fails(finish_with(rank, &(extras_t){.shares = 1}), CCOMM_ERR_MISMATCH, "rank 2");
    }
    connect_ring_in_own_order(rank);
}

static void second_batch_with_a_running_tag_is_refused_alone(rank_t *rank)
{
    wire_t wire;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, rank->peer, &wire);
    if (rank->index == 0) {
        check_ok(ccomm_setup_start(setup));
        check_fails(finish_with(rank, &(extras_t){0}), CCOMM_ERR_INVALID, "different tags");
    }
    ranks_meet(rank);
    finish_well(setup);
    wires_check(rank, &wire, 1);
}

static void request_after_the_start_fails_the_batch_at_both_ends(rank_t *rank)
{
    wire_t wire;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, rank->peer, &wire);
    if (rank->index == 0) {
        check_ok(ccomm_setup_start(setup));
        check_fails(ccomm_setup_share(setup, 1, wire.mine), CCOMM_ERR_INVALID, "has started");
    }
    ranks_meet(rank);
    check_fails(ccomm_setup_finish(setup), CCOMM_ERR_INVALID, "has started");
}

/* Of three ranks, 0 has given up on 1, and can still reach 2. */
static void check_only_rank_1_is_failed(rank_t *rank)
{
    ranks_meet(rank);
    wire_t wire;
    if (rank->index != 2) {
        rank->peer = 1 - rank->index;
        check_equal(finish_with(rank, &(extras_t){0}), CCOMM_ERR_PEER_LOST);
    }
    ranks_meet(rank);
    if (rank->index != 1)
        wire = wire_open(rank, 2 - rank->index);
    wires_check(rank, &wire, rank->index != 1);
}

static void missed_deadline_fails_that_peer_for_good(rank_t *rank)
{
    ccomm_comm_config_t config = ranks_comm_config(rank);
    if (rank->index == 0)
        config.setup_timeout_ns = 2000 * MILLISECOND;
    reconnect(rank, &config);
    if (rank->index == 0) {
        check_fails(finish_with(rank, &(extras_t){0}), CCOMM_ERR_TIMEOUT,
                    "waited 2 s for rank 1*tag 0");
        ccomm_error_t error = CCOMM_ERROR_INIT;
        check_fails(ccomm_comm_error(rank->comm, &error), CCOMM_ERR_TIMEOUT, "rank 1");
        check_equal(error.peer, 1);
    }
    check_only_rank_1_is_failed(rank);
}

static void *finish_in_vain(void *setup)
{
    /* It is invalid if the batch was closed before this thread got here. */
    ccomm_status_t status = ccomm_setup_finish(setup);
    check(status == CCOMM_ERR_ABORTED || status == CCOMM_ERR_INVALID);
    return NULL;
}

static void cancel_from_another_thread_fails_the_awaited_peer(rank_t *rank)
{
    if (rank->index == 0) {
        wire_t wire;
        ccomm_setup_t *setup = begin_batch(rank, 0);
        wire_post(rank, setup, 1, &wire);
        check_ok(ccomm_setup_start(setup));
        pthread_t blocked = thread_start(finish_in_vain, setup);
        sleep_us(20000);
        check_ok(ccomm_setup_cancel(setup));
        pthread_join(blocked, NULL);
    }
    check_only_rank_1_is_failed(rank);
}

static void cancel_before_the_start_leaves_no_trace(rank_t *rank)
{
    wire_t wire;
    if (rank->index == 0) {
        ccomm_setup_t *setup = begin_batch(rank, 0);
        wire_post(rank, setup, 1, &wire);
        check_ok(ccomm_setup_cancel(setup));
    }
    wire = wire_open(rank, rank->peer);
    wires_check(rank, &wire, 1);
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void *abort_soon(void *comm)
{
    sleep_us(20000);
    check_ok(ccomm_comm_abort(comm));
    return NULL;
}

static void abort_from_another_thread_ends_batches_here_and_at_peers(rank_t *rank)
{
    /* Rank 0 awaits rank 1, which never comes, and rank 2 awaits rank 0. */
    if (rank->index == 0) {
        pthread_t aborter = thread_start(abort_soon, rank->comm);
        check_fails(finish_with(rank, &(extras_t){0}), CCOMM_ERR_ABORTED, "aborted");
        pthread_join(aborter, NULL);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_ABORTED, "rank 0 aborted");
    } else if (rank->index == 2) {
        check_fails(finish_with(rank, &(extras_t){0}), CCOMM_ERR_PEER_LOST, "rank 0");
    }
}

static void abort_while_peer_is_halfway(rank_t *rank, int stopped)
{
    wire_t wire;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    wire_post(rank, setup, rank->peer, &wire);
    if (rank->index == stopped)
        check_ok(ccomm_setup_start(setup));
    ranks_meet(rank);
    if (rank->index != stopped) {
        pthread_t aborter = thread_start(abort_soon, rank->comm);
        check_fails(ccomm_setup_finish(setup), CCOMM_ERR_ABORTED, "aborted");
        pthread_join(aborter, NULL);
    }
}

/* One end of a link calls and the other answers, so each rank takes a turn. */
static void abort_ends_a_batch_whose_peer_stopped_halfway(rank_t *rank)
{
    abort_while_peer_is_halfway(rank, 0);
    ranks_connect(rank);
    abort_while_peer_is_halfway(rank, 1);
}

/* A kind of object that the library does not know: a number, which is sent again if it is odd. */
typedef struct number_request {
    cc_request_t request;
    uint32_t value;
    uint32_t *sum; /* Null at the end that offers. */
} number_request_t;

static ccomm_status_t offer_number(cc_request_t *request, cc_connection_t *connection,
                                   cc_writer_t *offer)
{
    (void)connection;
    cc_write_u32(offer, ((number_request_t *)request)->value * (request->retry ? 100 : 1));
    return CCOMM_OK;
}

static ccomm_status_t accept_number(cc_request_t *request, cc_connection_t *connection,
                                    cc_reader_t *offer)
{
    (void)connection;
    uint32_t value = cc_read_u32(offer);
    *((number_request_t *)request)->sum += value;
    request->retry |= value % 2 != 0;
    return CCOMM_OK;
}

static ccomm_status_t make_number(cc_comm_t *comm, const void *given, cc_request_t **request)
{
    /* Its order ties with that of payloads. */
    static const cc_request_kind_t kind = {"numbers", "tells", "hears", .order = 60};
    static const cc_request_ops_t tell = {&kind, offer_number, NULL, cc_request_free,
                                          cc_request_discard};
    static const cc_request_ops_t hear = {&kind, NULL, accept_number, cc_request_free,
                                          cc_request_discard};
    (void)comm;
    number_request_t *number = malloc(sizeof *number);
    if (!number)
        return cc_fail_no_memory("a number");
    *number = *(const number_request_t *)given;
    number->request.ops = number->sum ? &hear : &tell;
    *request = &number->request;
    return CCOMM_OK;
}

static void post_number(const rank_t *rank, ccomm_setup_t *setup, number_request_t number)
{
    check_ok(cc_setup_post(__func__, setup, rank->peer, make_number, &number));
}

static void new_kind_of_request_is_matched_and_retried_alone(rank_t *rank)
{
    uint32_t sums[2] = {0};
    int received = -1;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    if (rank->index == 0) {
        post_number(rank, setup, (number_request_t){.value = 2});
        post_number(rank, setup, (number_request_t){.value = 3});
    }
    check_ok(ccomm_setup_send(setup, rank->peer, &rank->index, sizeof rank->index));
    check_ok(ccomm_setup_receive(setup, rank->peer, &received, sizeof received));
    for (int i = 0; i < 2 && rank->index == 1; i++)
        post_number(rank, setup, (number_request_t){.sum = &sums[i]});
    check_ok(ccomm_setup_finish(setup));
    check_equal(received, rank->peer);
    check_equal(sums[0], rank->index == 1 ? 2 : 0);
    check_equal(sums[1], rank->index == 1 ? 303 : 0);
}

static void kind_that_only_one_end_posts_is_named_at_both(rank_t *rank)
{
    /* Beside regions the lone kind comes last, and beside payloads it comes first. */
    for (int beside_payloads = 0; beside_payloads < 2; beside_payloads++) {
        wire_t wire;
        ccomm_setup_t *setup = begin_batch(rank, 0);
        if (beside_payloads) {
            check_ok(ccomm_setup_send(setup, rank->peer, NULL, 0));
            check_ok(ccomm_setup_receive(setup, rank->peer, NULL, 0));
        } else {
            wire_post(rank, setup, rank->peer, &wire);
        }
        if (rank->index == 0)
            post_number(rank, setup, (number_request_t){.value = 2});
        check_fails(ccomm_setup_finish(setup), CCOMM_ERR_MISMATCH,
                    rank->index == 0 ? "rank 1 hears 0 numbers, and rank 0 tells 1"
                                     : "rank 0 tells 1 numbers, and rank 1 hears 0");
    }
}

const rank_test_t setup_tests[] = {
    {RANK_TEST(ring_of_two_connects_in_any_order), .kinds = BOTH_KINDS},
    {RANK_TEST(ring_of_five_connects_in_any_order), .ranks = 5, .kinds = BOTH_KINDS},
    {RANK_TEST(ring_connects_from_a_thread_for_each_edge), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(finishing_one_batch_advances_the_others), .ranks = 3, .kinds = BOTH_KINDS},
    {RANK_TEST(one_thread_drives_several_ranks_of_one_context), .ranks = 1, .kinds = BOTH_KINDS,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(uninvolved_rank_takes_no_part), .ranks = 3},
    {RANK_TEST(batch_can_name_its_own_rank_among_others), .kinds = BOTH_KINDS},
    {RANK_TEST(both_ends_report_a_disagreement_and_can_correct_it), .kinds = BOTH_KINDS},
    {RANK_TEST(payloads_arrive_in_order_and_only_on_success)},
    {RANK_TEST(payloads_of_a_failed_batch_are_never_delivered)},
    {RANK_TEST(payloads_are_carried_up_to_their_limit)},
    {RANK_TEST(new_kind_of_request_is_matched_and_retried_alone)},
    {RANK_TEST(kind_that_only_one_end_posts_is_named_at_both)},
    {RANK_TEST(ranks_that_force_different_links_open_no_port), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_NO_COMM},
    {RANK_TEST(peer_that_succeeded_learns_that_the_batch_failed_elsewhere), .ranks = 3,
     .kinds = BOTH_KINDS},
    {RANK_TEST(second_batch_with_a_running_tag_is_refused_alone)},
    {RANK_TEST(request_after_the_start_fails_the_batch_at_both_ends)},
    {RANK_TEST(missed_deadline_fails_that_peer_for_good), .ranks = 3,
     .flags = RANKS_NO_COMM | RANKS_ONLY_CPU},
    {RANK_TEST(cancel_from_another_thread_fails_the_awaited_peer), .ranks = 3},
    {RANK_TEST(cancel_before_the_start_leaves_no_trace)},
    {RANK_TEST(abort_from_another_thread_ends_batches_here_and_at_peers), .ranks = 3},
    {RANK_TEST(abort_ends_a_batch_whose_peer_stopped_halfway), .environment = "CCOMM_LINK=tcp"},
    {0},
};
