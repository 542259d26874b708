#include "trace/timeline.h"

#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/check.h"

static void find_file(const char *folder, char path[PATH_MAX])
{
    glob_t found;
    snprintf(path, PATH_MAX, "%s/ccomm-*.json", folder);
    check_equal(glob(path, 0, NULL, &found), 0);
    check_equal(found.gl_pathc, 1);
    snprintf(path, PATH_MAX, "%s", found.gl_pathv[0]);
    globfree(&found);
}

timeline_t timeline_read(const char *folder)
{
    char path[PATH_MAX];
    find_file(folder, path);
    FILE *file = fopen(path, "re");
    check(file);
    timeline_t timeline = {0};
    ssize_t bytes = getdelim(&timeline.text, &(size_t){0}, '\0', file);
    fclose(file);
    check(bytes > 3);
    timeline.whole = timeline.text[0] == '[' && strcmp(timeline.text + bytes - 3, "\n]\n") == 0;
    timeline.lines = (char **)calloc((size_t)bytes / 16 + 2, sizeof *timeline.lines);
    check(timeline.lines);
    for (char *rest = timeline.text; rest;)
        timeline.lines[timeline.count++] = strsep(&rest, "\n");
    return timeline;
}

void timeline_free(timeline_t *timeline)
{
    free((void *)timeline->lines);
    free(timeline->text);
}

timeline_t timeline_take(const char *folder)
{
    timeline_t timeline = timeline_read(folder);
    char path[PATH_MAX];
    find_file(folder, path);
    check(unlink(path) == 0 && rmdir(folder) == 0);
    return timeline;
}

size_t timeline_count(const timeline_t *timeline, const char *pattern)
{
    size_t count = 0;
    for (size_t i = 0; i < timeline->count; i++)
        count += fnmatch(pattern, timeline->lines[i], FNM_NOESCAPE) == 0;
    return count;
}

const char *timeline_find(const timeline_t *timeline, const char *pattern, size_t index)
{
    for (size_t i = 0; i < timeline->count; i++)
        if (fnmatch(pattern, timeline->lines[i], FNM_NOESCAPE) == 0 && index-- == 0)
            return timeline->lines[i];
    check_failed(__FILE__, __LINE__, "too few entries match %s", pattern);
}

double entry_figure(const char *line, const char *key)
{
    char quoted[32];
    snprintf(quoted, sizeof quoted, "\"%s\":", key);
    const char *found = strstr(line, quoted);
    check(found);
    return strtod(found + strlen(quoted), NULL);
}
