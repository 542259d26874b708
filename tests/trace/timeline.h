/* Reads back the one trace in a folder. It relies on there being an entry on each line. */
#ifndef TESTS_TRACE_TIMELINE_H
#define TESTS_TRACE_TIMELINE_H

#include <ccomm/types.h>

typedef struct timeline {
    char *text;
    char **lines;
    size_t count;
    bool whole; /* Its array is closed. */
} timeline_t;

timeline_t timeline_read(const char *folder);
void timeline_free(timeline_t *timeline);

/* Removes the folder too. */
timeline_t timeline_take(const char *folder);

/* Patterns are those of fnmatch(), without escapes. */
size_t timeline_count(const timeline_t *timeline, const char *pattern);
const char *timeline_find(const timeline_t *timeline, const char *pattern, size_t index);

double entry_figure(const char *line, const char *key);

#endif
