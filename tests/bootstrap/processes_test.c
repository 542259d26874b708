/* Ranks in other processes, which exit, die and freeze. Each test forks before it has threads. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bootstrap/ranks.h"

static ports_t ports;

static rank_t *create_ranks(int size, int ranks_per_node)
{
    assert_true(ports_reserve(&ports, "127.0.0.1", 0, 1));
    rank_t *ranks = ranks_create(size, ports.address);
    for (int i = 0; i < size; i++)
        ranks[i].config.ranks_per_node = ranks_per_node;
    return ranks;
}

static void destroy_ranks(rank_t *ranks, int size)
{
    ranks_close(ranks, size);
    ports_release(&ports);
}

static ccomm_status_t form_groups_in_turn(rank_t *rank)
{
    ccomm_status_t status = CCOMM_OK;
    for (int round = 0; round < 10 && status == CCOMM_OK; round++) {
        status = rank_meet(rank);
        if (status == CCOMM_OK)
            status = gather_ranks(rank);
        rank_close(rank);
    }
    return status;
}

static void new_processes_join_later_groups_at_one_address(void **state)
{
    (void)state;
    rank_t *ranks = create_ranks(6, 2);
    for (int generation = 0; generation < 2; generation++) {
        pid_t children[6];
        for (int i = 1; i < 6; i++)
            children[i] = rank_fork(&ranks[i], form_groups_in_turn);
        assert_ok(form_groups_in_turn(&ranks[0]));
        for (int i = 1; i < 6; i++)
            assert_child_succeeds(children[i]);
    }
    destroy_ranks(ranks, 6);
}

static int id_pipe[2];

static ccomm_status_t create_id_meet_and_exit(rank_t *rank)
{
    ccomm_id_t id;
    ccomm_status_t status = ccomm_id_create(&id);
    if (status == CCOMM_OK && write(id_pipe[1], &id, sizeof id) != sizeof id)
        status = cc_fail_errno("cannot pass the id on");
    rank->config.id = &id;
    if (status == CCOMM_OK)
        status = rank_meet(rank);
    rank->config.id = NULL;
    return status;
}

static void an_ids_creator_may_exit_as_soon_as_it_has_met(void **state)
{
    (void)state;
    assert_int_equal(pipe(id_pipe), 0);
    for (int round = 0; round < 10; round++) {
        ccomm_id_t id;
        rank_t *ranks = ranks_create(4, NULL);
        pid_t child = rank_fork(&ranks[0], create_id_meet_and_exit);
        assert_int_equal(read(id_pipe[0], &id, sizeof id), sizeof id);
        assert_fails(ccomm_id_discard(&id), CCOMM_ERR_INVALID, "another process");
        for (int i = 1; i < 4; i++)
            ranks[i].config.id = &id;
        ranks_meet(ranks + 1, 3);
        assert_child_succeeds(child);
        ranks_close(ranks, 4);
    }
    close(id_pipe[0]);
    close(id_pipe[1]);
}

static ccomm_status_t gather_and_idle(rank_t *rank)
{
    ccomm_status_t status = rank_meet(rank);
    if (status == CCOMM_OK)
        status = gather_ranks(rank);
    if (status == CCOMM_OK)
        cc_sleep(PATIENT);
    return status;
}

static ccomm_status_t enter_barrier_and_leave(rank_t *rank)
{
    ccomm_status_t status = cc_bootstrap_barrier(rank->bootstrap);
    rank_close(rank);
    return status;
}

static void a_killed_rank_ends_everyones_barrier(void **state)
{
    (void)state;
    for (int ranks_per_node = 0; ranks_per_node < 2; ranks_per_node++) {
        rank_t *ranks = create_ranks(8, ranks_per_node);
        pid_t child = rank_fork(&ranks[7], gather_and_idle);
        ranks_meet(ranks, 7);
        ranks_run(ranks, 7, gather_ranks);
        for (int i = 0; i < 7; i++)
            rank_spawn(&ranks[i], enter_barrier_and_leave);
        cc_sleep(20 * CC_MILLISECOND);

        uint64_t start = cc_now();
        kill_child(child);
        for (int i = 0; i < 7; i++)
            assert_fails(rank_join(&ranks[i]), CCOMM_ERR_PEER_LOST, "rank 7 at 127.0.0.1:");
        uint64_t elapsed = cc_now() - start;
        print_message("7 ranks knew of a death after %s\n", cc_duration_text(elapsed).text);
        assert_true(elapsed < PROMPTLY);
        destroy_ranks(ranks, 8);
    }
}

static void freeze(pid_t child)
{
    assert_int_equal(kill(child, SIGSTOP), 0);
    assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

/* Gives two ranks. Rank 1 is frozen, and rank 0 is stuck in the middle of a message to it. */
static rank_t *send_to_a_frozen_peer(int ranks_per_node, pid_t *child)
{
    static unsigned char data[32 << 20];
    cc_writer_t message = {0};
    rank_t *ranks = create_ranks(2, ranks_per_node);
    *child = rank_fork(&ranks[1], gather_and_idle);
    assert_ok(rank_meet(&ranks[0]));
    assert_ok(gather_ranks(&ranks[0]));
    freeze(*child);
    cc_write_bytes(&message, data, sizeof data);
    assert_ok(cc_bootstrap_post(ranks[0].bootstrap, 1, CC_SPACE_SETUP, 0, &message));
    assert_int_equal(cc_bootstrap_test_delivery(ranks[0].bootstrap, 1, CC_SPACE_SETUP),
                     CCOMM_PENDING);
    return ranks;
}

static void a_peer_killed_mid_write_raises_no_signal(void **state)
{
    (void)state;
    for (int ranks_per_node = 0; ranks_per_node < 2; ranks_per_node++) {
        pid_t child;
        rank_t *ranks = send_to_a_frozen_peer(ranks_per_node, &child);
        kill_child(child);
        rank_await_departure(&ranks[0], 1, CC_PEER_DIED, "rank 1");
        destroy_ranks(ranks, 2);
    }
}

static ccomm_status_t send_much_to_rank_1(rank_t *rank)
{
    static unsigned char data[32 << 20];
    return cc_bootstrap_send(rank->bootstrap, 1, 0, data, sizeof data);
}

static void a_death_or_an_abort_ends_a_send_to_a_frozen_peer(void **state)
{
    (void)state;
    for (int aborts = 0; aborts < 2; aborts++) {
        pid_t child;
        rank_t *ranks = send_to_a_frozen_peer(1, &child);
        rank_spawn(&ranks[0], send_much_to_rank_1);
        cc_sleep(50 * CC_MILLISECOND);
        if (aborts)
            cc_bootstrap_stop(ranks[0].bootstrap, CC_PEER_ABORTED);
        else
            kill_child(child);
        assert_fails(rank_join(&ranks[0]), aborts ? CCOMM_ERR_ABORTED : CCOMM_ERR_PEER_LOST,
                     aborts ? "aborted" : "rank 1");
        if (aborts)
            kill_child(child);
        destroy_ranks(ranks, 2);
    }
}

static void closing_does_not_wait_for_a_frozen_peer(void **state)
{
    (void)state;
    for (int ranks_per_node = 0; ranks_per_node < 2; ranks_per_node++) {
        pid_t child;
        rank_t *ranks = send_to_a_frozen_peer(ranks_per_node, &child);
        uint64_t start = cc_now();
        destroy_ranks(ranks, 2);
        assert_true(cc_now() - start < PROMPTLY);
        kill_child(child);
    }
}

static unsigned char long_message[(16 << 20) - CCOMM_MESSAGE_OVERHEAD_BYTES];

static ccomm_status_t stop_and_then_receive(rank_t *rank)
{
    ccomm_status_t status = rank_meet(rank);
    raise(SIGSTOP);
    for (int i = 0; i < 300 && status == CCOMM_OK; i++) {
        int word;
        status = cc_bootstrap_receive(rank->bootstrap, 0, (uint32_t)i % 3, &word, sizeof word);
        if (status == CCOMM_OK && word != i)
            status = cc_fail(CCOMM_ERR_RANGE, "received %d, not %d", word, i);
    }
    if (status == CCOMM_OK)
        status = cc_bootstrap_receive(rank->bootstrap, 0, 0, long_message, sizeof long_message);
    return status == CCOMM_OK && long_message[sizeof long_message - 1] != 7 ? CCOMM_ERR_RANGE
                                                                            : status;
}

/* The short messages leave before the peer has proved who it is, and the long one afterwards. */
static void a_first_send_does_not_wait_for_a_stopped_peer(void **state)
{
    (void)state;
    for (int ranks_per_node = 0; ranks_per_node < 2; ranks_per_node++) {
        rank_t *ranks = create_ranks(2, ranks_per_node);
        long_message[sizeof long_message - 1] = 0;
        pid_t child = rank_fork(&ranks[1], stop_and_then_receive);
        assert_ok(rank_meet(&ranks[0]));
        assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
        assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, &(int){0}, sizeof(int)));
        for (int i = 1; i < 300; i++) {
            cc_writer_t message = {0};
            cc_write_bytes(&message, &i, sizeof i);
            assert_ok(
                cc_bootstrap_post(ranks[0].bootstrap, 1, CC_SPACE_USER, (uint32_t)i % 3, &message));
        }
        assert_int_equal(kill(child, SIGCONT), 0);
        long_message[sizeof long_message - 1] = 7;
        assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, long_message, sizeof long_message));
        assert_child_succeeds(child);
        destroy_ranks(ranks, 2);
    }
}

enum {
    MESSAGES_IN_THE_LIMIT =
        CCOMM_MAX_UNRECEIVED_BYTES / (sizeof long_message + CCOMM_MESSAGE_OVERHEAD_BYTES)
};

static ccomm_status_t receive_the_limit_and_idle(rank_t *rank)
{
    ccomm_status_t status = rank_meet(rank);
    for (int i = 0; i < MESSAGES_IN_THE_LIMIT && status == CCOMM_OK; i++)
        status = cc_bootstrap_receive(rank->bootstrap, 0, 0, long_message, sizeof long_message);
    if (status == CCOMM_OK)
        status = cc_bootstrap_send(rank->bootstrap, 0, 0, NULL, 0);
    if (status == CCOMM_OK)
        cc_sleep(PATIENT);
    return status;
}

static void messages_that_a_stopped_peer_has_received_do_not_count_against_the_limit(void **state)
{
    (void)state;
#ifdef __SANITIZE_THREAD__
    print_message("skipped: ThreadSanitizer needs many seconds to pass 256 MiB\n");
    skip();
#endif
    rank_t *ranks = create_ranks(2, 0);
    pid_t child = rank_fork(&ranks[1], receive_the_limit_and_idle);
    assert_ok(rank_meet(&ranks[0]));
    for (int i = 0; i < MESSAGES_IN_THE_LIMIT; i++)
        assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, long_message, sizeof long_message));
    assert_ok(cc_bootstrap_receive(ranks[0].bootstrap, 1, 0, NULL, 0));
    freeze(child);
    assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, "x", 1));
    kill_child(child);
    destroy_ranks(ranks, 2);
}

static ccomm_status_t receive_without_room_for_descriptors(rank_t *rank)
{
    char byte;
    ccomm_status_t status = rank_meet(rank);
    if (status == CCOMM_OK)
        status = gather_ranks(rank);
    if (status == CCOMM_OK && setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) != 0)
        status = cc_fail_errno("cannot lower the limit");
    if (status == CCOMM_OK)
        status = cc_bootstrap_send(rank->bootstrap, 0, 0, "x", 1);
    if (status != CCOMM_OK)
        return status;
    status = cc_bootstrap_receive(rank->bootstrap, 0, 0, &byte, 1);
    return status == CCOMM_ERR_PEER_LOST && strstr(ccomm_last_error(), "ulimit -n")
               ? CCOMM_OK
               : CCOMM_ERR_MISMATCH;
}

static void a_receiver_out_of_descriptors_names_the_limit_at_both_ends(void **state)
{
    (void)state;
    char byte;
    rank_t *ranks = create_ranks(2, 0);
    pid_t child = rank_fork(&ranks[1], receive_without_room_for_descriptors);
    assert_ok(rank_meet(&ranks[0]));
    assert_ok(gather_ranks(&ranks[0]));
    assert_ok(cc_bootstrap_receive(ranks[0].bootstrap, 1, 0, &byte, 1));
    cc_writer_t message = {0};
    for (int i = 0; i < 100; i++)
        cc_write_fd(&message, STDERR_FILENO);
    assert_ok(cc_bootstrap_post(ranks[0].bootstrap, 1, CC_SPACE_SETUP, 0, &message));
    rank_await_departure(&ranks[0], 1, CC_PEER_ABORTED, "ulimit -n");
    assert_child_succeeds(child);
    destroy_ranks(ranks, 2);
}

static rank_t *rank_to_close;

static void close_at_exit(void)
{
    rank_close(rank_to_close);
}

static ccomm_status_t meet_and_exit(rank_t *rank)
{
    ccomm_status_t status = rank_meet(rank);
    if (status == CCOMM_OK)
        status = cc_bootstrap_send(rank->bootstrap, 0, 0, "x", 1);
    rank_to_close = rank;
    if (rank->config.rank == 1)
        atexit(close_at_exit);
    exit(status != CCOMM_OK);
}

static void a_process_may_exit_without_closing_or_close_as_it_exits(void **state)
{
    (void)state;
    char byte;
    rank_t *ranks = create_ranks(3, 0);
    pid_t tidy = rank_fork(&ranks[1], meet_and_exit);
    pid_t careless = rank_fork(&ranks[2], meet_and_exit);
    assert_ok(rank_meet(&ranks[0]));
    assert_child_succeeds(tidy);
    assert_child_succeeds(careless);
    assert_ok(cc_bootstrap_receive(ranks[0].bootstrap, 1, 0, &byte, 1));
    assert_fails(cc_bootstrap_receive(ranks[0].bootstrap, 2, 1, &byte, 1), CCOMM_ERR_PEER_LOST,
                 "rank 2");
    destroy_ranks(ranks, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(new_processes_join_later_groups_at_one_address),
        bootstrap_test(an_ids_creator_may_exit_as_soon_as_it_has_met),
        bootstrap_test(a_killed_rank_ends_everyones_barrier),
        bootstrap_test(a_peer_killed_mid_write_raises_no_signal),
        bootstrap_test(a_death_or_an_abort_ends_a_send_to_a_frozen_peer),
        bootstrap_test(closing_does_not_wait_for_a_frozen_peer),
        bootstrap_test(a_first_send_does_not_wait_for_a_stopped_peer),
        bootstrap_test(messages_that_a_stopped_peer_has_received_do_not_count_against_the_limit),
        bootstrap_test(a_receiver_out_of_descriptors_names_the_limit_at_both_ends),
        bootstrap_test(a_process_may_exit_without_closing_or_close_as_it_exits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
