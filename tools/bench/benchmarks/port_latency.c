/* A port's signal and put, against a bare host thread that relays each message. */
#include "harness/ping_pong.h"

BENCH_STEP(post_signal, ccomm_port_signal(ccomm_team_thread(), job->channel))
BENCH_STEP(thread_posts_put, ccomm_port_put_signal(ccomm_team_thread(), job->channel, job->remote,
                                                   job->local, job->layout.bytes))
BENCH_STEP(block_posts_put, ccomm_port_put_signal(ccomm_team_block(), job->channel, job->remote,
                                                  job->local, job->layout.bytes))

CCOMM_INLINE bool post_put_then_signal(const bench_job_t *job, uint32_t message)
{
    (void)message;
    ccomm_team_t block = ccomm_team_block();
    ccomm_port_put(block, job->channel, job->remote, job->local, job->layout.bytes);
    return ccomm_port_signal(block, job->channel) == CCOMM_OK;
}

CCOMM_INLINE bool ask_host(const bench_job_t *job, uint32_t message)
{
    bench_store_release(job->pinned->asked, message);
    return true;
}

BENCH_PING_PONG(port_signal_library, post_signal, bench_thread_waits)
BENCH_CHECKED_PING_PONG(port_signal_checker, post_put_then_signal, bench_block_waits)
BENCH_PING_PONG(port_put_library, thread_posts_put, bench_thread_waits)
BENCH_CHECKED_PING_PONG(port_put_checker, block_posts_put, bench_block_waits)
BENCH_PING_PONG(port_floor, ask_host, bench_await_flag)

#ifndef __CUDACC__
#include "harness/harness.h"

const bench_kernel_t *const bench_checked_port_put = &port_put_checker;

static void relay_by_dma(const bench_service_t *service, uint64_t bytes)
{
    const bench_job_t *job = service->job;
    bench_device_t *device = service->device;
    for (uint32_t message = job->before + 1 + !job->leads; message <= job->last; message += 2) {
        bench_await(service->pinned->asked, message);
        if (bytes != 0)
            device->ops->copy(device, job->remote.address, job->local.address, bytes);
        if (bytes == 0 && service->host_wire_out)
            bench_store_release(service->host_wire_out, message);
        else
            device->ops->store(device, job->wire_out, message);
    }
    device->ops->drain(device);
}

static void relay_signals_by_dma(const bench_service_t *service)
{
    relay_by_dma(service, 0);
}

static void relay_puts_by_dma(const bench_service_t *service)
{
    relay_by_dma(service, service->job->layout.bytes);
}

static void relay_by_socket(const bench_service_t *service, void *data, uint64_t bytes)
{
    const bench_job_t *job = service->job;
    bool sends = job->leads;
    for (uint32_t message = job->before + 1; message <= job->last; message++, sends = !sends) {
        if (sends) {
            bench_await(service->pinned->asked, message);
            bench_socket_send(service->socket, data, bytes);
        } else {
            bench_socket_receive(service->socket, data, bytes);
            bench_store_release(job->wire_in, message);
        }
    }
}

static void relay_signals_by_socket(const bench_service_t *service)
{
    relay_by_socket(service, &(uint64_t){0}, sizeof(uint64_t));
}

static void relay_puts_by_socket(const bench_service_t *service)
{
    const bench_job_t *job = service->job;
    if (job->layout.bytes == 0)
        relay_signals_by_socket(service);
    else
        relay_by_socket(service, job->local.address, job->layout.bytes);
}

static void measure(bench_rank_t *rank, bench_case_t spec, bench_candidate_t library,
                    bench_serve_fn *const *relay)
{
    library.blocks = library.threads = 1;
    bench_candidate_t floor = library;
    floor.kernel = &port_floor;
    floor.serve = relay;
    spec.library = bench_only(library);
    spec.floor = bench_only(floor);
    spec.channel_kind = CCOMM_CHANNEL_PORT;

    spec.variant = "flag on device";
    bench_measure(rank, &spec);
    if (!rank->on_gpu)
        return;
    spec.variant = "flag on host";
    spec.signal_memory = CCOMM_MEMORY_HOST;
    bench_measure(rank, &spec);
    bench_measure_host_buffers(rank, spec, "all on host");
}

BENCH_DEFINE(bench_port_signal)
{
    (void)bytes;
    static bench_serve_fn *const relay[BENCH_LINKS] = {[CCOMM_LINK_DMA] = relay_signals_by_dma,
                                                       [CCOMM_LINK_TCP] = relay_signals_by_socket};
    bench_case_t spec = {.layout = bench_adjacent(BENCH_WORD_BYTES, 1),
                         .checker = &port_signal_checker};
    measure(rank, spec, (bench_candidate_t){.kernel = &port_signal_library, .moves_no_data = true},
            relay);
}

BENCH_DEFINE(bench_port_put)
{
    static bench_serve_fn *const relay[BENCH_LINKS] = {[CCOMM_LINK_DMA] = relay_puts_by_dma,
                                                       [CCOMM_LINK_TCP] = relay_puts_by_socket};
    bench_case_t spec = {.layout = bench_adjacent(bytes, 1), .checker = &port_put_checker};
    measure(rank, spec, (bench_candidate_t){.kernel = &port_put_library}, relay);
}
#endif
