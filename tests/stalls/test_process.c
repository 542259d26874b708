/* What a proxy process carries. */
#include <ccomm/requests.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "stalls/fixture.h"

enum {
    HALF = ZONE_BYTES / 2,
    ROW_BYTES = 100,
    ROW_PITCH = 256,
    ROWS = 64,
};

/* The rows go in one batch, which the proxy merges into a copy with a pitch. */
static void exchange(const end_t *end)
{
    ccomm_ref_t inbox = ccomm_ref_at(end->remote, INBOX);
    check_ok(ccomm_put(ME, end->channel, inbox, end->local, HALF));
    ccomm_port_batch_t batch = ccomm_port_batch_begin(end->channel, ROWS);
    for (uint64_t at = HALF; at < HALF + ROWS * ROW_PITCH; at += ROW_PITCH)
        ccomm_port_batch_put(&batch, ccomm_ref_at(inbox, at), ccomm_ref_at(end->local, at),
                             ROW_BYTES);
    check_ok(ccomm_port_batch_end(&batch));
    check_ok(ccomm_get(ME, end->channel, ccomm_ref_at(end->local, FETCHED), end->remote, HALF));
    check_ok(ccomm_signal(ME, end->channel));
    check_ok(ccomm_flush(ME, end->channel));
    check_ok(ccomm_wait(ME, end->channel));

    check_zone(end, INBOX, 0, HALF);
    check_zone(end, FETCHED, 0, HALF);
    for (uint64_t at = HALF; at < HALF + ROWS * ROW_PITCH; at += ROW_PITCH) {
        check_zone(end, INBOX, at, ROW_BYTES);
        check_equal(((char *)end->local.address)[INBOX + at + ROW_BYTES], 0);
    }
}

static void exchange_while_frozen(rank_t *rank, ccomm_memory_t *mine)
{
    end_t end = end_open(rank, mine);
    freeze_driver(rank);
    exchange(&end);
    thaw_driver(rank);
}

static void proxy_process_needs_no_driver_in_its_owner(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    for (origin_kind_t origin = FROM_CCOMM; origin <= FROM_CHUNKS; origin++) {
        check_note("origin %d", origin);
        exchange_while_frozen(rank, new_region(rank, origin, REGION_BYTES));
    }
    check_note("host memory at rank 0");
    exchange_while_frozen(
        rank,
        alloc_region(rank, REGION_BYTES, rank->index ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST));
    stop_rank(rank);
}

/* One message of a socket carries at most 253 descriptors. */
static void proxy_process_maps_a_region_of_many_chunks(rank_t *rank)
{
    const size_t bytes = 260 * CHUNK_BYTES;
    start_rank(rank, CCOMM_PROXY_PROCESS);
    end_t end = end_open(rank, new_region(rank, FROM_CHUNKS, bytes));
    check_ok(ccomm_put(ME, end.channel, ccomm_ref_at(end.remote, bytes - 8), end.local, 8));
    check_ok(ccomm_flush(ME, end.channel));
    check_zone(&end, bytes - 8, 0, 8);
    stop_rank(rank);
}

static void proxy_process_leaves_the_applications_host_memory_to_a_socket(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    void *own = calloc(1, REGION_BYTES);
    ccomm_memory_t *mine = NULL;
    if (rank->index == 0)
        check_ok(ccomm_memory_register(rank->context, own, REGION_BYTES, &mine));
    exchange_while_frozen(rank, mine ? mine : new_region(rank, FROM_CCOMM, REGION_BYTES));
    const char *warnings = take_warnings(rank);
    check(rank->index != 0 || strstr(warnings, "goes through a socket"));
    stop_rank(rank);
    free(own);
}

static void proxy_process_refuses_gpu_memory_that_it_cannot_map(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    end_t end = end_open(rank, new_region(rank, FROM_CCOMM, REGION_BYTES));
    ccomm_ref_t pooled = region_ref(new_region(rank, FROM_POOL, REGION_BYTES));
    check_ok(ccomm_put(ME, end.channel, end.remote, pooled, 8));
    check_equal(ccomm_flush(ME, end.channel), CCOMM_ERR_UNSUPPORTED);
    check_fails(ccomm_comm_error(rank->comm, NULL), CCOMM_ERR_UNSUPPORTED,
                "proxy process cannot reach*cudaMallocAsync*cudaMalloc()");
    stop_rank(rank);
}

static int count_gpu_mappings(int pid)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/maps", pid);
    FILE *maps = fopen(line, "re");
    check(maps);
    int count = 0;
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "fake-gpu") != NULL;
    fclose(maps);
    return count;
}

/* CUDA forbids freeing memory while another process has it open. */
static void proxy_process_has_unmapped_a_region_when_its_close_returns(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    int before = count_gpu_mappings(proxy_pid(rank));
    for (origin_kind_t origin = FROM_CCOMM; origin <= FROM_CHUNKS; origin++) {
        ccomm_memory_t *memory = new_region(rank, origin, REGION_BYTES);
        check_equal(count_gpu_mappings(proxy_pid(rank)), before + 1);
        check_ok(ccomm_memory_close(memory));
        check_equal(count_gpu_mappings(proxy_pid(rank)), before);
    }
    stop_rank(rank);
}

static _Atomic pid_t handler_pid;

static ccomm_status_t put_and_signal(void *argument, const ccomm_request_t *request)
{
    const end_t *end = argument;
    const ccomm_page_t page = {INBOX, 0, HALF};
    handler_pid = getpid();
    ccomm_status_t status = ccomm_request_put(request, end->remote, end->local, &page, 1);
    return status == CCOMM_OK ? ccomm_request_signal(request) : status;
}

static void proxy_process_leaves_handlers_in_the_owner(rank_t *rank)
{
    start_rank(rank, CCOMM_PROXY_PROCESS);
    end_t end = end_open(rank, new_region(rank, FROM_CCOMM, REGION_BYTES));
    check_ok(ccomm_port_set_handler(end.set, 0, put_and_signal, &end));
    check_ok(ccomm_port_request(ME, end.channel, 0, 0, 0, 0));
    check_ok(ccomm_flush(ME, end.channel));
    check_ok(ccomm_wait(ME, end.channel));
    check_zone(&end, INBOX, 0, HALF);
    check_equal(handler_pid, getpid());
    stop_rank(rank);
}

#define PAIR .kinds = CCOMM_CHANNEL_PORT, .flags = RANKS_NO_CONTEXT
#define LONE .ranks = 1, PAIR

const rank_test_t process_tests[] = {
    {RANK_TEST(proxy_process_needs_no_driver_in_its_owner), PAIR},
    {"proxy_process_needs_no_driver_over_tcp", proxy_process_needs_no_driver_in_its_owner, PAIR,
     .environment = "CCOMM_LINK=tcp"},
    {"proxy_process_copies_rows_whose_pitches_the_driver_refuses",
     proxy_process_needs_no_driver_in_its_owner, .ranks = 1, .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_NO_CONTEXT | RANKS_FRESH, .environment = "FAKE_CUDA_REFUSE_PITCHES=1"},
    {RANK_TEST(proxy_process_maps_a_region_of_many_chunks), .ranks = 1, .kinds = CCOMM_CHANNEL_PORT,
     .flags = RANKS_NO_CONTEXT | RANKS_FRESH},
    {RANK_TEST(proxy_process_leaves_the_applications_host_memory_to_a_socket), PAIR},
    {RANK_TEST(proxy_process_refuses_gpu_memory_that_it_cannot_map), PAIR},
    {RANK_TEST(proxy_process_has_unmapped_a_region_when_its_close_returns), LONE},
    {RANK_TEST(proxy_process_leaves_handlers_in_the_owner), LONE},
    {0},
};
