/* Reports: filling in their rows, and gathering them at rank 0. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/wire.h"
#include "info.h"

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
    /* One cause can fail the same step for each device, so a repeated error is dropped. */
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

/*
 * Each report goes straight to rank 0, and not through a collective, so that a lost rank costs only
 * its own report.
 */

enum {
    LENGTH_TAG,
    REPORT_TAG,
    CODE_TAG,
};

enum {
    /* A healthy rank may first have had to wait out the deadlines of a peer that is stuck. */
    TRIES = 3,
    LONGEST_CELL = 4 * CC_MESSAGE_BYTES,
};

static ccomm_status_t receive_with_retries(info_rank_t *rank, int peer, uint32_t tag, void *data,
                                           size_t bytes, int tries)
{
    ccomm_status_t status;
    do
        status = ccomm_comm_receive(rank->comm, peer, tag, data, bytes);
    while (status == CCOMM_ERR_TIMEOUT && --tries > 0);
    return status;
}

static void write_report(const info_report_t *report, cc_writer_t *writer)
{
    for (int section = 0; section < INFO_SECTIONS; section++) {
        const info_rows_t *rows = &report->sections[section];
        cc_write_u32(writer, (uint32_t)rows->count);
        for (size_t i = 0; i < rows->count; i++)
            for (int cell = INFO_RANK + 1; cell < INFO_MAX_CELLS; cell++)
                cc_write_text(writer, info_cell(&rows->each[i], cell));
    }
}

static void read_report(cc_reader_t *reader, info_report_t *report)
{
    for (int section = 0; section < INFO_SECTIONS; section++) {
        for (uint32_t left = cc_read_u32(reader); left > 0 && !reader->failed; left--) {
            info_row_t *row = info_add_row(report, (info_section_t)section);
            for (int cell = INFO_RANK + 1; cell < INFO_MAX_CELLS; cell++) {
                char text[LONGEST_CELL];
                cc_read_text(reader, text, sizeof text);
                if (*text)
                    info_set(row, cell, "%s", text);
            }
        }
    }
}

static bool repeats_rank_0(const info_rows_t *settings, size_t index, const info_row_t *theirs)
{
    return index < settings->count &&
           strcmp(info_cell(&settings->each[index], SETTING_NAME),
                  info_cell(theirs, SETTING_NAME)) == 0 &&
           strcmp(info_cell(&settings->each[index], SETTING_VALUE),
                  info_cell(theirs, SETTING_VALUE)) == 0;
}

static void move_rows(info_report_t *from, info_report_t *to)
{
    for (int section = 0; section < INFO_SECTIONS; section++) {
        for (size_t i = 0; i < from->sections[section].count; i++) {
            info_row_t *theirs = &from->sections[section].each[i];
            if (section == INFO_SETTINGS && repeats_rank_0(&to->sections[section], i, theirs))
                continue;
            info_row_t *mine = info_add_row(to, (info_section_t)section);
            info_row_t blank = *mine;
            *mine = *theirs;
            *theirs = blank;
        }
    }
}

static ccomm_status_t take_report(info_rank_t *rank, int peer)
{
    uint32_t bytes;
    ccomm_status_t status =
        receive_with_retries(rank, peer, LENGTH_TAG, &bytes, sizeof bytes, TRIES);
    if (status != CCOMM_OK)
        return status;
    unsigned char *data = info_allocate(bytes, 1);
    status = ccomm_comm_receive(rank->comm, peer, REPORT_TAG, data, bytes);
    cc_reader_t reader = {.data = data, .bytes = bytes};
    info_report_t report = {.rank = peer};
    if (status == CCOMM_OK)
        read_report(&reader, &report);
    size_t ends = report.sections[INFO_ENDS].count;
    if (reader.failed || (ends != 0 && ends != (size_t)rank->size - 1))
        status = cc_fail(CCOMM_ERR_MISMATCH, "it is malformed: run the same ccomm-info everywhere");
    if (status == CCOMM_OK)
        move_rows(&report, &rank->report);
    info_report_free(&report);
    free(data);
    return status;
}

void info_gather_reports(info_rank_t *rank)
{
    for (int peer = 1; peer < rank->size; peer++)
        if (take_report(rank, peer) != CCOMM_OK)
            info_error(&rank->report, "no report from rank %d: %s", peer, ccomm_last_error());
}

void info_send_exit_code(info_rank_t *rank, int code)
{
    for (int peer = 1; peer < rank->size; peer++)
        ccomm_comm_send(rank->comm, peer, CODE_TAG, &code, sizeof code);
}

bool info_send_report(info_rank_t *rank, int *code)
{
    cc_writer_t writer = {0};
    write_report(&rank->report, &writer);
    uint32_t bytes = (uint32_t)writer.bytes;
    ccomm_status_t status = writer.failed
                                ? cc_fail_no_memory("a report")
                                : ccomm_comm_send(rank->comm, 0, LENGTH_TAG, &bytes, sizeof bytes);
    if (status == CCOMM_OK)
        status = ccomm_comm_send(rank->comm, 0, REPORT_TAG, writer.data, bytes);
    cc_writer_free(&writer);
    if (status == CCOMM_OK)
        status = receive_with_retries(rank, 0, CODE_TAG, code, sizeof *code, 2 * TRIES);
    if (status != CCOMM_OK)
        info_error(&rank->report, "no answer from rank 0: %s", ccomm_last_error());
    return status == CCOMM_OK;
}
