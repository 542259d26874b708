/* The host's threads, cores and time. */
#ifndef BENCH_HARNESS_HOST_H
#define BENCH_HARNESS_HOST_H

#include <pthread.h>

#include "kernel/machine.h"

#define BENCH_MICROSECOND UINT64_C(1000)
#define BENCH_MILLISECOND UINT64_C(1000000)
#define BENCH_SECOND UINT64_C(1000000000)

void bench_sleep(uint64_t nanoseconds);

pthread_t bench_start_thread(void *(*run)(void *), void *argument);

int bench_count_cores(void);

/* Tells waits how many ranks use this host's cores. */
void bench_share_cores(int ranks);

/* Whether the ranks and their proxies must take turns on the cores. */
bool bench_cores_are_scarce(void);

/* Tells waits how many threads of each rank are about to spin. */
void bench_expect_threads(uint32_t threads);

#endif
