#include <inttypes.h>
#include <stdlib.h>

#include "support/runner.h"

static uint32_t at_least_one(uint32_t count)
{
    return count ? count : 1;
}

launch_t *launch_start(const rank_t *rank, const kernel_t *kernel, shape_t shape, const void *args,
                       size_t bytes)
{
    shape.blocks = at_least_one(shape.blocks);
    shape.cpu_threads = at_least_one(shape.cpu_threads);
    for (int i = 0; i < 3; i++)
        shape.threads[i] = at_least_one(shape.threads[i]);

    launch_t *launch = malloc(sizeof *launch);
    check(launch && bytes <= LAUNCH_MAX_ARGS_BYTES);
    *launch =
        (launch_t){.runner = &cpu_runner, .kernel = kernel, .shape = shape, .comm = &rank->comm};
#if TESTS_HAVE_CUDA
    if (rank->on_gpu)
        launch->runner = &gpu_runner;
#endif
    launch->runner->open(launch, args, bytes);
    launch->runner->start(launch, false);
    return launch;
}

bool launch_is_running(launch_t *launch)
{
    bool running = launch->runner->is_running(launch);
    const kernel_failure_t *failure = launch->failure;
    uint64_t line = __atomic_load_n(&failure->line, __ATOMIC_ACQUIRE);
    if (line == 0)
        return running;

    /* Makes the communicator's error, if it has one, the text that the failure prints. */
    ccomm_comm_error(*launch->comm, NULL);
    check_failed(launch->kernel->file, (int)line,
                 "thread %u of block %u got %" PRIu64 " (%#" PRIx64 "), not %" PRIu64 " (%#" PRIx64
                 "), at %" PRIu64,
                 failure->thread, failure->block, failure->got, failure->got, failure->wanted,
                 failure->wanted, failure->detail);
}

void launch_wait(launch_t *launch)
{
    if (!launch->runner->sleep) {
        await(!launch_is_running(launch));
        return;
    }
    while (launch_is_running(launch))
        launch->runner->sleep(launch);
}

void launch_capture(launch_t *launch)
{
    if (launch->runner->capture)
        launch->runner->capture(launch);
}

void launch_again(launch_t *launch, bool from_graph)
{
    check(!launch_is_running(launch));
    launch->runner->start(launch, from_graph);
}

void launch_finish(launch_t *launch)
{
    launch_wait(launch);
    launch->runner->close(launch);
    free(launch);
}
