/*
 * ccomm-bench measures each operation beside its "floor", which is the same work done with no
 * library, and checks the data.
 *
 *   main.c, options.c   start the ranks, and choose the benchmarks
 *   benchmarks/         has one file for each benchmark, with its kernels
 *   chaos/              has the benchmarks that kill and restart rank processes
 *   harness/            runs, times and checks a benchmark's kernels
 *   tune/               finds the collectives' thresholds, and writes them to a tuning file
 *   results.c           prints rows, and compares them with stored ones
 *   peers/              measures other libraries, in programs of its own
 *
 * This header has what all of them share.
 */
#ifndef BENCH_BENCH_H
#define BENCH_BENCH_H

#include <ccomm/ccomm.h>

#include <stdio.h>

#include "base/settings.h"
#include "harness/kernel.h"
#include "links/model/network.h"

/* A new benchmark is a file in benchmarks/, and a line in the list in options.c. */

struct bench_options;
struct bench_rank;

/* Every rank calls it, once for each size. */
typedef void bench_run_fn(struct bench_rank *rank, uint64_t bytes);

enum bench_trait {
    BENCH_ONLY_BY_NAME = 1,
    BENCH_TAKES_REPLAY_ORDER = 2,
    BENCH_TAKES_TYPES = 4,
    BENCH_HAS_LONG_VARIANTS = 8,
    BENCH_AMONG_ALL = 16, /* Without this, ranks work in pairs. */
    BENCH_COLLECTIVE = BENCH_ONLY_BY_NAME | BENCH_AMONG_ALL | BENCH_TAKES_REPLAY_ORDER,
    BENCH_REDUCTION = BENCH_COLLECTIVE | BENCH_TAKES_TYPES,
};

typedef struct bench_benchmark {
    const char *name;
    bench_run_fn *run;
    const char *sizes; /* Its default sizes, or null if it takes none. */
    const char *summary;
    unsigned traits; /* Of enum bench_trait. */
    /* A benchmark that starts its own ranks has this in place of `run`, and must run alone. */
    int (*supervise)(const struct bench_options *options);
} bench_benchmark_t;

/* Declares and begins a function that the list in options.c names. */
#define BENCH_DEFINE(function) \
    bench_run_fn function;     \
    void function(struct bench_rank *rank, uint64_t bytes)

/* Stored results, as --json printed them. docs/diagnosing.md has the format. */

/*
 * The unit of the collectives. Their variant is the algorithm that the library chose, and after a
 * comma any unusual conditions.
 */
#define BENCH_COLLECTIVE_UNIT "GB/s of the larger buffer"

enum {
    /* The format's number rises only when a member is removed, or changes its meaning. */
    BENCH_FORMAT = 1,
    BENCH_TEXT_BYTES = 128,
};

/* One stored row. A figure that is null or absent is NAN, and such a text is empty. */
typedef struct bench_result {
    char benchmark[BENCH_TEXT_BYTES];
    char variant[BENCH_TEXT_BYTES];
    char device[BENCH_TEXT_BYTES];
    char device_name[BENCH_TEXT_BYTES];
    char link[BENCH_TEXT_BYTES];
    char model[BENCH_TEXT_BYTES];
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

/* --compare: what has changed beyond noise since some stored results. */

typedef struct bench_comparison {
    bench_results_t before;
    bench_results_t after;
    size_t unasked; /* Rows that were dropped from `before`, since other benchmarks were named. */
} bench_comparison_t;

/* Prints the changes and the rows that have gone, and returns an exit status. */
int bench_compare(const bench_comparison_t *comparison, FILE *output);

/* The command line. */

enum {
    BENCH_MAX_NAMES = 64,
    BENCH_MAX_SIZES = 64,
    BENCH_LINKS = CCOMM_LINK_MODELLED + 1,
};

typedef struct bench_sizes {
    uint64_t bytes[BENCH_MAX_SIZES];
    int count;
} bench_sizes_t;

/* The choices of --types and of --replay-order. */
enum {
    BENCH_FP32,
    BENCH_BF16,
    BENCH_TYPES,
};

enum {
    BENCH_ORDERED,
    BENCH_UNORDERED,
    BENCH_REPLAY_ORDERS,
};

typedef struct bench_options {
    const struct bench_benchmark *benchmarks[BENCH_MAX_NAMES];
    int benchmark_count;
    bool are_named;      /* They were named on the command line, so each must give a result. */
    bench_sizes_t sizes; /* If there are none, each benchmark uses its own. */
    /* Each has a bit for every choice that was given. */
    unsigned types;
    unsigned replay_orders;
    unsigned tuned; /* A bit for each collective that was named beside `tune`. */
    const char *output;
    ccomm_device_kind_t device;
    ccomm_link_t link;
    ccomm_proxy_kind_t proxy;
    int ranks; /* 0 if it was not given. */
    int nodes; /* 0 if it was not given. */
    uint64_t rounds;
    uint64_t seed;
    uint64_t duration; /* Of a soak, in nanoseconds. */
    uint64_t patience; /* Nanoseconds until a rank that has not answered counts as hung. */
    /* It is null without --compare. With --with, its `after` is already filled in. */
    bench_comparison_t *comparison;
    char model[BENCH_TEXT_BYTES]; /* The modelled network, or empty if the run is real. */
    bool procs;
    bool json;
} bench_options_t;

/* Exits after --help or --list, and on a mistake. */
bench_options_t bench_parse_options(int argc, char **argv);

bench_sizes_t bench_parse_sizes(const char *list);

/* Whether any of the chosen benchmarks has a trait. */
static inline bool bench_any_has(const bench_options_t *options, enum bench_trait trait)
{
    for (int i = 0; i < options->benchmark_count; i++)
        if (options->benchmarks[i]->traits & trait)
            return true;
    return false;
}

/* The benchmarks that start and end rank processes as they go. Each gives an exit status. */

int bench_chaos(const bench_options_t *options);
int bench_recovery(const bench_options_t *options);

/* A device runs a rank's kernels and its floors' copies, without using the library. */

typedef struct bench_device {
    const struct bench_device_ops *ops;
    int index;
    void *copy_stream; /* What copy(), store() and drain() use; null on a CPU. */
} bench_device_t;

/* All zero on a CPU. */
typedef struct bench_footprint {
    int registers;
    size_t local_bytes;
} bench_footprint_t;

/* Only the thread that opened the device calls these. Each ends the program if it fails. */
typedef struct bench_device_ops {
    /* Loading waits for running kernels, so it must come before any rank launches. */
    bench_footprint_t (*load)(const bench_kernel_t *kernel);
    /* Starts job->blocks blocks. One launch runs at a time. */
    void (*launch)(bench_device_t *device, const bench_kernel_t *kernel, const bench_job_t *job,
                   uint32_t threads);
    void (*join)(bench_device_t *device);

    /* These take effect in order, beside the running kernel. */
    void (*copy)(bench_device_t *device, void *to, const void *from, size_t bytes);
    void (*store)(bench_device_t *device, uint64_t *word, uint64_t value);
    void (*drain)(bench_device_t *device);

    size_t (*used_gpu_bytes)(void); /* Null on a CPU. */
    void (*close)(bench_device_t *device);
} bench_device_ops_t;

bench_device_t *bench_open_cpu(void);

/* Returns null, and says why, if there is no GPU to use. */
bench_device_t *bench_open_gpu(int local_rank, const char **reason);

/* Gauges measure what a process holds, for the benchmarks that look for leaks. */

typedef enum bench_gauge {
    BENCH_HEAP,
    BENCH_DESCRIPTORS,
    BENCH_THREADS,
    BENCH_MAPPINGS,   /* The number of shared mappings. */
    BENCH_GPU_MEMORY, /* Of all processes on the GPU; 0 on a CPU. */
    BENCH_RESIDENT,   /* Private memory. */
    BENCH_SHARED,     /* The size of the shared mappings, resident or not. */
    BENCH_GAUGES,
} bench_gauge_t;

/* The gauges' names in results. */
extern const char *const bench_gauge_names[BENCH_GAUGES];

int64_t bench_read_gauge(const bench_device_t *device, bench_gauge_t gauge);

/* Whether a sanitizer has replaced malloc(). */
bool bench_is_sanitized(void);

/* A rank, and what its benchmarks share. */

typedef struct bench_start {
    const bench_options_t *options;
    const char *started_as; /* "threads", "processes" or the launcher's name. */
    const ccomm_id_t *id;   /* Null under a launcher. */
    int rank;
    int local_rank;
    int size;
} bench_start_t;

typedef struct bench_rank {
    const bench_start_t *start;
    const bench_benchmark_t *benchmark; /* The one that is running. */
    bench_device_t *device;
    ccomm_context_t *context;
    ccomm_context_info_t context_info;
    ccomm_comm_t *comm;
    int number;
    /* Ranks work in pairs. The last of an odd number is its own peer, and launches nothing. */
    int peer;
    int ranks_on_device;
    bool on_gpu;
    bool left_out; /* Something that was asked for gave no row. Only rank 0 knows. */

    /* These stay equal on all ranks, so all take the same steps. */
    int cores;
    uint64_t seed;
    uint64_t launches;
    uint64_t wrong;
    bool leaked;
} bench_rank_t;

static inline int bench_peer_of(int rank, int size)
{
    return (rank ^ 1) < size ? rank ^ 1 : rank;
}

/*
 * Gives the size of the pretend nodes of --nodes, which are all equal but for the last. Without
 * that option it gives 0.
 */
int bench_ranks_per_node(const bench_start_t *start);

typedef struct bench_tally {
    uint64_t sum;
    uint64_t least;
    uint64_t most;
} bench_tally_t;

/* Gives the sum, the least and the most of one value from each rank. All ranks call it. */
bench_tally_t bench_tally(const bench_rank_t *rank, uint64_t value);

/* What one direction of a rank's modelled link has carried. */
typedef struct bench_link_load {
    double bytes;
    double messages;
} bench_link_load_t;

/* Gives this rank's counts so far, which are zeros without a modelled link. */
cc_model_nic_t bench_read_link(const bench_rank_t *rank);

/*
 * Gives the most that any rank's link has carried in one direction since `before`, for each of
 * `calls`. All ranks call it. Without a modelled link it gives zeros.
 */
bench_link_load_t bench_busiest_link(const bench_rank_t *rank, cc_model_nic_t before,
                                     uint64_t calls);

/* Gives the rank its device and its context. */
void bench_open_device(bench_rank_t *rank);

/* A new context on the rank's device. */
ccomm_context_t *bench_create_context(const bench_rank_t *rank);

/* The most heap that the GPU's driver needs for the addresses which the rank has in quarantine. */
int64_t bench_quarantine_heap(const bench_rank_t *rank);

/* Results, as a table or as JSON. Every rank may call these, and rank 0 alone prints. */

/* One row of results. A figure that does not apply is NAN. */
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
    bench_link_load_t busiest_link; /* In one call. */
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

/*
 * Prints the comparison, if one was asked for, in the process that printed the rows. It takes the
 * run's exit status, and gives the program's.
 */
int bench_print_comparison(const bench_options_t *options, int code);

/* Says on standard error why the running benchmark leaves something out. */
void bench_print_skip(const bench_rank_t *rank, const char *reason);

#define BENCH_NEEDS_MAPPING                                                                   \
    "memory channels, as the ranks cannot map each other's memory; port-signal and port-put " \
    "measure ports"

#endif
