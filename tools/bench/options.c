/* The list of benchmarks, and the command line. */
#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/parse.h"
#include "bench.h"
#include "collectives/tuning.h"

#define LATENCY_SIZES "8,1K,4K,16K,64K,256K"
#define PART_SIZES "1K,4K,16K,64K,256K,1M,4M"
#define WHOLE_SIZES PART_SIZES ",16M,64M"

#define BENCHMARKS(X)                                                                              \
    X("signal", bench_signal, NULL, "a memory channel's signal, one way", 0)                       \
    X("counter", bench_counter, NULL, "a counter's add, one way, by a thread or 1024 warps", 0)    \
    X("put", bench_put, LATENCY_SIZES, "a block's put and signal, one way", 0)                     \
    X("get", bench_get, LATENCY_SIZES, "a signal and a block's get, one way", 0)                   \
    X("put-bandwidth", bench_put_bandwidth, "64M", "one put, shared by 1 to 32 blocks", 0)         \
    X("packet", bench_packet, LATENCY_SIZES, "packets, sent and unpacked, one way", 0)             \
    X("pipe", bench_pipe, "1K,4K,16K,64K,256K", "a pipe's message, one way", 0)                    \
    X("bulk", bench_bulk, "64M", "bulk copies through shared memory, a thread a block", 0)         \
    X("ring", bench_ring, NULL, "requests from threads to the proxy", 0)                           \
    X("port-signal", bench_port_signal, NULL, "a port channel's signal, one way", 0)               \
    X("port-put", bench_port_put, "1K,64K,1M", "a port's put and signal, one way", 0)              \
    X("port-rate", bench_port_rate, "1K", "many puts through one port", 0)                         \
    X("all-reduce", bench_all_reduce, WHOLE_SIZES, "all-reduce among all ranks", BENCH_REDUCTION)  \
    X("all-reduce-chain", bench_all_reduce_chain, "1K,4K,16K,64K",                                 \
      "all-reduces between small compute kernels", BENCH_REDUCTION | BENCH_HAS_LONG_VARIANTS)      \
    X("all-reduce-norm", bench_all_reduce_norm, "8K,16K,32K,64K,128K,256K,512K,1M,2M",             \
      "all-reduce with RMSNorm, beside all-reduce alone",                                          \
      BENCH_COLLECTIVE | BENCH_HAS_LONG_VARIANTS)                                                  \
    X("reduce-scatter", bench_reduce_scatter, PART_SIZES,                                          \
      "reduce-scatter, by the size of a result", BENCH_REDUCTION)                                  \
    X("all-gather", bench_all_gather, PART_SIZES, "all-gather, by the size of an input",           \
      BENCH_COLLECTIVE)                                                                            \
    X("broadcast", bench_broadcast, WHOLE_SIZES, "broadcast from rank 0", BENCH_COLLECTIVE)        \
    X("reduce", bench_reduce, WHOLE_SIZES, "reduce to rank 0", BENCH_REDUCTION)                    \
    X("gather", bench_gather, PART_SIZES, "gather to rank 0, by the size of an input",             \
      BENCH_COLLECTIVE)                                                                            \
    X("scatter", bench_scatter, PART_SIZES, "scatter from rank 0, by the size of a result",        \
      BENCH_COLLECTIVE)                                                                            \
    X("all-to-all", bench_all_to_all, PART_SIZES, "all-to-all, by the size for each rank",         \
      BENCH_COLLECTIVE)                                                                            \
    X("all-to-all-v", bench_all_to_all_v, PART_SIZES, "the same, with uneven counts on the GPU",   \
      BENCH_COLLECTIVE)                                                                            \
    X("moe", bench_moe, "14K,224K,1792K", "MoE dispatch and combine, beside a plain copy",         \
      BENCH_ONLY_BY_NAME | BENCH_AMONG_ALL)                                                        \
    X("tune", bench_tune, NULL, "finds the collectives' thresholds, and writes --output",          \
      BENCH_ONLY_BY_NAME | BENCH_AMONG_ALL | BENCH_TAKES_TYPES | BENCH_HAS_LONG_VARIANTS)          \
    X("mesh", bench_mesh, NULL, "the time and memory that a mesh of all ranks takes",              \
      BENCH_ONLY_BY_NAME | BENCH_AMONG_ALL)                                                        \
    X("host-put", bench_host_put, "16K", "a list of up to 4096 pages, put by the host", 0)         \
    X("mark", bench_mark, NULL, "a signal with two marks, beside one without", BENCH_ONLY_BY_NAME) \
    X("cost", bench_cost, NULL, "registers, GPU memory and an idle proxy's CPU time",              \
      BENCH_ONLY_BY_NAME)                                                                          \
    X("soak", bench_soak, "1M", "mixed, checked traffic up to a size; looks for leaks",            \
      BENCH_ONLY_BY_NAME)

#define DECLARE(name, run, ...) bench_run_fn run;
#define LIST(...) {__VA_ARGS__, NULL},

BENCHMARKS(DECLARE)

/* It ends with a null name. */
static const bench_benchmark_t bench_table[] = {
    BENCHMARKS(LIST){"recovery", NULL, NULL, "abort, a peer's death and a rebuild",
                     BENCH_ONLY_BY_NAME, bench_recovery},
    {"chaos", NULL, NULL, "kills, freezes and aborts ranks, and checks the rest",
     BENCH_ONLY_BY_NAME, bench_chaos},
    {.name = NULL},
};

#define MAX_BYTES ((uint64_t)16 << 30)
#define DIGITS "0123456789"

enum {
    MAX_RANKS = 256,
    USUAL_ROUNDS = 100,
    USUAL_PATIENCE_SECONDS = 60,
    USUAL_DURATION_SECONDS = 60,
};

static const char *const device_names[] = {
    [CCOMM_DEVICE_AUTO] = "auto", [CCOMM_DEVICE_CPU] = "cpu", [CCOMM_DEVICE_CUDA] = "gpu", NULL};

static const char *const type_names[BENCH_TYPES + 1] = {[BENCH_FP32] = "fp32|float32|float|f32",
                                                        [BENCH_BF16] = "bf16|bfloat16"};

static const char *const replay_order_names[BENCH_REPLAY_ORDERS + 1] = {
    [BENCH_ORDERED] = "on|" CC_YES_SPELLINGS, [BENCH_UNORDERED] = "off|" CC_NO_SPELLINGS};

static const struct option flags[] = {
    {"compare", required_argument, NULL, 'c'},  {"device", required_argument, NULL, 'd'},
    {"duration", required_argument, NULL, 'u'}, {"help", no_argument, NULL, 'h'},
    {"json", no_argument, NULL, 'j'},           {"link", required_argument, NULL, 'k'},
    {"list", no_argument, NULL, 'l'},           {"nodes", required_argument, NULL, 'o'},
    {"patience", required_argument, NULL, 't'}, {"procs", no_argument, NULL, 'p'},
    {"proxy", required_argument, NULL, 'x'},    {"ranks", required_argument, NULL, 'r'},
    {"rounds", required_argument, NULL, 'n'},   {"seed", required_argument, NULL, 'e'},
    {"sizes", required_argument, NULL, 's'},    {"with", required_argument, NULL, 'w'},
    {"types", required_argument, NULL, 'y'},    {"replay-order", required_argument, NULL, 'm'},
    {"output", required_argument, NULL, 'f'},   {NULL, 0, NULL, 0},
};

static void print_help(void)
{
    puts("Usage: ccomm-bench [NAME...] [OPTION...]\n"
         "       ccomm-bench tune [COLLECTIVE...] --output FILE [OPTION...]\n"
         "Measures ccomm beside its floor, the same work with no library, and checks the data.\n"
         "Under mpirun, torchrun or srun it joins their ranks; otherwise it starts its own.\n\n"
         "  --list                  print the benchmarks' names\n"
         "  --device auto|gpu|cpu   auto takes a GPU if there is one\n"
         "  --ranks N               ranks to start, 2 by default\n"
         "  --nodes N               split them into pretend nodes\n"
         "  --procs                 start them as processes, not threads\n"
         "  --link dma|tcp|verbs    force the link of port channels\n"
         "  --proxy thread|process  where a GPU's proxy copies; CCOMM_PROXY by default\n"
         "  --sizes 1,19,64K        bytes, for the benchmarks that take a size\n"
         "  --types fp32,bf16       for the reductions, fp32 by default\n"
         "  --replay-order on,off   for the collectives: graph_mixing\n"
         "  --json                  print one JSON object a line\n"
         "  --compare OLD.json      then show what changed beyond noise; runs that file's\n"
         "                          benchmarks unless some are named\n"
         "  --with NEW.json         compare with that file, and run nothing\n"
         "  --output FILE           for tune: the tuning file to create or update\n"
         "  --rounds N              for chaos, 100 by default\n"
         "  --duration 60s          for soak\n"
         "  --seed S                for chaos, recovery and soak, 1 by default\n"
         "  --patience 60s          for chaos and recovery: when a rank counts as hung\n\n"
         "Exit status: 0; 1 after a wrong byte, a leak, a failure, or a named benchmark that\n"
         "measured nothing; 2 after a mistake in the command, or if nothing could be compared;\n"
         "3 if --compare finds a row worse or gone.\n\n"
         "Benchmarks:");
    for (const bench_benchmark_t *entry = bench_table; entry->name; entry++)
        printf("  %-17s %s%s\n", entry->name, entry->summary,
               entry->traits & BENCH_ONLY_BY_NAME ? " (only if named)" : "");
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

/* Gives a bit for each choice in a list. */
static unsigned parse_choices(const char *name, const char *list, const char *const *choices)
{
    char *copy = bench_allocate(strlen(list) + 1, 1);
    must_parse(cc_parse_text(name, list, copy, strlen(list) + 1));
    unsigned chosen = 0;
    for (char *rest = copy; rest;)
        chosen |= 1u << parse_choice(name, strsep(&rest, ","), choices);
    free(copy);
    return chosen;
}

/* Such a number is the rest of one with a thousands separator, or was meant as octal. */
static bool has_leading_zero(const char *text)
{
    text += strspn(text, " \t+\"'");
    return text[0] == '0' && isdigit((unsigned char)text[1]);
}

static void refuse_leading_zero(const char *name, const char *whole, const char *number)
{
    if (has_leading_zero(number))
        bench_exit(BENCH_EXIT_USAGE,
                   "%s is \"%s\": write numbers with no leading zero or thousands separator", name,
                   whole);
}

static uint64_t parse_count(const char *name, const char *text, int64_t least, int64_t most)
{
    int64_t count = 0;
    refuse_leading_zero(name, text, text);
    must_parse(cc_parse_integer(name, text, least, most, &count));
    return (uint64_t)count;
}

static uint64_t parse_duration(const char *name, const char *text)
{
    uint64_t nanoseconds = 0;
    refuse_leading_zero(name, text, text);
    must_parse(cc_parse_duration(name, text, &nanoseconds));
    return nanoseconds;
}

static uint64_t parse_size(const char *list, const char *text, size_t length)
{
    char *item = bench_allocate(length + 1, 1);
    memcpy(item, text, length);
    if (item[strspn(item, " \t")] == '\0')
        bench_exit(BENCH_EXIT_USAGE,
                   "--sizes is \"%s\", which has an empty item: give a list such as 1,19,64K",
                   list);
    refuse_leading_zero("--sizes", list, item);
    /* Bytes have no fraction, so the point in 1.000 separates thousands. */
    if (strchr(item, '.') && !strpbrk(item, "kKmMgGtT"))
        bench_exit(BENCH_EXIT_USAGE,
                   "--sizes has \"%s\": write bytes with no fraction or thousands separator", item);
    uint64_t bytes = 0;
    must_parse(cc_parse_size("--sizes", item, &bytes));
    if (bytes > MAX_BYTES)
        bench_exit(BENCH_EXIT_USAGE, "--sizes: \"%s\" is over the limit of %d GiB", item,
                   (int)(MAX_BYTES >> 30));
    free(item);
    return bytes;
}

/* The length of the item at `text` if it is only digits, or else 0. */
static size_t count_digits(const char *text)
{
    size_t digits = strspn(text, DIGITS);
    return text[digits] == ',' || text[digits] == '\0' ? digits : 0;
}

/*
 * Commas separate sizes, so 16,384 could be one size or two. Lists of powers of two, such as
 * 64,512, are taken as lists. Others are refused if the items from `item` on would also spell a
 * usual size, which is a multiple of 512. Returns whether they would spell an unusual one.
 */
static bool check_thousands(const char *item)
{
    size_t digits = count_digits(item);
    if (digits == 0 || digits > 3 || item[0] == '0')
        return false;
    uint64_t joined = strtoull(item, NULL, 10);
    bool is_doubtful = false;
    for (const char *end = item + digits; *end == ',' && count_digits(end + 1) == 3; end += 4) {
        uint64_t group = strtoull(end + 1, NULL, 10);
        joined = 1000 * joined + group;
        if (joined > MAX_BYTES)
            break;
        is_doubtful |= (group & (group - 1)) != 0;
        if (is_doubtful && joined % 512 == 0)
            bench_exit(BENCH_EXIT_USAGE,
                       "--sizes has \"%.*s\", which may have a thousands separator: write %" PRIu64
                       " for one size, or end each of several with B",
                       (int)(end + 4 - item), item, joined);
    }
    return is_doubtful;
}

bench_sizes_t bench_parse_sizes(const char *list)
{
    bench_sizes_t sizes = {.count = 0};
    const char *item = list;
    bool is_doubtful = false;
    do {
        if (sizes.count == BENCH_MAX_SIZES)
            bench_exit(BENCH_EXIT_USAGE, "--sizes takes at most %d sizes", BENCH_MAX_SIZES);
        size_t length = strcspn(item, ",");
        sizes.bytes[sizes.count++] = parse_size(list, item, length);
        is_doubtful |= check_thousands(item);
        item += length;
    } while (*item++ == ',');
    if (is_doubtful)
        bench_note("--sizes %s is %d sizes, since every comma separates two", list, sizes.count);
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
        if (!(entry->traits & BENCH_ONLY_BY_NAME))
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

static bool is_chosen(const bench_options_t *options, const char *name)
{
    for (int i = 0; i < options->benchmark_count; i++)
        if (strcmp(options->benchmarks[i]->name, name) == 0)
            return true;
    return false;
}

/* Drops the stored rows of benchmarks that were not named, so that they do not count as gone. */
static void drop_unasked(const bench_options_t *options)
{
    bench_results_t *results = &options->comparison->before;
    size_t kept = 0;
    for (size_t i = 0; i < results->count; i++)
        if (is_chosen(options, results->each[i].benchmark))
            results->each[kept++] = results->each[i];
    options->comparison->unasked = results->count - kept;
    results->count = kept;
}

static void read_comparison(bench_options_t *options, const char *before, const char *after)
{
    if (!before)
        bench_exit(BENCH_EXIT_USAGE, "--with needs --compare, to name the earlier results");
    static bench_comparison_t comparison; /* It lasts as long as each process does. */
    options->comparison = &comparison;
    options->comparison->before = bench_read_results(before);
    if (after) {
        options->comparison->after = bench_read_results(after);
        return;
    }
    if (options->are_named)
        drop_unasked(options);
    else
        choose_stored(options, &options->comparison->before);
    if (options->benchmark_count == 0 || options->comparison->before.count == 0)
        bench_exit(BENCH_EXIT_USAGE, "%s has no row of %s, so nothing would be compared", before,
                   options->are_named ? "the benchmarks named" : "a benchmark that --list shows");
}

static void refuse_unless(bool is_used, const char *given, int flag, const char *remedy)
{
    for (const struct option *option = flags; option->name; option++)
        if (option->val == flag && !is_used && strchr(given, flag))
            bench_exit(BENCH_EXIT_USAGE, "--%s would have no effect: %s", option->name, remedy);
}

/* `given` has the letter of each option on the command line. */
static void refuse_unused(const bench_options_t *options, const char *given)
{
    bool any_sizes = false;
    bool is_supervised = false;
    for (int i = 0; i < options->benchmark_count; i++) {
        any_sizes |= options->benchmarks[i]->sizes != NULL;
        is_supervised |= options->benchmarks[i]->supervise != NULL;
    }
    bool has_tune = is_chosen(options, "tune");
    bool has_soak = is_chosen(options, "soak");
    bool has_chaos = is_chosen(options, "chaos");
    /* This is only a note, because scripts give one list of sizes to each benchmark in turn. */
    if (!any_sizes && !has_tune && options->sizes.count > 0)
        bench_note("--sizes has no effect: none of these benchmarks takes a size");
    refuse_unless(bench_any_has(options, BENCH_TAKES_TYPES), given, 'y',
                  "it is for all-reduce, all-reduce-chain, reduce-scatter, reduce and tune");
    refuse_unless(bench_any_has(options, BENCH_TAKES_REPLAY_ORDER), given, 'm',
                  "it is for the collectives");
    refuse_unless(has_tune, given, 'f', "it is for tune");
    refuse_unless(has_chaos, given, 'n', "it is for chaos");
    refuse_unless(has_soak, given, 'u', "it is for soak");
    refuse_unless(has_soak || is_supervised, given, 'e', "it is for chaos, recovery and soak");
    refuse_unless(is_supervised, given, 't', "it is for chaos and recovery");
    refuse_unless(!is_supervised, given, 'o', "set CCOMM_RANKS_PER_NODE for chaos and recovery");
}

/* The names beside `tune` say which collectives it tunes, and are not run themselves. */
static void prepare_tuning(bench_options_t *options)
{
    const bench_benchmark_t *tune = find_benchmark("tune");
    for (int i = 0; i < options->benchmark_count; i++) {
        if (options->benchmarks[i] == tune)
            continue;
        ccomm_collective_t collective = CCOMM_ALL_REDUCE;
        must_parse(cc_coll_parse_tunable(options->benchmarks[i]->name, &collective));
        options->tuned |= 1u << collective;
    }
    options->benchmarks[0] = tune;
    options->benchmark_count = 1;
    static char path[PATH_MAX]; /* It lasts as long as each process does. */
    if (options->output)
        must_parse(cc_parse_path("--output", options->output, path, sizeof path));
    if (path[0] == '\0')
        bench_exit(BENCH_EXIT_USAGE, "tune needs --output, to name the file that it writes");
    options->output = path;
    if (options->types & (options->types - 1))
        bench_exit(BENCH_EXIT_USAGE, "tune measures one type: give the one that matters most");
}

static void take_file(const char *name, const char **file)
{
    if (*file)
        bench_exit(BENCH_EXIT_USAGE, "%s is given twice: join the files with cat", name);
    *file = optarg;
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
        options->link = (ccomm_link_t)parse_choice("--link", value, cc_link_names);
        if (options->link == CCOMM_LINK_MODELLED)
            bench_exit(BENCH_EXIT_USAGE, "--link cannot force the modelled link: give --nodes, and "
                                         "set CCOMM_NETWORK_MODEL, for example to 10us,100Gb/s");
        break;
    case 'x':
        options->proxy = (ccomm_proxy_kind_t)parse_choice("--proxy", value, cc_proxy_names);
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
        options->patience = parse_duration("--patience", value);
        break;
    case 'u':
        options->duration = parse_duration("--duration", value);
        break;
    case 's':
        options->sizes = bench_parse_sizes(value);
        break;
    case 'f':
        take_file("--output", &options->output);
        break;
    case 'y':
        options->types |= parse_choices("--types", value, type_names);
        break;
    case 'm':
        options->replay_orders |= parse_choices("--replay-order", value, replay_order_names);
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
    char given[sizeof flags / sizeof *flags + 1] = "";
    /* The leading dash delivers names in place, as flag 1. */
    for (int flag; (flag = getopt_long(argc, argv, "-h", flags, NULL)) != -1;) {
        if (flag == 'c')
            take_file("--compare", &before);
        else if (flag == 'w')
            take_file("--with", &after);
        else
            apply(&options, flag, optarg);
        if (!strchr(given, flag))
            given[strlen(given)] = (char)flag;
    }
    for (int i = optind; i < argc; i++)
        choose(&options, find_benchmark(argv[i]));
    options.are_named = options.benchmark_count > 0;
    if (after && (options.are_named || given[strspn(given, "cw")] != '\0'))
        bench_exit(BENCH_EXIT_USAGE,
                   "--with runs nothing, so it takes no benchmark, and no option but --compare");
    if (before || after)
        read_comparison(&options, before, after);
    if (options.benchmark_count == 0)
        choose_usual(&options);
    if (is_chosen(&options, "tune"))
        prepare_tuning(&options);
    for (int i = 0; i < options.benchmark_count; i++)
        if (options.benchmarks[i]->supervise && options.benchmark_count > 1)
            bench_exit(BENCH_EXIT_USAGE, "%s starts its own ranks, so name it alone",
                       options.benchmarks[i]->name);
    refuse_unused(&options, given);
    return options;
}
