/* What arrives, and in which order. */
#include <string.h>

#include "host_ops/ends.h"
#include "host_ops/kernel.h"

/* Counts near the pages of one job, and of one turn. */
static const size_t counts[] = {0, 1, 5, 128, 129, MAX_PAGES};

static void exchange_immediately(const end_t *end, page_list_t *puts, page_list_t *gets)
{
    check_ok(ccomm_host_get(end->set, 1, end->mine, end->theirs, gets->pages, gets->count, NULL));
    check_ok(ccomm_host_put(end->set, 1, end->theirs, end->mine, puts->pages, puts->count, NULL));
    memset(puts, 0xff, sizeof *puts);
    memset(gets, 0xff, sizeof *gets);
    check_ok(ccomm_host_signal(end->set, 1, NULL));
    check_ok(FINISH(ccomm_host_wait, end->set, 1));
}

static void exchange_on_stream(const end_t *end, page_list_t *puts, page_list_t *gets)
{
    void *stream = end->stream;
    check_ok(
        ccomm_stream_get(end->set, 1, end->mine, end->theirs, gets->pages, gets->count, stream));
    check_ok(
        ccomm_stream_put(end->set, 1, end->theirs, end->mine, puts->pages, puts->count, stream));
    memset(puts, 0xff, sizeof *puts);
    memset(gets, 0xff, sizeof *gets);
    check_ok(ccomm_stream_signal(end->set, 1, stream));
    check_ok(ccomm_stream_flush(end->set, 1, stream));
    /* So that no kernel is queued behind one that waits for the other rank's. */
    end_sync(end);
    check_ok(ccomm_stream_wait(end->set, 1, stream));
    end_sync(end);
}

static void check_exchanges(rank_t *rank, int ring_depth,
                            void (*exchange)(const end_t *, page_list_t *, page_list_t *))
{
    static _Thread_local page_list_t puts, gets;
    end_t end = end_open(rank, ring_depth);
    for (unsigned round = 0; round < sizeof counts / sizeof *counts; round++) {
        /* Each lap of the ring takes a turn of two threads. */
        if (ring_depth != 0 && counts[round] == MAX_PAGES)
            continue;
        check_note("%zu pages", counts[round]);
        end_fill(&end, round);
        ranks_meet(rank);
        list_scatter(&puts, counts[round], INBOX, rank->seed + round);
        list_scatter(&gets, counts[round], FETCHED, rank->seed - round);
        exchange(&end, &puts, &gets);
        list_scatter(&puts, counts[round], INBOX, rank->seed + round);
        list_scatter(&gets, counts[round], FETCHED, rank->seed - round);
        check_landed(&end, &puts, round);
        check_landed(&end, &gets, round);
    }
    check_ok(ccomm_comm_error(rank->comm, NULL));
}

static void immediate_pages_land_and_nothing_else(rank_t *rank)
{
    check_exchanges(rank, 0, exchange_immediately);
}

static void immediate_pages_pass_a_tiny_ring(rank_t *rank)
{
    check_exchanges(rank, 2, exchange_immediately);
}

static void stream_pages_land_and_nothing_else(rank_t *rank)
{
    check_exchanges(rank, 0, exchange_on_stream);
}

static void writes_with_a_value_between_keep_their_order(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    ccomm_page_t pages[8] = {{INBOX, SOURCE, 8}};
    uint64_t source = end_word(&end, SOURCE);
    ranks_broadcast(rank, 0, &source, sizeof source);
    for (unsigned round = 0; round < rank_rounds(rank, 40); round++) {
        bool value_last = round % 2;
        if (rank->index == 0) {
            check_ok(ccomm_host_put_value(end.set, 0, end.theirs, INBOX, round, NULL));
            check_ok(
                ccomm_host_put(end.set, 0, end.theirs, end.mine, pages, round & 2 ? 8 : 1, NULL));
            if (value_last)
                check_ok(
                    ccomm_host_put_value(end.set, 0, end.theirs, INBOX, ~(uint64_t)round, NULL));
            check_ok(FINISH(ccomm_host_flush, end.set, 0));
        }
        ranks_meet(rank);
        if (rank->index == 1)
            check_equal(end_word(&end, INBOX), value_last ? ~(uint64_t)round : source);
        ranks_meet(rank);
    }
}

static void a_stream_stores_a_value(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    check_ok(
        ccomm_stream_put_value(end.set, 0, end.theirs, REGION_BYTES - 8, UINT64_MAX, end.stream));
    check_ok(ccomm_stream_flush(end.set, 0, end.stream));
    end_sync(&end);
    ranks_meet(rank);
    check_equal(end_word(&end, REGION_BYTES - 8), UINT64_MAX);
}

/* The ranks change roles, so each end's counters pass between its host and its kernel. */
static void the_host_and_a_kernel_share_the_counters(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    echo_args_t args = {.rounds = rank_rounds(rank, 20)};
    check_ok(ccomm_channel_set_handle(end.set, 2, &args.channel));
    for (int turn = 0; turn < 3; turn++) {
        if (turn % 2 == rank->index) {
            launch_finish(launch_start(rank, &echo_kernel, (shape_t){0}, &args, sizeof args));
        } else {
            for (uint32_t round = 0; round < args.rounds; round++) {
                check_ok(ccomm_host_signal(end.set, 2, NULL));
                check_ok(FINISH(ccomm_host_wait, end.set, 2));
            }
        }
        ranks_meet(rank);
    }
}

/* On a dma port the host's signals pass the proxy whenever they find the port idle. */
static void the_host_and_a_kernel_signal_at_once_and_none_is_lost(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    echo_args_t args = {.rounds = rank_rounds(rank, 200), .only_signals = true};
    check_ok(ccomm_channel_set_handle(end.set, 0, &args.channel));
    uint32_t signals = args.rounds;
    if (rank->index == 0) {
        launch_t *launch = launch_start(rank, &echo_kernel, (shape_t){0}, &args, sizeof args);
        for (; launch_is_running(launch); signals++)
            check_ok(FINISH(ccomm_host_signal, end.set, 0));
        launch_finish(launch);
    }
    ranks_broadcast(rank, 0, &signals, sizeof signals);
    if (rank->index == 0)
        return;
    ccomm_ticket_t last = {0};
    for (uint32_t i = 0; i < signals; i++)
        check_ok(ccomm_host_wait(end.set, 0, &last));
    check_ok(ccomm_ticket_wait(last));
    check_ok(ccomm_host_wait(end.set, 0, NULL));
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    await(ccomm_channel_set_info(end.set, 0, &info) == CCOMM_OK && info.expected == signals + 1);
    check_equal(info.seen, signals);
}

/* The kernel ends without a flush, so its puts are still with the proxy. */
static void the_hosts_value_follows_a_finished_kernels_put(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    ccomm_channel_t channel;
    ccomm_ref_t mine;
    ccomm_ref_t theirs;
    check_ok(ccomm_channel_set_handle(end.set, 0, &channel));
    check_ok(ccomm_memory_ref(end.mine, &mine));
    check_ok(ccomm_memory_ref(end.theirs, &theirs));
    for (unsigned round = 1; round <= rank_rounds(rank, 20); round++) {
        if (rank->index == 0) {
            for (int i = 0; i < 8; i++)
                check_ok(ccomm_put(ccomm_team_thread(), channel, ccomm_ref_at(theirs, INBOX), mine,
                                   ZONE_BYTES));
            check_ok(FINISH(ccomm_host_put_value, end.set, 0, end.theirs, INBOX, round));
            check_ok(ccomm_flush(ccomm_team_thread(), channel));
        }
        ranks_meet(rank);
        if (rank->index == 1)
            check_equal(end_word(&end, INBOX), round);
        ranks_meet(rank);
    }
}

/* More channels wait than there can be launches in flight. */
static void a_wait_holds_back_its_own_channel_alone(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    ccomm_ticket_t waits[CHANNELS] = {{0}};
    ccomm_ticket_t behind = {0};
    for (int i = 1; i < CHANNELS && rank->index == 0; i++)
        check_ok(ccomm_host_wait(end.set, i, &waits[i]));
    if (rank->index == 0)
        check_ok(ccomm_host_put_value(end.set, 1, end.theirs, INBOX, 7, &behind));
    check_ok(ccomm_host_signal(end.set, 0, NULL));
    check_ok(FINISH(ccomm_host_wait, end.set, 0));
    check_equal(end_word(&end, INBOX), 0);
    if (rank->index == 0)
        check_equal(ccomm_ticket_test(behind), CCOMM_PENDING);
    ranks_meet(rank);

    for (int i = CHANNELS - 1; i > 0; i--)
        check_ok(rank->index == 0 ? ccomm_ticket_wait(waits[i])
                                  : FINISH(ccomm_host_signal, end.set, i));
    if (rank->index == 0) {
        check_ok(ccomm_ticket_wait(behind));
        check_ok(ccomm_ticket_test(behind));
    }
    ranks_meet(rank);
    check_equal(end_word(&end, INBOX), rank->index == 1 ? 7 : 0);
}

#define NEAR_A_WRAP "CCOMM_COUNTER_START=-5"

const rank_test_t transfer_tests[] = {
    {RANK_TEST(immediate_pages_land_and_nothing_else), .kinds = BOTH_KINDS},
    {RANK_TEST(immediate_pages_pass_a_tiny_ring), .kinds = CCOMM_CHANNEL_PORT,
     .environment = NEAR_A_WRAP},
    {RANK_TEST(stream_pages_land_and_nothing_else), .kinds = BOTH_KINDS},
    {RANK_TEST(writes_with_a_value_between_keep_their_order), .kinds = BOTH_KINDS},
    {RANK_TEST(a_stream_stores_a_value), .kinds = BOTH_KINDS},
    {RANK_TEST(the_host_and_a_kernel_share_the_counters), .kinds = BOTH_KINDS,
     .environment = NEAR_A_WRAP},
    {RANK_TEST(the_host_and_a_kernel_signal_at_once_and_none_is_lost), .kinds = CCOMM_CHANNEL_PORT},
    {RANK_TEST(the_hosts_value_follows_a_finished_kernels_put), .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_ONLY_CPU},
    {RANK_TEST(a_wait_holds_back_its_own_channel_alone), .kinds = BOTH_KINDS},
    {0},
};
