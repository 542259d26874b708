#include "program/output.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "program/fail.h"
#include "program/progress.h"

#define TABLE_LINE "%-14s %-20s %6s %7s %9s %9s %9s %6s %5s%s%s\n"

typedef struct cell {
    char text[64];
} cell_t;

bench_row_t bench_row(const char *variant)
{
    return (bench_row_t){.variant = variant,
                         .median_us = NAN,
                         .p99_us = NAN,
                         .floor_us = NAN,
                         .value = NAN,
                         .floor_value = NAN};
}

static BENCH_PRINTF(1) cell_t cell(const char *format, ...)
{
    cell_t result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

static cell_t figure_cell(double figure, int decimals)
{
    return isfinite(figure) ? cell("%.*f", decimals, figure) : cell("-");
}

static cell_t time_cell(double microseconds)
{
    return figure_cell(microseconds, microseconds < 0.1 ? 4 : microseconds < 100 ? 3 : 1);
}

static cell_t size_cell(uint64_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G"};
    size_t unit = 0;
    for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    return cell("%" PRIu64 "%s", bytes, units[unit]);
}

static cell_t value_cell(const bench_row_t *row)
{
    if (!row->unit)
        return cell("%s", "");
    if (!isfinite(row->floor_value))
        return cell("%.4g %s", row->value, row->unit);
    return cell("%.4g %s (floor %.4g)", row->value, row->unit, row->floor_value);
}

static void print_table_row(const bench_rank_t *rank, const bench_row_t *row)
{
    cell_t shape =
        row->blocks ? cell("%" PRIu32 "x%" PRIu32, row->blocks, row->threads) : cell("-");
    printf(TABLE_LINE, rank->benchmark->name, row->variant, size_cell(row->bytes).text, shape.text,
           time_cell(row->median_us).text, time_cell(row->p99_us).text,
           time_cell(row->floor_us).text, figure_cell(row->median_us / row->floor_us, 2).text,
           cell("%" PRIu64, row->wrong).text, row->unit ? "  " : "", value_cell(row).text);
}

static void print_quoted(const char *text)
{
    putchar('"');
    for (; *text; text++)
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            printf("\\u%04x", (unsigned)*text);
        else
            putchar(*text);
    putchar('"');
}

static void add_text(const char *key, const char *text)
{
    printf(", \"%s\": ", key);
    if (text)
        print_quoted(text);
    else
        fputs("null", stdout);
}

static void add_count(const char *key, uint64_t count)
{
    printf(", \"%s\": %" PRIu64, key, count);
}

static void add_figure(const char *key, double figure)
{
    if (isfinite(figure))
        printf(", \"%s\": %.6g", key, figure);
    else
        add_text(key, NULL);
}

static void print_json_row(const bench_rank_t *rank, const bench_row_t *row)
{
    fputs("{\"benchmark\": ", stdout);
    print_quoted(rank->benchmark->name);
    add_text("variant", row->variant);
    add_text("device", rank->on_gpu ? "gpu" : "cpu");
    add_text("link", row->link);
    add_count("ranks", (uint64_t)rank->start->size);
    add_count("bytes", row->bytes);
    add_figure("median_us", row->median_us);
    add_figure("p99_us", row->p99_us);
    add_figure("floor_us", row->floor_us);
    add_figure("ratio", row->median_us / row->floor_us);
    add_count("wrong", row->wrong);
    add_text("unit", row->unit);
    add_figure("value", row->value);
    add_figure("floor_value", row->floor_value);
    add_count("blocks", row->blocks);
    add_count("threads", row->threads);
    add_text("floor_kernel", row->floor_kernel);
    add_count("floor_threads", row->floor_threads);
    add_count("samples", row->samples);
    add_text("device_name", rank->context_info.device_name);
    add_count("ranks_on_device", (uint64_t)rank->ranks_on_device);
    add_text("started_as", rank->start->started_as);
    puts("}");
}

static void flush_output(void)
{
    if (fflush(stdout) != 0)
        bench_fail("cannot write the results: %s", strerror(errno));
}

static cell_t placement(const bench_rank_t *rank)
{
    if (!rank->on_gpu)
        return cell("on %d CPU cores", rank->cores);
    if (rank->ranks_on_device > 1)
        return cell("%d on one GPU", rank->ranks_on_device);
    return cell("each on its own GPU");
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
    bench_progress_clear();
    if (rank->start->options->json)
        print_json_row(rank, row);
    else
        print_table_row(rank, row);
    flush_output();
}

void bench_print_skip(const bench_rank_t *rank, const char *reason)
{
    if (rank->number == 0)
        bench_note("skipped in %s: %s", rank->benchmark->name, reason);
}
