/* The shared host memory of ccomm that this process has mapped. */
#ifndef TESTS_SUPPORT_MAPPINGS_H
#define TESTS_SUPPORT_MAPPINGS_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/check.h"

/* Adds up what `count` gives for each such mapping that can be read. */
static inline int sum_over_shared_mappings(int (*count)(const char *start, size_t bytes,
                                                        const void *argument),
                                           const void *argument)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    check(maps);
    int sum = 0;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        char *rest;
        uintptr_t start = strtoull(line, &rest, 16);
        if (strstr(line, " rw") && strstr(line, "memfd:ccomm"))
            sum += count((const char *)start, strtoull(rest + 1, NULL, 16) - start, argument);
    }
    fclose(maps);
    return sum;
}

static inline int has_size(const char *start, size_t bytes, const void *wanted)
{
    (void)start;
    return bytes == *(const size_t *)wanted;
}

static inline int count_shared_mappings(size_t bytes)
{
    return sum_over_shared_mappings(has_size, &bytes);
}

#endif
