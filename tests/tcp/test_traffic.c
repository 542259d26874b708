/* Order, completion and fairness between well-behaved ends. */
#include <unistd.h>

#include "base/socket.h"
#include "tcp/pair.h"
#include "tcp/suites.h"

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
    int fd = -1;
    if (cc_socket_listen(&address, &fd) != CCOMM_OK) {
        print_message("skipped: %s\n", ccomm_last_error());
        skip();
    }
    cc_socket_close(&fd);
    connect_at("::1");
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
            backlogs[i] = (backlog_t){ends[i].queue, transfers[i], 2};
        }
        UNTIL(post_some(&backlogs[0]) + post_some(&backlogs[1]) == NODES);
        for (int i = 0; i < NODES; i++)
            assert_ok(flush(ends[i].queue));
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
        backlog_t backlog = {ends[0].queue, transfers, COUNT_OF(transfers)};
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
    post(ends[0].queue, transfers, COUNT_OF(transfers));
    UNTIL(holds_expected(1, GPU, 0, 8));
    close_end(&ends[1]);
    assert_ok(flush(ends[0].queue));
    assert_fails(tcp->post(ends[0].queue, transfers, 1, &(cc_accepted_t){0}), CCOMM_ERR_PEER_LOST,
                 "rank 1 closed");
}

static void flush_of_what_a_closed_peer_never_took_fails(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_transfer_t transfer = plan(0, CC_PUT, HOST, HOST, 0, 64);
    carry(ends[0].queue, transfer);
    post(ends[0].queue, &transfer, 1);
    close_end(&ends[1]);
    assert_fails(flush(ends[0].queue), CCOMM_ERR_PEER_LOST, "rank 1");
}

/* There are enough frozen peers to borrow every large chunk. */
static void frozen_peers_hold_up_no_other_and_let_regions_close(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_region_t *source = node_alloc(&nodes[0], REGION_BYTES, CCOMM_MEMORY_HOST);
    int fds[6];
    end_t frozen[COUNT_OF(fds)];
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        frozen[i] = (end_t){.endpoint = node_open_to_socket(&nodes[0], &fds[i])};
        frozen[i].queue = node_queue(frozen[i].endpoint);
        cc_transfer_t put = {&ends[0].theirs[GPU],
                             i == 0 ? source : &ends[0].mine[GPU],
                             0,
                             {0},
                             REGION_BYTES,
                             CC_PUT};
        backlog_t backlog = {frozen[i].queue, &put, 1};
        for (int turn = 0; turn < 200; turn++) {
            assert_false(post_some(&backlog));
            node_step(&nodes[0]);
        }
    }
    exchange_at_random();

    assert_int_equal(tcp->deregister_mr(nodes[0].link, source, false), CC_TRANSFERS_PENDING);
    assert_int_equal(tcp->deregister_mr(nodes[0].link, source, true), CC_IDLE);
    assert_fails(flush(frozen[0].queue), CCOMM_ERR_LINK, "flush before you close");
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        close(fds[i]);
        if (i > 0)
            assert_fails(flush(frozen[i].queue), CCOMM_ERR_PEER_LOST, "rank 1");
        close_end(&frozen[i]);
    }
}

static void busy_queue_does_not_starve_another(void **state)
{
    (void)state;
    connect_on_loopback();
    cc_link_queue_t *modest = node_queue(ends[0].endpoint);
    cc_transfer_t small = plan(0, CC_PUT, GPU, GPU, 0, 1 << 16);
    backlog_t backlog = {modest, &small, 1};
    cc_transfer_t large = plan(0, CC_PUT, GPU, GPU, 0, REGION_BYTES);
    UNTIL(tcp->post(ends[0].queue, &large, 1, &(cc_accepted_t){0}) == CCOMM_OK &&
          post_some(&backlog));
    assert_ok(flush(modest));
    assert_int_equal(tcp->queue_close(modest), CC_IDLE);
}

int run_traffic_tests(void)
{
    const struct CMUnitTest tests[] = {
        TEST(random_two_way_traffic_arrives_over_ipv4),
        TEST(random_two_way_traffic_arrives_over_ipv6),
        TEST(random_two_way_traffic_arrives_over_a_standby),
        TEST(large_puts_and_gets_cross_without_deadlock),
        TEST(value_lands_after_the_puts_and_gets_before_it),
        TEST(flush_succeeds_after_a_receiver_that_saw_the_signal_has_closed),
        TEST(flush_of_what_a_closed_peer_never_took_fails),
        TEST(frozen_peers_hold_up_no_other_and_let_regions_close),
        TEST(busy_queue_does_not_starve_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
