/* Mixed traffic for a long time, with all data checked, while nothing that the ranks hold may grow.
 */
#include "harness/host.h"
#include "soak/growth.h"
#include "soak/traffic.h"

#define MOST_BYTES (UINT64_C(64) << 20)

enum {
    /* The duration has this many parts, each of one cycle or more. */
    PARTS = 10,
    WARM_UP_PARTS = 2,
};

BENCH_DEFINE(bench_soak)
{
    const bench_options_t *options = rank->start->options;
    /* All sizes at once, so that a bad one is not found after the others have soaked. */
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
