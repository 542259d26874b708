/*
 * The soak test runs mixed traffic for a long time. All data is checked, and nothing that the ranks
 * hold may grow.
 */
#ifndef __CUDACC__
#include <inttypes.h>
#include <limits.h>

#include "harness/harness.h"

/*
 * Growth: whether what the ranks' processes hold stays flat. All ranks make each of these calls,
 * while no kernel runs.
 */

/* Starts zeroed. The first sample is the baseline. */
typedef struct soak_growth {
    int64_t first[BENCH_GAUGES];
    int64_t last[BENCH_GAUGES];
    uint32_t samples;
    uint32_t gpu_rises;
} soak_growth_t;

#define MEBIBYTE (INT64_C(1) << 20)

enum {
    READINGS = 3,
};

/* A thread stays listed, and a peer's goodbye may be on its way, for a moment after a close. */
static void read_least(const bench_rank_t *rank, int64_t *least)
{
    for (int reading = 0; reading < READINGS; reading++) {
        bench_sleep(BENCH_MILLISECOND);
        bench_must(ccomm_context_trim(rank->context));
        bench_must(ccomm_comm_barrier(rank->comm));
        for (int gauge = 0; gauge < BENCH_GAUGES; gauge++) {
            int64_t value = bench_read_gauge(rank->device, gauge);
            least[gauge] = reading == 0 || value < least[gauge] ? value : least[gauge];
        }
        bench_must(ccomm_comm_barrier(rank->comm));
    }
}

/* Prints the readings on standard error. */
static void soak_growth_sample(soak_growth_t *growth, const bench_rank_t *rank, uint64_t elapsed)
{
    int64_t gpu_before = growth->last[BENCH_GPU_MEMORY];
    read_least(rank, growth->last);
    growth->gpu_rises += growth->samples > 0 && growth->last[BENCH_GPU_MEMORY] > gpu_before;
    uint64_t most[BENCH_GAUGES];
    for (int gauge = 0; gauge < BENCH_GAUGES; gauge++) {
        if (growth->samples == 0)
            growth->first[gauge] = growth->last[gauge];
        most[gauge] = bench_tally(rank, (uint64_t)growth->last[gauge]).most;
    }
    growth->samples++;
    if (rank->number != 0)
        return;
    bench_cell_t gpu = bench_cell(", GPU %" PRIu64, most[BENCH_GPU_MEMORY] >> 10);
    bench_note("%.1f s: KiB resident %" PRIu64 ", heap %" PRIu64 ", shared %" PRIu64 "%s; %" PRIu64
               " mappings, %" PRIu64 " descriptors, %" PRIu64 " threads",
               (double)elapsed / BENCH_SECOND, most[BENCH_RESIDENT] >> 10, most[BENCH_HEAP] >> 10,
               most[BENCH_SHARED] >> 10, rank->on_gpu ? gpu.text : "", most[BENCH_MAPPINGS],
               most[BENCH_DESCRIPTORS], most[BENCH_THREADS]);
}

/*
 * Gives the growth that is allowed. Pools and tables grow in steps until they have met their worst
 * case, which may come late.
 */
static int64_t allowance(const soak_growth_t *growth, const bench_rank_t *rank, bench_gauge_t gauge,
                         uint64_t largest)
{
    int64_t ranks = rank->start->size;
    int64_t pool = ranks * (16 * MEBIBYTE + 8 * (int64_t)largest);
    /* What malloc() caches for a thread counts as in use. */
    int64_t caches = bench_is_sanitized() ? 0 : growth->first[BENCH_THREADS] * MEBIBYTE / 4;
    switch (gauge) {
    case BENCH_HEAP:
        return caches +
               ranks * (rank->on_gpu ? 2 * MEBIBYTE + bench_quarantine_heap(rank) : MEBIBYTE / 8);
    case BENCH_THREADS:
        return ranks;
    case BENCH_DESCRIPTORS:
    case BENCH_MAPPINGS:
        return ranks * (rank->on_gpu ? 8 : 2);
    default:
        return pool;
    }
}

/* Gives the reason why growth beyond the allowance proves no leak here, or null. */
static const char *exemption(const soak_growth_t *growth, bench_gauge_t gauge)
{
    if (gauge == BENCH_RESIDENT && bench_is_sanitized())
        return "a sanitizer keeps freed memory";
    if (gauge == BENCH_GPU_MEMORY && 2 * growth->gpu_rises < growth->samples)
        return "it did not keep rising, so it may be another process's";
    return NULL;
}

/* Prints a row for each gauge, and returns whether any rank has leaked. */
static bool soak_growth_judge(const soak_growth_t *growth, const bench_rank_t *rank,
                              uint64_t largest)
{
    bool leaked = false;
    for (int gauge = 0; gauge < BENCH_GAUGES; gauge++) {
        if (gauge == BENCH_GPU_MEMORY && !rank->on_gpu)
            continue;
        int64_t mine = growth->last[gauge] - growth->first[gauge];
        int64_t most = (int64_t)bench_tally(rank, mine > 0 ? (uint64_t)mine : 0).most;
        int64_t allowed =
            (int64_t)bench_tally(rank, (uint64_t)allowance(growth, rank, gauge, largest)).most;
        const char *reason = exemption(growth, gauge);
        bool leaks = bench_tally(rank, mine > allowed && !reason).most;
        leaked |= leaks;

        bench_cell_t unit = bench_cell("more, of %" PRId64 " allowed", allowed);
        bench_row_t row = bench_row(bench_gauge_names[gauge]);
        row.unit = unit.text;
        row.value = (double)most;
        row.samples = growth->samples;
        bench_print_row(rank, &row);
        if (rank->number == 0 && leaks)
            bench_note("a leak: %s grew by %" PRId64, row.variant, most);
        else if (rank->number == 0 && mine > allowed)
            bench_note("%s grew by %" PRId64 ", but %s", row.variant, mine, reason);
    }
    return leaked;
}

/* The traffic of a soak. Every rank makes the same draws, so all take the same steps. */

enum {
    SOAK_KINDS = 13
};

/* A fixture whose layout changes with each step. */
typedef struct soak_pair {
    bench_case_t spec;
    bench_fixture_t fixture;
} soak_pair_t;

typedef struct soak_traffic {
    bench_rank_t *rank;
    uint64_t largest;
    uint64_t draws;
    /* These last for the whole run. */
    soak_pair_t memory;
    soak_pair_t port;
    ccomm_coll_t *coll;
    bool has_memory; /* Every pair can map each other's. */

    uint64_t cycles;
    uint64_t steps[SOAK_KINDS];
    uint64_t wrong[SOAK_KINDS];
    bool failed;
} soak_traffic_t;

enum {
    PERSISTENT_STEPS = 12,
    TRANSIENT_STEPS = 3,
    THREADS = 256,
    MOST_ROUNDS = 8,
    MOST_PAGES = 64,
    PAGE_GRAIN = 16,
    PIPE_CAPACITY = 64 << 10,
};

typedef enum action {
    PING_PONG,
    HOST_PUT,
    STREAM_PUT,
    COLLECTIVE,
} action_t;

typedef struct kind {
    const char *name;
    action_t action;
    ccomm_channel_kind_t channel;
    const bench_kernel_t *const *kernel;
} kind_t;

static const kind_t kinds[SOAK_KINDS] = {
    {"memory put", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_put},
    {"memory get", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_get},
    {"memory packets", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_packets},
    {"memory pipe", PING_PONG, CCOMM_CHANNEL_MEMORY, &bench_checked_pipe},
    {"memory host put", HOST_PUT, CCOMM_CHANNEL_MEMORY, NULL},
    {"memory stream put", STREAM_PUT, CCOMM_CHANNEL_MEMORY, NULL},
    {"port put", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_port_put},
    {"port packets", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_packets},
    {"port pipe", PING_PONG, CCOMM_CHANNEL_PORT, &bench_checked_pipe},
    {"port host put", HOST_PUT, CCOMM_CHANNEL_PORT, NULL},
    {"port stream put", STREAM_PUT, CCOMM_CHANNEL_PORT, NULL},
    {"collective", COLLECTIVE, CCOMM_CHANNEL_AUTO, NULL},
    {"split collective", COLLECTIVE, CCOMM_CHANNEL_AUTO, NULL},
};

/* Only a new communicator takes this kind of step. The other kinds are drawn at random. */
static const kind_t *const split_collective = &kinds[SOAK_KINDS - 1];

static const ccomm_collective_t collectives[] = {
    CCOMM_ALL_REDUCE, CCOMM_REDUCE_SCATTER, CCOMM_ALL_GATHER,  CCOMM_BROADCAST,
    CCOMM_REDUCE,     CCOMM_ALL_TO_ALL,     CCOMM_ALL_TO_ALL_V};

static uint32_t draw(soak_traffic_t *traffic, uint64_t limit)
{
    return (uint32_t)(bench_random(~traffic->rank->seed, traffic->draws++) % limit);
}

/* Sizes are drawn so that short ones are as likely as long ones. */
static uint64_t draw_size(soak_traffic_t *traffic, uint64_t largest)
{
    if (traffic->cycles == 0)
        return largest;
    uint64_t bits = 64 - (uint64_t)__builtin_clzll(largest);
    return 1 + draw(traffic, largest >> draw(traffic, bits));
}

static const kind_t *draw_kind(soak_traffic_t *traffic)
{
    return &kinds[draw(traffic, SOAK_KINDS - 1)];
}

static bool open_pair(soak_pair_t *pair, bench_rank_t *rank, ccomm_channel_kind_t channel,
                      uint64_t largest)
{
    uint64_t bytes = largest + MOST_PAGES * PAGE_GRAIN;
    pair->spec = (bench_case_t){.layout = bench_adjacent(bytes, 1),
                                .channel_kind = channel,
                                .packet_bytes = bytes,
                                .pipe_capacity = PIPE_CAPACITY};
    return bench_fixture_open(rank, &pair->spec, &pair->fixture);
}

static void count_step(soak_traffic_t *traffic, const kind_t *kind, uint64_t bytes, uint64_t wrong)
{
    traffic->steps[kind - kinds]++;
    traffic->wrong[kind - kinds] += wrong;
    traffic->failed = wrong != 0;
    if (traffic->failed && traffic->rank->number == 0)
        bench_note("wrong data in cycle %" PRIu64 " of seed %" PRIu64 ": %s of %" PRIu64 " bytes",
                   traffic->cycles, traffic->rank->seed, kind->name, bytes);
}

static void step_on_pair(soak_traffic_t *traffic, soak_pair_t *pair, const kind_t *kind,
                         uint64_t largest)
{
    if (traffic->failed)
        return;
    const bench_rank_t *rank = pair->fixture.rank;
    uint64_t wrong_before = rank->wrong;
    uint64_t bytes = draw_size(traffic, largest);
    if (kind->action == PING_PONG) {
        bench_candidate_t checker = {.kernel = *kind->kernel, .blocks = 1, .threads = THREADS};
        bench_plan_t plan = {&checker, 1 + draw(traffic, MOST_ROUNDS), 1};
        pair->spec.layout = bench_adjacent(bytes, 1);
        pair->spec.checker = checker.kernel;
        bench_run_trial(&pair->fixture, plan, draw(traffic, UINT32_MAX), &(double){0});
    } else {
        uint32_t pages = 1 + draw(traffic, bytes < MOST_PAGES ? bytes : MOST_PAGES);
        pair->spec.layout = (bench_layout_t){.bytes = bytes / pages,
                                             .pitch = bench_round_up(bytes / pages + 1, PAGE_GRAIN),
                                             .count = pages};
        bench_check_host_put(&pair->fixture, kind->action == STREAM_PUT);
    }
    count_step(traffic, kind, bytes, rank->wrong - wrong_before);
}

static void step_collective(soak_traffic_t *traffic, bench_rank_t *rank, const kind_t *kind)
{
    if (traffic->failed)
        return;
    uint64_t wrong_before = rank->wrong;
    uint64_t bytes = draw_size(traffic, traffic->largest);
    uint32_t which = draw(traffic, sizeof collectives / sizeof *collectives);
    bench_check_collective(rank, kind == split_collective ? NULL : traffic->coll,
                           collectives[which], bytes);
    count_step(traffic, kind, bytes, rank->wrong - wrong_before);
}

static void use_persistent(soak_traffic_t *traffic, const kind_t *kind)
{
    if (kind->action == COLLECTIVE)
        step_collective(traffic, traffic->rank, kind);
    else if (kind->channel == CCOMM_CHANNEL_PORT)
        step_on_pair(traffic, &traffic->port, kind, traffic->largest);
    else if (traffic->has_memory)
        step_on_pair(traffic, &traffic->memory, kind, traffic->largest);
}

static void use_new_pair(soak_traffic_t *traffic, bench_rank_t *rank, ccomm_channel_kind_t channel)
{
    soak_pair_t pair;
    uint64_t largest = draw_size(traffic, traffic->largest);
    if (!open_pair(&pair, rank, channel, largest))
        return;
    /* By design, a set that a stream has used holds memory until its communicator ends. */
    bool may_stream = rank != traffic->rank;
    for (int steps = 0; steps < TRANSIENT_STEPS;) {
        const kind_t *kind = draw_kind(traffic);
        if (kind->channel == channel && (may_stream || kind->action != STREAM_PUT)) {
            step_on_pair(traffic, &pair, kind, largest);
            steps++;
        }
    }
    bench_fixture_close(&pair.fixture);
}

/*
 * All ranks join one child, in a new order. With two children, one's frees would wait for the
 * other's kernels.
 */
static void use_new_comm(soak_traffic_t *traffic)
{
    bench_rank_t *parent = traffic->rank;
    bench_rank_t child = *parent;
    uint64_t key = bench_random(draw(traffic, UINT32_MAX), (uint64_t)parent->number);
    bench_must(ccomm_comm_split(parent->comm, 0, (int)(key % INT_MAX), NULL, &child.comm));
    bench_must(ccomm_comm_rank(child.comm, &child.number));
    child.peer = bench_peer_of(child.number, child.start->size);

    use_new_pair(traffic, &child, draw(traffic, 2) ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT);
    step_collective(traffic, &child, split_collective);
    parent->launches = child.launches;
    parent->wrong = child.wrong;
    bench_must(ccomm_comm_barrier(parent->comm));
    bench_must(ccomm_comm_destroy(child.comm));
    bench_must(ccomm_comm_barrier(parent->comm));
}

/* The struct must not move while it is open. */
static void soak_traffic_open(soak_traffic_t *traffic, bench_rank_t *rank, uint64_t largest)
{
    *traffic = (soak_traffic_t){.rank = rank, .largest = largest};
    traffic->has_memory = open_pair(&traffic->memory, rank, CCOMM_CHANNEL_MEMORY, largest);
    if (!traffic->has_memory)
        bench_print_skip(rank, "memory channels, as the ranks cannot map each other's memory");
    open_pair(&traffic->port, rank, CCOMM_CHANNEL_PORT, largest);
    bench_must(ccomm_coll_create(rank->comm, NULL, &traffic->coll));
}

/*
 * Takes steps on the lasting channels, on new ones, and on a new communicator, and closes what it
 * opened. The first cycle takes every kind of step at the largest size, to fill the pools. No step
 * follows one with a wrong byte.
 */
static void soak_traffic_cycle(soak_traffic_t *traffic)
{
    if (traffic->cycles == 0)
        for (const kind_t *kind = kinds; kind < split_collective; kind++)
            use_persistent(traffic, kind);
    else
        for (int i = 0; i < PERSISTENT_STEPS; i++)
            use_persistent(traffic, draw_kind(traffic));
    use_new_pair(traffic, traffic->rank, CCOMM_CHANNEL_MEMORY);
    use_new_pair(traffic, traffic->rank, CCOMM_CHANNEL_PORT);
    use_new_comm(traffic);
    traffic->cycles++;
}

/* Prints a row for each kind of step that was taken. */
static void soak_traffic_print(const soak_traffic_t *traffic)
{
    for (int i = 0; i < SOAK_KINDS; i++) {
        bench_row_t row = bench_row(kinds[i].name);
        row.bytes = traffic->largest;
        row.unit = "steps";
        row.value = (double)traffic->steps[i];
        row.wrong = traffic->wrong[i];
        if (traffic->steps[i] != 0)
            bench_print_row(traffic->rank, &row);
    }
}

static void soak_traffic_close(soak_traffic_t *traffic)
{
    bench_must(ccomm_coll_destroy(traffic->coll));
    bench_fixture_close(&traffic->port.fixture);
    if (traffic->has_memory)
        bench_fixture_close(&traffic->memory.fixture);
}

/* The test itself. */

#define MOST_BYTES (UINT64_C(64) << 20)

enum {
    /* The duration has this many parts, each of one cycle or more. */
    PARTS = 10,
    WARM_UP_PARTS = 2,
};

BENCH_DEFINE(bench_soak)
{
    const bench_options_t *options = rank->start->options;
    /*
     * All sizes are checked at once, so that a bad one is not found only after the others have run.
     */
    for (int i = 0; i < options->sizes.count; i++)
        if (options->sizes.bytes[i] == 0 || options->sizes.bytes[i] > MOST_BYTES)
            bench_exit(BENCH_EXIT_USAGE, "--sizes: give soak a largest size from 1 to %s",
                       bench_size_cell(MOST_BYTES).text);
    rank->seed = options->seed;
    rank->launches = 0;

    soak_traffic_t traffic;
    soak_growth_t growth = {0};
    soak_traffic_open(&traffic, rank, bytes);
    uint64_t start = bench_now();
    for (uint64_t part = 1; part <= PARTS && !traffic.failed; part++) {
        uint64_t elapsed;
        do {
            soak_traffic_cycle(&traffic);
            elapsed = bench_tally(rank, bench_now() - start).most;
        } while (elapsed < options->duration / PARTS * part && !traffic.failed);
        if (part >= WARM_UP_PARTS)
            soak_growth_sample(&growth, rank, elapsed);
    }
    soak_traffic_print(&traffic);
    if (!traffic.failed)
        rank->leaked |= soak_growth_judge(&growth, rank, bytes);
    soak_traffic_close(&traffic);
}
#endif
