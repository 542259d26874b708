/* What a mesh of all the ranks takes to set up: time, pinned memory and GPU memory. */
#ifndef __CUDACC__
#include <stdio.h>
#include <stdlib.h>

#include "base/handle.h"
#include "bench.h"
#include "core/comm.h"

#define MEBIBYTE ((double)(1 << 20))

enum {
    REGION_BYTES = 2 << 20,
    SAMPLES = 5,
};

typedef enum figure {
    WITH_COMM,
    MESH_ALONE,
    SHARING,
    PINNED,
    ON_GPU,
    FIGURES,
} figure_t;

static const char *const units[FIGURES] = {
    [WITH_COMM] = "ms for a communicator and its mesh",
    [MESH_ALONE] = "ms of that for the mesh",
    [SHARING] = "ms to share another region",
    [PINNED] = "MiB of pinned memory a rank",
    [ON_GPU] = "MiB of GPU memory a rank",
};

static ccomm_id_t agree_on_id(const bench_rank_t *rank)
{
    ccomm_id_t id = {{0}};
    if (rank->number == 0)
        bench_must(ccomm_id_create(&id));
    ccomm_id_t *ids = bench_allocate((size_t)rank->start->size, sizeof id);
    bench_must(ccomm_comm_all_gather(rank->comm, &id, ids, sizeof id));
    id = ids[0];
    free(ids);
    return id;
}

/*
 * This looks inside the library: no public call gives the figure, and the system cannot say whose a
 * shared page is.
 */
static double pinned_bytes(ccomm_comm_t *handle)
{
    const cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    size_t bytes = comm->arenas[CCOMM_MEMORY_HOST].bytes;
    cc_handle_unuse(handle);
    return (double)bytes;
}

/* It is read while every rank is idle, since the figure includes all ranks that share the GPU. */
static double used_gpu_bytes(const bench_rank_t *rank)
{
    bench_must(ccomm_comm_barrier(rank->comm));
    double bytes = rank->on_gpu ? (double)rank->device->ops->used_gpu_bytes() : 0;
    bench_must(ccomm_comm_barrier(rank->comm));
    return bytes;
}

static double slowest_ms(const bench_rank_t *rank, uint64_t nanoseconds)
{
    return (double)bench_tally(rank, nanoseconds).most / BENCH_MILLISECOND;
}

/* The context and its regions are kept, as by a job that rebuilds its group. */
static void take_sample(const bench_rank_t *rank, const ccomm_mesh_config_t *config,
                        ccomm_memory_t *const *regions, double *figures)
{
    ccomm_id_t id = agree_on_id(rank);
    ccomm_comm_config_t comm_config = {sizeof comm_config,
                                       rank->number,
                                       rank->start->size,
                                       &id,
                                       .link = rank->start->options->link,
                                       .ranks_per_node = bench_ranks_per_node(rank->start)};
    ccomm_comm_t *comm = NULL;
    ccomm_mesh_t *mesh = NULL;
    double used_before = used_gpu_bytes(rank);
    uint64_t start = bench_now();
    bench_must(ccomm_comm_create(rank->context, &comm_config, &comm));
    uint64_t joined = bench_now();
    bench_must(ccomm_mesh_create(comm, regions[0], config, &mesh));
    uint64_t end = bench_now();
    figures[WITH_COMM] = slowest_ms(rank, end - start);
    figures[MESH_ALONE] = slowest_ms(rank, end - joined);
    figures[PINNED] = pinned_bytes(comm) / MEBIBYTE;
    figures[ON_GPU] = (used_gpu_bytes(rank) - used_before) / rank->ranks_on_device / MEBIBYTE;

    start = bench_now();
    bench_must(ccomm_mesh_share(mesh, regions[1], &mesh));
    figures[SHARING] = slowest_ms(rank, bench_now() - start);
    bench_must(ccomm_comm_destroy(comm));
    bench_must(ccomm_context_trim(rank->context));
}

static void measure(const bench_rank_t *rank, ccomm_memory_t *const *regions,
                    ccomm_channel_kind_t kind, int channels)
{
    ccomm_mesh_config_t config = {sizeof config, kind, .channels = channels};
    double samples[SAMPLES][FIGURES];
    for (int i = 0; i < SAMPLES; i++)
        take_sample(rank, &config, regions, samples[i]);

    char variant[32];
    snprintf(variant, sizeof variant, "%s x%d", kind == CCOMM_CHANNEL_PORT ? "port" : "memory",
             channels);
    for (int figure = 0; figure < (rank->on_gpu ? FIGURES : ON_GPU); figure++) {
        double values[SAMPLES];
        for (int i = 0; i < SAMPLES; i++)
            values[i] = samples[i][figure];
        bench_sort(values, SAMPLES);
        bench_row_t row = bench_row(variant);
        row.value = values[SAMPLES / 2];
        row.unit = units[figure];
        row.samples = SAMPLES;
        bench_print_row(rank, &row);
    }
}

BENCH_DEFINE(bench_mesh)
{
    (void)bytes;
    ccomm_memory_t *regions[2] = {NULL, NULL};
    for (int i = 0; i < 2; i++)
        bench_must(
            ccomm_memory_alloc(rank->context, REGION_BYTES, CCOMM_MEMORY_DEVICE, &regions[i]));
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    bench_must(ccomm_comm_rank_info(rank->comm, rank->number, &info));
    if (info.node_count > 1)
        bench_print_skip(rank, "memory channels do not reach other nodes");

    for (int channels = 32; channels <= 320; channels *= 10) {
        if (info.node_count == 1)
            measure(rank, regions, CCOMM_CHANNEL_MEMORY, channels);
        measure(rank, regions, CCOMM_CHANNEL_PORT, channels);
    }
    for (int i = 0; i < 2; i++)
        bench_must(ccomm_memory_close(regions[i]));
}
#endif
