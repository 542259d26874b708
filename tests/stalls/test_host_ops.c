/* Host and stream operations beside a blocked driver. */
#include "stalls/fixture.h"

enum {
    PAGES = 300,
    PAGE_BYTES = 200,
    LONE_PAGE = PAGES * PAGE_BYTES,
    WORD = FETCHED + ZONE_BYTES - 8,
    ROUNDS = 3,
};

static const ccomm_page_t *many_pages(void)
{
    static _Thread_local ccomm_page_t pages[PAGES];
    for (uint64_t i = 0; i < PAGES; i++)
        pages[i] = (ccomm_page_t){INBOX + i * PAGE_BYTES, i * PAGE_BYTES, PAGE_BYTES};
    return pages;
}

static const ccomm_page_t lone_put = {INBOX + LONE_PAGE, LONE_PAGE, PAGE_BYTES};
static const ccomm_page_t lone_get = {0, FETCHED, PAGE_BYTES};

/* Only for memory from cudaMalloc() can a call ask the driver whether it has been freed. */
static end_t open_end(rank_t *rank, ccomm_proxy_kind_t proxy, ccomm_memory_kind_t kind)
{
    start_rank(rank, proxy);
    end_t end = end_open(rank, kind == CCOMM_MEMORY_HOST
                                   ? alloc_region(rank, REGION_BYTES, kind)
                                   : new_region(rank, FROM_CUDA_MALLOC, REGION_BYTES));
    /* The proxy calls the driver once as it starts, which it has done by the end of a flush. */
    check_ok(ccomm_flush(ME, end.channel));
    /* The driver must not call a stream finished while its kernels are still queued. */
    fake_cuda()->stall = 1;
    return end;
}

static void close_end(const end_t *end)
{
    check_ok(ccomm_comm_error(end->rank->comm, NULL));
    fake_cuda()->stall = 0;
    stop_rank(end->rank);
}

static void check_all_landed(const end_t *end)
{
    check_zone(end, INBOX, 0, LONE_PAGE + PAGE_BYTES);
    check_zone(end, FETCHED, 0, PAGE_BYTES);
    check_equal(*(uint64_t *)(void *)((char *)end->local.address + WORD), UINT64_MAX);
}

static ccomm_ticket_t issue_all(const end_t *end)
{
    ccomm_ticket_t last;
    check_ok(ccomm_host_put(end->set, 0, end->theirs, end->mine, many_pages(), PAGES, NULL));
    check_ok(ccomm_host_put(end->set, 0, end->theirs, end->mine, &lone_put, 1, NULL));
    check_ok(ccomm_host_get(end->set, 0, end->mine, end->theirs, &lone_get, 1, NULL));
    check_ok(ccomm_host_put_value(end->set, 0, end->theirs, WORD, UINT64_MAX, NULL));
    check_ok(ccomm_host_flush(end->set, 0, NULL));
    check_ok(ccomm_host_signal(end->set, 0, &last));
    return last;
}

/* The signals outnumber the ring's slots, of which they must take none. */
static void stream_operations_on_mapped_memory_need_no_proxy(rank_t *rank)
{
    end_t end = open_end(rank, CCOMM_PROXY_THREAD, CCOMM_MEMORY_DEVICE);
    uint64_t posted = channel_info(end.set).posted;
    check_ok(ccomm_stream_put(end.set, 0, end.theirs, end.mine, many_pages(), PAGES, NULL));
    check_ok(ccomm_stream_put(end.set, 0, end.theirs, end.mine, &lone_put, 1, NULL));
    check_ok(ccomm_stream_get(end.set, 0, end.mine, end.theirs, &lone_get, 1, NULL));
    check_ok(ccomm_stream_put_value(end.set, 0, end.theirs, WORD, UINT64_MAX, NULL));
    for (int i = 0; i < ROUNDS; i++) {
        check_ok(ccomm_stream_signal(end.set, 0, NULL));
        check_ok(ccomm_stream_flush(end.set, 0, NULL));
        check_ok(ccomm_stream_wait(end.set, 0, NULL));
    }
    freeze_driver(rank);
    run_queued_kernels();
    check_all_landed(&end);
    check_equal(channel_info(end.set).posted, posted);
    thaw_driver(rank);
    close_end(&end);
}

/* A first call that takes long is taken for a blocked one, so a slow machine gets several tries. */
static void immediate_operations_on_mapped_memory_are_launched_on_return(rank_t *rank)
{
    end_t end = open_end(rank, CCOMM_PROXY_THREAD, CCOMM_MEMORY_DEVICE);
    ccomm_status_t arrival = CCOMM_PENDING;
    for (int i = 0; i < ROUNDS && arrival != CCOMM_OK; i++) {
        ccomm_ticket_t ticket = issue_all(&end);
        freeze_driver(rank);
        run_queued_kernels();
        arrival = ccomm_poll(ME, end.channel);
        if (arrival == CCOMM_OK)
            check_all_landed(&end);
        thaw_driver(rank);
        await((run_queued_kernels(), ccomm_ticket_test(ticket) != CCOMM_PENDING));
        check_ok(ccomm_ticket_test(ticket));
        if (arrival != CCOMM_OK)
            check_ok(ccomm_wait(ME, end.channel));
    }
    check_ok(arrival);
    close_end(&end);
}

/* The driver is frozen from before the first call until the last ticket has finished. */
static void check_no_kernel_is_needed(rank_t *rank, ccomm_proxy_kind_t proxy,
                                      ccomm_memory_kind_t kind)
{
    end_t end = open_end(rank, proxy, kind);
    freeze_driver(rank);
    ccomm_ticket_t ticket = issue_all(&end);
    check_ok(ccomm_wait(ME, end.channel));
    check_ok(ccomm_ticket_wait(ticket));
    thaw_driver(rank);
    check_all_landed(&end);
    check_equal(run_queued_kernels(), 0);
    ranks_meet(rank);
    close_end(&end);
}

static void immediate_operations_over_tcp_need_no_kernel(rank_t *rank)
{
    check_no_kernel_is_needed(rank, CCOMM_PROXY_THREAD, CCOMM_MEMORY_HOST);
}

static void immediate_operations_over_tcp_need_no_driver_with_a_process(rank_t *rank)
{
    check_no_kernel_is_needed(rank, CCOMM_PROXY_PROCESS, CCOMM_MEMORY_DEVICE);
}

static void immediate_operations_over_verbs_need_no_driver(rank_t *rank)
{
    const char *link = getenv("CCOMM_LINK");
    if (!link || link[0] != 'v')
        rank_skip(rank, "it needs the fake NIC, and CCOMM_LINK=verbs");
    check_no_kernel_is_needed(rank, CCOMM_PROXY_THREAD, CCOMM_MEMORY_DEVICE);
}

#define LONE .ranks = 1, .flags = RANKS_NO_CONTEXT
#define PAIR .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_NO_CONTEXT

const rank_test_t host_op_tests[] = {
    {RANK_TEST(stream_operations_on_mapped_memory_need_no_proxy), LONE, .kinds = BOTH_KINDS,
     .environment = "CCOMM_RING_DEPTH=2"},
    {RANK_TEST(immediate_operations_on_mapped_memory_are_launched_on_return), LONE,
     .kinds = BOTH_KINDS},
    {RANK_TEST(immediate_operations_over_tcp_need_no_kernel), PAIR,
     .environment = "CCOMM_LINK=tcp"},
    {RANK_TEST(immediate_operations_over_tcp_need_no_driver_with_a_process), .ranks = 1, PAIR,
     .environment = "CCOMM_LINK=tcp"},
    {RANK_TEST(immediate_operations_over_verbs_need_no_driver), PAIR},
    {0},
};
