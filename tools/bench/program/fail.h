/* A benchmark cannot go on without any of its ranks, so a failure ends the process. */
#ifndef BENCH_PROGRAM_FAIL_H
#define BENCH_PROGRAM_FAIL_H

#include <ccomm/status.h>

enum {
    BENCH_EXIT_FAILED = 1,
    BENCH_EXIT_USAGE = 2,
    BENCH_EXIT_WORSE = 3,
};

#define BENCH_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

/* Prints a line on standard error. */
void bench_note(const char *format, ...) BENCH_PRINTF(1);

_Noreturn void bench_exit(int code, const char *format, ...) BENCH_PRINTF(2);

#define bench_fail(...) bench_exit(BENCH_EXIT_FAILED, __VA_ARGS__)

/* Fails with the library's own explanation. */
void bench_must(ccomm_status_t status);

/* Zeroed, and never null. */
void *bench_allocate(size_t count, size_t bytes);

#endif
