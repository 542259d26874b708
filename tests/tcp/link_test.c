/* The link by itself, on one thread. The argument is cpu, gpu, or with the fake driver fake or
 * late. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/seeded.h"
#include "base/socket.h"
#include "device/fake_cuda/fake_cuda.h"
#include "links/tcp/frame.h"
#include "links/tcp/greeting.h"
#include "links/tcp/tcp.h"
#include "support/test.h"
#include "tcp/late_streams.h"
#include "tcp/node.h"

#define REGION_BYTES ((size_t)8 << 20)

/* Steps every node until the condition holds. */
#define UNTIL(condition) for (uint64_t deadline = soon(); !(condition); step_before(deadline))

enum {
    NODES = 2,
    GPU = 0, /* Indexes of each node's regions. On the CPU both are host memory. */
    HOST = 1,
    KINDS = 2,
};

/* One end of a connection, and its view of the other's regions. */
typedef struct end {
    cc_endpoint_t *endpoint;
    cc_lane_t *lane;
    cc_region_t *mine;
    cc_region_t theirs[KINDS];
} end_t;

static const cc_link_ops_t *const tcp = &cc_tcp_link;
static ccomm_device_kind_t device_kind = CCOMM_DEVICE_CPU;
static bool is_fake;
static node_t nodes[NODES];
static end_t ends[NODES];
static unsigned char expected[NODES][KINDS][REGION_BYTES];
static unsigned char seen[REGION_BYTES];

static uint64_t soon(void)
{
    return cc_deadline_after(60 * CC_SECOND);
}

static void step_before(uint64_t deadline)
{
    assert_true(cc_now() < deadline);
    for (int i = 0; i < NODES; i++)
        node_step(&nodes[i]);
}

static int open_nodes(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < NODES; i++) {
        node_open(&nodes[i], device_kind);
        ends[i] = (end_t){.mine = nodes[i].regions};
        for (int kind = 0; kind < KINDS; kind++) {
            cc_region_t *region = node_alloc(&nodes[i], REGION_BYTES,
                                             kind == GPU ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST);
            for (size_t at = 0; at < REGION_BYTES; at += sizeof seed)
                memcpy(&expected[i][kind][at], &(uint64_t){seeded_next(&seed)}, sizeof seed);
            assert_ok(cc_buffer_write(region->buffer, 0, expected[i][kind], REGION_BYTES, soon()));
        }
    }
    return 0;
}

static void hang_up(end_t *end)
{
    if (end->lane)
        assert_true(tcp->lane_close(end->lane));
    if (end->endpoint)
        tcp->endpoint_close(end->endpoint);
    end->lane = NULL;
    end->endpoint = NULL;
}

static int close_nodes(void **state)
{
    (void)state;
    for (int i = 0; i < NODES; i++) {
        hang_up(&ends[i]);
        node_close(&nodes[i]);
    }
    return 0;
}

static bool holds_expected(int node, int kind, size_t offset, size_t bytes)
{
    assert_ok(cc_buffer_read(nodes[node].regions[kind].buffer, offset, seen, bytes, soon()));
    return memcmp(seen, &expected[node][kind][offset], bytes) == 0;
}

static void check_all_memory(void)
{
    for (int i = 0; i < NODES * KINDS; i++)
        assert_true(holds_expected(i / KINDS, i % KINDS, 0, REGION_BYTES));
}

static void finish_connecting(cc_writer_t *offer, const cc_address_t *address)
{
    cc_writer_t empty = {0};
    ends[1].endpoint = node_offer(&nodes[1], 1, 0, address, &empty);
    cc_reader_t reader = cc_reader_of(offer);
    assert_ok(tcp->endpoint_connect(ends[1].endpoint, &reader));
    cc_writer_free(offer);
    ccomm_status_t status;
    UNTIL((status = tcp->endpoint_test(ends[1].endpoint)) != CCOMM_PENDING);
    assert_ok(status);
    for (int i = 0; i < NODES; i++) {
        for (int kind = 0; kind < KINDS; kind++)
            ends[!i].theirs[kind] = node_expose(ends[i].endpoint, &ends[i].mine[kind]);
        ends[i].lane = node_lane(ends[i].endpoint);
    }
}

static void connect_at(const cc_address_t *address)
{
    cc_writer_t offer = {0};
    ends[0].endpoint = node_offer(&nodes[0], 0, 1, address, &offer);
    finish_connecting(&offer, address);
}

static void connect_on_loopback(void)
{
    cc_address_t loopback = cc_address_loopback();
    connect_at(&loopback);
}

/* Keeps the offsets equal at both ends, and notes the result in `expected`. */
static cc_transfer_t plan(int node, cc_operation_t operation, int local, int remote, size_t offset,
                          size_t bytes)
{
    cc_transfer_t transfer = {.remote = &ends[node].theirs[remote],
                              .local = &ends[node].mine[local],
                              .remote_offset = offset,
                              .local_offset = offset,
                              .bytes = bytes,
                              .operation = operation};
    unsigned char *here = &expected[node][local][offset];
    unsigned char *there = &expected[!node][remote][offset];
    memcpy(operation == CC_GET ? here : there, operation == CC_GET ? there : here, bytes);
    if (operation == CC_VALUE) {
        transfer.local = NULL;
        memcpy(&transfer.value, here, bytes);
    }
    return transfer;
}

typedef struct backlog {
    cc_lane_t *lane;
    cc_transfer_t *next;
    size_t count;
} backlog_t;

/* Tells whether all of it has been accepted. */
static bool post_some(backlog_t *backlog)
{
    cc_accepted_t accepted = {0};
    if (backlog->count > 0)
        assert_ok(tcp->post(backlog->lane, backlog->next, backlog->count, &accepted));
    backlog->next += accepted.transfers;
    backlog->count -= accepted.transfers;
    if (accepted.bytes_of_next > 0) {
        assert_int_equal(accepted.bytes_of_next % sizeof(uint64_t), 0);
        backlog->next->remote_offset += accepted.bytes_of_next;
        backlog->next->local_offset += accepted.bytes_of_next;
        backlog->next->bytes -= accepted.bytes_of_next;
    }
    return backlog->count == 0;
}

static void post(cc_lane_t *lane, cc_transfer_t *transfers, size_t count)
{
    backlog_t backlog = {lane, transfers, count};
    UNTIL(post_some(&backlog));
}

static ccomm_status_t flush(cc_lane_t *lane)
{
    ccomm_status_t status = CCOMM_OK;
    lane->wanted = lane->posted;
    UNTIL(lane->completed == lane->posted || (status = tcp->poll(lane)) != CCOMM_OK);
    return status;
}

static void carry(cc_lane_t *lane, cc_transfer_t transfer)
{
    post(lane, &transfer, 1);
    assert_ok(flush(lane));
}

static size_t plan_at_random(int node, uint64_t *seed, unsigned size_bits, cc_transfer_t *transfers)
{
    size_t count = 0;
    size_t offset = (size_t)node * REGION_BYTES / 2;
    for (size_t end = offset + REGION_BYTES / 2; count < CC_MAX_POSTED; count++) {
        uint64_t dice = seeded_next(seed);
        cc_operation_t operation = (cc_operation_t)(dice % 4);
        size_t bytes = 1 + seeded_next(seed) % ((size_t)1 << (dice >> 8) % size_bits);
        if (operation == CC_PACKETS || operation == CC_VALUE) {
            offset = (offset + 7) / 8 * 8;
            bytes = operation == CC_VALUE ? 8 : (bytes + 7) / 8 * 8;
        }
        if (offset + bytes > end)
            break;
        transfers[count] = plan(node, operation, dice >> 2 & 1, dice >> 3 & 1, offset, bytes);
        offset += bytes + (dice >> 4 & 3);
    }
    return count;
}

static void exchange_at_random(void)
{
    static cc_transfer_t transfers[NODES][CC_MAX_POSTED];
    uint64_t seed = 2;
    for (unsigned size_bits = 6; size_bits <= 22; size_bits += 4) {
        backlog_t backlogs[NODES];
        for (int i = 0; i < NODES; i++)
            backlogs[i] = (backlog_t){ends[i].lane, transfers[i],
                                      plan_at_random(i, &seed, size_bits, transfers[i])};
        UNTIL(post_some(&backlogs[0]) + post_some(&backlogs[1]) == NODES);
        for (int i = 0; i < NODES; i++)
            assert_ok(flush(ends[i].lane));
        check_all_memory();
    }
}

static void random_two_way_traffic_arrives_over_ipv4(void **state)
{
    (void)state;
    connect_on_loopback();
    exchange_at_random();
}

static void random_two_way_traffic_arrives_over_ipv6(void **state)
{
    (void)state;
    cc_address_t address;
    assert_true(cc_address_from_numbers("::1", &address));
    cc_address_t probe = address;
    int fd = -1;
    if (cc_socket_listen(&probe, &fd) != CCOMM_OK) {
        print_message("skipped: %s\n", ccomm_last_error());
        skip();
    }
    cc_socket_close(&fd);
    connect_at(&address);
    exchange_at_random();
}

static void random_two_way_traffic_arrives_over_a_standby(void **state)
{
    (void)state;
    connect_at(NULL);
    exchange_at_random();
}

static void large_puts_and_gets_cross_without_deadlock(void **state)
{
    (void)state;
    connect_at(NULL);
    size_t quarter = REGION_BYTES / 4;
    for (int kind = 0; kind < KINDS; kind++) {
        cc_transfer_t transfers[NODES][2];
        backlog_t backlogs[NODES];
        for (int i = 0; i < NODES; i++) {
            transfers[i][0] = plan(i, CC_GET, kind, kind, (size_t)i * quarter, quarter);
            transfers[i][1] = plan(i, CC_PUT, kind, kind, (size_t)(2 + i) * quarter, quarter);
            backlogs[i] = (backlog_t){ends[i].lane, transfers[i], 2};
        }
        UNTIL(post_some(&backlogs[0]) + post_some(&backlogs[1]) == NODES);
        for (int i = 0; i < NODES; i++)
            assert_ok(flush(ends[i].lane));
    }
    check_all_memory();
}

static void value_lands_after_the_puts_and_gets_before_it(void **state)
{
    (void)state;
    connect_on_loopback();
    size_t bytes = 1 << 20;
    for (int kind = 0; kind < KINDS; kind++) {
        size_t at = (size_t)kind * 3 * bytes;
        cc_transfer_t transfers[] = {plan(0, CC_PUT, kind, kind, at, bytes),
                                     plan(0, CC_GET, kind, kind, at + bytes, bytes),
                                     plan(0, CC_VALUE, HOST, HOST, at + 2 * bytes, 8)};
        backlog_t backlog = {ends[0].lane, transfers, COUNT_OF(transfers)};
        UNTIL(post_some(&backlog) && holds_expected(1, HOST, at + 2 * bytes, 8));
        check_all_memory();
    }
}

static void flush_succeeds_after_a_receiver_that_saw_the_signal_has_closed(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_transfer_t transfers[] = {plan(0, CC_PUT, GPU, GPU, 8, 4099),
                                 plan(0, CC_VALUE, GPU, GPU, 0, 8)};
    post(ends[0].lane, transfers, COUNT_OF(transfers));
    UNTIL(holds_expected(1, GPU, 0, 8));
    hang_up(&ends[1]);
    assert_ok(flush(ends[0].lane));
    assert_fails(tcp->post(ends[0].lane, transfers, 1, &(cc_accepted_t){0}), CCOMM_ERR_PEER_LOST,
                 "rank 1 closed");
}

static void flush_of_what_a_closed_peer_never_took_fails(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_transfer_t transfer = plan(0, CC_PUT, HOST, HOST, 0, 64);
    carry(ends[0].lane, transfer);
    post(ends[0].lane, &transfer, 1);
    hang_up(&ends[1]);
    assert_fails(flush(ends[0].lane), CCOMM_ERR_PEER_LOST, "rank 1");
}

static void refused_request_touches_nothing_and_fails_only_its_lane(void **state)
{
    (void)state;
    connect_on_loopback();
    uint32_t shared = ends[1].mine[GPU].key;
    uint32_t never_shared = node_alloc(&nodes[1], 64, CCOMM_MEMORY_HOST)->key;
    cc_region_t *closed = node_alloc(&nodes[1], 64, CCOMM_MEMORY_HOST);
    node_expose(ends[1].endpoint, closed);
    assert_true(tcp->forget(nodes[1].link, closed, false));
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
        cc_lane_t *lane = node_lane(ends[0].endpoint);
        post(lane, transfers, COUNT_OF(transfers));
        assert_fails(flush(lane), rows[i].status, rows[i].mention);
        assert_true(tcp->lane_close(lane));
        carry(ends[0].lane, plan(0, CC_GET, GPU, GPU, 1024 + i, 1));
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
        {.type = CC_TCP_REFUSAL, .lane = 1, .value = 99},
        {.type = CC_TCP_ANSWER, .bytes = 16, .value = 1}, /* More than was asked for. */
        {.type = CC_TCP_ANSWER, .bytes = 0, .value = 1},  /* None, without a refusal. */
        {.type = CC_TCP_ANSWER, .bytes = 8, .value = 2},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        int fd;
        end_t end = {.endpoint = node_meet_socket(&nodes[0], &fd)};
        cc_region_t remote = node_expose(end.endpoint, &ends[0].mine[GPU]);
        end.lane = node_lane(end.endpoint);
        post(end.lane, &(cc_transfer_t){&remote, &ends[0].mine[HOST], 0, {0}, 8, CC_GET}, 1);
        send_frame(fd, rows[i]);
        assert_fails(flush(end.lane), CCOMM_ERR_LINK, "rank 1 sent");
        UNTIL(is_cut_off(fd));
        hang_up(&end);
        close(fd);
        carry(ends[0].lane, plan(0, CC_PUT, GPU, GPU, i, 1));
    }
    check_all_memory();
}

static void peer_that_asks_too_much_at_once_is_cut_off(void **state)
{
    (void)state;
    int fd;
    ends[0].endpoint = node_meet_socket(&nodes[0], &fd);
    for (int i = 0; i <= CC_TCP_MAX_QUESTIONS; i++)
        send_frame(fd, (cc_tcp_frame_t){.type = CC_TCP_GET});
    UNTIL(is_cut_off(fd));
    close(fd);
}

static void region_forgotten_within_a_payload_takes_no_more_of_it(void **state)
{
    (void)state;
    int fd;
    cc_region_t *region = &ends[0].mine[HOST];
    ends[0].endpoint = node_meet_socket(&nodes[0], &fd);
    node_expose(ends[0].endpoint, region);
    static const char zeros[20000];
    send_frame(fd, (cc_tcp_frame_t){CC_TCP_PUT, 7, region->key, 2 * sizeof zeros, 0, 0});
    assert_int_equal(write(fd, zeros, sizeof zeros), sizeof zeros);
    memset(expected[0][HOST], 0, sizeof zeros);
    UNTIL(holds_expected(0, HOST, 0, sizeof zeros));

    assert_true(tcp->forget(nodes[0].link, region, false));
    assert_int_equal(write(fd, zeros, sizeof zeros), sizeof zeros);
    send_frame(fd, (cc_tcp_frame_t){.type = CC_TCP_GET});
    UNTIL(recv(fd, seen, (size_t)2 * CC_TCP_HEADER_BYTES, MSG_PEEK) == 2L * CC_TCP_HEADER_BYTES);
    cc_tcp_frame_t first;
    assert_true(cc_tcp_frame_parse(seen, &first));
    assert_int_equal(first.type, CC_TCP_REFUSAL);
    check_all_memory();
    close(fd);
}

/* Enough of them to borrow every shared buffer. */
static void frozen_peers_hold_up_no_other_and_let_regions_close(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_region_t *source = node_alloc(&nodes[0], REGION_BYTES, CCOMM_MEMORY_HOST);
    int fds[6];
    end_t frozen[COUNT_OF(fds)];
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        frozen[i] = (end_t){.endpoint = node_meet_socket(&nodes[0], &fds[i])};
        frozen[i].lane = node_lane(frozen[i].endpoint);
        cc_transfer_t put = {&ends[0].theirs[GPU],
                             i == 0 ? source : &ends[0].mine[GPU],
                             0,
                             {0},
                             REGION_BYTES,
                             CC_PUT};
        backlog_t backlog = {frozen[i].lane, &put, 1};
        for (int turn = 0; turn < 200; turn++) {
            assert_false(post_some(&backlog));
            node_step(&nodes[0]);
        }
    }
    exchange_at_random();

    assert_false(tcp->forget(nodes[0].link, source, false));
    assert_true(tcp->forget(nodes[0].link, source, true));
    assert_fails(flush(frozen[0].lane), CCOMM_ERR_LINK, "flush before you close");
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        close(fds[i]);
        if (i > 0)
            assert_fails(flush(frozen[i].lane), CCOMM_ERR_PEER_LOST, "rank 1");
        hang_up(&frozen[i]);
    }
}

static void busy_lane_does_not_starve_another(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_lane_t *modest = node_lane(ends[0].endpoint);
    cc_transfer_t small = plan(0, CC_PUT, GPU, GPU, 0, 1 << 16);
    backlog_t backlog = {modest, &small, 1};
    cc_transfer_t large = plan(0, CC_PUT, GPU, GPU, 0, REGION_BYTES);
    UNTIL(tcp->post(ends[0].lane, &large, 1, &(cc_accepted_t){0}) == CCOMM_OK &&
          post_some(&backlog));
    assert_ok(flush(modest));
    assert_true(tcp->lane_close(modest));
}

static int call(const cc_address_t *address)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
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
    carry(ends[1].lane, plan(1, CC_PUT, GPU, GPU, 0, 19));
    check_all_memory();
    for (size_t i = 0; i < COUNT_OF(silent); i++) {
        UNTIL(is_cut_off(silent[i]));
        close(silent[i]);
    }
}

static void require_fake_driver(void)
{
    if (is_fake)
        return;
    print_message("skipped, because it needs the fake driver, at its usual pace\n");
    skip();
}

static int driver_calls(void)
{
    fake_cuda_t *fake = fake_cuda();
    return atomic_exchange(&fake->copies, 0) + atomic_exchange(&fake->row_copies, 0) +
           atomic_exchange(&fake->stores, 0);
}

static void driver_is_called_only_for_gpu_memory_and_seldom(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    driver_calls();
    for (cc_operation_t operation = CC_PUT; operation <= CC_VALUE; operation++)
        carry(ends[0].lane, plan(0, operation, HOST, HOST, 0, operation == CC_VALUE ? 8 : 1 << 20));
    assert_int_equal(driver_calls(), 0);

    /* One copy and one store at each end. */
    cc_transfer_t transfers[25];
    for (size_t i = 1; i < COUNT_OF(transfers); i++)
        transfers[i - 1] = plan(0, CC_PUT, GPU, GPU, i * 4096, 1024);
    transfers[COUNT_OF(transfers) - 1] = plan(0, CC_VALUE, GPU, GPU, 0, 8);
    post(ends[0].lane, transfers, COUNT_OF(transfers));
    UNTIL(memcmp(ends[1].mine[GPU].address, expected[1][GPU], 8) == 0);
    assert_int_equal(driver_calls(), 4);
    check_all_memory();
}

static void silent_standby_takes_nothing_from_the_driver(void **state)
{
    (void)state;
    require_fake_driver();
    int before = fake_cuda()->live_objects;
    connect_at(NULL);
    hang_up(&ends[1]);
    cc_sleep(2 * CC_MILLISECOND);
    step_before(soon());
    assert_int_equal(fake_cuda()->live_objects, before);
}

static void stream_that_never_reports_being_idle_delays_nothing(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    fake_cuda()->stall = 1;
    carry(ends[0].lane, plan(0, CC_PUT, GPU, GPU, 0, REGION_BYTES / 2));
    carry(ends[0].lane, plan(0, CC_GET, GPU, GPU, REGION_BYTES / 2, REGION_BYTES / 2));
    fake_cuda()->stall = 0;
    check_all_memory();
}

static void failed_copy_fails_the_lane_and_holds_back_its_signal(void **state)
{
    (void)state;
    require_fake_driver();
    connect_on_loopback();
    cc_transfer_t transfers[] = {{&ends[0].theirs[HOST], &ends[0].mine[GPU], 8, {0}, 64, CC_PUT},
                                 {&ends[0].theirs[HOST], NULL, 0, {1}, 8, CC_VALUE}};
    fake_cuda()->fail_after = 1;
    post(ends[0].lane, transfers, COUNT_OF(transfers));
    assert_fails(flush(ends[0].lane), CCOMM_ERR_NO_MEMORY, "cannot copy");
    check_all_memory();
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_nodes, close_nodes)

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "cpu";
    is_fake = strcmp(mode, "fake") == 0;
    if (strcmp(mode, "late") == 0)
        make_streams_late();
    if (strcmp(mode, "cpu") != 0) {
        int count = 0;
        if (ccomm_device_count(CCOMM_DEVICE_CUDA, &count) != CCOMM_OK || count == 0) {
            printf("skipped, because there is no GPU: %s\n", ccomm_last_error());
            return EXIT_SKIPPED;
        }
        device_kind = CCOMM_DEVICE_CUDA;
    }
    const struct CMUnitTest tests[] = {
        TEST(random_two_way_traffic_arrives_over_ipv4),
        TEST(random_two_way_traffic_arrives_over_ipv6),
        TEST(random_two_way_traffic_arrives_over_a_standby),
        TEST(large_puts_and_gets_cross_without_deadlock),
        TEST(value_lands_after_the_puts_and_gets_before_it),
        TEST(flush_succeeds_after_a_receiver_that_saw_the_signal_has_closed),
        TEST(flush_of_what_a_closed_peer_never_took_fails),
        TEST(refused_request_touches_nothing_and_fails_only_its_lane),
        TEST(garbage_ends_only_its_own_socket),
        TEST(peer_that_asks_too_much_at_once_is_cut_off),
        TEST(region_forgotten_within_a_payload_takes_no_more_of_it),
        TEST(frozen_peers_hold_up_no_other_and_let_regions_close),
        TEST(busy_lane_does_not_starve_another),
        TEST(listener_admits_only_its_peer_and_then_closes),
        TEST(driver_is_called_only_for_gpu_memory_and_seldom),
        TEST(silent_standby_takes_nothing_from_the_driver),
        TEST(stream_that_never_reports_being_idle_delays_nothing),
        TEST(failed_copy_fails_the_lane_and_holds_back_its_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
