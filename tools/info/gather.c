/* Reports go straight to rank 0, not by a collective, so that a rank which is gone costs only its
 * own. */
#include <stdlib.h>
#include <string.h>

#include "base/wire.h"
#include "rank.h"

enum {
    LENGTH_TAG,
    REPORT_TAG,
    CODE_TAG,
};

enum {
    /* A rank that is sound may first have sat out the deadlines of a peer that is not. */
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
