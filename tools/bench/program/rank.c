#include "program/rank.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "harness/host.h"
#include "program/fail.h"
#include "program/output.h"

/* A floor's waits know nothing of the communicator, so a thread watches it for them. */
typedef struct watchdog {
    pthread_t thread;
    ccomm_comm_t *comm;
    atomic_bool stop;
} watchdog_t;

static void *watch(void *argument)
{
    watchdog_t *watchdog = argument;
    while (!atomic_load(&watchdog->stop)) {
        bench_must(ccomm_comm_error(watchdog->comm, NULL));
        bench_sleep(100 * BENCH_MILLISECOND);
    }
    return NULL;
}

bench_tally_t bench_tally(const bench_rank_t *rank, uint64_t value)
{
    uint64_t *values = bench_allocate((size_t)rank->start->size, sizeof *values);
    bench_must(ccomm_comm_all_gather(rank->comm, &value, values, sizeof value));
    bench_tally_t tally = {0, value, value};
    for (int i = 0; i < rank->start->size; i++) {
        tally.sum += values[i];
        tally.least = values[i] < tally.least ? values[i] : tally.least;
        tally.most = values[i] > tally.most ? values[i] : tally.most;
    }
    free(values);
    return tally;
}

ccomm_context_t *bench_create_context(const bench_rank_t *rank)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->on_gpu ? CCOMM_DEVICE_CUDA : CCOMM_DEVICE_CPU;
    config.device_index = rank->device->index;
    ccomm_context_t *context = NULL;
    bench_must(ccomm_context_create(&config, &context));
    return context;
}

void bench_open_device(bench_rank_t *rank)
{
    ccomm_device_kind_t wanted = rank->start->options->device;
    const char *reason = "this program was built without nvcc";
#if BENCH_HAS_CUDA
    if (wanted != CCOMM_DEVICE_CPU)
        rank->device = bench_open_gpu(rank->start->local_rank, &reason);
#endif
    rank->on_gpu = rank->device != NULL;
    if (!rank->on_gpu && wanted == CCOMM_DEVICE_CUDA)
        bench_fail("no usable GPU: %s; --device cpu needs none", reason);
    if (!rank->on_gpu)
        rank->device = bench_open_cpu();
    rank->context = bench_create_context(rank);
    bench_must(ccomm_context_info(rank->context, &rank->context_info));
}

int bench_ranks_per_node(const bench_start_t *start)
{
    int nodes = start->options->nodes;
    int each = nodes ? (start->size + nodes - 1) / nodes : 0;
    if (nodes && each * (nodes - 1) >= start->size)
        bench_exit(BENCH_EXIT_USAGE, "--nodes: %d ranks do not fill %d nodes; give a divisor",
                   start->size, nodes);
    return each;
}

static void join(bench_rank_t *rank)
{
    const bench_start_t *start = rank->start;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.link = start->options->link;
    config.ranks_per_node = bench_ranks_per_node(start);
    if (start->id) {
        config.id = start->id;
        config.rank = start->rank;
        config.size = start->size;
    }
    bench_must(ccomm_comm_create(rank->context, &config, &rank->comm));

    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    bench_must(ccomm_comm_rank_info(rank->comm, rank->number, &info));
    rank->ranks_on_device = info.ranks_on_device;
    bench_share_cores(info.local_size);
}

static void agree_on_facts(bench_rank_t *rank)
{
    bench_tally_t gpus = bench_tally(rank, rank->on_gpu);
    if (gpus.least != gpus.most)
        bench_fail("only %" PRIu64 " of %d ranks have a GPU; use --device cpu", gpus.sum,
                   rank->start->size);
    rank->cores = (int)bench_tally(rank, (uint64_t)bench_count_cores()).least;

    uint64_t seed = 0;
    if (getrandom(&seed, sizeof seed, 0) != (ssize_t)sizeof seed)
        bench_fail("cannot get a random seed: %s", strerror(errno));
    rank->seed = bench_tally(rank, seed).sum;
}

/* Of the usual set, which nobody named, only what these ranks can run is wanted. */
static void run_size(bench_rank_t *rank, uint64_t bytes)
{
    const bench_benchmark_t *benchmark = rank->benchmark;
    bool must_print = rank->number == 0 && rank->start->options->are_named;
    size_t rows_before = must_print ? bench_count_rows() : 0;
    benchmark->run(rank, bytes);
    if (!must_print || bench_count_rows() > rows_before)
        return;
    rank->left_out = true;
    bench_note("%s measured nothing: leave it out, or run it where it is not skipped",
               benchmark->name);
}

static void run_benchmark(bench_rank_t *rank, const bench_benchmark_t *benchmark)
{
    bench_sizes_t sizes = rank->start->options->sizes;
    if (!benchmark->sizes)
        sizes = (bench_sizes_t){.count = 1};
    else if (sizes.count == 0)
        sizes = bench_parse_sizes(benchmark->sizes);
    rank->benchmark = benchmark;
    for (int i = 0; i < sizes.count; i++)
        run_size(rank, sizes.bytes[i]);
}

static void run_benchmarks(bench_rank_t *rank)
{
    watchdog_t watchdog = {.comm = rank->comm};
    watchdog.thread = bench_start_thread(watch, &watchdog);
    const bench_options_t *options = rank->start->options;
    bench_print_heading(rank);
    for (int i = 0; i < options->benchmark_count; i++)
        run_benchmark(rank, options->benchmarks[i]);
    atomic_store(&watchdog.stop, true);
    pthread_join(watchdog.thread, NULL);
}

int bench_run_rank(const bench_start_t *start)
{
    bench_rank_t rank = {.start = start,
                         .context_info = CCOMM_CONTEXT_INFO_INIT,
                         .number = start->rank,
                         .peer = bench_peer_of(start->rank, start->size)};
    bench_open_device(&rank);
    join(&rank);
    agree_on_facts(&rank);
    run_benchmarks(&rank);
    if (rank.wrong != 0 && rank.number == 0)
        bench_note("%" PRIu64 " bytes were wrong; the rows say where", rank.wrong);

    bench_must(ccomm_comm_barrier(rank.comm));
    bench_must(ccomm_context_destroy(rank.context));
    rank.device->ops->close(rank.device);
    bool failed = rank.wrong != 0 || rank.leaked || rank.left_out;
    int code = failed ? BENCH_EXIT_FAILED : EXIT_SUCCESS;
    return rank.number == 0 ? bench_print_comparison(start->options, code) : code;
}

int64_t bench_quarantine_heap(const bench_rank_t *rank)
{
    /* NVIDIA's driver 580 takes about 5.5 KiB. */
    const int64_t bytes_for_each = 8 << 10;
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    bench_must(ccomm_context_info(rank->context, &info));
    return rank->on_gpu ? bytes_for_each * (int64_t)info.quarantined_regions : 0;
}
