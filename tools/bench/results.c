/* Results: reading stored ones, printing rows, and comparing two runs. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "bench.h"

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
    TEXT(benchmark),   TEXT(variant),  TEXT(device),   TEXT(device_name), TEXT(link),
    TEXT(started_as),  TEXT(unit),     FIGURE(format), FIGURE(ranks),     FIGURE(bytes),
    FIGURE(median_us), FIGURE(p25_us), FIGURE(p75_us), FIGURE(floor_us),  FIGURE(value),
    FIGURE(wrong),     TEXT(model),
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

/* `source` and `number` say where the line is from, if it must be refused. */
static void add_result(bench_results_t *results, const char *line, const char *source,
                       size_t number)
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
        /* A byte order mark may start any line, since users join files. */
        const char *text = line;
        take(&text, BYTE_ORDER_MARK);
        if (text[strspn(text, SPACES)] == '\0')
            continue;
        add_result(&results, text, path, number);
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

#define TABLE_LINE "%-16s %-*s %6s %7s %9s %9s %9s %6s %5s%s%s%s\n"

enum {
    VARIANT_WIDTH = 20,
    LONG_VARIANT_WIDTH = 50,
};

static size_t rows_printed;
static int variant_width = VARIANT_WIDTH;

bench_row_t bench_row(const char *variant)
{
    return (bench_row_t){.variant = variant,
                         .median_us = NAN,
                         .p25_us = NAN,
                         .p75_us = NAN,
                         .p99_us = NAN,
                         .floor_us = NAN,
                         .value = NAN,
                         .floor_value = NAN};
}

bench_cell_t bench_cell(const char *format, ...)
{
    bench_cell_t result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

static bench_cell_t figure_cell(double figure, int decimals)
{
    return isfinite(figure) ? bench_cell("%.*f", decimals, figure) : bench_cell("-");
}

static bench_cell_t time_cell(double microseconds)
{
    return figure_cell(microseconds, microseconds < 0.1 ? 4 : microseconds < 100 ? 3 : 1);
}

bench_cell_t bench_size_cell(uint64_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G"};
    size_t unit = 0;
    for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    return bench_cell("%" PRIu64 "%s", bytes, units[unit]);
}

static bench_cell_t value_cell(const bench_row_t *row)
{
    if (!row->unit)
        return bench_cell("%s", "");
    if (!isfinite(row->floor_value))
        return bench_cell("%.4g %s", row->value, row->unit);
    return bench_cell("%.4g %s (floor %.4g)", row->value, row->unit, row->floor_value);
}

static bench_cell_t model_cell(const bench_rank_t *rank, const bench_row_t *row)
{
    if (row->busiest_link.messages == 0)
        return bench_cell("%s", rank->start->options->model[0] ? "  (modelled)" : "");
    return bench_cell("  (modelled; busiest link %.0f B, %.0f messages)", row->busiest_link.bytes,
                      row->busiest_link.messages);
}

static void print_table_row(const bench_rank_t *rank, const bench_row_t *row)
{
    bench_cell_t shape = row->blocks ? bench_cell("%" PRIu32 "x%" PRIu32, row->blocks, row->threads)
                                     : bench_cell("-");
    printf(TABLE_LINE, rank->benchmark->name, variant_width, row->variant,
           bench_size_cell(row->bytes).text, shape.text, time_cell(row->median_us).text,
           time_cell(row->p99_us).text, time_cell(row->floor_us).text,
           figure_cell(row->median_us / row->floor_us, 2).text,
           bench_cell("%" PRIu64, row->wrong).text, row->unit ? "  " : "", value_cell(row).text,
           model_cell(rank, row).text);
}

static void add_text(FILE *line, const char *key, const char *text)
{
    fprintf(line, ", \"%s\": ", key);
    if (text)
        cc_json_write_text(line, text);
    else
        fputs("null", line);
}

static void add_count(FILE *line, const char *key, uint64_t count)
{
    fprintf(line, ", \"%s\": %" PRIu64, key, count);
}

static void add_figure(FILE *line, const char *key, double figure)
{
    if (isfinite(figure))
        fprintf(line, ", \"%s\": %.6g", key, figure);
    else
        add_text(line, key, NULL);
}

static void write_json_row(FILE *line, const bench_rank_t *rank, const bench_row_t *row)
{
    const char *model = rank->start->options->model[0] ? rank->start->options->model : NULL;
    fprintf(line, "{\"format\": %d", BENCH_FORMAT);
    add_text(line, "benchmark", rank->benchmark->name);
    add_text(line, "variant", row->variant);
    add_text(line, "device", rank->on_gpu ? "gpu" : "cpu");
    /* Readers that know nothing of `model` then still keep these rows apart from real ones. */
    add_text(line, "link", model && !row->link ? cc_link_names[CCOMM_LINK_MODELLED] : row->link);
    add_text(line, "model", model);
    add_count(line, "ranks", (uint64_t)rank->start->size);
    add_count(line, "bytes", row->bytes);
    add_figure(line, "median_us", row->median_us);
    add_figure(line, "p25_us", row->p25_us);
    add_figure(line, "p75_us", row->p75_us);
    add_figure(line, "p99_us", row->p99_us);
    add_figure(line, "floor_us", row->floor_us);
    add_figure(line, "ratio", row->median_us / row->floor_us);
    add_count(line, "wrong", row->wrong);
    add_text(line, "unit", row->unit);
    add_figure(line, "value", row->value);
    add_figure(line, "floor_value", row->floor_value);
    add_figure(line, "link_bytes", row->busiest_link.messages > 0 ? row->busiest_link.bytes : NAN);
    add_figure(line, "link_messages",
               row->busiest_link.messages > 0 ? row->busiest_link.messages : NAN);
    add_count(line, "blocks", row->blocks);
    add_count(line, "threads", row->threads);
    add_text(line, "floor_kernel", row->floor_kernel);
    add_count(line, "floor_threads", row->floor_threads);
    add_count(line, "samples", row->samples);
    add_text(line, "device_name", rank->context_info.device_name);
    add_count(line, "ranks_on_device", (uint64_t)rank->ranks_on_device);
    add_text(line, "proxy", cc_proxy_names[rank->context_info.proxy]);
    add_text(line, "started_as", rank->start->started_as);
    add_text(line, "version", ccomm_version());
    fputs("}\n", line);
}

/* Keeps a row by parsing its JSON, so that a live run compares just as its stored results would. */
static void keep_row(const bench_rank_t *rank, const bench_row_t *row, bench_results_t *results)
{
    char text[2048] = "";
    FILE *line = fmemopen(text, sizeof text - 1, "w");
    if (!line)
        bench_fail("cannot keep a result: %s", strerror(errno));
    write_json_row(line, rank, row);
    fclose(line);
    add_result(results, text, "this run", results->count + 1);
}

static void flush_output(void)
{
    if (fflush(stdout) != 0)
        bench_fail("cannot write the results: %s", strerror(errno));
}

static bench_cell_t placement(const bench_rank_t *rank)
{
    if (!rank->on_gpu)
        return bench_cell("on %d CPU cores", rank->cores);
    if (rank->ranks_on_device > 1)
        return bench_cell("%d on one GPU", rank->ranks_on_device);
    return bench_cell("each on its own GPU");
}

void bench_print_columns(void)
{
    printf(TABLE_LINE, "benchmark", variant_width, "variant", "bytes", "threads", "median us",
           "p99 us", "floor us", "ratio", "wrong", "", "", "");
    flush_output();
}

static bool any_works_in_pairs(const bench_options_t *options)
{
    for (int i = 0; i < options->benchmark_count; i++)
        if (!(options->benchmarks[i]->traits & BENCH_AMONG_ALL))
            return true;
    return false;
}

void bench_print_heading(const bench_rank_t *rank)
{
    const bench_start_t *start = rank->start;
    if (rank->number != 0)
        return;
    if (start->size > 2 && any_works_in_pairs(start->options))
        bench_note("%s%s; the times are those of ranks 0 and 1, and all pairs are checked",
                   bench_any_has(start->options, BENCH_AMONG_ALL)
                       ? "outside the collectives, moe and mesh, "
                       : "",
                   start->size % 2 ? "ranks work in pairs, and the last one rests"
                                   : "ranks work in pairs, all at once");
    if (start->options->json)
        return;
    printf("ccomm %s: %d ranks (%s), %s (%s)\n", ccomm_version(), start->size, start->started_as,
           placement(rank).text, rank->context_info.device_name);
    if (start->options->types || start->options->replay_orders ||
        bench_any_has(start->options, BENCH_HAS_LONG_VARIANTS))
        variant_width = LONG_VARIANT_WIDTH;
    if (start->options->model[0])
        printf("The network between nodes is modelled (%s), and no real one was measured.\n",
               start->options->model);
    puts("Times are one way, or for one call. The floor is the same work with no library.\n");
    bench_print_columns();
}

void bench_print_row(const bench_rank_t *rank, const bench_row_t *row)
{
    if (rank->number != 0)
        return;
    rows_printed++;
    bench_progress_clear();
    if (rank->start->options->json)
        write_json_row(stdout, rank, row);
    else
        print_table_row(rank, row);
    flush_output();
    if (rank->start->options->comparison)
        keep_row(rank, row, &rank->start->options->comparison->after);
}

size_t bench_count_rows(void)
{
    return rows_printed;
}

void bench_print_skip(const bench_rank_t *rank, const char *reason)
{
    /* The sizes and variants of a benchmark tend to have the same reason, which is given once. */
    static char previous[256];
    char note[sizeof previous];
    if (rank->number != 0)
        return;
    snprintf(note, sizeof note, "skipped in %s: %s", rank->benchmark->name, reason);
    if (strcmp(note, previous) != 0)
        bench_note("%s", note);
    memcpy(previous, note, sizeof previous);
}

int bench_print_comparison(const bench_options_t *options, int code)
{
    if (!options->comparison)
        return code;
    if (!options->json)
        putchar('\n');
    int verdict = bench_compare(options->comparison, options->json ? stderr : stdout);
    return code != EXIT_SUCCESS ? code : verdict;
}

#define CHANGE_LINE "%-14s %-20s %-8s %6s %10s %10s %7s  %s%s%s\n"

/*
 * How far a run's median may stray either way, however tight its own samples are. Work that
 * involves the host's threads depends on where they are scheduled.
 */
#define KERNEL_MARGIN 0.03
#define HOST_MARGIN 0.10

typedef enum verdict {
    SAME,
    BETTER,
    WORSE,
    WORSE_WITH_FLOOR,
    WRONG,
    NEW,
    GONE,
    VERDICTS,
} verdict_t;

/* All the runs of one row in one file. */
typedef struct summary {
    size_t runs;
    double cost; /* The mean of their times or values. Less is better. */
    double floor;
    double least;
    double most;
    bool wrong;
} summary_t;

static bool same_text(const char *left, const char *right)
{
    return strcmp(left, right) == 0;
}

/* A soak's unit states an allowance, which can differ between runs of the same row. */
static bool same_unit(const bench_result_t *left, const bench_result_t *right)
{
    return same_text(left->benchmark, "soak") || same_text(left->unit, right->unit);
}

/* A collective's conditions follow the algorithm in its variant. */
static const char *conditions_of(const bench_result_t *row)
{
    return same_text(row->unit, BENCH_COLLECTIVE_UNIT) ? strchrnul(row->variant, ',') : "";
}

static bool same_case(const bench_result_t *left, const bench_result_t *right)
{
    return same_text(conditions_of(left), conditions_of(right)) &&
           same_text(left->benchmark, right->benchmark) && same_text(left->device, right->device) &&
           same_text(left->link, right->link) && same_text(left->model, right->model) &&
           same_unit(left, right) && same_text(left->started_as, right->started_as) &&
           left->ranks == right->ranks && left->bytes == right->bytes;
}

static bool same_row(const bench_result_t *left, const bench_result_t *right)
{
    return same_case(left, right) && same_text(left->variant, right->variant);
}

static const bench_result_t *find_row(const bench_results_t *results, const bench_result_t *row)
{
    for (size_t i = 0; i < results->count; i++)
        if (same_row(&results->each[i], row))
            return &results->each[i];
    return NULL;
}

/*
 * Finds the row of the other run to compare with. A collective's variant has the algorithm that the
 * library chose, which may have changed. So if each run has just one unmatched variant of a case,
 * those two are compared.
 */
static const bench_result_t *find_counterpart(const bench_results_t *own,
                                              const bench_results_t *others,
                                              const bench_result_t *row)
{
    const bench_result_t *found = find_row(others, row);
    if (found || !same_text(row->unit, BENCH_COLLECTIVE_UNIT))
        return found;
    for (size_t i = 0; i < own->count; i++)
        if (same_case(&own->each[i], row) && !same_row(&own->each[i], row) &&
            !find_row(others, &own->each[i]))
            return NULL;
    for (size_t i = 0; i < others->count; i++) {
        if (!same_case(&others->each[i], row) || find_row(own, &others->each[i]))
            continue;
        if (found && !same_row(found, &others->each[i]))
            return NULL;
        found = &others->each[i];
    }
    return found;
}

static bool is_timed(const bench_result_t *row)
{
    return isfinite(row->median_us);
}

static double margin(const bench_result_t *row)
{
    if (!is_timed(row))
        return strncmp(row->unit, "ms ", 3) == 0 || row->unit[0] == '%' ? 2 * HOST_MARGIN : 0;
    bool in_kernels = same_text(row->device, "gpu") && same_text(row->link, "memory") &&
                      !same_text(row->benchmark, "host-put");
    return in_kernels ? KERNEL_MARGIN : HOST_MARGIN;
}

/* A figure that is NAN leaves the range as it is. */
static void widen(summary_t *summary, double figure)
{
    summary->least = figure < summary->least ? figure : summary->least;
    summary->most = figure > summary->most ? figure : summary->most;
}

static summary_t summarise(const bench_results_t *results, const bench_result_t *row)
{
    summary_t summary = {.least = INFINITY, .most = -INFINITY};
    for (size_t i = 0; i < results->count; i++) {
        const bench_result_t *run = &results->each[i];
        if (!same_row(run, row))
            continue;
        double cost = is_timed(run) ? run->median_us : run->value;
        summary.runs++;
        summary.cost += (cost - summary.cost) / (double)summary.runs;
        summary.floor += (run->floor_us - summary.floor) / (double)summary.runs;
        summary.wrong |= run->wrong > 0;
        widen(&summary, cost * (1 - margin(run)));
        widen(&summary, cost * (1 + margin(run)));
        widen(&summary, run->p25_us);
        widen(&summary, run->p75_us);
    }
    return summary;
}

static verdict_t judge(const summary_t *before, const summary_t *after)
{
    if (after->runs == 0)
        return GONE;
    if (after->wrong)
        return WRONG;
    if (before->runs == 0)
        return NEW;
    if (after->least <= before->most)
        return after->most < before->least ? BETTER : SAME;
    bool floor_explains_it = after->least <= before->most * (after->floor / before->floor);
    return floor_explains_it ? WORSE_WITH_FLOOR : WORSE;
}

static bench_cell_t cost_cell(const summary_t *summary)
{
    return summary->runs ? bench_cell("%.4g", summary->cost) : bench_cell("-");
}

static void print_change(FILE *output, const bench_result_t *row, const summary_t *before,
                         const summary_t *after, verdict_t verdict)
{
    static const char *const words[VERDICTS] = {[BETTER] = "better",
                                                [WORSE] = "worse",
                                                [WORSE_WITH_FLOOR] = "worse, as is its floor",
                                                [WRONG] = "wrong data",
                                                [GONE] = "gone"};
    double percent = after->runs ? 100 * (after->cost / before->cost - 1) : NAN;
    fprintf(output, CHANGE_LINE, row->benchmark, row->variant,
            row->model[0]  ? "modelled"
            : row->link[0] ? row->link
                           : "-",
            bench_size_cell((uint64_t)row->bytes).text, cost_cell(before).text,
            cost_cell(after).text,
            (isfinite(percent) ? bench_cell("%+.0f%%", percent) : bench_cell("-")).text,
            words[verdict], is_timed(row) ? "" : ", in ", is_timed(row) ? "" : row->unit);
}

/* Counts the row's verdict, and prints it if it is a change, below a heading if it is the first. */
static void report(FILE *output, const bench_result_t *row, summary_t before, summary_t after,
                   size_t counts[VERDICTS])
{
    size_t printed = 0;
    for (int i = 0; i < VERDICTS; i++)
        printed += i == SAME || i == NEW ? 0 : counts[i];
    verdict_t verdict = judge(&before, &after);
    counts[verdict]++;
    if (verdict == SAME || verdict == NEW)
        return;
    if (printed == 0)
        fprintf(output, CHANGE_LINE, "benchmark", "variant", "link", "bytes", "before us",
                "after us", "change", "verdict", "", "");
    print_change(output, row, &before, &after, verdict);
}

/* A file may hold several runs of one row, which are judged together at the first. */
static bool is_first_run(const bench_results_t *results, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (same_row(&results->each[i], &results->each[index]))
            return false;
    return true;
}

static void judge_rows(const bench_results_t *before, const bench_results_t *after, FILE *output,
                       size_t counts[VERDICTS])
{
    for (size_t i = 0; i < after->count; i++) {
        const bench_result_t *row = &after->each[i];
        if (!is_first_run(after, i))
            continue;
        const bench_result_t *earlier = find_counterpart(after, before, row);
        report(output, row, summarise(before, earlier ? earlier : row), summarise(after, row),
               counts);
    }
    for (size_t i = 0; i < before->count; i++) {
        const bench_result_t *row = &before->each[i];
        if (is_first_run(before, i) && !find_counterpart(before, after, row))
            report(output, row, summarise(before, row), (summary_t){0}, counts);
    }
}

int bench_compare(const bench_comparison_t *comparison, FILE *output)
{
    const bench_results_t *before = &comparison->before;
    const bench_results_t *after = &comparison->after;
    if (before->count > 0 && after->count > 0 &&
        !same_text(before->each->device_name, after->each->device_name))
        bench_note("the devices differ: %s before, and %s after", before->each->device_name,
                   after->each->device_name);
    for (const bench_result_t *row = before->each; row < before->each + before->count; row++)
        if (row->wrong > 0)
            bench_note("%s of %s bytes had wrong data before, so its earlier time means nothing",
                       row->benchmark, bench_size_cell((uint64_t)row->bytes).text);
    if (comparison->unasked > 0)
        bench_note("%zu earlier results are of benchmarks that were not named, and are left out",
                   comparison->unasked);
    size_t counts[VERDICTS] = {0};
    judge_rows(before, after, output, counts);
    fprintf(output,
            "%zu worse, %zu worse with their floors, %zu better, %zu within noise; %zu only "
            "before, %zu only after\n",
            counts[WORSE] + counts[WRONG], counts[WORSE_WITH_FLOOR], counts[BETTER], counts[SAME],
            counts[GONE], counts[NEW]);

    if (fflush(output) != 0 || counts[WRONG] > 0)
        return BENCH_EXIT_FAILED;
    if (counts[SAME] + counts[BETTER] + counts[WORSE] + counts[WORSE_WITH_FLOOR] == 0) {
        bench_note("no row is in both: give the same --device, --link, --ranks, --sizes, "
                   "--procs and CCOMM_NETWORK_MODEL as before");
        return BENCH_EXIT_USAGE;
    }
    if (counts[GONE] > 0)
        bench_note("%zu earlier rows were not measured again: give the same options as before, or "
                   "remove those rows from the earlier file",
                   counts[GONE]);
    return counts[WORSE] + counts[GONE] > 0 ? BENCH_EXIT_WORSE : EXIT_SUCCESS;
}
