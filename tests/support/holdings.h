/* Counts of what this process holds. Only the difference of two counts has a meaning. */
#ifndef TESTS_SUPPORT_HOLDINGS_H
#define TESTS_SUPPORT_HOLDINGS_H

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline int count_entries(const char *path)
{
    DIR *folder = opendir(path);
    if (!folder) {
        perror(path);
        abort();
    }
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static inline int count_descriptors(void)
{
    return count_entries("/proc/self/fd");
}

static inline int count_threads(void)
{
    return count_entries("/proc/self/task");
}

static inline int count_mappings_named(const char *name)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) {
        perror("/proc/self/maps");
        abort();
    }
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, name) != NULL;
    fclose(maps);
    return count;
}

#endif
