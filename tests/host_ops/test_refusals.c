/* Calls that are refused whole, and leave the channel usable. */
#include "host_ops/ends.h"

static void check_untouched_and_usable(const end_t *end)
{
    static const page_list_t no_puts = {.zone = INBOX};
    static const page_list_t no_gets = {.zone = FETCHED};
    check_ok(ccomm_host_signal(end->set, 0, NULL));
    check_ok(FINISH(ccomm_host_wait, end->set, 0));
    end_sync(end);
    check_landed(end, &no_puts, 0);
    check_landed(end, &no_gets, 0);
    check_ok(ccomm_comm_error(end->rank->comm, NULL));
}

static void one_bad_page_stops_the_whole_list(rank_t *rank)
{
    static const ccomm_page_t bad[] = {
        {REGION_BYTES - 7, 0, 8}, {0, REGION_BYTES - 7, 8}, {REGION_BYTES + 1, 0, 0},
        {UINT64_MAX - 3, 0, 8},   {0, UINT64_MAX - 3, 8},   {8, 8, UINT64_MAX - 3},
    };
    static _Thread_local page_list_t puts, gets;
    end_t end = end_open(rank, 0);
    list_scatter(&puts, 300, INBOX, rank->seed);
    list_scatter(&gets, 300, FETCHED, rank->seed);
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        check_note("bad page %zu", i);
        puts.pages[299] = gets.pages[299] = bad[i];
        check_fails(ccomm_host_put(end.set, 0, end.theirs, end.mine, puts.pages, 300, NULL),
                    CCOMM_ERR_RANGE, "ccomm_host_put: page 299 is out of range");
        check_fails(ccomm_stream_get(end.set, 0, end.mine, end.theirs, gets.pages, 300, end.stream),
                    CCOMM_ERR_RANGE, "ccomm_stream_get: page 299 is out of range");
    }
    check_untouched_and_usable(&end);
}

static void each_wrong_argument_is_named(rank_t *rank)
{
    end_t end = end_open(rank, 0);
    ccomm_channel_set_t *set = end.set;
    ccomm_page_t page = {INBOX, SOURCE, 8};
    check_fails(ccomm_host_signal(NULL, 0, NULL), CCOMM_ERR_INVALID, "channel set is null");
    check_fails(ccomm_host_wait(set, -1, NULL), CCOMM_ERR_RANGE, "index -1");
    check_fails(ccomm_stream_flush(set, CHANNELS, end.stream), CCOMM_ERR_RANGE, "index 40");
    check_fails(ccomm_host_put(set, 0, end.mine, end.theirs, &page, 1, NULL), CCOMM_ERR_INVALID,
                "`remote` is not from the channel's peer");
    check_fails(ccomm_host_put(set, 0, end.theirs, end.theirs, &page, 1, NULL), CCOMM_ERR_INVALID,
                "`local` is a peer's");
    check_fails(ccomm_host_put(set, 0, end.theirs, NULL, &page, 1, NULL), CCOMM_ERR_INVALID,
                "memory region is null");
    check_fails(ccomm_host_put(set, 0, end.theirs, end.mine, NULL, 1, NULL), CCOMM_ERR_INVALID,
                "`pages` is null");
    check_fails(ccomm_host_put(set, 0, end.theirs, end.mine, &page, SIZE_MAX, NULL),
                CCOMM_ERR_INVALID, "check `count`");
    check_fails(ccomm_host_put_value(set, 0, end.theirs, INBOX + 4, 1, NULL), CCOMM_ERR_INVALID,
                "misaligned");
    check_fails(ccomm_host_put_value(set, 0, end.theirs, REGION_BYTES, 1, NULL), CCOMM_ERR_RANGE,
                "out of range");
    if (!rank->on_gpu)
        check_fails(ccomm_stream_signal(set, 0, &page), CCOMM_ERR_INVALID, "no streams");

    check_fails(ccomm_ticket_wait((ccomm_ticket_t){0}), CCOMM_ERR_INVALID, "null");
    check_ok(FINISH(ccomm_host_put, set, 0, end.theirs, end.mine, NULL, 0));
    ccomm_ticket_t unissued = *finish_ticket();
    unissued.number++;
    check_fails(ccomm_ticket_wait(unissued), CCOMM_ERR_INVALID, "ticket");
    check_untouched_and_usable(&end);
}

const rank_test_t refusal_tests[] = {
    {RANK_TEST(one_bad_page_stops_the_whole_list), .kinds = BOTH_KINDS},
    {RANK_TEST(each_wrong_argument_is_named), .kinds = BOTH_KINDS},
    {0},
};
