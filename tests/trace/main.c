#include <ccomm/device.h>

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/launch.h"
#include "trace/kernel.h"
#include "trace/timeline.h"

#define NAMED(name) "*\"name\":\"" name "\"*"

enum {
    ROUNDS = 20,
    BYTES = 4099,
};

typedef struct traced {
    char folder[64];
    marks_args_t args;
    ccomm_channel_set_t *set;
    ccomm_memory_t *mine;
    ccomm_memory_t *theirs;
} traced_t;

static ccomm_status_t create_context(rank_t *rank)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->device_kind;
    return ccomm_context_create(&config, &rank->context);
}

/* The ranks take turns, since they share an environment and each wants a folder of its own. */
static traced_t start_tracing(rank_t *rank)
{
    traced_t traced = {.folder = "/tmp/ccomm-trace-XXXXXX"};
    check(mkdtemp(traced.folder));
    for (int turn = 0; turn < rank->size; turn++) {
        if (turn == rank->index) {
            setenv("CCOMM_TRACE_DIR", traced.folder, true);
            check_ok(create_context(rank));
            unsetenv("CCOMM_TRACE_DIR");
        }
        ranks_meet(rank);
    }
    check_ok(ccomm_trace_handle(rank->context, &traced.args.trace));
    return traced;
}

static timeline_t finish_tracing(rank_t *rank, const traced_t *traced)
{
    ranks_meet(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    timeline_t timeline = timeline_take(traced->folder);
    check(timeline.whole);
    return timeline;
}

static void open_port(rank_t *rank, traced_t *traced)
{
    ccomm_setup_t *setup;
    ranks_connect(rank);
    check_ok(ccomm_memory_alloc(rank->context, BYTES, CCOMM_MEMORY_DEVICE, &traced->mine));
    ccomm_memory_t *target;
    check_ok(ccomm_memory_alloc(rank->context, BYTES, CCOMM_MEMORY_DEVICE, &target));
    check_ok(ccomm_setup_begin(rank->comm, 0, &setup));
    ccomm_setup_share(setup, rank->peer, target);
    ccomm_setup_import(setup, rank->peer, &traced->theirs);
    ccomm_setup_port_channels(setup, rank->peer, 1, &traced->set);
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_channel_set_handle(traced->set, 0, &traced->args.channel));
    check_ok(ccomm_memory_ref(traced->mine, &traced->args.local));
    check_ok(ccomm_memory_ref(traced->theirs, &traced->args.remote));
}

static void run(rank_t *rank, const kernel_t *kernel, uint32_t blocks, const marks_args_t *args)
{
    shape_t shape = {.blocks = blocks, .threads = {2}, .cpu_threads = 2};
    launch_finish(launch_start(rank, kernel, shape, args, sizeof *args));
}

static double time_of(const timeline_t *timeline, const char *pattern, size_t index)
{
    return entry_figure(timeline_find(timeline, pattern, index), "ts");
}

static size_t count_on_track(const timeline_t *timeline, char phase, const char *line)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "*\"ph\":\"%c\"*\"tid\":%.0f,*", phase,
             entry_figure(line, "tid"));
    return timeline_count(timeline, pattern);
}

/* Perfetto reorders events that tie, and then finds ends with no start. */
static void check_times_rise(const timeline_t *timeline, const char *track)
{
    double latest = 0;
    for (size_t i = 0; i < timeline->count; i++) {
        const char *line = timeline->lines[i];
        if (!strstr(line, "\"ts\"") || entry_figure(line, "tid") != entry_figure(track, "tid"))
            continue;
        check(entry_figure(line, "ts") > latest);
        latest = entry_figure(line, "ts");
    }
}

static void shows_requests_completions_and_marks(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    open_port(rank, &traced);
    traced.args.rounds = ROUNDS;
    run(rank, &exchange_kernel, 1, &traced.args);
    timeline_t timeline = finish_tracing(rank, &traced);

    check_equal(timeline_count(&timeline, NAMED("put") "\"bytes\":4099}*"), ROUNDS);
    check_equal(timeline_count(&timeline, NAMED("signal")), ROUNDS);
    check_equal(timeline_count(&timeline, NAMED("flush")), ROUNDS);
    check(timeline_count(&timeline, NAMED("completion")) >= ROUNDS);
    check_equal(timeline_count(&timeline, "*lost*"), 0);
    const char *port = timeline_find(&timeline, NAMED("port channel 0 (*) to rank ?"), 0);
    check_times_rise(&timeline, port);
    check_times_rise(&timeline, timeline_find(&timeline, NAMED("round"), 0));
    check_equal(count_on_track(&timeline, 'B', port), ROUNDS);
    check_equal(count_on_track(&timeline, 'E', port), ROUNDS);
    check_equal(
        timeline_count(&timeline, rank->index ? NAMED("rank 1 on *") : NAMED("rank 0 on *")), 1);

    /* A GPU's marks can seem late by as long as the trace's thread was descheduled, never early. */
    size_t in_order = 0;
    for (size_t round = 0; round < ROUNDS; round++) {
        const char *begin = timeline_find(&timeline, NAMED("round"), round);
        const char *signal = timeline_find(&timeline, NAMED("signal"), round);
        check_equal(entry_figure(begin, "value"), round);
        check_equal(entry_figure(signal, "number"), round + 1);
        check_equal(entry_figure(signal, "request"), 2 * round);
        check(time_of(&timeline, NAMED("flush"), round) <=
              time_of(&timeline, NAMED("flushed"), round));
        in_order += entry_figure(begin, "ts") <= entry_figure(signal, "ts");
    }
    check(in_order >= (rank->on_gpu ? ROUNDS / 2 : ROUNDS));
    check(time_of(&timeline, "*\"ph\":\"E\"*" NAMED(""), ROUNDS - 1) >=
          time_of(&timeline, NAMED("round"), ROUNDS - 1) + ROUND_NS / 2e3);
    timeline_free(&timeline);
}

static void keeps_any_name_and_value(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    run(rank, &odd_marks_kernel, 1, &traced.args);
    timeline_t timeline = finish_tracing(rank, &traced);
    timeline_find(&timeline, NAMED("a \\u0022b\\u0022\\u005c\\u000a") ":18446744073709551615}*", 0);
    timeline_find(&timeline, NAMED("0123456789012345678901234567"), 0);
    timeline_find(&timeline, NAMED("\xc2\xb5s, and one cut in half: 1\\ufffd"), 0);
    timeline_find(&timeline, NAMED("") "\"value\":3}*", 0);
    check_equal(timeline_count(&timeline, "*\"ph\":\"i\"*"), 6);
    check_equal(timeline_count(&timeline, rank->on_gpu ? NAMED("block 0, thread [01]")
                                                       : NAMED("CPU thread *")),
                2);
    timeline_free(&timeline);
}

static void counts_each_mark_that_it_loses(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    uint32_t blocks = rank->on_gpu ? 64 : 2;
    size_t marks = (size_t)3 * CCOMM_IMPL_MARK_SLOTS;
    traced.args.rounds = marks / blocks;
    run(rank, &flood_kernel, blocks, &traced.args);
    timeline_t timeline = finish_tracing(rank, &traced);
    size_t kept = 0;
    size_t lost = 0;
    for (size_t i = 0; i < timeline.count; i++) {
        kept += strstr(timeline.lines[i], "\"flood\"") != NULL;
        if (strstr(timeline.lines[i], "marks lost"))
            lost += (size_t)entry_figure(timeline.lines[i], "count");
    }
    /* Each writer, if held up, can spoil one mark of the last lap. */
    check(kept + blocks >= CCOMM_IMPL_MARK_SLOTS);
    check_equal(kept + lost, marks);
    timeline_free(&timeline);
}

static void ends_at_its_limit(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    traced.args.rounds = 5000;
    run(rank, &flood_kernel, 1, &traced.args);
    timeline_t timeline = finish_tracing(rank, &traced);
    check(timeline.count > 100 && timeline.count < 500);
    check(strstr(timeline.lines[timeline.count - 3], "CCOMM_TRACE_LIMIT"));
    timeline_free(&timeline);
}

/* Fails writes as a full disk does: the last one is cut short. */
static void limit_files(rlim_t bytes)
{
    struct rlimit limit;
    signal(SIGXFSZ, SIG_IGN);
    check(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    check(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

static void stays_whole_on_a_full_disk(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    traced.args.rounds = 5000;
    limit_files(100000);
    run(rank, &flood_kernel, 1, &traced.args);
    timeline_t timeline = finish_tracing(rank, &traced);
    check(timeline.count > 500 && timeline.count < 2000);
    timeline_free(&timeline);

    check(mkdtemp(strcpy(traced.folder, "/tmp/ccomm-trace-XXXXXX")));
    setenv("CCOMM_TRACE_DIR", traced.folder, true);
    limit_files(10);
    ccomm_status_t status = create_context(rank);
    limit_files(RLIM_INFINITY);
    unsetenv("CCOMM_TRACE_DIR");
    check_fails(status, CCOMM_ERR_SYSTEM, "CCOMM_TRACE_DIR*File too large");
    check(rmdir(traced.folder) == 0);
}

/* As this program, with the argument `exit`. */
static int mark_and_exit(void)
{
    static ccomm_context_t *context;
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = CCOMM_DEVICE_CPU;
    ccomm_trace_t trace;
    check_ok(ccomm_context_create(&config, &context));
    check_ok(ccomm_trace_handle(context, &trace));
    for (int round = 0; round < ROUNDS; round++) {
        usleep(1000);
        ccomm_mark(ccomm_team_thread(), trace, "step", 0);
    }
    return EXIT_SUCCESS;
}

static void keeps_the_last_events_of_a_process_that_exits(rank_t *rank)
{
    (void)rank;
    char folder[] = "/tmp/ccomm-trace-XXXXXX";
    check(mkdtemp(folder));
    setenv("CCOMM_TRACE_DIR", folder, true);
    pid_t child;
    int status;
    char *arguments[] = {"test_trace", "exit", NULL};
    check(posix_spawn(&child, "/proc/self/exe", NULL, NULL, arguments, environ) == 0);
    unsetenv("CCOMM_TRACE_DIR");
    check(waitpid(child, &status, 0) == child && status == 0);
    timeline_t timeline = timeline_take(folder);
    check(timeline.whole);
    check_equal(timeline_count(&timeline, NAMED("step")), ROUNDS);
    timeline_free(&timeline);
}

static bool shows(const char *folder, const char *pattern)
{
    timeline_t timeline = timeline_read(folder);
    bool found = timeline.whole && timeline_count(&timeline, pattern) > 0;
    timeline_free(&timeline);
    return found;
}

static void goes_on_past_a_mark_that_never_arrives(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    ccomm_impl_fetch_add(traced.args.trace.head, 2);
    ccomm_mark(ccomm_team_thread(), traced.args.trace, "first", 0);
    await(shows(traced.folder, NAMED("first")));
    ccomm_impl_fetch_add(traced.args.trace.head, 3);
    ccomm_mark(ccomm_team_thread(), traced.args.trace, "last", 0);
    timeline_t timeline = finish_tracing(rank, &traced);
    timeline_find(&timeline, NAMED("last"), 0);
    check_equal(entry_figure(timeline_find(&timeline, NAMED("marks lost"), 0), "count"), 2);
    check_equal(entry_figure(timeline_find(&timeline, NAMED("marks lost"), 1), "count"), 3);
    timeline_free(&timeline);
}

static void shows_a_failed_port_while_the_context_lives(rank_t *rank)
{
    traced_t traced = start_tracing(rank);
    open_port(rank, &traced);
    check_ok(ccomm_memory_close(traced.mine));
    ccomm_put(ccomm_team_thread(), traced.args.channel, traced.args.remote, traced.args.local, 1);
    await(shows(traced.folder, NAMED("CCOMM_ERR_INVALID")));
    timeline_t timeline = finish_tracing(rank, &traced);
    timeline_free(&timeline);
}

static void is_off_by_default(rank_t *rank)
{
    marks_args_t args = {.rounds = 10};
    memset(&args.trace, 1, sizeof args.trace);
    check_ok(ccomm_trace_handle(rank->context, &args.trace));
    check(!args.trace.ring && !args.trace.head);
    run(rank, &flood_kernel, 1, &args);
    check_fails(ccomm_trace_handle(rank->context, NULL), CCOMM_ERR_INVALID, "`trace` is null");
    check_fails(ccomm_trace_handle(NULL, &args.trace), CCOMM_ERR_INVALID, "context");
    check_fails(ccomm_trace_handle_versioned(rank->context, 0, &args.trace), CCOMM_ERR_MISMATCH,
                "layout");
}

static void refuses_a_folder_that_it_cannot_write(rank_t *rank)
{
    check_fails(create_context(rank), CCOMM_ERR_SYSTEM, "CCOMM_TRACE_DIR*/dev/null/traces failed");
}

#define OWN_CONTEXT (RANKS_NO_CONTEXT | RANKS_ONLY_THREADS)

static const rank_test_t tests[] = {
    {RANK_TEST(shows_requests_completions_and_marks), .flags = OWN_CONTEXT},
    {"shows_the_same_over_tcp", shows_requests_completions_and_marks, .flags = OWN_CONTEXT,
     .environment = "CCOMM_LINK=tcp"},
    {RANK_TEST(keeps_any_name_and_value), .ranks = 1, .flags = OWN_CONTEXT},
    {RANK_TEST(counts_each_mark_that_it_loses), .ranks = 1, .flags = OWN_CONTEXT},
    {RANK_TEST(ends_at_its_limit), .ranks = 1, .flags = OWN_CONTEXT,
     .environment = "CCOMM_TRACE_LIMIT=16K"},
    {RANK_TEST(shows_a_failed_port_while_the_context_lives), .flags = OWN_CONTEXT | RANKS_ONLY_CPU},
    {RANK_TEST(stays_whole_on_a_full_disk), .ranks = 1, .flags = OWN_CONTEXT | RANKS_ONLY_CPU},
    {RANK_TEST(keeps_the_last_events_of_a_process_that_exits), .ranks = 1,
     .flags = OWN_CONTEXT | RANKS_ONLY_CPU},
    {RANK_TEST(goes_on_past_a_mark_that_never_arrives), .ranks = 1,
     .flags = OWN_CONTEXT | RANKS_ONLY_CPU},
    {RANK_TEST(is_off_by_default), .ranks = 1, .flags = RANKS_NO_COMM},
    {RANK_TEST(refuses_a_folder_that_it_cannot_write), .ranks = 1, .flags = OWN_CONTEXT,
     .environment = "CCOMM_TRACE_DIR=/dev/null/traces/new"},
    {0},
};

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "exit") == 0)
        return mark_and_exit();
    return ranks_main(argc, argv, (const rank_test_t *[]){tests, NULL});
}
