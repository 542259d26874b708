/* The command line of a program of rank tests, and their registration with CMocka. */
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <time.h>

#include "support/board.h"
#include "support/test.h"

enum {
    MAX_RUNS = 1024,
    EXIT_USAGE = 2
};

typedef struct run {
    char name[160];
    const rank_test_t *test;
    ccomm_channel_kind_t kind;
} run_t;

static const char usage[] =
    "usage: %s [OPTION...] [NAME...]\n"
    "  NAME                    run the tests whose names contain it; * is any text\n"
    "  --device cpu|gpu|mixed  where ranks run; mixed puts rank 0 alone on the GPU (cpu)\n"
    "  --procs                 make ranks processes, not threads\n"
    "  --only-procs            the same, and skip the tests that can also run as threads\n"
    "  --scale PERCENT         scale the counts of rounds (100)\n"
    "  --patience SECONDS      the deadline of waits that should succeed (10)\n"
    "  --seed NUMBER           seed the property tests (1)\n"
    "  --max-failures COUNT    skip the tests that remain after this many have failed\n"
    "  --times                 print how long each test took, and its ranks' CPU time\n"
    "  --list                  print the names, and run nothing\n";

static options_t options = {.scale_percent = 100, .patience_s = 10, .seed = 1};
static unsigned failures_left = MAX_RUNS;
static bool only_processes;
static bool listing;
static bool timing;
static run_t runs[MAX_RUNS];
static struct CMUnitTest cases[MAX_RUNS];
static size_t run_count;

static bool parse_devices(const char *text)
{
    static const char *const names[] = {"cpu", "gpu", "mixed"};
    for (options.devices = DEVICES_CPU; options.devices <= DEVICES_MIXED; options.devices++)
        if (strcmp(text, names[options.devices]) == 0)
            return true;
    return false;
}

/* Gives 0 for anything but a positive number. */
static unsigned parse_count(const char *text)
{
    char *end;
    long count = strtol(text, &end, 10);
    return *end || count < 0 || count > INT32_MAX ? 0 : (unsigned)count;
}

static bool parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"device", required_argument, NULL, 'd'},
        {"scale", required_argument, NULL, 'x'},
        {"patience", required_argument, NULL, 'w'},
        {"seed", required_argument, NULL, 's'},
        {"procs", no_argument, NULL, 'p'},
        {"only-procs", no_argument, NULL, 'o'},
        {"times", no_argument, NULL, 't'},
        {"list", no_argument, NULL, 'l'},
        {"help", no_argument, NULL, '?'},
        {"max-failures", required_argument, NULL, 'f'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (option == '?' || (option == 'd' && !parse_devices(optarg)))
            return false;
        if (option == 'x')
            options.scale_percent = parse_count(optarg);
        if (option == 'w')
            options.patience_s = parse_count(optarg);
        if (option == 's')
            options.seed = parse_count(optarg);
        if (option == 'f')
            failures_left = parse_count(optarg);
        options.processes |= option == 'p' || option == 'o';
        only_processes |= option == 'o';
        timing |= option == 't';
        listing |= option == 'l';
    }
    return options.scale_percent && options.patience_s && options.seed && failures_left;
}

static const char *why_mode_is_unfit(unsigned flags)
{
    if ((flags & RANKS_ONLY_THREADS) && options.processes)
        return "it needs ranks as threads";
    if ((flags & RANKS_ONLY_PROCESSES) && !options.processes)
        return "it needs ranks as processes";
    if (!(flags & RANKS_ONLY_PROCESSES) && only_processes)
        return "it can also run as threads";
    if ((flags & RANKS_ONLY_CPU) && options.devices != DEVICES_CPU)
        return "it needs every rank on the CPU";
    if ((flags & RANKS_ONLY_GPU) && options.devices != DEVICES_GPU)
        return "it needs every rank on the GPU";
    return NULL;
}

static double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void run_case(void **state)
{
    const run_t *run = *state;
    double start = now_ms();
    double cpu_start = crew_cpu_ms();
    const char *skip_reason =
        failures_left ? why_mode_is_unfit(run->test->flags) : "--max-failures was reached";
    if (!skip_reason && !crew_run(run->test, run->kind, &skip_reason)) {
        failures_left--;
        fail();
    }
    if (timing)
        print_message("%8.0f ms %8.0f ms of CPU  %s\n", now_ms() - start, crew_cpu_ms() - cpu_start,
                      run->name);
    if (skip_reason) {
        print_message("skipped, because %s\n", skip_reason);
        skip();
    }
}

static bool is_selected(const char *name, char **filters)
{
    for (char **filter = filters; *filter; filter++) {
        char pattern[256];
        snprintf(pattern, sizeof pattern, "*%s*", *filter);
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return !*filters;
}

static void add_run(const rank_test_t *test, ccomm_channel_kind_t kind, char **filters)
{
    static const char *const suffixes[] = {"", "/memory", "/port"};
    check(run_count < MAX_RUNS);
    run_t *run = &runs[run_count];
    *run = (run_t){.test = test, .kind = kind};
    snprintf(run->name, sizeof run->name, "%s%s", test->name, suffixes[kind]);
    if (is_selected(run->name, filters))
        cases[run_count++] =
            (struct CMUnitTest){.name = run->name, .test_func = run_case, .initial_state = run};
}

static void add_runs(const rank_test_t *list, char **filters)
{
    for (const rank_test_t *test = list; test->name; test++) {
        if (!test->kinds)
            add_run(test, CCOMM_CHANNEL_AUTO, filters);
        if (test->kinds & CCOMM_CHANNEL_MEMORY)
            add_run(test, CCOMM_CHANNEL_MEMORY, filters);
        if (test->kinds & CCOMM_CHANNEL_PORT)
            add_run(test, CCOMM_CHANNEL_PORT, filters);
    }
}

static void look_for_gpu(rank_t *rank)
{
    if (!TESTS_HAVE_CUDA)
        rank_skip(rank, "the tests were built without nvcc");
    int count;
    check_ok(ccomm_device_count(CCOMM_DEVICE_CUDA, &count));
    if (count == 0)
        rank_skip(rank, "this machine has no GPU");
}

static int run_all(const char *program)
{
    static const rank_test_t probe = {RANK_TEST(look_for_gpu), .ranks = 1,
                                      .flags = RANKS_NO_CONTEXT};
    const char *skip_reason = NULL;
    if (options.devices != DEVICES_CPU && !crew_run(&probe, CCOMM_CHANNEL_AUTO, &skip_reason))
        return EXIT_FAILURE;
    if (skip_reason) {
        printf("skipped, because %s\n", skip_reason);
        return EXIT_SKIPPED;
    }
    int failures = _cmocka_run_group_tests(program, cases, run_count, NULL, NULL);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

int ranks_main(int argc, char **argv, const rank_test_t *const *lists)
{
    if (!parse_options(argc, argv)) {
        fprintf(stderr, usage, argv[0]);
        return EXIT_USAGE;
    }
    for (; *lists; lists++)
        add_runs(*lists, argv + optind);
    if (run_count == 0) {
        fprintf(stderr, "no test has such a name: see --list\n");
        return EXIT_USAGE;
    }
    if (listing) {
        for (size_t i = 0; i < run_count; i++)
            puts(runs[i].name);
        return EXIT_SUCCESS;
    }
    crew_prepare(&options);
    int status = run_all(argv[0]);
    /* The children's exit is where LeakSanitizer reports. */
    return crew_dismiss() ? status : EXIT_FAILURE;
}
