/*
 * The program's start: it starts the ranks or joins a launcher's, and runs the benchmarks on each.
 */
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"

/*
 * A floor's waits do not look at the communicator, so a thread watches it, and ends the program on
 * an error.
 */
typedef struct watchdog {
    pthread_t thread;
    ccomm_comm_t *comm;
    atomic_bool stop;
} watchdog_t;

static void *watch(void *argument)
{
    watchdog_t *watchdog = argument;
    while (!atomic_load(&watchdog->stop)) {
        bench_must(ccomm_comm_error(watchdog->comm, NULL));
        bench_sleep(100 * BENCH_MILLISECOND);
    }
    return NULL;
}

static void join(bench_rank_t *rank)
{
    const bench_start_t *start = rank->start;
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    config.link = start->options->link;
    config.ranks_per_node = bench_ranks_per_node(start);
    if (start->id) {
        config.id = start->id;
        config.rank = start->rank;
        config.size = start->size;
    }
    bench_must(ccomm_comm_create(rank->context, &config, &rank->comm));

    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    bench_must(ccomm_comm_rank_info(rank->comm, rank->number, &info));
    if (start->options->model[0] && info.node_count == 1)
        bench_exit(BENCH_EXIT_USAGE, "CCOMM_NETWORK_MODEL models the network between nodes, and "
                                     "there is one node: give --nodes 2, or unset it");
    rank->ranks_on_device = info.ranks_on_device;
    bench_share_cores(info.local_size);
}

static void agree_on_facts(bench_rank_t *rank)
{
    bench_tally_t gpus = bench_tally(rank, rank->on_gpu);
    if (gpus.least != gpus.most)
        bench_fail("only %" PRIu64 " of %d ranks have a GPU; use --device cpu", gpus.sum,
                   rank->start->size);
    rank->cores = (int)bench_tally(rank, (uint64_t)bench_count_cores()).least;

    uint64_t seed = 0;
    if (getrandom(&seed, sizeof seed, 0) != (ssize_t)sizeof seed)
        bench_fail("cannot get a random seed: %s", strerror(errno));
    rank->seed = bench_tally(rank, seed).sum;
}

/* A benchmark that was named must print a row. One of the default set may be skipped. */
static void run_size(bench_rank_t *rank, uint64_t bytes)
{
    const bench_benchmark_t *benchmark = rank->benchmark;
    bool must_print = rank->number == 0 && rank->start->options->are_named;
    size_t rows_before = must_print ? bench_count_rows() : 0;
    benchmark->run(rank, bytes);
    if (!must_print || bench_count_rows() > rows_before)
        return;
    rank->left_out = true;
    bench_note("%s measured nothing: leave it out, or run it where it is not skipped",
               benchmark->name);
}

static void run_benchmark(bench_rank_t *rank, const bench_benchmark_t *benchmark)
{
    bench_sizes_t sizes = rank->start->options->sizes;
    if (!benchmark->sizes)
        sizes = (bench_sizes_t){.count = 1};
    else if (sizes.count == 0)
        sizes = bench_parse_sizes(benchmark->sizes);
    rank->benchmark = benchmark;
    for (int i = 0; i < sizes.count; i++)
        run_size(rank, sizes.bytes[i]);
}

static void run_benchmarks(bench_rank_t *rank)
{
    watchdog_t watchdog = {.comm = rank->comm};
    watchdog.thread = bench_start_thread(watch, &watchdog);
    const bench_options_t *options = rank->start->options;
    bench_print_heading(rank);
    for (int i = 0; i < options->benchmark_count; i++)
        run_benchmark(rank, options->benchmarks[i]);
    atomic_store(&watchdog.stop, true);
    pthread_join(watchdog.thread, NULL);
}

/* Runs the chosen benchmarks, and returns an exit status. */
static int run_rank(const bench_start_t *start)
{
    bench_rank_t rank = {.start = start,
                         .context_info = CCOMM_CONTEXT_INFO_INIT,
                         .number = start->rank,
                         .peer = bench_peer_of(start->rank, start->size)};
    bench_open_device(&rank);
    join(&rank);
    agree_on_facts(&rank);
    run_benchmarks(&rank);
    if (rank.wrong != 0 && rank.number == 0)
        bench_note("%" PRIu64 " bytes were wrong; the rows say where", rank.wrong);

    bench_must(ccomm_comm_barrier(rank.comm));
    bench_must(ccomm_context_destroy(rank.context));
    rank.device->ops->close(rank.device);
    bool failed = rank.wrong != 0 || rank.leaked || rank.left_out;
    int code = failed ? BENCH_EXIT_FAILED : EXIT_SUCCESS;
    return rank.number == 0 ? bench_print_comparison(start->options, code) : code;
}

/* Starts the ranks, or joins a launcher's. */

typedef struct rank_thread {
    pthread_t thread;
    bench_start_t start;
    int code;
} rank_thread_t;

static void *run_thread(void *argument)
{
    rank_thread_t *self = argument;
    self->code = run_rank(&self->start);
    return NULL;
}

static int run_threads(bench_start_t start)
{
    ccomm_id_t id;
    bench_must(ccomm_id_create(&id));
    start.id = &id;
    rank_thread_t *threads = bench_allocate((size_t)start.size, sizeof *threads);
    for (int i = 0; i < start.size; i++) {
        start.rank = start.local_rank = i;
        threads[i].start = start;
        threads[i].thread = bench_start_thread(run_thread, &threads[i]);
    }
    int code = EXIT_SUCCESS;
    for (int i = 0; i < start.size; i++) {
        pthread_join(threads[i].thread, NULL);
        code |= threads[i].code;
    }
    free(threads);
    return code;
}

static _Noreturn void run_child(bench_start_t start, pid_t parent, const int id_pipe[2])
{
    /* No rank outlives the parent, which ends as soon as any rank fails. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(id_pipe[1]);
    ccomm_id_t id;
    if (getppid() != parent || read(id_pipe[0], &id, sizeof id) != (ssize_t)sizeof id)
        _exit(BENCH_EXIT_FAILED);
    close(id_pipe[0]);
    start.id = &id;
    exit(run_rank(&start));
}

static int await_children(int count)
{
    for (int i = 0; i < count; i++) {
        int status;
        pid_t child = wait(&status);
        if (child < 0)
            bench_fail("cannot wait for the ranks: %s", strerror(errno));
        if (WIFSIGNALED(status))
            bench_fail("the rank in process %d ended by a signal: %s", (int)child,
                       strsignal(WTERMSIG(status)));
        if (WEXITSTATUS(status) != EXIT_SUCCESS)
            return WEXITSTATUS(status);
    }
    return EXIT_SUCCESS;
}

/*
 * Forks before it creates the id, because neither CUDA nor the rendezvous's thread survives a fork.
 */
static int run_processes(bench_start_t start)
{
    int id_pipe[2];
    if (pipe(id_pipe) != 0)
        bench_fail("cannot open a pipe to the ranks: %s", strerror(errno));
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    for (int i = 0; i < start.size; i++) {
        start.rank = start.local_rank = i;
        pid_t child = fork();
        if (child < 0)
            bench_fail("cannot start rank %d: %s; use fewer --ranks", i, strerror(errno));
        if (child == 0)
            run_child(start, parent, id_pipe);
    }
    ccomm_id_t id;
    bench_must(ccomm_id_create(&id));
    for (int i = 0; i < start.size; i++)
        if (write(id_pipe[1], &id, sizeof id) != (ssize_t)sizeof id)
            bench_fail("cannot tell the ranks where to meet: %s", strerror(errno));
    return await_children(start.size);
}

static int join_launcher(const bench_options_t *options, const ccomm_launcher_info_t *launcher)
{
    if (options->benchmarks[0]->supervise)
        bench_exit(BENCH_EXIT_USAGE, "%s starts its own ranks, so run it without %s",
                   options->benchmarks[0]->name, launcher->name);
    if (options->ranks != 0 && options->ranks != launcher->size)
        bench_exit(BENCH_EXIT_USAGE, "--ranks is %d, but %s started %d; leave --ranks out",
                   options->ranks, launcher->name, launcher->size);
    bench_start_t start = {.options = options,
                           .started_as = launcher->name,
                           .rank = launcher->rank,
                           .local_rank = launcher->local_rank,
                           .size = launcher->size};
    return run_rank(&start);
}

static int start_own_ranks(const bench_options_t *options)
{
    setenv("CCOMM_SOCKET_INTERFACE", "lo", true);
    if (options->benchmarks[0]->supervise)
        return bench_print_comparison(options, options->benchmarks[0]->supervise(options));
    if (options->ranks == 1)
        bench_note("a rank needs a peer, so 2 will run");
    bench_start_t start = {.options = options,
                           .started_as = options->procs ? "processes" : "threads",
                           .size = options->ranks > 1 ? options->ranks : 2};
    return options->procs ? run_processes(start) : run_threads(start);
}

/* Every row of a run is labelled as modelled, so a run that would ignore the model is refused. */
static void read_model(bench_options_t *options)
{
    cc_settings_t settings;
    cc_network_model_t model;
    bench_must(cc_settings_read(&settings));
    bench_must(cc_network_model_parse(settings.network_model, &model));
    if (model.rate == 0)
        return;
    if (options->link != CCOMM_LINK_AUTO || settings.link != CCOMM_LINK_AUTO)
        bench_exit(BENCH_EXIT_USAGE, "a forced link takes the place of CCOMM_NETWORK_MODEL: unset "
                                     "that, or leave out --link and CCOMM_LINK");
    if (strcmp(options->benchmarks[0]->name, "tune") == 0)
        bench_exit(BENCH_EXIT_USAGE, "tune measures this machine: unset CCOMM_NETWORK_MODEL");
    snprintf(options->model, sizeof options->model, "%s", cc_network_model_text(model).text);
}

int main(int argc, char **argv)
{
    bench_options_t options = bench_parse_options(argc, argv);
    if (options.comparison && options.comparison->after.count > 0)
        return bench_compare(options.comparison, stdout);
    read_model(&options);
    /*
     * With the default of 8 work queues, a proxy's stream can share one with a kernel that waits
     * for it. The ranks of chaos and recovery need no more than 8, and start several times sooner
     * with that.
     */
    if (!options.benchmarks[0]->supervise)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);

    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    bench_must(ccomm_launcher_info(&launcher));
    return launcher.size > 1 ? join_launcher(&options, &launcher) : start_own_ranks(&options);
}
