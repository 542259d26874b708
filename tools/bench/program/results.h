/* Reads back what --json printed. docs/diagnosing.md has the format. */
#ifndef BENCH_PROGRAM_RESULTS_H
#define BENCH_PROGRAM_RESULTS_H

#include <stddef.h>

/* The unit of the collectives, whose variant is the algorithm that the library chose. */
#define BENCH_COLLECTIVE_UNIT "GB/s of the larger buffer"

enum {
    /* Rises only when a member goes, or changes its meaning. */
    BENCH_FORMAT = 1,
    BENCH_TEXT_BYTES = 128,
};

/* What is null or absent is NAN, or empty. */
typedef struct bench_result {
    char benchmark[BENCH_TEXT_BYTES];
    char variant[BENCH_TEXT_BYTES];
    char device[BENCH_TEXT_BYTES];
    char device_name[BENCH_TEXT_BYTES];
    char link[BENCH_TEXT_BYTES];
    char started_as[BENCH_TEXT_BYTES];
    char unit[BENCH_TEXT_BYTES];
    double format;
    double ranks;
    double bytes;
    double median_us;
    double p25_us;
    double p75_us;
    double floor_us;
    double value;
    double wrong;
} bench_result_t;

typedef struct bench_results {
    bench_result_t *each;
    size_t count;
} bench_results_t;

/* Exits, naming the line, unless the file holds results and nothing else. */
bench_results_t bench_read_results(const char *path);

/* `source` and `number` say where the line is from, if it must be refused. */
void bench_add_result(bench_results_t *results, const char *line, const char *source,
                      size_t number);

#endif
