/* --compare: what has changed beyond noise since some stored results. */
#ifndef BENCH_PROGRAM_COMPARE_H
#define BENCH_PROGRAM_COMPARE_H

#include <stdio.h>

#include "program/results.h"

typedef struct bench_comparison {
    bench_results_t before;
    bench_results_t after;
    size_t unasked; /* Rows that were dropped from `before`, since other benchmarks were named. */
} bench_comparison_t;

/* Prints the changes and the rows that have gone, and returns an exit status. */
int bench_compare(const bench_comparison_t *comparison, FILE *output);

#endif
