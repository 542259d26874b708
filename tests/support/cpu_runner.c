/* Runs a kernel's blocks as teams of CPU threads. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "support/futex.h"
#include "support/runner.h"

enum {
    MAX_CPU_THREADS = 64
};

typedef struct member {
    pthread_t thread;
    launch_t *launch;
    kernel_self_t self;
} member_t;

typedef struct grid {
    kernel_failure_t failure;
    atomic_uint running;
    uint32_t unjoined;
    ccomm_cpu_team_t teams[MAX_CPU_THREADS];
    member_t members[MAX_CPU_THREADS];
    max_align_t args[];
} grid_t;

static void open_grid(launch_t *launch, const void *args, size_t bytes)
{
    check(launch->shape.blocks * launch->shape.cpu_threads <= MAX_CPU_THREADS);
    grid_t *grid = calloc(1, sizeof *grid + bytes);
    check(grid);
    memcpy(grid->args, args, bytes);
    launch->state = grid;
    launch->failure = &grid->failure;
}

static void *run_member(void *argument)
{
    member_t *member = argument;
    grid_t *grid = member->launch->state;
    member->launch->kernel->on_cpu(member->self, grid->args);
    if (--grid->running == 0)
        futex_wake_all(&grid->running);
    return NULL;
}

static void start_grid(launch_t *launch, bool from_graph)
{
    (void)from_graph;
    grid_t *grid = launch->state;
    uint32_t size = launch->shape.cpu_threads;
    grid->running = grid->unjoined = launch->shape.blocks * size;
    for (uint32_t i = 0; i < grid->unjoined; i++) {
        uint32_t block = i / size;
        ccomm_team_t team =
            size == 1 ? ccomm_team_block() : ccomm_team_cpu(&grid->teams[block], i % size, size);
        member_t *member = &grid->members[i];
        member->launch = launch;
        member->self = (kernel_self_t){team, block, launch->shape.blocks, &grid->failure};
        check_equal(pthread_create(&member->thread, NULL, run_member, member), 0);
    }
}

static bool grid_is_running(launch_t *launch)
{
    grid_t *grid = launch->state;
    /* Relaxed, so that polling adds no ordering that could hide a race from ThreadSanitizer. */
    if (atomic_load_explicit(&grid->running, memory_order_relaxed) != 0)
        return true;
    while (grid->unjoined != 0)
        pthread_join(grid->members[--grid->unjoined].thread, NULL);
    return false;
}

static void sleep_on_grid(launch_t *launch)
{
    grid_t *grid = launch->state;
    unsigned running = atomic_load_explicit(&grid->running, memory_order_relaxed);
    /* Not for long, because a thread whose check has failed may leave the others waiting. */
    if (running != 0)
        futex_wait(&grid->running, running, 20000);
}

static void close_grid(launch_t *launch)
{
    free(launch->state);
}

const runner_t cpu_runner = {open_grid,       NULL,          start_grid,
                             grid_is_running, sleep_on_grid, close_grid};
