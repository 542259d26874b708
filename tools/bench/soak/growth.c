#include "soak/growth.h"

#include <inttypes.h>

#include "harness/host.h"
#include "program/output.h"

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

void soak_growth_sample(soak_growth_t *growth, const bench_rank_t *rank, uint64_t elapsed)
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

/* Pools and tables grow in steps until they have met their worst case, which takes luck. */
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

/* Why growth beyond the allowance proves no leak, or null. */
static const char *exemption(const soak_growth_t *growth, bench_gauge_t gauge)
{
    if (gauge == BENCH_RESIDENT && bench_is_sanitized())
        return "a sanitizer keeps freed memory";
    if (gauge == BENCH_GPU_MEMORY && 2 * growth->gpu_rises < growth->samples)
        return "it did not keep rising, so it may be another process's";
    return NULL;
}

bool soak_growth_judge(const soak_growth_t *growth, const bench_rank_t *rank, uint64_t largest)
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
