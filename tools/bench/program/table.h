/* The benchmarks. A new one is a file in benchmarks/, and a line in table.c. */
#ifndef BENCH_PROGRAM_TABLE_H
#define BENCH_PROGRAM_TABLE_H

#include <ccomm/types.h>

struct bench_options;
struct bench_rank;

/* Every rank calls it, once for each size. */
typedef void bench_run_fn(struct bench_rank *rank, uint64_t bytes);

typedef struct bench_benchmark {
    const char *name;
    bench_run_fn *run;
    const char *sizes; /* The usual ones, or null if it takes none. */
    const char *summary;
    bool only_by_name;
    /* In place of `run`, for one that starts its own ranks and so runs alone. */
    int (*supervise)(const struct bench_options *options);
} bench_benchmark_t;

/* Ends with a null name. */
extern const bench_benchmark_t bench_table[];

/* Declares and begins the function that table.c names. */
#define BENCH_DEFINE(function) \
    bench_run_fn function;     \
    void function(struct bench_rank *rank, uint64_t bytes)

#endif
