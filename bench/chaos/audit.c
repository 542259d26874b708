#include "chaos/audit.h"

#include <dirent.h>
#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/host.h"
#include "program/fail.h"

enum {
    /* The shape of glibc's cache of freed chunks. */
    CACHED_CHUNKS = 7,
    CHUNK_STEP = 16,
    LARGEST_CACHED_CHUNK = 1032,
};

const char *const chaos_gauge_names[] = {"heap_bytes", "descriptors", "threads", "mappings",
                                         "gpu_bytes"};

/* A sanitizer's, which replaces malloc(). */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

/* Cached chunks count as in use, so only a full cache gives a steady reading. */
static void fill_malloc_cache(void)
{
    for (size_t bytes = LARGEST_CACHED_CHUNK; bytes >= CHUNK_STEP; bytes -= CHUNK_STEP) {
        void *volatile chunks[2 * CACHED_CHUNKS];
        for (int i = 0; i < 2 * CACHED_CHUNKS; i++)
            chunks[i] = malloc(bytes);
        for (int i = 0; i < 2 * CACHED_CHUNKS; i++)
            free(chunks[i]);
    }
}

static int64_t heap_bytes(void)
{
    if (__sanitizer_get_current_allocated_bytes)
        return (int64_t)__sanitizer_get_current_allocated_bytes();
    fill_malloc_cache();
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

static int64_t count_entries(const char *path)
{
    DIR *directory = opendir(path);
    if (!directory)
        bench_fail("cannot read %s: %s", path, strerror(errno));
    int64_t count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* Private ones come and go with libc's caches of stacks and arenas. */
static int64_t count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        bench_fail("cannot read /proc/self/maps: %s", strerror(errno));
    int64_t count = 0;
    for (char rights[5]; fscanf(maps, "%*s %4s%*[^\n]", rights) == 1;)
        count += rights[3] == 's';
    fclose(maps);
    return count;
}

static int64_t read_gauge(const bench_rank_t *rank, chaos_gauge_t gauge)
{
    switch (gauge) {
    case CHAOS_HEAP:
        return heap_bytes();
    case CHAOS_DESCRIPTORS:
        return count_entries("/proc/self/fd");
    case CHAOS_THREADS:
        return count_entries("/proc/self/task");
    case CHAOS_MAPPINGS:
        return count_shared_mappings();
    default:
        return -(int64_t)rank->device->ops->free_gpu_bytes();
    }
}

/* Bounded tables and caches fill up over the first rounds, in the GPU's driver above all. */
static int64_t slack(const bench_rank_t *rank, chaos_gauge_t gauge)
{
    static const int64_t on_cpu[CHAOS_GAUGES] = {[CHAOS_HEAP] = 64 << 10};
    static const int64_t on_gpu[CHAOS_GAUGES] = {[CHAOS_HEAP] = 256 << 10,
                                                 [CHAOS_GPU_MEMORY] = 16 << 20};
    return (rank->on_gpu ? on_gpu : on_cpu)[gauge];
}

/* A thread stays listed, and a dead peer's GPU memory stays taken, for a moment after its end. */
static int64_t read_settled(const bench_rank_t *rank, chaos_gauge_t gauge, int64_t allowed)
{
    uint64_t deadline = bench_now() + rank->start->options->patience / 10;
    int64_t value;
    while ((value = read_gauge(rank, gauge)) > allowed && bench_now() < deadline)
        bench_sleep(BENCH_MILLISECOND);
    return value;
}

void chaos_audit(chaos_audit_t *audit, const bench_rank_t *rank, bool alone, chaos_report_t *report)
{
    int gauges = alone && rank->on_gpu ? CHAOS_GAUGES : CHAOS_GPU_MEMORY;
    for (int gauge = 0; gauge < gauges; gauge++) {
        int64_t *baseline = &audit->baseline[gauge];
        if (!audit->known[gauge]) {
            audit->known[gauge] = true;
            *baseline = read_gauge(rank, gauge);
            continue;
        }
        int64_t allowed = *baseline + slack(rank, gauge);
        int64_t value = read_settled(rank, gauge, allowed);
        report->growth[gauge] = value - *baseline;
        if (value > allowed)
            report->leaks |= 1U << gauge;
        /* A leak counts once, and an exact gauge may have been read too early. */
        if (value > allowed || slack(rank, gauge) == 0)
            *baseline = value;
    }
}
