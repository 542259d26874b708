/* What runs a rank's kernels and its floors' copies, with no help from the library. */
#ifndef BENCH_HARNESS_DEVICE_H
#define BENCH_HARNESS_DEVICE_H

#include "kernel/job.h"

typedef struct bench_device {
    const struct bench_device_ops *ops;
    int index;
    void *copy_stream; /* What copy(), store() and drain() use; null on a CPU. */
} bench_device_t;

/* All zero on a CPU. */
typedef struct bench_footprint {
    int registers;
    size_t local_bytes;
} bench_footprint_t;

/* Only the thread that opened the device calls these. Each ends the program if it fails. */
typedef struct bench_device_ops {
    /* Loading waits for running kernels, so it must come before any rank launches. */
    bench_footprint_t (*load)(const bench_kernel_t *kernel);
    /* Starts job->blocks blocks. One launch runs at a time. */
    void (*launch)(bench_device_t *device, const bench_kernel_t *kernel, const bench_job_t *job,
                   uint32_t threads);
    void (*join)(bench_device_t *device);

    /* These take effect in order, beside the running kernel. */
    void (*copy)(bench_device_t *device, void *to, const void *from, size_t bytes);
    void (*store)(bench_device_t *device, uint64_t *word, uint64_t value);
    void (*drain)(bench_device_t *device);

    size_t (*used_gpu_bytes)(void); /* Null on a CPU. */
    void (*close)(bench_device_t *device);
} bench_device_ops_t;

bench_device_t *bench_open_cpu(void);

/* Returns null, and says why, if there is no GPU to use. */
bench_device_t *bench_open_gpu(int local_rank, const char **reason);

#endif
