#include "program/output.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "program/progress.h"

#define TABLE_LINE "%-14s %-20s %6s %7s %9s %9s %9s %6s %5s%s%s\n"

static size_t rows_printed;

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

static void print_table_row(const bench_rank_t *rank, const bench_row_t *row)
{
    bench_cell_t shape = row->blocks ? bench_cell("%" PRIu32 "x%" PRIu32, row->blocks, row->threads)
                                     : bench_cell("-");
    printf(TABLE_LINE, rank->benchmark->name, row->variant, bench_size_cell(row->bytes).text,
           shape.text, time_cell(row->median_us).text, time_cell(row->p99_us).text,
           time_cell(row->floor_us).text, figure_cell(row->median_us / row->floor_us, 2).text,
           bench_cell("%" PRIu64, row->wrong).text, row->unit ? "  " : "", value_cell(row).text);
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
    fprintf(line, "{\"format\": %d", BENCH_FORMAT);
    add_text(line, "benchmark", rank->benchmark->name);
    add_text(line, "variant", row->variant);
    add_text(line, "device", rank->on_gpu ? "gpu" : "cpu");
    add_text(line, "link", row->link);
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
    add_count(line, "blocks", row->blocks);
    add_count(line, "threads", row->threads);
    add_text(line, "floor_kernel", row->floor_kernel);
    add_count(line, "floor_threads", row->floor_threads);
    add_count(line, "samples", row->samples);
    add_text(line, "device_name", rank->context_info.device_name);
    add_count(line, "ranks_on_device", (uint64_t)rank->ranks_on_device);
    add_text(line, "started_as", rank->start->started_as);
    add_text(line, "version", ccomm_version());
    fputs("}\n", line);
}

/* By way of its JSON, so that a live run compares just as its stored results would. */
static void keep_row(const bench_rank_t *rank, const bench_row_t *row, bench_results_t *results)
{
    char text[2048] = "";
    FILE *line = fmemopen(text, sizeof text - 1, "w");
    if (!line)
        bench_fail("cannot keep a result: %s", strerror(errno));
    write_json_row(line, rank, row);
    fclose(line);
    bench_add_result(results, text, "this run", results->count + 1);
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
    printf(TABLE_LINE, "benchmark", "variant", "bytes", "threads", "median us", "p99 us",
           "floor us", "ratio", "wrong", "", "");
    flush_output();
}

void bench_print_heading(const bench_rank_t *rank)
{
    const bench_start_t *start = rank->start;
    if (rank->number != 0)
        return;
    if (start->size > 2)
        bench_note("outside the collectives, %s; the times are those of ranks 0 and 1, and all "
                   "pairs are checked",
                   start->size % 2 ? "ranks work in pairs, and the last one rests"
                                   : "ranks work in pairs, all at once");
    if (start->options->json)
        return;
    printf("ccomm %s: %d ranks (%s), %s (%s)\n", ccomm_version(), start->size, start->started_as,
           placement(rank).text, rank->context_info.device_name);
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
    if (rank->number == 0)
        bench_note("skipped in %s: %s", rank->benchmark->name, reason);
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
