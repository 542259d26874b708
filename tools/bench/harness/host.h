/* What the whole program needs of the host: messages, failure, time and threads. */
#ifndef BENCH_HARNESS_HOST_H
#define BENCH_HARNESS_HOST_H

#include <ccomm/status.h>

#include <pthread.h>

CCOMM_BEGIN_DECLS

/* A benchmark cannot go on without any of its ranks, so a failure ends the process. */

enum {
    BENCH_EXIT_FAILED = 1,
    BENCH_EXIT_USAGE = 2,
    BENCH_EXIT_WORSE = 3,
};

#define BENCH_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

/* Prints a line on standard error. */
void bench_note(const char *format, ...) BENCH_PRINTF(1);

__attribute__((noreturn)) void bench_exit(int code, const char *format, ...) BENCH_PRINTF(2);

#define bench_fail(...) bench_exit(BENCH_EXIT_FAILED, __VA_ARGS__)

/* Fails with the library's own explanation. */
void bench_must(ccomm_status_t status);

/* Gives zeroed memory, or ends the program. */
void *bench_allocate(size_t count, size_t bytes);

/* One line on standard error that says what is running, if that is a terminal. */

void bench_progress_show(const char *benchmark, const char *variant);
void bench_progress_clear(void);

/* The host's threads, cores and time. */

#define BENCH_MICROSECOND UINT64_C(1000)
#define BENCH_MILLISECOND UINT64_C(1000000)
#define BENCH_SECOND UINT64_C(1000000000)

uint64_t bench_now(void);

/*
 * A wait on the CPU calls this between its polls. It yields when that helps, and ends the program
 * once the wait has lasted too long.
 */
void bench_cpu_pause(uint32_t pauses);

void bench_sleep(uint64_t nanoseconds);

pthread_t bench_start_thread(void *(*run)(void *), void *argument);

int bench_count_cores(void);

/* Tells waits how many ranks use this host's cores. */
void bench_share_cores(int ranks);

/* Whether the ranks and their proxies must take turns on the cores. */
bool bench_cores_are_scarce(void);

/* Tells waits how many threads of each rank are about to spin. */
void bench_expect_threads(uint32_t threads);

/* Sorts in ascending order. */
void bench_sort(double *figures, size_t count);

CCOMM_END_DECLS

#endif
