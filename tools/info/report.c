#include "report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *need(void *memory)
{
    if (memory)
        return memory;
    fputs("ccomm-info: out of host memory\n", stderr);
    _exit(EXIT_FAILURE);
}

void *info_allocate(size_t count, size_t bytes)
{
    return need(calloc(count ? count : 1, bytes));
}

info_row_t *info_add_row(info_report_t *report, info_section_t section)
{
    info_rows_t *rows = &report->sections[section];
    if (rows->count == rows->capacity) {
        rows->capacity = 2 * rows->capacity + 16;
        rows->each = need(realloc(rows->each, rows->capacity * sizeof *rows->each));
    }
    info_row_t *row = &rows->each[rows->count++];
    *row = (info_row_t){{NULL}};
    info_set(row, INFO_RANK, "%d", report->rank);
    return row;
}

static void set_cell(info_row_t *row, int cell, const char *format, va_list arguments)
{
    char *text;
    text = need(vasprintf(&text, format, arguments) < 0 ? NULL : text);
    free(row->cells[cell]);
    row->cells[cell] = text;
}

#define SET_FROM_ARGUMENTS(row, cell, format)   \
    do {                                        \
        va_list arguments;                      \
        va_start(arguments, format);            \
        set_cell(row, cell, format, arguments); \
        va_end(arguments);                      \
    } while (0)

void info_set(info_row_t *row, int cell, const char *format, ...)
{
    SET_FROM_ARGUMENTS(row, cell, format);
}

void info_set_flag(info_row_t *row, int cell, bool flag)
{
    info_set(row, cell, "%s", flag ? "yes" : "no");
}

void info_append(info_row_t *row, int cell, const char *format, ...)
{
    char *earlier = row->cells[cell];
    row->cells[cell] = NULL;
    SET_FROM_ARGUMENTS(row, cell, format);
    if (earlier)
        info_set(row, cell, "%s; %s", earlier, row->cells[cell]);
    free(earlier);
}

const char *info_cell(const info_row_t *row, int cell)
{
    return row->cells[cell] ? row->cells[cell] : "";
}

int info_number(const info_row_t *row, int cell)
{
    return (int)strtol(info_cell(row, cell), NULL, 10);
}

void info_warn(info_report_t *report, const char *id, const char *remedy, const char *problem, ...)
{
    info_row_t *row = info_add_row(report, INFO_WARNINGS);
    info_set(row, WARNING_ID, "%s", id);
    SET_FROM_ARGUMENTS(row, WARNING_PROBLEM, problem);
    info_set(row, WARNING_REMEDY, "%s", remedy);
}

void info_error(info_report_t *report, const char *format, ...)
{
    info_row_t *row = info_add_row(report, INFO_ERRORS);
    SET_FROM_ARGUMENTS(row, ERROR_MESSAGE, format);
    /* One cause can fail the same step for each device. */
    info_rows_t *errors = &report->sections[INFO_ERRORS];
    if (errors->count > 1 &&
        strcmp(info_cell(row - 1, ERROR_MESSAGE), info_cell(row, ERROR_MESSAGE)) == 0) {
        info_row_free(row);
        errors->count--;
    }
}

bool info_ok(info_report_t *report, ccomm_status_t status)
{
    if (status != CCOMM_OK)
        info_error(report, "%s (%s)", ccomm_last_error(), ccomm_status_name(status));
    return status == CCOMM_OK;
}

size_t info_count_failed_pairs(const info_report_t *report)
{
    const info_rows_t *pairs = &report->sections[INFO_PAIRS];
    size_t count = 0;
    for (size_t i = 0; i < pairs->count; i++)
        count += pairs->each[i].cells[PAIR_FAILURE] != NULL;
    return count;
}

void info_row_free(info_row_t *row)
{
    for (int cell = 0; cell < INFO_MAX_CELLS; cell++)
        free(row->cells[cell]);
}

void info_report_free(info_report_t *report)
{
    for (info_rows_t *rows = report->sections; rows < report->sections + INFO_SECTIONS; rows++) {
        for (size_t i = 0; i < rows->count; i++)
            info_row_free(&rows->each[i]);
        free(rows->each);
    }
}
