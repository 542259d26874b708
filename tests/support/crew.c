/* The child processes that hold the ranks. The parent never touches the library or CUDA. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "support/board.h"
#include "support/futex.h"

/* Long enough for a wait to time out first, since that says more than a hang does. */
enum {
    HANG_BOUND_IN_PATIENCES = 3
};

board_t *board;
static pid_t children[MAX_TEST_RANKS];

/* CMocka catches these, and its handler would resume the parent's loop inside a child. */
static const int crash_signals[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS};
enum {
    CRASH_SIGNALS = sizeof crash_signals / sizeof *crash_signals
};
static struct sigaction crash_actions[CRASH_SIGNALS];

#ifdef __SANITIZE_THREAD__
/* So that a race fails the test that ran into it, and not the program's exit. */
const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
    return "halt_on_error=1";
}
#endif

void crew_prepare(const options_t *options)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check(board != MAP_FAILED);
    board->options = *options;
    for (int i = 0; i < CRASH_SIGNALS; i++)
        sigaction(crash_signals[i], NULL, &crash_actions[i]);

    /* Loading a kernel, or sharing a work queue, would wait for another rank's spinning kernel. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CCOMM_SOCKET_INTERFACE", "lo", 0);
}

double crew_cpu_ms(void)
{
    struct rusage ended;
    getrusage(RUSAGE_CHILDREN, &ended);
    double total = (double)(ended.ru_utime.tv_sec + ended.ru_stime.tv_sec) * 1e3 +
                   (double)(ended.ru_utime.tv_usec + ended.ru_stime.tv_usec) / 1e3;
    for (int i = 0; i < MAX_TEST_RANKS; i++) {
        clockid_t clock;
        struct timespec used;
        if (children[i] && clock_getcpuclockid(children[i], &clock) == 0 &&
            clock_gettime(clock, &used) == 0)
            total += (double)used.tv_sec * 1e3 + (double)used.tv_nsec / 1e6;
    }
    return total;
}

void crew_wake_parent(void)
{
    board->job.changes++;
    futex_wake_all(&board->job.changes);
}

static _Noreturn void serve(int child)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 0; i < CRASH_SIGNALS; i++)
        sigaction(crash_signals[i], &crash_actions[i], NULL);
    for (;;) {
        if (sem_wait(&board->start[child]) != 0)
            continue;
        if (!board->job.test)
            exit(EXIT_SUCCESS);
        ranks_run_job(child, board->options.processes ? 1 : board->job.ranks);
        board->job.done[child] = true;
        crew_wake_parent();
    }
}

static void hire(int child)
{
    sem_init(&board->start[child], 1, 0);
    fflush(NULL);
    children[child] = fork();
    check(children[child] >= 0);
    if (children[child] == 0)
        serve(child);
}

static void kill_children(void)
{
    for (int i = 0; i < MAX_TEST_RANKS; i++)
        if (children[i])
            kill(children[i], SIGKILL);
    for (int i = 0; i < MAX_TEST_RANKS; i++) {
        if (children[i])
            waitpid(children[i], NULL, 0);
        children[i] = 0;
    }
}

/* Collects the child if it has ended, and says whether all is well with it. */
static bool reap(int child)
{
    int status;
    if (!children[child] || waitpid(children[child], &status, WNOHANG) <= 0)
        return true;
    children[child] = 0;
    board->job.ended[child] = true;
    bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (board->job.ending[child] && (status == 0 || killed))
        return true;
    if (WIFSIGNALED(status))
        fprintf(stderr, "process %d died: %s\n", child, strsignal(WTERMSIG(status)));
    else
        fprintf(stderr, "process %d exited with status %d\n", child, WEXITSTATUS(status));
    return false;
}

static bool supervise(int count)
{
    time_t deadline = time(NULL) + (time_t)board->options.patience_s * HANG_BOUND_IN_PATIENCES;
    for (;;) {
        unsigned changes = board->job.changes;
        bool well = true;
        bool exit_is_due = false;
        int busy = 0;
        for (int i = 0; i < count; i++) {
            well &= reap(i);
            busy += children[i] && !board->job.done[i];
            exit_is_due |= children[i] && board->job.ending[i];
        }
        if (well && busy && time(NULL) > deadline) {
            fprintf(stderr, "%d of the test's processes hung\n", busy);
            well = false;
        }
        if (!well) {
            kill_children();
            return false;
        }
        if (!busy)
            return true;
        /* A process cannot say that it has ended, so only polling shows that. */
        futex_wait(&board->job.changes, changes, exit_is_due ? 500 : 20000);
    }
}

bool crew_dismiss(void)
{
    memset(&board->job, 0, sizeof board->job);
    for (int i = 0; i < MAX_TEST_RANKS; i++) {
        board->job.ending[i] = true;
        if (children[i])
            sem_post(&board->start[i]);
    }
    return supervise(MAX_TEST_RANKS);
}

static bool run_job(const rank_test_t *test, ccomm_channel_kind_t kind)
{
    job_t *job = &board->job;
    memset(job, 0, sizeof *job);
    job->test = test;
    job->kind = kind;
    job->ranks = test->ranks ? test->ranks : 2;
    check(job->ranks <= MAX_TEST_RANKS);

    int count = board->options.processes ? job->ranks : 1;
    for (int i = 0; i < count; i++) {
        if (!children[i])
            hire(i);
        sem_post(&board->start[i]);
    }
    return supervise(count);
}

bool crew_run(const rank_test_t *test, ccomm_channel_kind_t kind, const char **skip_reason)
{
    bool fresh = test->flags & RANKS_FRESH;
    if ((fresh && !crew_dismiss()) || !run_job(test, kind))
        return false;
    *skip_reason = board->job.skip_reason;
    return !fresh || crew_dismiss();
}
