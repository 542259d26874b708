/* The CPU as a benchmark's device. It runs each block as a thread. */
#include <stdlib.h>
#include <string.h>

#include "bench.h"

typedef struct block {
    pthread_t thread;
    const bench_kernel_t *kernel;
    bench_job_t job;
} block_t;

typedef struct cpu {
    bench_device_t device;
    block_t *blocks;
    uint32_t block_count;
} cpu_t;

static bench_footprint_t load(const bench_kernel_t *kernel)
{
    (void)kernel;
    return (bench_footprint_t){0, 0};
}

static void *run_block(void *argument)
{
    block_t *block = argument;
    block->kernel->on_cpu(&block->job);
    return NULL;
}

static void launch(bench_device_t *device, const bench_kernel_t *kernel, const bench_job_t *job,
                   uint32_t threads)
{
    (void)threads;
    cpu_t *cpu = (cpu_t *)device;
    cpu->block_count = job->blocks;
    cpu->blocks = bench_allocate(job->blocks, sizeof *cpu->blocks);
    for (uint32_t i = 0; i < job->blocks; i++) {
        block_t *block = &cpu->blocks[i];
        block->kernel = kernel;
        block->job = *job;
        block->job.cpu_block = i;
        block->thread = bench_start_thread(run_block, block);
    }
}

static void join(bench_device_t *device)
{
    cpu_t *cpu = (cpu_t *)device;
    for (uint32_t i = 0; i < cpu->block_count; i++)
        pthread_join(cpu->blocks[i].thread, NULL);
    free(cpu->blocks);
}

static void copy(bench_device_t *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    memcpy(to, from, bytes);
}

static void store(bench_device_t *device, uint64_t *word, uint64_t value)
{
    (void)device;
    bench_store_release(word, value);
}

/* Copies and stores have finished when they return. */
static void drain(bench_device_t *device)
{
    (void)device;
}

static void close_cpu(bench_device_t *device)
{
    free(device);
}

bench_device_t *bench_open_cpu(void)
{
    static const bench_device_ops_t ops = {load, launch, join, copy, store, drain, NULL, close_cpu};
    cpu_t *cpu = bench_allocate(1, sizeof *cpu);
    cpu->device.ops = &ops;
    return &cpu->device;
}
