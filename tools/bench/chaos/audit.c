#include "chaos/audit.h"

#include "harness/host.h"

/* Bounded tables and caches fill up over the first rounds, in the GPU's driver above all. */
static int64_t slack(const bench_rank_t *rank, bench_gauge_t gauge)
{
    static const int64_t on_cpu[CHAOS_GAUGES] = {[BENCH_HEAP] = 64 << 10};
    static const int64_t on_gpu[CHAOS_GAUGES] = {[BENCH_HEAP] = 256 << 10,
                                                 [BENCH_GPU_MEMORY] = 16 << 20};
    return (rank->on_gpu ? on_gpu : on_cpu)[gauge] +
           (gauge == BENCH_HEAP ? bench_quarantine_heap(rank) : 0);
}

/* A thread stays listed, and a dead peer's GPU memory stays taken, for a moment after its end. */
static int64_t read_settled(const bench_rank_t *rank, bench_gauge_t gauge, int64_t allowed)
{
    uint64_t deadline = bench_now() + rank->start->options->patience / 10;
    int64_t value;
    while ((value = bench_read_gauge(rank->device, gauge)) > allowed && bench_now() < deadline)
        bench_sleep(BENCH_MILLISECOND);
    return value;
}

void compare_with_baseline(leak_baseline_t *gauges, const bench_rank_t *rank, bool alone,
                           chaos_report_t *report)
{
    int count = alone && rank->on_gpu ? CHAOS_GAUGES : BENCH_GPU_MEMORY;
    for (int gauge = 0; gauge < count; gauge++) {
        int64_t *baseline = &gauges->baseline[gauge];
        if (!gauges->known[gauge]) {
            gauges->known[gauge] = true;
            *baseline = bench_read_gauge(rank->device, gauge);
            continue;
        }
        int64_t allowed = *baseline + slack(rank, gauge);
        int64_t value = read_settled(rank, gauge, allowed);
        report->growth[gauge] = value - *baseline;
        if (value > allowed)
            report->leaks |= 1U << gauge;
        /* A leak counts once, and an exact gauge may have been read too early. */
        if (value > allowed || slack(rank, gauge) == 0)
            *baseline = value;
    }
}
