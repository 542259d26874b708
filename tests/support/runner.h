/* What launch.c needs of a device. Not for tests. */
#ifndef TESTS_SUPPORT_RUNNER_H
#define TESTS_SUPPORT_RUNNER_H

#include "support/launch.h"

typedef struct runner {
    /* Sets the launch's `failure` and `state`. */
    void (*open)(launch_t *launch, const void *args, size_t bytes);
    void (*capture)(launch_t *launch); /* Null on a device without graphs. */
    void (*start)(launch_t *launch, bool from_graph);
    bool (*is_running)(launch_t *launch);
    /* Returns when the kernel ends, or after a short time. Null on a device that must be polled. */
    void (*sleep)(launch_t *launch);
    void (*close)(launch_t *launch);
} runner_t;

struct launch {
    const runner_t *runner;
    const kernel_t *kernel;
    shape_t shape;
    ccomm_comm_t *const *comm;
    kernel_failure_t *failure;
    void *state;
};

extern const runner_t cpu_runner;
extern const runner_t gpu_runner;

#endif
