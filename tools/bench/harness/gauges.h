/* What a process holds, for those who look for leaks. */
#ifndef BENCH_HARNESS_GAUGES_H
#define BENCH_HARNESS_GAUGES_H

#include "harness/device.h"

typedef enum bench_gauge {
    BENCH_HEAP,
    BENCH_DESCRIPTORS,
    BENCH_THREADS,
    BENCH_MAPPINGS,   /* Shared ones. */
    BENCH_GPU_MEMORY, /* Of all processes on the GPU; 0 on a CPU. */
    BENCH_RESIDENT,   /* Private memory. */
    BENCH_SHARED,     /* The size of the shared mappings, resident or not. */
    BENCH_GAUGES,
} bench_gauge_t;

/* As results spell them. */
extern const char *const bench_gauge_names[BENCH_GAUGES];

int64_t bench_read_gauge(const bench_device_t *device, bench_gauge_t gauge);

/* Whether a sanitizer has replaced malloc(). */
bool bench_is_sanitized(void);

#endif
