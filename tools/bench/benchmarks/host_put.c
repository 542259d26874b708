/* Scattered pages that the host puts with one call, against one copy of the driver's for each. */
#ifndef __CUDACC__
#include <stdlib.h>

#include "harness/harness.h"

enum {
    GPU_BYTES = 64 << 20,
    CPU_BYTES = 8 << 20,
    MOST_PAGES = 4096,
    SAMPLES = 9,
};

typedef struct transfer {
    const bench_fixture_t *fixture;
    bench_job_t job;
    ccomm_page_t *pages;
} transfer_t;

typedef void move_fn(const transfer_t *transfer);

static void put_immediately(const transfer_t *transfer)
{
    const bench_fixture_t *fixture = transfer->fixture;
    ccomm_ticket_t ticket = {0};
    bench_must(ccomm_host_put(fixture->channels, 0, fixture->data.theirs, fixture->data.mine,
                              transfer->pages, transfer->job.layout.count, &ticket));
    bench_must(ccomm_ticket_wait(ticket));
}

static void put_on_stream(const transfer_t *transfer)
{
    const bench_fixture_t *fixture = transfer->fixture;
    bench_device_t *device = fixture->rank->device;
    bench_must(ccomm_stream_put(fixture->channels, 0, fixture->data.theirs, fixture->data.mine,
                                transfer->pages, transfer->job.layout.count, device->copy_stream));
    bench_must(ccomm_stream_flush(fixture->channels, 0, device->copy_stream));
    device->ops->drain(device);
}

static void copy_each_page(const transfer_t *transfer)
{
    bench_device_t *device = transfer->fixture->rank->device;
    const bench_job_t *job = &transfer->job;
    for (const ccomm_page_t *page = transfer->pages; page < transfer->pages + job->layout.count;
         page++)
        device->ops->copy(device, (char *)job->remote.address + page->remote_offset,
                          (char *)job->local.address + page->local_offset, page->bytes);
    device->ops->drain(device);
}

static ccomm_page_t *shuffled_pages(bench_layout_t layout, uint64_t seed)
{
    ccomm_page_t *pages = bench_allocate(layout.count, sizeof *pages);
    for (uint32_t i = 0; i < layout.count; i++) {
        uint64_t place = bench_random(seed, i) % (i + 1);
        uint64_t offset = bench_piece_offset(layout, i);
        pages[i] = pages[place];
        pages[place] = (ccomm_page_t){offset, offset, layout.bytes};
    }
    return pages;
}

/*
 * Times whole lists, after one for warming up, and checks the data. It gives the microseconds in
 * ascending order.
 */
static void time_moves(transfer_t *transfer, move_fn *move, double *times)
{
    bench_rank_t *rank = transfer->fixture->rank;
    bench_job_t *job = &transfer->job;
    bool paired = rank->peer != rank->number;
    job->key = bench_random(rank->seed + (uint64_t)(rank->number / 2), rank->launches++);
    bench_fill_data(rank, *job);
    bench_must(ccomm_comm_barrier(rank->comm));
    for (int i = -1; i < SAMPLES && paired && job->leads; i++) {
        uint64_t since = bench_now();
        move(transfer);
        times[i < 0 ? 0 : i] = (double)(bench_now() - since) / BENCH_MICROSECOND;
    }
    bench_must(ccomm_comm_error(rank->comm, NULL));
    bench_must(ccomm_comm_barrier(rank->comm));

    bench_verify_data(rank, *job, paired);
    bench_report_t report = {0};
    bench_must(ccomm_memory_read(transfer->fixture->report, 0, &report, sizeof report));
    rank->wrong += bench_tally(rank, report.wrong).sum;
    bench_sort(times, SAMPLES);
}

static void measure(transfer_t *transfer, const char *variant, move_fn *move)
{
    const bench_fixture_t *fixture = transfer->fixture;
    bench_rank_t *rank = fixture->rank;
    bench_layout_t layout = transfer->job.layout;
    double gigabytes_in_microsecond = (double)layout.bytes * layout.count / 1e3;
    double times[SAMPLES] = {0};
    uint64_t wrong_before = rank->wrong;

    bench_row_t row = bench_row(variant);
    time_moves(transfer, move, times);
    row.median_us = times[SAMPLES / 2];
    row.p25_us = times[SAMPLES / 4];
    row.p75_us = times[SAMPLES * 3 / 4];
    row.p99_us = times[SAMPLES - 1];
    if (bench_tally(rank, transfer->job.remote.address != NULL).least) {
        time_moves(transfer, copy_each_page, times);
        row.floor_us = times[SAMPLES / 2];
        row.floor_kernel = "copy_each_page";
    }
    row.link = fixture->link == CCOMM_LINK_AUTO ? "memory" : cc_link_names[fixture->link];
    row.bytes = layout.bytes;
    row.unit = "GB/s";
    row.value = gigabytes_in_microsecond / row.median_us;
    row.floor_value = gigabytes_in_microsecond / row.floor_us;
    row.samples = SAMPLES;
    row.wrong = rank->wrong - wrong_before;
    bench_print_row(rank, &row);
}

static transfer_t plan_transfer(const bench_fixture_t *fixture)
{
    transfer_t transfer = {fixture, bench_fixture_job(fixture, 0),
                           shuffled_pages(fixture->spec->layout, fixture->rank->seed)};
    transfer.job.leads = fixture->rank->number % 2 == 0;
    return transfer;
}

void bench_check_host_put(const bench_fixture_t *fixture, bool on_stream)
{
    transfer_t transfer = plan_transfer(fixture);
    double times[SAMPLES] = {0};
    time_moves(&transfer, on_stream ? put_on_stream : put_immediately, times);
    free(transfer.pages);
}

static void measure_kind(bench_rank_t *rank, bench_layout_t layout, ccomm_channel_kind_t kind)
{
    bench_case_t spec = {.traffic = BENCH_BANDWIDTH, .layout = layout, .channel_kind = kind};
    bench_fixture_t fixture;
    if (!bench_fixture_open(rank, &spec, &fixture)) {
        bench_print_skip(rank, BENCH_NEEDS_MAPPING);
        return;
    }
    transfer_t transfer = plan_transfer(&fixture);
    bool is_port = kind == CCOMM_CHANNEL_PORT;
    measure(&transfer, is_port ? "port, immediate" : "memory, immediate", put_immediately);
    measure(&transfer, is_port ? "port, stream" : "memory, stream", put_on_stream);
    free(transfer.pages);
    bench_fixture_close(&fixture);
}

BENCH_DEFINE(bench_host_put)
{
    uint64_t count = (rank->on_gpu ? GPU_BYTES : CPU_BYTES) / (bytes ? bytes : 1);
    count = count < 1 ? 1 : count > MOST_PAGES ? MOST_PAGES : count;
    /* Each page is followed by a gap of its own size, so that no two can be merged. */
    bench_layout_t layout = {
        .bytes = bytes, .pitch = bench_round_up(2 * bytes, 16), .count = (uint32_t)count};
    measure_kind(rank, layout, CCOMM_CHANNEL_MEMORY);
    measure_kind(rank, layout, CCOMM_CHANNEL_PORT);
}
#endif
