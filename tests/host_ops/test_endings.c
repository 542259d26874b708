/* Operations that cannot finish. Rank 0 issues them, and rank 1 is the peer that lets it down. */
#include <pthread.h>

#include "host_ops/ends.h"
#include "host_ops/kernel.h"

static const ccomm_page_t some_pages[8] = {{INBOX, SOURCE, 8}};

/* Only what the test does can end its waits. */
static end_t open_without_deadline(rank_t *rank)
{
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    return end_open(rank, 0);
}

static void await_stall(const end_t *end)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    await(ccomm_channel_set_info(end->set, 0, &info) == CCOMM_OK && info.expected == 1);
}

/* A wait that has stalled, and a put behind it, whose ticket this is. */
static ccomm_ticket_t stall(const end_t *end)
{
    ccomm_ticket_t ticket;
    check_ok(ccomm_host_wait(end->set, 0, NULL));
    check_ok(ccomm_host_put(end->set, 0, end->theirs, end->mine, some_pages, 8, &ticket));
    await_stall(end);
    return ticket;
}

static void check_kernels_fail(const end_t *end, ccomm_status_t status)
{
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    await(ccomm_channel_set_info(end->set, 0, &info) == CCOMM_OK && info.status == status);
    echo_args_t args = {.rounds = 1, .expected = status};
    check_ok(ccomm_channel_set_handle(end->set, 0, &args.channel));
    launch_finish(launch_start(end->rank, &echo_kernel, (shape_t){0}, &args, sizeof args));
}

static void check_nothing_arrived(const end_t *end)
{
    ranks_meet(end->rank);
    if (end->rank->index == 1)
        check_equal(end_word(end, INBOX), 0);
}

static void a_timeout_fails_what_follows_on_that_channel(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        ccomm_ticket_t before;
        check_ok(ccomm_host_flush(end.set, 0, &before));
        ccomm_ticket_t behind = stall(&end);
        check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(20)));
        check_fails(ccomm_ticket_wait(behind), CCOMM_ERR_TIMEOUT,
                    "rank 0 waited 20 ms for signal 1 from rank 1 on * channel 0");
        check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
        check_ok(ccomm_ticket_test(before));
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "signal 1");
        check_fails(ccomm_host_signal(end.set, 0, NULL), CCOMM_ERR_TIMEOUT, "signal 1");
        check_kernels_fail(&end, CCOMM_ERR_TIMEOUT);
    }
    check_ok(ccomm_host_signal(end.set, 1, NULL));
    check_ok(FINISH(ccomm_host_wait, end.set, 1));
    check_nothing_arrived(&end);
}

static void a_stalled_wait_shows_how_long_it_has_lasted(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        stall(&end);
        ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
        await(ccomm_channel_set_info(end.set, 0, &info) == CCOMM_OK &&
              info.waited_ns > MILLISECONDS(20));
    }
    check_nothing_arrived(&end);
}

/*
 * A batch that is never ended leaves a gap in the ring, which the proxy does not pass. The put must
 * follow the kernel's signal behind that gap.
 */
static void check_stalled_port(rank_t *rank, int ring_depth, const char *awaited)
{
    check_ok(ccomm_comm_set_timeout(rank->comm, CCOMM_NEVER));
    end_t end = end_open(rank, ring_depth);
    ccomm_channel_t channel;
    ccomm_ticket_t ticket;
    check_ok(ccomm_channel_set_handle(end.set, 0, &channel));
    check_ok(ccomm_port_batch_begin(channel, 1).status);
    check_ok(ccomm_signal(ccomm_team_thread(), channel));
    check_ok(ccomm_host_put(end.set, 0, end.theirs, end.mine, some_pages, 4, &ticket));
    check_ok(ccomm_host_signal(end.set, 1, NULL));
    check_ok(FINISH(ccomm_host_wait, end.set, 1));
    check_equal(ccomm_ticket_test(ticket), CCOMM_PENDING);
    check_ok(ccomm_comm_set_timeout(rank->comm, MILLISECONDS(20)));
    /* Over a network the host's requests take no room in the ring. */
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    check_ok(ccomm_channel_set_info(end.set, 0, &info));
    check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_TIMEOUT,
                info.link == CCOMM_LINK_DMA ? awaited : "the flush");
    check_nothing_arrived(&end);
}

static void a_full_ring_stalls_one_channel_until_the_deadline(rank_t *rank)
{
    check_stalled_port(rank, 2, "its full ring");
}

static void an_unfinished_put_stalls_one_channel_until_the_deadline(rank_t *rank)
{
    check_stalled_port(rank, 16, "the flush");
}

static void an_abort_ends_every_ticket(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        ccomm_ticket_t ticket = stall(&end);
        check_ok(ccomm_comm_abort(rank->comm));
        check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_ABORTED, "aborted");
        check_fails(ccomm_stream_signal(end.set, 1, end.stream), CCOMM_ERR_ABORTED, "aborted");
    }
    check_nothing_arrived(&end);
}

static void a_killed_peers_signal_counts_and_then_it_is_named(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 1) {
        check_ok(FINISH(ccomm_host_signal, end.set, 1));
        ranks_meet(rank);
        rank_end(rank, RANK_IS_KILLED);
    }
    ccomm_ticket_t ticket = stall(&end);
    ranks_meet(rank);
    check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_PEER_LOST, "rank 1");
    check_ok(FINISH(ccomm_host_wait, end.set, 1));
    check_fails(FINISH(ccomm_host_put, end.set, 2, end.theirs, end.mine, some_pages, 8),
                CCOMM_ERR_PEER_LOST, "rank 1");
}

static void closing_the_set_ends_its_operations(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        ccomm_ticket_t ticket = stall(&end);
        check_ok(ccomm_channel_set_close(end.set));
        check_fails(ccomm_ticket_test(ticket), CCOMM_ERR_INVALID, "closed");
        check_ok(ccomm_comm_error(rank->comm, NULL));
    } else {
        check_fails(FINISH(ccomm_host_wait, end.set, 1), CCOMM_ERR_PEER_LOST, "closed its end");
    }
    check_nothing_arrived(&end);
}

static void closing_a_region_fails_the_operations_that_name_it(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        ccomm_ticket_t ticket = stall(&end);
        check_ok(ccomm_memory_close(end.theirs));
        check_fails(ccomm_ticket_test(ticket), CCOMM_ERR_ABORTED, "was closed");
        check_kernels_fail(&end, CCOMM_ERR_ABORTED);
    }
    check_nothing_arrived(&end);
}

static void destroying_the_context_ends_its_operations(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    if (rank->index == 0) {
        ccomm_ticket_t ticket = stall(&end);
        check_ok(ccomm_context_destroy(rank->context));
        rank->context = NULL;
        rank->comm = NULL;
        check_fails(ccomm_ticket_wait(ticket), CCOMM_ERR_INVALID, "closed");
    }
    check_nothing_arrived(&end);
}

/* On the CPU the call itself blocks. */
static void *wait_on_stream(void *argument)
{
    const end_t *end = argument;
    ccomm_status_t status = ccomm_stream_wait(end->set, 0, end->stream);
    check_equal(status == CCOMM_OK, end->rank->on_gpu);
    end_sync(end);
    return NULL;
}

static void stall_a_stream_until(const end_t *end, void (*ending)(const end_t *))
{
    pthread_t waiter;
    if (end->rank->index == 0) {
        check(pthread_create(&waiter, NULL, wait_on_stream, (void *)end) == 0);
        await_stall(end);
        ending(end);
        pthread_join(waiter, NULL);
    }
    ranks_meet(end->rank);
}

static void shorten_timeout(const end_t *end)
{
    check_ok(ccomm_comm_set_timeout(end->rank->comm, MILLISECONDS(20)));
}

static void abort_comm(const end_t *end)
{
    check_ok(ccomm_comm_abort(end->rank->comm));
}

static void close_set(const end_t *end)
{
    check_ok(ccomm_channel_set_close(end->set));
}

static void a_streams_wait_times_out(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    stall_a_stream_until(&end, shorten_timeout);
    if (rank->index == 0)
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_TIMEOUT, "signal 1 from rank 1");
}

static void a_streams_wait_is_aborted(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    stall_a_stream_until(&end, abort_comm);
    if (rank->index == 0)
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_ABORTED, "aborted");
}

static void closing_the_set_ends_the_streams_waits_at_both_ends(rank_t *rank)
{
    end_t end = open_without_deadline(rank);
    stall_a_stream_until(&end, close_set);
    if (rank->index == 1) {
        wait_on_stream(&end);
        check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_PEER_LOST, "closed its end");
    }
}

const rank_test_t ending_tests[] = {
    {RANK_TEST(a_timeout_fails_what_follows_on_that_channel), .kinds = BOTH_KINDS},
    {RANK_TEST(a_stalled_wait_shows_how_long_it_has_lasted), .kinds = BOTH_KINDS},
    {RANK_TEST(a_full_ring_stalls_one_channel_until_the_deadline), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_CPU},
    {RANK_TEST(an_unfinished_put_stalls_one_channel_until_the_deadline),
     .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_ONLY_CPU},
    {RANK_TEST(an_abort_ends_every_ticket), .kinds = BOTH_KINDS},
    {RANK_TEST(a_killed_peers_signal_counts_and_then_it_is_named), .kinds = BOTH_KINDS,
     .flags = RANKS_ONLY_PROCESSES},
    {RANK_TEST(closing_the_set_ends_its_operations), .kinds = BOTH_KINDS},
    {RANK_TEST(closing_a_region_fails_the_operations_that_name_it), .kinds = BOTH_KINDS},
    {RANK_TEST(destroying_the_context_ends_its_operations), .kinds = BOTH_KINDS},
    {RANK_TEST(a_streams_wait_times_out), .kinds = BOTH_KINDS},
    {RANK_TEST(a_streams_wait_is_aborted), .kinds = BOTH_KINDS},
    {RANK_TEST(closing_the_set_ends_the_streams_waits_at_both_ends), .kinds = BOTH_KINDS},
    {0},
};
