/* Starts the ranks, or joins a launcher's. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/host.h"
#include "program/output.h"

typedef struct rank_thread {
    pthread_t thread;
    bench_start_t start;
    int code;
} rank_thread_t;

static void *run_thread(void *argument)
{
    rank_thread_t *self = argument;
    self->code = bench_run_rank(&self->start);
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
    /* However the parent ends, and it does when any rank fails, no rank outlives it. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(id_pipe[1]);
    ccomm_id_t id;
    if (getppid() != parent || read(id_pipe[0], &id, sizeof id) != (ssize_t)sizeof id)
        _exit(BENCH_EXIT_FAILED);
    close(id_pipe[0]);
    start.id = &id;
    exit(bench_run_rank(&start));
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

/* Forks first, because neither CUDA nor the meeting place's thread survives a fork. */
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
    return bench_run_rank(&start);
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

int main(int argc, char **argv)
{
    bench_options_t options = bench_parse_options(argc, argv);
    if (options.comparison && options.comparison->after.count > 0)
        return bench_compare(options.comparison, stdout);
    /*
     * With the default 8, a proxy's stream can share a queue with a kernel that waits for it. A
     * supervised rank has no more streams than that, and starts several times sooner with them.
     */
    if (!options.benchmarks[0]->supervise)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);

    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    bench_must(ccomm_launcher_info(&launcher));
    return launcher.size > 1 ? join_launcher(&options, &launcher) : start_own_ranks(&options);
}
