/* What the library takes from its user: registers, GPU memory, and CPU time while it is idle. */
#include "harness/kernel.h"

/* These kernels are compiled as a user's would be, with no launch bounds, and are never run. */

CCOMM_INLINE void copy_and_wait(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_mem_put_signal(block, job->channel, job->remote, job->local, job->layout.bytes);
    ccomm_wait(block, job->channel);
}

CCOMM_INLINE void either_kind_and_wait(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_put_signal(block, job->channel, job->remote, job->local, job->layout.bytes);
    ccomm_wait(block, job->channel);
}

CCOMM_INLINE void exchange_packets(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_packets_send(block, job->packets, job->local.address, job->layout.bytes);
    ccomm_packets_receive(block, job->packets, job->local.address, job->layout.bytes);
}

CCOMM_INLINE void exchange_by_pipe(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_pipe_send(block, job->pipe, job->local.address, job->layout.bytes);
    ccomm_pipe_receive(block, job->pipe, job->local.address, job->layout.bytes);
}

CCOMM_INLINE void copy_by_warp(const bench_job_t *job)
{
    ccomm_put_signal(ccomm_team_warp(), job->channel, job->remote, job->local, job->layout.bytes);
    ccomm_wait(ccomm_team_warp(), job->channel);
}

CCOMM_INLINE void post_and_wait(const bench_job_t *job)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_port_put_signal(block, job->channel, job->remote, job->local, job->layout.bytes);
    ccomm_wait(block, job->channel);
    ccomm_port_flush(block, job->channel);
}

CCOMM_INLINE void post_batch_and_wait(const bench_job_t *job)
{
    ccomm_port_batch_t batch = ccomm_port_batch_begin(job->channel, job->layout.count + 1);
    for (uint32_t i = 0; i < job->layout.count; i++)
        ccomm_port_batch_put(&batch, ccomm_ref_at(job->remote, i * job->layout.pitch),
                             ccomm_ref_at(job->local, i * job->layout.pitch), job->layout.bytes);
    ccomm_port_batch_signal(&batch);
    ccomm_port_batch_end(&batch);
    ccomm_wait(ccomm_team_thread(), job->channel);
}

BENCH_KERNEL(cost_of_copy, copy_and_wait, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_either_kind, either_kind_and_wait, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_warp, copy_by_warp, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_packets, exchange_packets, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_pipe, exchange_by_pipe, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_port, post_and_wait, BENCH_UNBOUNDED)
BENCH_KERNEL(cost_of_batch, post_batch_and_wait, BENCH_UNBOUNDED)

#ifndef __CUDACC__
#include <time.h>

#include "bench.h"

#define SETTLING_TIME (100 * BENCH_MILLISECOND)
#define IDLE_TIME (500 * BENCH_MILLISECOND)

static void print_cost(const bench_rank_t *rank, const char *variant, double value,
                       const char *unit)
{
    bench_row_t row = bench_row(variant);
    row.value = value;
    row.unit = unit;
    bench_print_row(rank, &row);
}

static void print_footprint(const bench_rank_t *rank, const char *variant,
                            const bench_kernel_t *kernel)
{
    bench_footprint_t footprint = rank->device->ops->load(kernel);
    print_cost(rank, variant, footprint.registers, "registers");
    print_cost(rank, variant, (double)footprint.local_bytes, "bytes of local memory");
}

/* A context and a communicator of one rank, with a channel of each kind to itself. */
static ccomm_context_t *open_idle_rank(const bench_rank_t *rank)
{
    ccomm_context_t *context = bench_create_context(rank);
    ccomm_id_t id;
    bench_must(ccomm_id_create(&id));
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.size = 1;
    config.id = &id;
    config.link = rank->start->options->link;
    ccomm_comm_t *comm = NULL;
    bench_must(ccomm_comm_create(context, &config, &comm));

    ccomm_setup_t *setup = NULL;
    ccomm_channel_set_t *memory_channels;
    ccomm_channel_set_t *ports;
    bench_must(ccomm_setup_begin(comm, 0, &setup));
    bench_must(ccomm_setup_memory_channels(setup, 0, 1, &memory_channels));
    bench_must(ccomm_setup_port_channels(setup, 0, 1, &ports));
    bench_must(ccomm_setup_finish(setup));
    return context;
}

static double process_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / BENCH_SECOND;
}

/*
 * This measures the whole process, whose other threads are blocked, so it bounds the proxy's share.
 */
static double idle_percent(void)
{
    bench_sleep(SETTLING_TIME);
    uint64_t since = bench_now();
    double before = process_seconds();
    bench_sleep(IDLE_TIME);
    return 100 * (process_seconds() - before) * BENCH_SECOND / (double)(bench_now() - since);
}

static void print_idle_rank(const bench_rank_t *rank)
{
    size_t (*used_gpu_bytes)(void) = rank->device->ops->used_gpu_bytes;
    double used_before = used_gpu_bytes ? (double)used_gpu_bytes() : 0;
    ccomm_context_t *context = open_idle_rank(rank);
    if (used_gpu_bytes)
        print_cost(rank, "context and comm", ((double)used_gpu_bytes() - used_before) / (1 << 20),
                   "MiB of GPU memory");
    print_cost(rank, "idle proxy", idle_percent(), "% of a core");
    bench_must(ccomm_context_destroy(context));
}

BENCH_DEFINE(bench_cost)
{
    (void)bytes;
    bench_must(ccomm_comm_barrier(rank->comm));
    if (rank->number == 0 && rank->on_gpu) {
        print_footprint(rank, "memory channel", &cost_of_copy);
        print_footprint(rank, "port channel", &cost_of_port);
        print_footprint(rank, "port batch", &cost_of_batch);
        print_footprint(rank, "either channel", &cost_of_either_kind);
        print_footprint(rank, "either, by a warp", &cost_of_warp);
        print_footprint(rank, "packets", &cost_of_packets);
        print_footprint(rank, "pipe", &cost_of_pipe);
    }
    if (rank->number == 0)
        print_idle_rank(rank);
    bench_must(ccomm_comm_barrier(rank->comm));
}
#endif
