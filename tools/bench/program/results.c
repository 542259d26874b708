#include "program/results.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program/fail.h"

#define SPACES " \t\r\n"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

typedef struct member {
    const char *key;
    size_t offset;
    bool is_text;
} member_t;

#define TEXT(key) {#key, offsetof(bench_result_t, key), true}
#define FIGURE(key) {#key, offsetof(bench_result_t, key), false}

static const member_t members[] = {
    TEXT(benchmark), TEXT(variant),    TEXT(device),      TEXT(device_name),
    TEXT(link),      TEXT(started_as), TEXT(unit),        FIGURE(format),
    FIGURE(ranks),   FIGURE(bytes),    FIGURE(median_us), FIGURE(p25_us),
    FIGURE(p75_us),  FIGURE(floor_us), FIGURE(value),     FIGURE(wrong),
};

#define MEMBERS_END (members + sizeof members / sizeof *members)

static bool take(const char **next, const char *token)
{
    *next += strspn(*next, SPACES);
    if (strncmp(*next, token, strlen(token)) != 0)
        return false;
    *next += strlen(token);
    return true;
}

/* Texts are only compared and shown, so escapes stay as they are. A long one is cut. */
static bool take_text(const char **next, char text[BENCH_TEXT_BYTES])
{
    if (!take(next, "\""))
        return false;
    const char *end = *next;
    while (*end && *end != '"')
        end += end[0] == '\\' && end[1] ? 2 : 1;
    snprintf(text, BENCH_TEXT_BYTES, "%.*s", (int)(end - *next), *next);
    *next = end;
    return take(next, "\"");
}

static bool take_figure(const char **next, double *figure)
{
    const char *start = *next;
    char *end;
    *figure = strtod(start, &end);
    *next = end;
    return end != start && isfinite(*figure);
}

static bool take_member(const char **next, bench_result_t *result)
{
    char key[BENCH_TEXT_BYTES];
    if (!take_text(next, key) || !take(next, ":"))
        return false;
    if (take(next, "null"))
        return true;
    for (const member_t *member = members; member < MEMBERS_END; member++) {
        void *field = (char *)result + member->offset;
        if (strcmp(member->key, key) == 0)
            return member->is_text ? take_text(next, field) : take_figure(next, field);
    }
    /* A later version may have added it. */
    return take(next, "true") || take(next, "false") || take_figure(next, &(double){0}) ||
           take_text(next, key);
}

static bool parse(const char *next, bench_result_t *result)
{
    *result = (bench_result_t){0};
    for (const member_t *member = members; member < MEMBERS_END; member++)
        if (!member->is_text)
            memcpy((char *)result + member->offset, &(double){NAN}, sizeof(double));
    if (!take(&next, "{"))
        return false;
    do {
        if (!take_member(&next, result))
            return false;
    } while (take(&next, ","));
    return take(&next, "}") && next[strspn(next, SPACES)] == '\0';
}

static bool is_complete(const bench_result_t *result)
{
    return result->format == BENCH_FORMAT && result->benchmark[0] && result->ranks >= 1 &&
           result->bytes >= 0 && result->bytes < 0x1p63;
}

void bench_add_result(bench_results_t *results, const char *line, const char *source, size_t number)
{
    bench_result_t result;
    bool parsed = parse(line, &result);
    if (result.format > BENCH_FORMAT)
        bench_exit(
            BENCH_EXIT_USAGE,
            "%s, line %zu, has format %g, and this program reads %d: use a later ccomm-bench",
            source, number, result.format, BENCH_FORMAT);
    if (!parsed || !is_complete(&result))
        bench_exit(BENCH_EXIT_USAGE,
                   "%s, line %zu, is not a result: give what `ccomm-bench --json` printed on "
                   "standard output, one object a line",
                   source, number);
    bench_result_t *each = realloc(results->each, (results->count + 1) * sizeof *each);
    if (!each)
        bench_fail("out of host memory for %s", source);
    each[results->count++] = result;
    results->each = each;
}

bench_results_t bench_read_results(const char *path)
{
    FILE *file = fopen(path, "re");
    if (!file)
        bench_exit(BENCH_EXIT_USAGE, "cannot open %s: %s", path, strerror(errno));
    bench_results_t results = {0};
    char *line = NULL;
    size_t capacity = 0;
    ssize_t length;
    for (size_t number = 1; (length = getline(&line, &capacity, file)) >= 0; number++) {
        if (strlen(line) != (size_t)length)
            bench_exit(BENCH_EXIT_USAGE,
                       "%s, line %zu, has zero bytes: it is damaged or in UTF-16, so save it again "
                       "in UTF-8",
                       path, number);
        /* On any line, since files are joined. */
        const char *text = line;
        take(&text, BYTE_ORDER_MARK);
        if (text[strspn(text, SPACES)] == '\0')
            continue;
        bench_add_result(&results, text, path, number);
        const bench_result_t *row = &results.each[results.count - 1];
        if (!(row->wrong > 0 || (isnan(row->median_us) ? row->value : row->median_us) >= 0))
            bench_exit(BENCH_EXIT_USAGE,
                       "%s, line %zu, has no time or value to compare: run that benchmark again",
                       path, number);
    }
    if (ferror(file))
        bench_exit(BENCH_EXIT_USAGE, "cannot read %s: %s", path, strerror(errno));
    free(line);
    fclose(file);
    if (results.count == 0)
        bench_exit(BENCH_EXIT_USAGE, "%s holds no results: save some with `ccomm-bench --json`",
                   path);
    return results;
}
