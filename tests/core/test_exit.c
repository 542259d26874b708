/* A host call that has returned CCOMM_OK has its effect, though the process ends straight after. */
#include <ccomm/collectives.h>

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "core/leaving.h"

#define EVERY_WAY(function, count)    \
    ON_BOTH_SOCKETS(function, count), \
        LEAVING_TEST(function, "/tcp/exit", "CCOMM_RANKS_PER_NODE=1 RUN_EXIT_HANDLERS=1", count)

__attribute__((noreturn)) static void leave(rank_t *rank)
{
    rank_end(rank, getenv("RUN_EXIT_HANDLERS") ? RANK_EXITS : RANK_EXITS_AT_ONCE);
}

static char *create_filled(size_t bytes, int value)
{
    char *data = malloc(bytes);
    check(data);
    return memset(data, value, bytes);
}

static bool is_filled(const char *data, size_t bytes, int value)
{
    return data[0] == value && memcmp(data, data + 1, bytes - 1) == 0;
}

static void send_and_leave(rank_t *rank, size_t bytes)
{
    char *data = create_filled(bytes, rank->index);
    if (rank->index == 1) {
        check_ok(ccomm_comm_send(rank->comm, 0, 7, data, bytes));
        leave(rank);
    }
    rank_await_end(1);
    check_ok(ccomm_comm_receive(rank->comm, 1, 7, data, bytes));
    check(is_filled(data, bytes, 1));
    check_fails(ccomm_comm_receive(rank->comm, 1, 7, data, bytes), CCOMM_ERR_PEER_LOST, "rank 1");
    free(data);
}

static void a_first_message_outlives_its_sender(rank_t *rank)
{
    send_and_leave(rank, 4);
}

static void *send_until_it_fails(void *comm)
{
    static const char data[16 << 10];
    while (ccomm_comm_send(comm, 1, 0, data, sizeof data) == CCOMM_OK)
        continue;
    return NULL;
}

static void the_longest_message_outlives_a_sender_with_unread_input(rank_t *rank)
{
    pthread_t thread;
    bool is_receiver = rank->index == 0;
    if (is_receiver)
        check_equal(pthread_create(&thread, NULL, send_until_it_fails, rank->comm), 0);
    send_and_leave(rank, CCOMM_MAX_MESSAGE_BYTES);
    if (is_receiver)
        pthread_join(thread, NULL);
}

static void a_send_succeeds_though_its_receiver_exits_at_once(rank_t *rank)
{
    int word = 5;
    if (rank->index != 0) {
        check_ok(ccomm_comm_receive(rank->comm, 0, 0, &word, sizeof word));
        leave(rank);
    }
    for (int peer = 1; peer < rank->size; peer++)
        check_ok(ccomm_comm_send(rank->comm, peer, 0, &word, sizeof word));
}

/* When the receiver resumes, the connection, the messages and the death all await it together. */
static void a_frozen_peer_gets_the_messages_of_a_rank_that_has_gone(rank_t *rank)
{
    pid_t receiver = freeze_rank(rank, 0);
    for (int i = 0; i < 3; i++) {
        int word = rank->index == 1 ? i : -1;
        if (rank->index == 1)
            check_ok(ccomm_comm_send(rank->comm, 0, 0, &word, sizeof word));
        if (rank->index == 0) {
            check_ok(ccomm_comm_receive(rank->comm, 1, 0, &word, sizeof word));
            check_equal(word, i);
        }
    }
    if (rank->index == 1)
        leave(rank);
    rank_await_end(1);
    if (rank->index == 2)
        check_equal(kill(receiver, SIGCONT), 0);
}

static void a_send_that_a_frozen_peer_cannot_take_times_out_for_good(rank_t *rank)
{
    ccomm_comm_t *comm;
    ccomm_comm_config_t config = ranks_comm_config(rank);
    config.setup_timeout_ns = 1000000000;
    check_ok(ccomm_comm_create(rank->context, &config, &comm));
    pid_t receiver = freeze_rank(rank, 1);
    if (rank->index == 0) {
        char *data = calloc(1, CCOMM_MAX_MESSAGE_BYTES);
        check_fails(ccomm_comm_send(comm, 1, 0, data, CCOMM_MAX_MESSAGE_BYTES), CCOMM_ERR_TIMEOUT,
                    "rank 1, which is frozen");
        check_equal(kill(receiver, SIGCONT), 0);
        check_fails(ccomm_comm_send(comm, 1, 0, data, 1), CCOMM_ERR_PEER_LOST, "frozen");
        free(data);
    }
    ranks_meet(rank);
    check_ok(ccomm_comm_destroy(comm));
}

/* Of 8 ranks, 2, 4 and 6 forward the result, and 7 is three steps from the root. */
static void every_rank_may_exit_after_a_barrier(rank_t *rank)
{
    check_ok(ccomm_comm_barrier(rank->comm));
    leave(rank);
}

static void every_rank_may_exit_after_an_all_gather(rank_t *rank)
{
    size_t bytes = 2 << 20;
    char *all = create_filled(bytes * (size_t)rank->size, rank->index);
    check_ok(ccomm_comm_all_gather(rank->comm, all + bytes * (size_t)rank->index, all, bytes));
    /* The ranks that forward leave without delay, and the leaves of the tree check. */
    for (int i = 0; i < rank->size && rank->index % 2 == 1; i++)
        check(is_filled(all + bytes * (size_t)i, bytes, i));
    leave(rank);
}

static void every_rank_may_exit_after_a_batch(rank_t *rank)
{
    ccomm_setup_t *setup;
    ccomm_channel_set_t *sets[MAX_TEST_RANKS];
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    for (int peer = 0; peer < rank->size; peer++)
        check_ok(ccomm_setup_port_channels(setup, peer, 1, &sets[peer]));
    check_ok(ccomm_setup_finish(setup));
    leave(rank);
}

static void every_rank_may_exit_after_a_split(rank_t *rank)
{
    ccomm_comm_t *child;
    check_ok(ccomm_comm_split(rank->comm, rank->index % 2, 0, NULL, &child));
    leave(rank);
}

static void every_rank_may_exit_after_an_all_reduce(rank_t *rank)
{
    ccomm_coll_t *coll;
    int32_t word = 1;
    check_ok(ccomm_coll_create(rank->comm, NULL, &coll));
    check_ok(ccomm_all_reduce(coll, &word, &word, 1, CCOMM_INT32, CCOMM_OP_SUM, NULL));
    check_equal(word, rank->size);
    leave(rank);
}

static void the_receiver_may_exit_as_soon_as_it_has_its_message(rank_t *rank)
{
    ccomm_coll_t *coll;
    int32_t word = rank->index;
    check_ok(ccomm_coll_create(rank->comm, NULL, &coll));
    ccomm_coll_transfer_t transfer = {&word, sizeof word, rank->peer, .is_send = rank->index == 1};
    check_ok(ccomm_send_receive(coll, &transfer, 1, NULL));
    check_equal(word, 1);
    leave(rank);
}

static void a_flushed_put_and_signal_outlive_their_sender(rank_t *rank)
{
    ccomm_team_t me = ccomm_team_thread();
    connection_t to = connect_to(rank->comm, rank->peer, CCOMM_CHANNEL_PORT);
    if (rank->index == 1) {
        memset(to.local.address, 9, REGION_BYTES);
        check_ok(ccomm_put_signal(me, to.channel, to.remote, to.local, REGION_BYTES));
        check_ok(ccomm_flush(me, to.channel));
        leave(rank);
    }
    await(ccomm_comm_error(rank->comm, NULL) != CCOMM_OK);
    check_ok(ccomm_wait(me, to.channel));
    check(is_filled(to.local.address, REGION_BYTES, 9));
}

const rank_test_t exit_tests[] = {
    EVERY_WAY(a_first_message_outlives_its_sender, 2),
    HEAVY_TEST(the_longest_message_outlives_a_sender_with_unread_input, 2),
    ON_BOTH_SOCKETS(a_send_succeeds_though_its_receiver_exits_at_once, 4),
    ON_BOTH_SOCKETS(a_frozen_peer_gets_the_messages_of_a_rank_that_has_gone, 3),
    LEAVING_TEST(a_send_that_a_frozen_peer_cannot_take_times_out_for_good, "",
                 "CCOMM_RANKS_PER_NODE=1", 2),
    EVERY_WAY(every_rank_may_exit_after_a_barrier, 8),
    ON_BOTH_SOCKETS(every_rank_may_exit_after_an_all_gather, 4),
    ON_BOTH_SOCKETS(every_rank_may_exit_after_a_batch, 4),
    ON_BOTH_SOCKETS(every_rank_may_exit_after_a_split, 4),
    EVERY_WAY(every_rank_may_exit_after_an_all_reduce, 5),
    EVERY_WAY(the_receiver_may_exit_as_soon_as_it_has_its_message, 2),
    EVERY_WAY(a_flushed_put_and_signal_outlive_their_sender, 2),
    {0},
};
