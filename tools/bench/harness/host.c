#include "harness/host.h"

#include <errno.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void say(const char *format, va_list arguments)
{
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    bench_progress_clear();
    fprintf(stderr, "ccomm-bench: %s\n", text);
}

void bench_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
}

void bench_exit(int code, const char *format, ...)
{
    /*
     * The lock is never released, so that only the first rank of a process to fail prints its
     * message.
     */
    flockfile(stderr);
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    /* Exit handlers would wait for the other ranks' kernels. */
    _exit(code);
}

void bench_must(ccomm_status_t status)
{
    if (status != CCOMM_OK)
        bench_fail("%s (%s)", ccomm_last_error(), ccomm_status_name(status));
}

void *bench_allocate(size_t count, size_t bytes)
{
    void *memory = calloc(count, bytes);
    if (!memory)
        bench_fail("out of host memory; use fewer --ranks");
    return memory;
}

#define ERASE_LINE "\r\033[K"

static atomic_bool shown;

void bench_progress_show(const char *benchmark, const char *variant)
{
    if (!isatty(STDERR_FILENO))
        return;
    fprintf(stderr, ERASE_LINE "measuring %s, %s ...", benchmark, variant);
    atomic_store(&shown, true);
}

void bench_progress_clear(void)
{
    if (atomic_exchange(&shown, false))
        fputs(ERASE_LINE, stderr);
}

enum {
    /* A pause follows about 100 ns of polling. A needless yield would slow a floor. */
    PAUSES_IF_CROWDED = 1,
    PAUSES_IF_SCARCE = 64,
    PATIENT_PAUSES = 1024,
    WAIT_LIMIT_SECONDS = 60,
};

static atomic_int cores_per_rank;
static atomic_uint pauses_before_yield = PATIENT_PAUSES;

uint64_t bench_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * BENCH_SECOND + (uint64_t)now.tv_nsec;
}

void bench_sleep(uint64_t nanoseconds)
{
    struct timespec left = {(time_t)(nanoseconds / BENCH_SECOND),
                            (long)(nanoseconds % BENCH_SECOND)};
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

pthread_t bench_start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run, argument);
    if (error != 0)
        bench_fail("cannot start a thread: %s; use fewer --ranks", strerror(error));
    return thread;
}

int bench_count_cores(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT(&allowed);
}

void bench_share_cores(int ranks)
{
    atomic_store(&cores_per_rank, bench_count_cores() / ranks);
}

bool bench_cores_are_scarce(void)
{
    return atomic_load(&cores_per_rank) < 2;
}

void bench_expect_threads(uint32_t threads)
{
    unsigned pauses = bench_cores_are_scarce() ? PAUSES_IF_SCARCE : PATIENT_PAUSES;
    bool crowded = threads > (uint32_t)atomic_load(&cores_per_rank);
    atomic_store(&pauses_before_yield, crowded ? PAUSES_IF_CROWDED : pauses);
}

void bench_cpu_pause(uint32_t pauses)
{
    static _Thread_local uint64_t deadline;
    if (pauses >= atomic_load_explicit(&pauses_before_yield, memory_order_relaxed))
        sched_yield();
    if (pauses == PATIENT_PAUSES)
        deadline = bench_now() + WAIT_LIMIT_SECONDS * BENCH_SECOND;
    else if (pauses > PATIENT_PAUSES && bench_now() > deadline)
        bench_fail("a floor waited %d s in vain; a rank is stopped, or the machine is overloaded",
                   WAIT_LIMIT_SECONDS);
}

static int compare_figures(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

void bench_sort(double *figures, size_t count)
{
    qsort(figures, count, sizeof *figures, compare_figures);
}
