/* The command line. */
#ifndef BENCH_PROGRAM_OPTIONS_H
#define BENCH_PROGRAM_OPTIONS_H

#include <ccomm/comm.h>

#include "program/compare.h"

enum {
    BENCH_MAX_NAMES = 64,
    BENCH_MAX_SIZES = 64,
    BENCH_LINKS = CCOMM_LINK_VERBS + 1,
};

typedef struct bench_sizes {
    uint64_t bytes[BENCH_MAX_SIZES];
    int count;
} bench_sizes_t;

typedef struct bench_options {
    const struct bench_benchmark *benchmarks[BENCH_MAX_NAMES];
    int benchmark_count;
    bool are_named;      /* On the command line, so each must give a result. */
    bench_sizes_t sizes; /* None leaves the choice to each benchmark. */
    ccomm_device_kind_t device;
    ccomm_link_t link;
    int ranks; /* 0 if it was not given. */
    int nodes; /* Likewise. */
    uint64_t rounds;
    uint64_t seed;
    uint64_t duration; /* Of a soak, in nanoseconds. */
    uint64_t patience; /* Nanoseconds until a rank that has not answered counts as hung. */
    bench_comparison_t *comparison; /* Null without --compare. It has an `after` with --with. */
    bool procs;
    bool json;
} bench_options_t;

/* Indexed by ccomm_link_t. */
extern const char *const bench_link_names[];

/* Exits after --help or --list, and on a mistake. */
bench_options_t bench_parse_options(int argc, char **argv);

bench_sizes_t bench_parse_sizes(const char *list);

#endif
