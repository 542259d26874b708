#include "program/options.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/parse.h"
#include "harness/host.h"
#include "program/fail.h"
#include "program/table.h"

#define MAX_BYTES ((uint64_t)16 << 30)

enum {
    MAX_RANKS = 256,
    USUAL_ROUNDS = 100,
    USUAL_PATIENCE_SECONDS = 60,
    USUAL_DURATION_SECONDS = 60,
};

const char *const bench_link_names[] = {"auto", "dma", "tcp", "verbs", NULL};

static const char *const device_names[] = {
    [CCOMM_DEVICE_AUTO] = "auto", [CCOMM_DEVICE_CPU] = "cpu", [CCOMM_DEVICE_CUDA] = "gpu", NULL};

static const struct option flags[] = {
    {"compare", required_argument, NULL, 'c'},  {"device", required_argument, NULL, 'd'},
    {"duration", required_argument, NULL, 'u'}, {"help", no_argument, NULL, 'h'},
    {"json", no_argument, NULL, 'j'},           {"link", required_argument, NULL, 'k'},
    {"list", no_argument, NULL, 'l'},           {"nodes", required_argument, NULL, 'o'},
    {"patience", required_argument, NULL, 't'}, {"procs", no_argument, NULL, 'p'},
    {"ranks", required_argument, NULL, 'r'},    {"rounds", required_argument, NULL, 'n'},
    {"seed", required_argument, NULL, 'e'},     {"sizes", required_argument, NULL, 's'},
    {"with", required_argument, NULL, 'w'},     {NULL, 0, NULL, 0},
};

static void print_help(void)
{
    puts("Usage: ccomm-bench [NAME...] [OPTION...]\n"
         "Measures ccomm beside its floor, the same work with no library, and checks the data.\n"
         "Under mpirun, torchrun or srun it joins their ranks; otherwise it starts its own.\n\n"
         "  --list                  print the benchmarks' names\n"
         "  --device auto|gpu|cpu   auto takes a GPU if there is one\n"
         "  --ranks N               ranks to start, 2 by default\n"
         "  --nodes N               split them into pretend nodes\n"
         "  --procs                 start them as processes, not threads\n"
         "  --link dma|tcp|verbs    force the link of port channels\n"
         "  --sizes 1,19,64K        bytes, for the benchmarks that take a size\n"
         "  --json                  print one JSON object a line\n"
         "  --compare OLD.json      then show what changed beyond noise; runs that file's\n"
         "                          benchmarks unless some are named\n"
         "  --with NEW.json         compare with that file, and run nothing\n"
         "  --rounds N              for chaos, 100 by default\n"
         "  --duration 60s          for soak\n"
         "  --seed S                for chaos and soak, 1 by default\n"
         "  --patience 60s          for chaos and recovery: when a rank counts as hung\n\n"
         "Exit status: 0, 1 after a wrong byte, a leak or a failure, 2 after a mistake in the\n"
         "command, or 3 if --compare finds a row worse.\n\n"
         "Benchmarks:");
    for (const bench_benchmark_t *entry = bench_table; entry->name; entry++)
        printf("  %-15s %s%s\n", entry->name, entry->summary,
               entry->only_by_name ? " (only if named)" : "");
}

static void print_names(void)
{
    for (const bench_benchmark_t *entry = bench_table; entry->name; entry++)
        puts(entry->name);
}

static void must_parse(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        bench_exit(BENCH_EXIT_USAGE, "%s", ccomm_last_error());
}

static int parse_choice(const char *name, const char *text, const char *const *choices)
{
    int index = 0;
    must_parse(cc_parse_choice(name, text, choices, &index));
    return index;
}

static uint64_t parse_count(const char *name, const char *text, int64_t least, int64_t most)
{
    int64_t count = 0;
    must_parse(cc_parse_integer(name, text, least, most, &count));
    return (uint64_t)count;
}

static uint64_t parse_size(const char *text, size_t length)
{
    char *item = bench_allocate(length + 1, 1);
    memcpy(item, text, length);
    uint64_t bytes = 0;
    must_parse(cc_parse_size("--sizes", item, &bytes));
    if (bytes > MAX_BYTES)
        bench_exit(BENCH_EXIT_USAGE, "--sizes: \"%s\" is over the limit of %d GiB", item,
                   (int)(MAX_BYTES >> 30));
    free(item);
    return bytes;
}

bench_sizes_t bench_parse_sizes(const char *list)
{
    bench_sizes_t sizes = {.count = 0};
    do {
        if (sizes.count == BENCH_MAX_SIZES)
            bench_exit(BENCH_EXIT_USAGE, "--sizes takes at most %d sizes", BENCH_MAX_SIZES);
        size_t length = strcspn(list, ",");
        sizes.bytes[sizes.count++] = parse_size(list, length);
        list += length;
    } while (*list++ == ',');
    return sizes;
}

static const bench_benchmark_t *find_benchmark(const char *text)
{
    const char *names[BENCH_MAX_NAMES + 1] = {NULL};
    for (int i = 0; i < BENCH_MAX_NAMES && bench_table[i].name; i++)
        names[i] = bench_table[i].name;
    return &bench_table[parse_choice("the benchmark", text, names)];
}

static void choose(bench_options_t *options, const bench_benchmark_t *benchmark)
{
    if (options->benchmark_count == BENCH_MAX_NAMES)
        bench_exit(BENCH_EXIT_USAGE, "name at most %d benchmarks", BENCH_MAX_NAMES);
    options->benchmarks[options->benchmark_count++] = benchmark;
}

static void choose_usual(bench_options_t *options)
{
    for (const bench_benchmark_t *entry = bench_table; entry->name; entry++)
        if (!entry->only_by_name)
            choose(options, entry);
}

static void choose_stored(bench_options_t *options, const bench_results_t *results)
{
    for (const bench_benchmark_t *entry = bench_table; entry->name; entry++) {
        size_t row = 0;
        while (row < results->count && strcmp(results->each[row].benchmark, entry->name) != 0)
            row++;
        if (row < results->count)
            choose(options, entry);
    }
}

static void read_comparison(bench_options_t *options, const char *before, const char *after)
{
    if (!before)
        bench_exit(BENCH_EXIT_USAGE, "--with needs --compare, to name the earlier results");
    if (after && (options->benchmark_count > 0 || options->json))
        bench_exit(BENCH_EXIT_USAGE, "--with runs nothing, so it takes no benchmark and no --json");
    static bench_comparison_t comparison; /* It lasts as long as each process does. */
    options->comparison = &comparison;
    options->comparison->before = bench_read_results(before);
    if (after)
        options->comparison->after = bench_read_results(after);
    else if (options->benchmark_count == 0)
        choose_stored(options, &options->comparison->before);
}

static void apply(bench_options_t *options, int flag, const char *value)
{
    switch (flag) {
    case 1:
        choose(options, find_benchmark(value));
        break;
    case 'd':
        options->device = (ccomm_device_kind_t)parse_choice("--device", value, device_names);
        break;
    case 'h':
        print_help();
        exit(EXIT_SUCCESS);
    case 'j':
        options->json = true;
        break;
    case 'k':
        options->link = (ccomm_link_t)parse_choice("--link", value, bench_link_names);
        break;
    case 'l':
        print_names();
        exit(EXIT_SUCCESS);
    case 'o':
        options->nodes = (int)parse_count("--nodes", value, 1, MAX_RANKS);
        break;
    case 'p':
        options->procs = true;
        break;
    case 'r':
        options->ranks = (int)parse_count("--ranks", value, 1, MAX_RANKS);
        break;
    case 'n':
        options->rounds = parse_count("--rounds", value, 1, INT32_MAX);
        break;
    case 'e':
        options->seed = parse_count("--seed", value, 0, INT64_MAX);
        break;
    case 't':
        must_parse(cc_parse_duration("--patience", value, &options->patience));
        break;
    case 'u':
        must_parse(cc_parse_duration("--duration", value, &options->duration));
        break;
    case 's':
        options->sizes = bench_parse_sizes(value);
        break;
    default:
        /* getopt_long() has said what is wrong. */
        bench_exit(BENCH_EXIT_USAGE, "--help lists the options");
    }
}

bench_options_t bench_parse_options(int argc, char **argv)
{
    bench_options_t options = {.device = CCOMM_DEVICE_AUTO,
                               .link = CCOMM_LINK_AUTO,
                               .rounds = USUAL_ROUNDS,
                               .seed = 1,
                               .duration = USUAL_DURATION_SECONDS * BENCH_SECOND,
                               .patience = USUAL_PATIENCE_SECONDS * BENCH_SECOND};
    const char *before = NULL;
    const char *after = NULL;
    /* The leading dash delivers names in place, as flag 1. */
    for (int flag; (flag = getopt_long(argc, argv, "-h", flags, NULL)) != -1;) {
        if (flag == 'c')
            before = optarg;
        else if (flag == 'w')
            after = optarg;
        else
            apply(&options, flag, optarg);
    }
    for (int i = optind; i < argc; i++)
        choose(&options, find_benchmark(argv[i]));
    if (before || after)
        read_comparison(&options, before, after);
    if (options.benchmark_count == 0)
        choose_usual(&options);
    for (int i = 0; i < options.benchmark_count; i++)
        if (options.benchmarks[i]->supervise && options.benchmark_count > 1)
            bench_exit(BENCH_EXIT_USAGE, "%s starts its own ranks, so name it alone",
                       options.benchmarks[i]->name);
    return options;
}
