/* Many puts through one port, against a bare host thread that queues one copy for each. */
#include "harness/stream.h"

BENCH_STREAM(rate_batched, bench_post_run, bench_flush_port)
BENCH_STREAM(rate_unbatched, bench_post_each, bench_flush_port)

/* The floor's host thread knows the pieces, so the kernel only starts it and holds the clock. */
CCOMM_INLINE void start_host_thread(const bench_job_t *job, uint32_t rounds)
{
    bench_store_release(job->pinned->asked, rounds);
    bench_await(job->pinned->done, rounds);
}

BENCH_STREAM(rate_floor, bench_do_nothing, start_host_thread)

#ifndef __CUDACC__
#include <stdio.h>

#include "harness/harness.h"

enum {
    PRODUCERS = 32,
    MERGING_PIECES = 4096,
    SCATTERED_PIECES = 512,
    USUAL_TOTAL_BYTES = 4 << 20,
    /* Longer pieces have fewer producers, since each needs a piece of its own. */
    LONG_PIECE_BYTES = 16 << 20,
    LONG_PIECE_PRODUCERS = 2,
};

static void copy_each_by_dma(const bench_service_t *service)
{
    const bench_job_t *job = service->job;
    bench_device_t *device = service->device;
    bench_await(service->pinned->asked, job->rounds);
    for (uint32_t round = 0; round < job->rounds; round++)
        for (uint32_t i = 0; i < job->layout.count && job->layout.bytes != 0; i++) {
            uint64_t offset = bench_piece_offset(job->layout, i);
            device->ops->copy(device, (char *)job->remote.address + offset,
                              (char *)job->local.address + offset, job->layout.bytes);
        }
    device->ops->drain(device);
    bench_store_release(service->pinned->done, job->rounds);
}

/* Makes one call for each piece, or one for each round if the pieces are adjacent. */
static void move_by_socket(const bench_service_t *service, bool sends)
{
    const bench_job_t *job = service->job;
    bool is_whole = job->layout.pitch == job->layout.bytes;
    uint32_t calls = is_whole ? 1 : job->layout.count;
    uint64_t bytes = job->layout.bytes * (job->layout.count / calls);
    for (uint32_t round = 0; round < job->rounds; round++)
        for (uint32_t i = 0; i < calls; i++) {
            char *piece = (char *)job->local.address + bench_piece_offset(job->layout, i);
            if (sends)
                bench_socket_send(service->socket, piece, bytes);
            else
                bench_socket_receive(service->socket, piece, bytes);
        }
}

static void send_by_socket(const bench_service_t *service)
{
    bench_await(service->pinned->asked, service->job->rounds);
    move_by_socket(service, true);
    bench_socket_receive(service->socket, &(char){0}, 1);
    bench_store_release(service->pinned->done, service->job->rounds);
}

static void receive_by_socket(const bench_service_t *service)
{
    move_by_socket(service, false);
    bench_socket_send(service->socket, &(char){0}, 1);
}

static void measure(bench_rank_t *rank, const char *pattern, bench_layout_t layout,
                    const bench_kernel_t *kernel, uint32_t producers)
{
    static bench_serve_fn *const serve[BENCH_LINKS] = {[CCOMM_LINK_DMA] = copy_each_by_dma,
                                                       [CCOMM_LINK_TCP] = send_by_socket};
    static bench_serve_fn *const receive[BENCH_LINKS] = {[CCOMM_LINK_TCP] = receive_by_socket};
    char variant[32];
    snprintf(variant, sizeof variant, "%s %ux1", pattern, producers);
    bench_candidate_t library = {.kernel = kernel, .blocks = producers, .threads = 1};
    bench_candidate_t floor = {
        .kernel = &rate_floor, .blocks = 1, .threads = 1, .serve = serve, .receive = receive};
    bench_case_t spec = {.variant = variant,
                         .traffic = BENCH_RATE,
                         .layout = layout,
                         .channel_kind = CCOMM_CHANNEL_PORT,
                         .ring_depth = BENCH_RING_DEPTH,
                         .library = bench_only(library),
                         .floor = bench_only(floor)};
    bench_measure(rank, &spec);
    snprintf(variant, sizeof variant, "%s %ux1 host", pattern, producers);
    bench_measure_host_buffers(rank, spec, variant);
}

static uint32_t count_producers(uint64_t bytes)
{
    return bytes > LONG_PIECE_BYTES ? LONG_PIECE_PRODUCERS : PRODUCERS;
}

/* Counts the pieces, of which every producer gets the same number. */
static uint32_t count_pieces(uint64_t bytes, uint32_t most)
{
    uint32_t count = most;
    while (count > count_producers(bytes) && count * bytes > USUAL_TOTAL_BYTES)
        count /= 2;
    return count;
}

BENCH_DEFINE(bench_port_rate)
{
    uint32_t most = count_producers(bytes);
    uint64_t padded = bench_round_up(bytes + 1, sizeof(bench_vector_t));
    bench_layout_t adjacent = bench_adjacent(bytes, count_pieces(bytes, MERGING_PIECES));
    bench_layout_t strided = {bytes, bench_round_up(2 * bytes, 256), adjacent.count, false};
    bench_layout_t scattered = {bytes, padded + BENCH_SCATTER_BYTES,
                                count_pieces(bytes, SCATTERED_PIECES), true};
    for (uint32_t producers = 1; producers <= most; producers *= most) {
        measure(rank, "scattered", scattered, &rate_unbatched, producers);
        measure(rank, "adjacent", adjacent, &rate_batched, producers);
        measure(rank, "strided", strided, &rate_batched, producers);
    }
    measure(rank, "interleaved", adjacent, &rate_unbatched, most);
}
#endif
