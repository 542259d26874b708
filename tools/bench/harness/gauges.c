/* Reads what the process holds, for the benchmarks that look for leaks. */
#include "bench.h"

#include <dirent.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* The shape of glibc's cache of freed chunks. */
    CACHED_CHUNKS = 7,
    CHUNK_STEP = 16,
    LARGEST_CACHED_CHUNK = 1032,
};

const char *const bench_gauge_names[] = {"heap_bytes", "descriptors",    "threads",     "mappings",
                                         "gpu_bytes",  "resident_bytes", "shared_bytes"};

/* This exists only if a sanitizer has replaced malloc(). */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

bool bench_is_sanitized(void)
{
    return __sanitizer_get_current_allocated_bytes != NULL;
}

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
    if (bench_is_sanitized())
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
    for (const struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

static FILE *open_text(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        bench_fail("cannot read %s: %s", path, strerror(errno));
    return file;
}

/*
 * Only shared mappings count, because private ones come and go with libc's caches of stacks and
 * arenas.
 */
static int64_t sum_shared_mappings(bool in_bytes)
{
    FILE *maps = open_text("/proc/self/maps");
    int64_t sum = 0;
    for (char range[40], rights[5]; fscanf(maps, "%39s %4s%*[^\n]", range, rights) == 2;) {
        char *dash = NULL;
        uint64_t start = strtoull(range, &dash, 16);
        if (rights[3] == 's')
            sum += in_bytes ? (int64_t)(strtoull(dash + 1, NULL, 16) - start) : 1;
    }
    fclose(maps);
    return sum;
}

/* Shared pages are left out, because they become resident only as traffic first reaches them. */
static int64_t resident_bytes(void)
{
    FILE *pages = open_text("/proc/self/statm");
    char resident[24];
    char shared[24];
    if (fscanf(pages, "%*s %23s %23s", resident, shared) != 2)
        bench_fail("cannot understand /proc/self/statm");
    fclose(pages);
    return (strtoll(resident, NULL, 10) - strtoll(shared, NULL, 10)) * sysconf(_SC_PAGESIZE);
}

static int64_t read_gauge(const bench_device_t *device, bench_gauge_t gauge)
{
    switch (gauge) {
    case BENCH_HEAP:
        return heap_bytes();
    case BENCH_DESCRIPTORS:
        return count_entries("/proc/self/fd");
    case BENCH_THREADS:
        return count_entries("/proc/self/task");
    case BENCH_MAPPINGS:
    case BENCH_SHARED:
        return sum_shared_mappings(gauge == BENCH_SHARED);
    case BENCH_RESIDENT:
        return resident_bytes();
    default:
        return device->ops->used_gpu_bytes ? (int64_t)device->ops->used_gpu_bytes() : 0;
    }
}

/* Ranks that are threads take turns, or one would count the file through which another reads. */
int64_t bench_read_gauge(const bench_device_t *device, bench_gauge_t gauge)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    int64_t value = read_gauge(device, gauge);
    pthread_mutex_unlock(&lock);
    return value;
}
