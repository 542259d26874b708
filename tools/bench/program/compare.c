#include "program/compare.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "program/fail.h"
#include "program/output.h"

#define CHANGE_LINE "%-14s %-20s %-6s %6s %10s %10s %7s  %s%s%s\n"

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
    double cost; /* Their mean. Less is better. */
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

static bool same_case(const bench_result_t *left, const bench_result_t *right)
{
    return same_text(left->benchmark, right->benchmark) && same_text(left->device, right->device) &&
           same_text(left->link, right->link) && same_unit(left, right) &&
           same_text(left->started_as, right->started_as) && left->ranks == right->ranks &&
           left->bytes == right->bytes;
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

/* A collective's variant is the algorithm that it chose, so a case's only unmatched variants pair
 * up. */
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
    fprintf(output, CHANGE_LINE, row->benchmark, row->variant, row->link[0] ? row->link : "-",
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

static void judge_rows(const bench_results_t *before, const bench_results_t *after, FILE *output,
                       size_t counts[VERDICTS])
{
    for (size_t i = 0; i < after->count; i++) {
        const bench_result_t *row = &after->each[i];
        if (find_row(after, row) != row)
            continue;
        const bench_result_t *earlier = find_counterpart(after, before, row);
        report(output, row, summarise(before, earlier ? earlier : row), summarise(after, row),
               counts);
    }
    for (size_t i = 0; i < before->count; i++) {
        const bench_result_t *row = &before->each[i];
        if (find_row(before, row) == row && !find_counterpart(before, after, row))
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
        bench_note("no row is in both: give the same --device, --link, --ranks, --sizes and "
                   "--procs as before");
        return BENCH_EXIT_USAGE;
    }
    if (counts[GONE] > 0)
        bench_note("%zu earlier rows were not measured again: give the same options as before, or "
                   "remove those rows from the earlier file",
                   counts[GONE]);
    return counts[WORSE] + counts[GONE] > 0 ? BENCH_EXIT_WORSE : EXIT_SUCCESS;
}
