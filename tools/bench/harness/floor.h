/* The floor of a collective: the fastest of several kernels that do its work with no library. */
#ifndef BENCH_HARNESS_FLOOR_H
#define BENCH_HARNESS_FLOOR_H

#include "harness/workload.h"

typedef struct bench_floor {
    bench_timing_t timing; /* NAN if there is no floor. It has the wrong bytes of all kernels. */
    bench_cell_t method;
    uint32_t threads;
} bench_floor_t;

/*
 * Times and checks each kernel with `time`, on grids of up to `most_blocks`. All ranks call it.
 * There is a floor if up to 16 ranks all map each other, and a part is a positive multiple of 16
 * bytes.
 */
bench_floor_t bench_measure_floor(bench_workload_t *work, uint32_t most_blocks,
                                  bench_time_fn *time);

/* The row then refers to `floor`. */
void bench_add_floor(bench_row_t *row, const bench_floor_t *floor);

#endif
