/* Runs a kernel of kernel.h on a rank's device. No call waits for another rank's kernel. */
#ifndef TESTS_SUPPORT_LAUNCH_H
#define TESTS_SUPPORT_LAUNCH_H

#include "support/kernel.h"
#include "support/ranks.h"

enum {
    LAUNCH_MAX_ARGS_BYTES = 256 << 10
};

/* A field left at 0 means 1. */
typedef struct shape {
    uint32_t blocks;
    uint32_t threads[3];  /* Of a block on the GPU. */
    uint32_t cpu_threads; /* Of a block on the CPU. */
} shape_t;

typedef struct launch launch_t;

/* Copies the arguments, and starts the kernel. */
launch_t *launch_start(const rank_t *rank, const kernel_t *kernel, shape_t shape, const void *args,
                       size_t bytes);

/* These fail the test as soon as one of the kernel's checks has failed. */
bool launch_is_running(launch_t *launch);
void launch_wait(launch_t *launch);

/* On the GPU, captures a finished kernel in a graph. No rank's kernel may be running. */
void launch_capture(launch_t *launch);

/* Starts a finished kernel again. On the GPU, `from_graph` replays the captured graph. */
void launch_again(launch_t *launch, bool from_graph);

/* Waits, and frees the launch. */
void launch_finish(launch_t *launch);

#endif
