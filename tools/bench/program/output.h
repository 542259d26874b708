/* Results, as a table or as JSON. Every rank may call these, and rank 0 alone prints. */
#ifndef BENCH_PROGRAM_OUTPUT_H
#define BENCH_PROGRAM_OUTPUT_H

#include "program/fail.h"
#include "program/rank.h"

/* A figure that there is none of is NAN. */
typedef struct bench_row {
    const char *variant;
    const char *link;
    uint64_t bytes;
    double median_us;
    double p25_us;
    double p75_us;
    double p99_us;
    double floor_us;
    /* The result in its natural unit, if that is not a latency. */
    const char *unit;
    double value;
    double floor_value;
    uint32_t blocks;
    uint32_t threads;
    const char *floor_kernel;
    uint32_t floor_threads;
    uint32_t samples;
    uint64_t wrong;
} bench_row_t;

typedef struct bench_cell {
    char text[64];
} bench_cell_t;

bench_cell_t bench_cell(const char *format, ...) BENCH_PRINTF(1);
bench_cell_t bench_size_cell(uint64_t bytes);

/* A row with no figures yet. */
bench_row_t bench_row(const char *variant);

void bench_print_heading(const bench_rank_t *rank);
void bench_print_columns(void);
void bench_print_row(const bench_rank_t *rank, const bench_row_t *row);

/* How many rows this process has printed. Only rank 0 may ask. */
size_t bench_count_rows(void);

/* For the process that printed the rows. Turns the run's exit status into the program's. */
int bench_print_comparison(const bench_options_t *options, int code);

/* Says on standard error why the running benchmark leaves something out. */
void bench_print_skip(const bench_rank_t *rank, const char *reason);

#endif
