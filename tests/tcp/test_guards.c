/* What a receiver and a listener refuse. */
#include <errno.h>
#include <unistd.h>

#include "base/socket.h"
#include "links/tcp/frame.h"
#include "links/tcp/greeting.h"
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

static int call(const cc_address_t *address)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a bad socket fails the test. */
    assert_int_equal(connect(fd, &address->any, cc_address_length(address)), 0);
    return fd;
}

static void listener_admits_only_its_peer_and_then_closes(void **state)
{
    (void)state;
    cc_address_t loopback = cc_address_loopback();
    cc_writer_t offer = {0};
    ends[0].endpoint = node_offer(&nodes[0], 0, 1, &loopback, &offer);
    cc_reader_t reader = cc_reader_of(&offer);
    cc_address_t listener = cc_address_with_port(&loopback, (uint16_t)cc_read_u32(&reader));
    uint64_t number = cc_read_u64(&reader);

    static const unsigned char other_token[CC_KEY_BYTES] = "another job's";
    const struct {
        cc_greeting_t greeting;
        const unsigned char *token;
    } rows[] = {{{number, 5, 1, 0}, other_token},
                {{number + 1, 5, 1, 0}, node_token},
                {{number, 5, 2, 0}, node_token},
                {{number, 5, 0, 1}, node_token}};
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        cc_greeter_t stranger = {.fd = call(&listener)};
        assert_ok(cc_greeter_say(&stranger, &rows[i].greeting, rows[i].token));
        ssize_t received;
        UNTIL((received = recv(stranger.fd, seen, 1, MSG_DONTWAIT)) >= 0);
        assert_int_equal(received, 0);
        close(stranger.fd);
    }

    int silent[50];
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = call(&listener);
    finish_connecting(&offer, &loopback);
    carry(ends[1].queue, plan(1, CC_PUT, GPU, GPU, 0, 19));
    check_all_memory();
    for (size_t i = 0; i < COUNT_OF(silent); i++) {
        UNTIL(is_cut_off(silent[i]));
        close(silent[i]);
    }
}

/* The listener lacks the token, so it can only send back what it hears, or use another token. */
static void caller_refuses_a_listener_that_is_not_its_peer(void **state)
{
    (void)state;
    for (int echoes = 0; echoes < 2; echoes++) {
        cc_address_t loopback = cc_address_loopback();
        cc_address_t address = loopback;
        int listener = -1;
        assert_ok(cc_socket_listen(&address, &listener));
        cc_writer_t offer = {0};
        cc_endpoint_t *caller = node_offer(&nodes[1], 1, 0, &loopback, &offer);
        cc_write_u32(&offer, cc_address_port(&address));
        cc_write_u64(&offer, 7);
        cc_reader_t reader = cc_reader_of(&offer);
        assert_ok(tcp->endpoint_connect(caller, &reader));
        cc_writer_free(&offer);

        cc_greeter_t impostor = {.fd = -1};
        UNTIL(cc_socket_accept(listener, &impostor.fd) == CCOMM_OK);
        UNTIL(tcp->endpoint_test(caller) == CCOMM_PENDING &&
              cc_greeter_hear(&impostor) == CCOMM_OK);
        cc_greeting_t heard = {.from = 1, .to = 0};
        assert_true(cc_greeting_parse(impostor.bytes, node_token, &heard));
        static const unsigned char guess[CC_KEY_BYTES] = "a guess";
        if (!echoes)
            cc_greeting_encode(&(cc_greeting_t){heard.offer, heard.challenge, 0, 1}, guess,
                               impostor.bytes);
        assert_int_equal(write(impostor.fd, impostor.bytes, CC_GREETING_BYTES), CC_GREETING_BYTES);
        ccomm_status_t status;
        UNTIL((status = tcp->endpoint_test(caller)) != CCOMM_PENDING);
        assert_fails(status, CCOMM_ERR_LINK, "is not rank 0");
        tcp->endpoint_close(caller);
        cc_socket_close(&impostor.fd);
        cc_socket_close(&listener);
    }
}

int run_guard_tests(void)
{
    const struct CMUnitTest tests[] = {
        TEST(refused_request_touches_nothing_and_fails_only_its_queue),
        TEST(garbage_ends_only_its_own_socket),
        TEST(peer_with_too_many_open_reads_is_cut_off),
        TEST(region_deregistered_within_a_payload_takes_no_more_of_it),
        TEST(listener_admits_only_its_peer_and_then_closes),
        TEST(caller_refuses_a_listener_that_is_not_its_peer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
