#include "tune/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_PATIENCE (10 * BENCH_SECOND)

/* A new file beside the old one, which takes its name once it is complete. */
typedef struct replacement {
    char path[PATH_MAX]; /* Of the old file, behind any symbolic link. */
    char temporary[PATH_MAX + 32];
    cc_coll_tuning_file_t old;
    FILE *stream;
    const char *line_end;
} replacement_t;

static void resolve(const char *path, replacement_t *replacement)
{
    struct stat facts;
    if (realpath(path, replacement->path))
        return;
    if (lstat(path, &facts) == 0)
        bench_exit(BENCH_EXIT_USAGE, "%s is a link to nothing: give the file's own path", path);
    snprintf(replacement->path, sizeof replacement->path, "%s", path);
}

static void begin(replacement_t *replacement)
{
    const char *path = replacement->path;
    struct stat facts;
    bool exists = stat(path, &facts) == 0;
    replacement->old = (cc_coll_tuning_file_t){0};
    if (exists && cc_coll_read_tuning_file(path, &replacement->old) != CCOMM_OK)
        bench_exit(BENCH_EXIT_USAGE, "--output is left as it is: %s", ccomm_last_error());
    const char *text = replacement->old.text;
    replacement->line_end = text && strstr(text, "\r\n") ? "\r\n" : "\n";

    snprintf(replacement->temporary, sizeof replacement->temporary, "%s.%ld-%llx.new", path,
             (long)getpid(), (unsigned long long)(bench_now() & UINT32_MAX));
    replacement->stream =
        exists && access(path, W_OK) != 0 ? NULL : fopen(replacement->temporary, "wxe");
    if (!replacement->stream)
        bench_exit(BENCH_EXIT_USAGE, "cannot write %s: %s; give another --output", path,
                   strerror(errno));
    if (exists)
        fchmod(fileno(replacement->stream), facts.st_mode & ALLPERMS);
}

void bench_check_tuning_file(const char *path)
{
    replacement_t replacement;
    resolve(path, &replacement);
    begin(&replacement);
    fclose(replacement.stream);
    unlink(replacement.temporary);
    cc_coll_free_tuning_file(&replacement.old);
}

static void finish(replacement_t *replacement)
{
    FILE *stream = replacement->stream;
    cc_coll_tuning_file_t written = {0};
    const char *cause = NULL;
    if (fflush(stream) != 0 || ferror(stream) || fsync(fileno(stream)) != 0)
        cause = strerror(errno);
    fclose(stream);
    if (!cause && cc_coll_read_tuning_file(replacement->temporary, &written) != CCOMM_OK)
        cause = ccomm_last_error();
    if (!cause && rename(replacement->temporary, replacement->path) != 0)
        cause = strerror(errno);
    cc_coll_free_tuning_file(&written);
    cc_coll_free_tuning_file(&replacement->old);
    if (!cause)
        return;
    unlink(replacement->temporary);
    bench_fail("cannot write %s, which is left as it was: %s", replacement->path, cause);
}

/*
 * Jobs of different shapes may tune into one file at once. They lock its folder, since the file
 * itself is replaced. Where a folder cannot be locked, they go on without.
 */
static int lock_folder(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    uint64_t deadline = bench_now() + LOCK_PATIENCE;
    while (folder >= 0 && flock(folder, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (bench_now() > deadline)
            bench_fail("another program keeps the folder of %s locked; give another --output",
                       path);
        bench_sleep(BENCH_MILLISECOND);
    }
    return folder;
}

/* Copies a part of the old text, and ends its last line. */
static void copy_lines(const replacement_t *replacement, size_t start, size_t end)
{
    if (start == end)
        return;
    fwrite(replacement->old.text + start, 1, end - start, replacement->stream);
    if (!strchr("\r\n", replacement->old.text[end - 1]))
        fputs(replacement->line_end, replacement->stream);
}

static void write_rule(const replacement_t *replacement, cc_coll_rule_t rule)
{
    bench_cell_t subject = bench_cell("%s from %s:", cc_coll_spell_collective(rule.collective).text,
                                      bench_size_cell(rule.from_bytes).text);
    fprintf(replacement->stream, "%-26s %s%s", subject.text, cc_coll_spell_choice(rule.choice).text,
            replacement->line_end);
}

/* The last rule restores what held from the end of the measured sizes. */
static void write_rules(const replacement_t *replacement, const cc_coll_tuning_t *before,
                        const bench_tuned_t *tuned)
{
    cc_coll_rule_t last = tuned->rules[0];
    for (int i = 0; i < tuned->count; i++) {
        last = tuned->rules[i];
        write_rule(replacement, last);
    }
    const cc_coll_choice_t *old = cc_coll_find_choice(before, last.collective, tuned->end_bytes);
    cc_coll_rule_t restored = {last.collective, tuned->end_bytes, {CCOMM_ALGORITHM_AUTO, 1, false}};
    if (old)
        restored.choice = *old;
    if (!cc_coll_is_same_choice(restored.choice, last.choice))
        write_rule(replacement, restored);
}

static bool is_replaced(const cc_coll_tuning_line_t *line, const bench_tuned_t *tuned)
{
    return line->is_rule && line->rule.collective == tuned->rules[0].collective &&
           line->rule.from_bytes >= tuned->rules[0].from_bytes &&
           line->rule.from_bytes <= tuned->end_bytes;
}

/* New rules follow the last old one of their collective up to their sizes, or else the job's last.
 */
static const cc_coll_tuning_line_t *find_place(const cc_coll_tuning_file_t *file, cc_coll_job_t job,
                                               const bench_tuned_t *tuned)
{
    const cc_coll_tuning_line_t *last = NULL;
    const cc_coll_tuning_line_t *nearest = NULL;
    for (size_t i = 0; i < file->count; i++) {
        const cc_coll_tuning_line_t *line = &file->lines[i];
        if (!cc_coll_is_same_job(line->job, job))
            continue;
        last = line;
        if (line->is_rule && line->rule.collective == tuned->rules[0].collective &&
            line->rule.from_bytes <= tuned->end_bytes)
            nearest = line;
    }
    return nearest ? nearest : last;
}

/* Copies the old text, with the new rules in place if it has the job. Returns whether it has. */
static bool merge(const replacement_t *replacement, cc_coll_job_t job,
                  const cc_coll_tuning_t *before, const bench_tuned_t *tuned, int count)
{
    const cc_coll_tuning_file_t *old = &replacement->old;
    size_t copied = 0;
    for (size_t i = 0; i < old->count; i++) {
        const cc_coll_tuning_line_t *line = &old->lines[i];
        if (!cc_coll_is_same_job(line->job, job))
            continue;
        bool is_dropped = false;
        for (int each = 0; each < count; each++)
            is_dropped |= is_replaced(line, &tuned[each]);
        copy_lines(replacement, copied, is_dropped ? line->start : line->end);
        copied = line->end;
        for (int each = 0; each < count; each++)
            if (find_place(old, job, &tuned[each]) == line)
                write_rules(replacement, before, &tuned[each]);
    }
    copy_lines(replacement, copied, old->text ? strlen(old->text) : 0);
    return copied != 0;
}

void bench_update_tuning_file(const char *path, cc_coll_job_t job, const char *device_name,
                              const bench_tuned_t *tuned, int count)
{
    replacement_t replacement;
    resolve(path, &replacement);
    int folder = lock_folder(replacement.path);
    begin(&replacement);
    cc_coll_tuning_t before;
    bench_must(cc_coll_select_job(&replacement.old, job, &before));
    if (!merge(&replacement, job, &before, tuned, count)) {
        const char *end = replacement.line_end;
        if (!replacement.old.has_format)
            fprintf(replacement.stream,
                    "# The thresholds of ccomm's collectives, for CCOMM_COLL_TUNING.%sformat: %d%s",
                    end, CC_COLL_TUNING_FORMAT, end);
        fprintf(replacement.stream, "%s%s  # %s%s", end, cc_coll_spell_job(job).text, device_name,
                end);
        for (int each = 0; each < count; each++)
            write_rules(&replacement, &before, &tuned[each]);
    }
    free(before.rules);
    finish(&replacement);
    if (folder >= 0)
        close(folder);
}
