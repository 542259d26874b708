/* What a receiver refuses, and how a connection fails. */
#include <errno.h>
#include <unistd.h>

#include "base/socket.h"
#include "links/tcp/frame.h"
#include "tcp/pair.h"
#include "tcp/suites.h"

static void refused_request_touches_nothing_and_fails_only_its_queue(void **state)
{
    (void)state;
    connect_on_loopback();
    uint32_t shared = ends[1].mine[GPU].key;
    uint32_t never_shared = node_alloc(&nodes[1], 64, CCOMM_MEMORY_HOST)->key;
    cc_region_t *closed = node_alloc(&nodes[1], 64, CCOMM_MEMORY_HOST);
    node_export(ends[1].endpoint, closed);
    assert_int_equal(tcp->deregister_mr(nodes[1].link, closed, false), CC_IDLE);
    const struct {
        cc_operation_t operation;
        uint32_t key;
        uint64_t offset;
        uint64_t bytes;
        ccomm_status_t status;
        const char *mention;
    } rows[] = {
        {CC_PUT, 99, 0, 8, CCOMM_ERR_LINK, "never shared"},
        {CC_PUT, never_shared, 0, 8, CCOMM_ERR_LINK, "never shared"},
        {CC_GET, never_shared, 0, 8, CCOMM_ERR_LINK, "never shared"},
        {CC_VALUE, closed->key, 0, 8, CCOMM_ERR_LINK, "is closed"},
        {CC_PUT, shared, REGION_BYTES - 100, 101, CCOMM_ERR_RANGE, "refused 101 bytes"},
        {CC_GET, shared, REGION_BYTES, 1, CCOMM_ERR_RANGE, "range"},
        {CC_PUT, shared, UINT64_MAX - 3, 8, CCOMM_ERR_RANGE, "range"},
        {CC_VALUE, shared, 4, 8, CCOMM_ERR_LINK, "aligned"},
        {CC_PACKETS, shared, 0, 12, CCOMM_ERR_LINK, "aligned"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        cc_region_t forged = {.remote_key = rows[i].key};
        cc_region_t *local = rows[i].operation == CC_VALUE ? NULL : &ends[0].mine[HOST];
        cc_transfer_t transfers[] = {
            {&forged, local, rows[i].offset, {0}, rows[i].bytes, rows[i].operation},
            {&ends[0].theirs[HOST], &ends[0].mine[HOST], 0, {0}, 8, CC_PUT}};
        cc_link_queue_t *queue = node_queue(ends[0].endpoint);
        post(queue, transfers, COUNT_OF(transfers));
        assert_fails(flush(queue), rows[i].status, rows[i].mention);
        assert_int_equal(tcp->queue_close(queue), CC_IDLE);
        carry(ends[0].queue, plan(0, CC_GET, GPU, GPU, 1024 + i, 1));
    }
    check_all_memory();
}

static void send_frame(int fd, cc_tcp_frame_t frame)
{
    unsigned char header[CC_TCP_HEADER_BYTES];
    cc_tcp_frame_encode(&frame, header);
    assert_int_equal(send(fd, header, sizeof header, MSG_NOSIGNAL), sizeof header);
}

static bool is_cut_off(int fd)
{
    ssize_t received = recv(fd, seen, sizeof seen, MSG_DONTWAIT);
    return received == 0 || (received < 0 && errno != EAGAIN);
}

static void garbage_ends_only_its_own_socket(void **state)
{
    (void)state;
    connect_on_loopback();
    const cc_tcp_frame_t rows[] = {
        {0},
        {.type = CC_TCP_PUT, .key = 1, .bytes = CC_TCP_MAX_PAYLOAD + 1},
        {.type = CC_TCP_VALUE, .key = 1, .bytes = 0, .offset = REGION_BYTES},
        {.type = CC_TCP_REFUSAL, .queue = 1, .value = 99},
        {.type = CC_TCP_GET_RESPONSE, .bytes = 16, .value = 1}, /* More than was asked for. */
        {.type = CC_TCP_GET_RESPONSE, .bytes = 0, .value = 1},  /* None, without a refusal. */
        {.type = CC_TCP_GET_RESPONSE, .bytes = 8, .value = 2},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        int fd;
        end_t end = {.endpoint = node_open_to_socket(&nodes[0], &fd)};
        cc_region_t remote = node_export(end.endpoint, &ends[0].mine[GPU]);
        end.queue = node_queue(end.endpoint);
        post(end.queue, &(cc_transfer_t){&remote, &ends[0].mine[HOST], 0, {0}, 8, CC_GET}, 1);
        send_frame(fd, rows[i]);
        assert_fails(flush(end.queue), CCOMM_ERR_LINK, "rank 1 sent");
        UNTIL(is_cut_off(fd));
        close_end(&end);
        close(fd);
        carry(ends[0].queue, plan(0, CC_PUT, GPU, GPU, i, 1));
    }
    check_all_memory();
}

static void peer_with_too_many_open_reads_is_cut_off(void **state)
{
    (void)state;
    int fd;
    ends[0].endpoint = node_open_to_socket(&nodes[0], &fd);
    for (int i = 0; i <= CC_TCP_MAX_READS; i++)
        send_frame(fd, (cc_tcp_frame_t){.type = CC_TCP_GET});
    UNTIL(is_cut_off(fd));
    close(fd);
}

static void region_deregistered_within_a_payload_takes_no_more_of_it(void **state)
{
    (void)state;
    int fd;
    cc_region_t *region = &ends[0].mine[HOST];
    ends[0].endpoint = node_open_to_socket(&nodes[0], &fd);
    node_export(ends[0].endpoint, region);
    static const char zeros[20000];
    send_frame(fd, (cc_tcp_frame_t){CC_TCP_PUT, 7, region->key, 2 * sizeof zeros, 0, 0});
    assert_int_equal(write(fd, zeros, sizeof zeros), sizeof zeros);
    memset(expected[0][HOST], 0, sizeof zeros);
    UNTIL(holds_expected(0, HOST, 0, sizeof zeros));

    assert_int_equal(tcp->deregister_mr(nodes[0].link, region, false), CC_IDLE);
    assert_int_equal(write(fd, zeros, sizeof zeros), sizeof zeros);
    send_frame(fd, (cc_tcp_frame_t){.type = CC_TCP_GET});
    UNTIL(recv(fd, seen, (size_t)2 * CC_TCP_HEADER_BYTES, MSG_PEEK) == 2L * CC_TCP_HEADER_BYTES);
    cc_tcp_frame_t first;
    assert_true(cc_tcp_frame_parse(seen, &first));
    assert_int_equal(first.type, CC_TCP_REFUSAL);
    check_all_memory();
    close(fd);
}

static void wrong_offer_fails_the_dial_and_does_not_stall_the_listener(void **state)
{
    (void)state;
    start_ranks("127.0.0.1");
    cc_writer_t offers[NODES] = {{0}};
    for (int i = 0; i < NODES; i++)
        ends[i].endpoint = node_offer(&nodes[i], i, !i, ranks[i].bootstrap, &offers[i]);
    assert_fails(tcp->endpoint_connect(ends[1].endpoint, &(cc_reader_t){0}), CCOMM_ERR_LINK,
                 "malformed");

    offers[0].data[0] ^= 1;
    cc_reader_t offer = cc_reader_of(&offers[0]);
    assert_ok(tcp->endpoint_connect(ends[1].endpoint, &offer));
    cc_writer_free(&offers[0]);
    ccomm_status_t status;
    UNTIL((status = tcp->endpoint_test(ends[1].endpoint)) != CCOMM_PENDING);
    assert_fails(status, CCOMM_ERR_LINK, "cannot reach rank 0");
    assert_ok(tcp->endpoint_test(ends[0].endpoint));
    assert_fails(
        tcp->queue_open(ends[0].endpoint, &(cc_link_queue_params_t){0}, &offers[0], &ends[0].queue),
        CCOMM_ERR_LINK, "rank 1 has not");
}

int run_guard_tests(void)
{
    const struct CMUnitTest tests[] = {
        TEST(refused_request_touches_nothing_and_fails_only_its_queue),
        TEST(garbage_ends_only_its_own_socket),
        TEST(peer_with_too_many_open_reads_is_cut_off),
        TEST(region_deregistered_within_a_payload_takes_no_more_of_it),
        TEST(wrong_offer_fails_the_dial_and_does_not_stall_the_listener),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
