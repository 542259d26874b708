/* Messages and collectives among ranks that have met, over Unix sockets and over TCP. */
#include <fcntl.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/socket.h"
#include "bootstrap/ranks.h"
#include "bootstrap/state.h"

static int ranks_per_node;

static rank_t *open_ranks(int size)
{
    return ranks_open(size, ranks_per_node, PATIENT);
}

static ccomm_status_t send_int(rank_t *rank, int peer, uint32_t tag, int value)
{
    return cc_bootstrap_send(rank->bootstrap, peer, tag, &value, sizeof value);
}

static ccomm_status_t expect_int(rank_t *rank, int peer, uint32_t tag, int wanted)
{
    int value;
    ccomm_status_t status = cc_bootstrap_receive(rank->bootstrap, peer, tag, &value, sizeof value);
    if (status == CCOMM_OK && value != wanted)
        return cc_fail(CCOMM_ERR_RANGE, "received %d, not %d", value, wanted);
    return status;
}

static unsigned char *create_pattern(size_t bytes)
{
    unsigned char *data = malloc(bytes + 1);
    if (!data)
        abort();
    for (size_t i = 0; i < bytes; i += 61)
        memset(data + i, (int)(i / 61 % 251), bytes - i < 61 ? bytes - i : 61);
    return data;
}

static void messages_match_by_peer_space_and_tag(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(2);
    for (int to = 0; to < 2; to++) {
        cc_writer_t message = {0};
        cc_write_u32(&message, 99);
        assert_ok(cc_bootstrap_post(ranks[0].bootstrap, to, CC_SPACE_SETUP, 5, &message));
        assert_ok(send_int(&ranks[0], to, 5, 1));
        assert_ok(send_int(&ranks[0], to, UINT32_MAX, 2));
        assert_ok(send_int(&ranks[0], to, 5, 3));
        assert_ok(expect_int(&ranks[to], 0, UINT32_MAX, 2));
        assert_ok(expect_int(&ranks[to], 0, 5, 1));
        assert_ok(expect_int(&ranks[to], 0, 5, 3));
        assert_ok(rank_take(&ranks[to], 0, CC_SPACE_SETUP, 5, &message));
        assert_int_equal(message.bytes, 4);
        cc_writer_free(&message);
    }
    ranks_close(ranks, 2);
}

static void every_length_up_to_the_limit_arrives(void **state)
{
    (void)state;
    const size_t lengths[] = {0, 1, 19, 4099, 1 << 20, CCOMM_MAX_MESSAGE_BYTES};
    rank_t *ranks = open_ranks(2);
    unsigned char *sent = create_pattern(CCOMM_MAX_MESSAGE_BYTES);
    unsigned char *received = calloc(1, CCOMM_MAX_MESSAGE_BYTES);
    for (size_t i = 0; received && i < COUNT_OF(lengths); i++) {
        assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, sent, lengths[i]));
        assert_ok(cc_bootstrap_receive(ranks[1].bootstrap, 0, 0, received, lengths[i]));
        assert_int_equal(memcmp(sent, received, lengths[i]), 0);
    }
    assert_non_null(received);
    free(sent);
    free(received);
    ranks_close(ranks, 2);
}

static void bad_arguments_are_named(void **state)
{
    (void)state;
    char data[8];
    size_t too_long = CCOMM_MAX_MESSAGE_BYTES + 1;
    rank_t *ranks = open_ranks(2);
    cc_bootstrap_t *first = ranks[0].bootstrap;
    assert_fails(cc_bootstrap_send(first, 1, 0, data, too_long), CCOMM_ERR_LIMIT, "64 MiB");
    assert_fails(cc_bootstrap_receive(first, 1, 0, data, too_long), CCOMM_ERR_LIMIT, "64 MiB");
    assert_fails(cc_bootstrap_all_gather(first, data, data, too_long), CCOMM_ERR_LIMIT, "64 MiB");
    assert_fails(cc_bootstrap_send(first, 1, 0, NULL, 1), CCOMM_ERR_INVALID, "null");
    assert_fails(cc_bootstrap_all_gather(first, data, NULL, 1), CCOMM_ERR_INVALID, "`all`");
    assert_fails(send_int(&ranks[0], 2, 0, 0), CCOMM_ERR_RANGE, "rank 2");
    assert_fails(expect_int(&ranks[0], -1, 0, 0), CCOMM_ERR_RANGE, "rank -1");
    assert_fails(cc_bootstrap_post(first, 1, CC_SPACE_SETUP, 0, &(cc_writer_t){.failed = true}),
                 CCOMM_ERR_NO_MEMORY, "rank 1");

    assert_ok(send_int(&ranks[1], 0, 3, 42));
    assert_fails(cc_bootstrap_receive(first, 1, 3, data, 8), CCOMM_ERR_MISMATCH, "has 4 bytes");
    assert_ok(expect_int(&ranks[0], 1, 3, 42));
    ranks_close(ranks, 2);
}

static ccomm_status_t talk_to_everyone_and_leave(rank_t *rank)
{
    int size = rank->config.size;
    ccomm_status_t status = CCOMM_OK;
    for (int i = 0; i < 20 * size && status == CCOMM_OK; i++)
        status = send_int(rank, (rank->config.rank + i) % size, 0, i / size);
    for (int i = 0; i < 20 * size && status == CCOMM_OK; i++)
        status = expect_int(rank, i % size, 0, i / size);
    rank_close(rank);
    return status;
}

static void ranks_that_dial_each_other_at_once_keep_order(void **state)
{
    (void)state;
    for (int round = 0; round < 40; round++) {
        int size = 2 + round % 5;
        rank_t *ranks = open_ranks(size);
        ranks_run(ranks, size, talk_to_everyone_and_leave);
        ranks_close(ranks, size);
    }
}

static void messages_outlive_a_sender_that_closes_at_once(void **state)
{
    (void)state;
    size_t bytes = 3 << 20;
    unsigned char *sent = create_pattern(bytes);
    for (int round = 0; round < 30; round++) {
        cc_writer_t message;
        rank_t *ranks = open_ranks(2);
        /* Traffic the other way, unread at the close, makes TCP reset the connection. */
        if (round % 2)
            assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, sent, bytes));
        size_t length = round % 3 ? 8 : bytes;
        assert_ok(cc_bootstrap_send(ranks[1].bootstrap, 0, 1, sent, length));
        rank_close(&ranks[1]);

        rank_await_departure(&ranks[0], 1, CC_PEER_CLOSED, "rank 1 has destroyed");
        assert_ok(cc_bootstrap_poll(ranks[0].bootstrap, 1, CC_SPACE_USER, 1, &message));
        assert_int_equal(message.bytes, length);
        assert_int_equal(memcmp(message.data, sent, length), 0);
        cc_writer_free(&message);
        assert_fails(expect_int(&ranks[0], 1, 1, 0), CCOMM_ERR_PEER_LOST, "rank 1");
        assert_fails(send_int(&ranks[0], 1, 1, 0), CCOMM_ERR_PEER_LOST, "rank 1");
        ranks_close(ranks, 2);
    }
    free(sent);
}

static void descriptors_pass_in_order_and_only_within_a_node(void **state)
{
    (void)state;
    /* More than the kernel takes in one call. */
    const unsigned count = CC_SOCKET_MAX_FDS + 20;
    rank_t *ranks = open_ranks(2);
    cc_writer_t message = {0};
    for (unsigned i = 0; i < count; i++) {
        int fd = eventfd(i + 1, EFD_CLOEXEC);
        cc_write_fd(&message, fd);
        cc_write_u32(&message, i + 1);
        close(fd);
    }
    ccomm_status_t status = cc_bootstrap_post(ranks[0].bootstrap, 1, CC_SPACE_SETUP, 0, &message);
    if (ranks_per_node == 1) {
        assert_fails(status, CCOMM_ERR_UNSUPPORTED, "another node");
    } else {
        assert_ok(status);
        assert_ok(rank_take(&ranks[1], 0, CC_SPACE_SETUP, 0, &message));
        cc_reader_t reader = cc_reader_of(&message);
        for (unsigned i = 0; i < count; i++) {
            eventfd_t value = 0;
            int fd = cc_read_fd(&reader);
            assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
            assert_int_equal(eventfd_read(fd, &value), 0);
            assert_int_equal(value, cc_read_u32(&reader));
        }
        cc_writer_free(&message);
    }
    ranks_close(ranks, 2);
}

static void notices_go_to_the_callback(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(2);
    for (int from = 0; from < 4; from++) {
        cc_writer_t message = {0};
        cc_write_u32(&message, 100);
        assert_ok(cc_bootstrap_post(ranks[from % 2].bootstrap, 1, CC_SPACE_NOTICE, 7, &message));
    }
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    while (atomic_load(&ranks[1].notices) < 4 && cc_now() < deadline)
        cc_sleep(CC_MILLISECOND);
    assert_int_equal(atomic_load(&ranks[1].notice_sum), 4 * 107);
    ranks_close(ranks, 2);
}

static void a_dropped_peer_learns_why_and_others_go_on(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(3);
    cc_bootstrap_drop(ranks[0].bootstrap, 1, "it was too slow");
    assert_fails(send_int(&ranks[0], 1, 0, 0), CCOMM_ERR_PEER_LOST, "too slow");
    assert_fails(expect_int(&ranks[0], 1, 0, 0), CCOMM_ERR_PEER_LOST, "too slow");
    rank_await_departure(&ranks[1], 0, CC_PEER_ABORTED, "too slow");
    assert_ok(send_int(&ranks[0], 2, 0, 5));
    assert_ok(expect_int(&ranks[2], 0, 0, 5));
    assert_int_equal(atomic_load(&ranks[0].departures), 0);
    ranks_close(ranks, 3);
}

static ccomm_status_t receive_from_rank_1(rank_t *rank)
{
    return expect_int(rank, 1, 0, 0);
}

static void stopping_ends_blocked_receivers_here_and_at_peers(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(3);
    rank_spawn(&ranks[0], receive_from_rank_1);
    rank_spawn(&ranks[1], receive_from_rank_1);
    cc_sleep(10 * CC_MILLISECOND);
    cc_bootstrap_stop(ranks[1].bootstrap, CC_PEER_ABORTED);
    assert_fails(rank_join(&ranks[1]), CCOMM_ERR_ABORTED, "aborted");
    assert_fails(rank_join(&ranks[0]), CCOMM_ERR_PEER_LOST, "rank 1 has aborted");
    rank_await_departure(&ranks[0], 1, CC_PEER_ABORTED, "aborted");
    assert_fails(receive_from_rank_1(&ranks[2]), CCOMM_ERR_PEER_LOST, "rank 1 has aborted");
    assert_ok(cc_bootstrap_test(ranks[1].bootstrap));
    ranks_close(ranks, 3);
}

static void strangers_at_a_peer_are_ignored(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(2);
    const cc_group_member_t *target = &ranks[0].bootstrap->group.members[0];
    cc_address_t address = ranks_per_node ? target->address : cc_address_local(target->local_name);
    const unsigned char wrong_token[CC_TOKEN_BYTES] = {0};
    cc_hello_t hello = {.version = CC_PROTOCOL_VERSION, .rank = 1, .size = 2};
    int silent = -1;
    cc_framed_socket_t *impostor = NULL;
    assert_ok(cc_socket_connect(&address, &silent));
    assert_ok(cc_framed_socket_dial(&address, wrong_token, &hello, &impostor));
    cc_writer_t message = {0};
    cc_write_u32(&message, 666);
    assert_ok(cc_framed_socket_queue(impostor, CC_FRAME_MESSAGE, &message));

    ccomm_status_t status = CCOMM_PENDING;
    for (cc_frame_t *frame; status == CCOMM_PENDING; cc_sleep(CC_MILLISECOND)) {
        cc_framed_socket_flush(impostor);
        status = cc_framed_socket_receive(impostor, &frame);
    }
    assert_int_equal(status, CCOMM_ERR_PEER_LOST);
    assert_ok(send_int(&ranks[1], 0, 0, 1));
    assert_ok(expect_int(&ranks[0], 1, 0, 1));
    cc_framed_socket_close(&impostor);
    cc_socket_close(&silent);
    ranks_close(ranks, 2);
}

static ccomm_status_t gather_in_place_across_chunks(rank_t *rank)
{
    size_t bytes = (2 << 20) + 19;
    size_t total = bytes * (size_t)rank->config.size;
    unsigned char *wanted = create_pattern(total);
    unsigned char *all = create_pattern(total);
    size_t offset = bytes * (size_t)rank->config.rank;
    memset(all, 0, total);
    memcpy(all + offset, wanted + offset, bytes);
    ccomm_status_t status = cc_bootstrap_all_gather(rank->bootstrap, all + offset, all, bytes);
    if (status == CCOMM_OK && memcmp(all, wanted, total) != 0)
        status = cc_fail(CCOMM_ERR_RANGE, "the gathered bytes are wrong");
    free(wanted);
    free(all);
    return status == CCOMM_OK ? cc_bootstrap_all_gather(rank->bootstrap, NULL, NULL, 0) : status;
}

static void large_and_empty_all_gathers_work(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(4);
    ranks_run(ranks, 4, gather_in_place_across_chunks);
    ranks_close(ranks, 4);
}

static atomic_int arrivals;

static ccomm_status_t count_through_barriers(rank_t *rank)
{
    ccomm_status_t status = CCOMM_OK;
    for (int round = 1; round <= 50 && status == CCOMM_OK; round++) {
        atomic_fetch_add(&arrivals, 1);
        status = cc_bootstrap_barrier(rank->bootstrap);
        if (status == CCOMM_OK && atomic_load(&arrivals) < round * rank->config.size)
            status = cc_fail(CCOMM_ERR_RANGE, "left barrier %d early", round);
    }
    rank_close(rank);
    return status;
}

static void no_rank_leaves_a_barrier_early(void **state)
{
    (void)state;
    atomic_store(&arrivals, 0);
    rank_t *ranks = open_ranks(7);
    ranks_run(ranks, 7, count_through_barriers);
    ranks_close(ranks, 7);
}

static ccomm_status_t enter_barrier(rank_t *rank)
{
    return cc_bootstrap_barrier(rank->bootstrap);
}

static ccomm_status_t gather_one_byte(rank_t *rank)
{
    char all[8];
    return cc_bootstrap_all_gather(rank->bootstrap, "x", all, 1);
}

static void unequal_collectives_fail_on_every_rank(void **state)
{
    (void)state;
    rank_t *ranks = open_ranks(6);
    for (int odd = 0; odd < 6; odd++) {
        for (int i = 0; i < 6; i++)
            rank_spawn(&ranks[i], i != odd  ? gather_ranks
                                  : odd % 2 ? gather_one_byte
                                            : enter_barrier);
        for (int i = 0; i < 6; i++)
            assert_fails(rank_join(&ranks[i]), CCOMM_ERR_MISMATCH, "all-gather of 4 bytes");
        ranks_run(ranks, 6, gather_ranks);
    }
    ranks_close(ranks, 6);
}

static void timeouts_name_the_late_rank(void **state)
{
    (void)state;
    /* Rank 7 is three steps down the tree, and most ranks are not its neighbours. */
    rank_t *ranks = ranks_open(8, ranks_per_node, CC_SECOND);
    for (int i = 0; i < 7; i++)
        rank_spawn(&ranks[i], enter_barrier);
    assert_fails(receive_from_rank_1(&ranks[7]), CCOMM_ERR_TIMEOUT, "tag 0 from rank 1");
    for (int i = 0; i < 7; i++)
        assert_fails(rank_join(&ranks[i]), CCOMM_ERR_TIMEOUT, "for rank 7 in a barrier");
    ranks_close(ranks, 8);
}

static void ignore_signal(int number)
{
    (void)number;
}

static atomic_bool storm_is_over;

static ccomm_status_t outlast_the_storm(rank_t *rank)
{
    ccomm_status_t status = rank_meet(rank);
    for (int round = 0; round < 100 && status == CCOMM_OK; round++)
        status = gather_ranks(rank);
    rank_close(rank);
    atomic_fetch_add(&arrivals, 1);
    while (!atomic_load(&storm_is_over))
        cc_sleep(CC_MILLISECOND);
    return status;
}

static void signals_interrupt_nothing(void **state)
{
    (void)state;
    ccomm_id_t id;
    assert_int_equal(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL), 0);
    assert_ok(ccomm_id_create(&id));
    atomic_store(&arrivals, 0);
    atomic_store(&storm_is_over, false);
    rank_t *ranks = ranks_create(3, NULL);
    for (int i = 0; i < 3; i++) {
        ranks[i].config.id = &id;
        ranks[i].config.ranks_per_node = ranks_per_node;
        rank_spawn(&ranks[i], outlast_the_storm);
    }
    for (int i = 0; atomic_load(&arrivals) < 3; i++) {
        pthread_kill(ranks[i % 3].thread, SIGUSR1);
        cc_sleep(20 * CC_MICROSECOND);
    }
    atomic_store(&storm_is_over, true);
    for (int i = 0; i < 3; i++)
        assert_ok(rank_join(&ranks[i]));
    ranks_close(ranks, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(messages_match_by_peer_space_and_tag),
        bootstrap_test(every_length_up_to_the_limit_arrives),
        bootstrap_test(bad_arguments_are_named),
        bootstrap_test(ranks_that_dial_each_other_at_once_keep_order),
        bootstrap_test(messages_outlive_a_sender_that_closes_at_once),
        bootstrap_test(descriptors_pass_in_order_and_only_within_a_node),
        bootstrap_test(notices_go_to_the_callback),
        bootstrap_test(a_dropped_peer_learns_why_and_others_go_on),
        bootstrap_test(stopping_ends_blocked_receivers_here_and_at_peers),
        bootstrap_test(strangers_at_a_peer_are_ignored),
        bootstrap_test(large_and_empty_all_gathers_work),
        bootstrap_test(no_rank_leaves_a_barrier_early),
        bootstrap_test(unequal_collectives_fail_on_every_rank),
        bootstrap_test(timeouts_name_the_late_rank),
        bootstrap_test(signals_interrupt_nothing),
    };
    int failures = cmocka_run_group_tests_name("Unix sockets", tests, NULL, NULL);
    ranks_per_node = 1;
    return failures + cmocka_run_group_tests_name("TCP", tests, NULL, NULL);
}
