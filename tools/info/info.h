/*
 * ccomm-info shows what a job would get on this machine. Each rank inspects its environment and its
 * hardware, and connects to every peer. What it finds goes into its report, as rows of text in
 * sections. Rank 0 gathers the reports and prints them. docs/diagnosing.md has the format.
 */
#ifndef INFO_INFO_H
#define INFO_INFO_H

#include <ccomm/ccomm.h>

#include "base/status.h"

typedef enum info_section {
    INFO_DEVICES,
    INFO_NICS,
    INFO_PAIRS,
    INFO_SETTINGS,
    INFO_WARNINGS,
    INFO_ERRORS,
    INFO_ENDS, /* One rank's view of a pair. Two of them make a row of INFO_PAIRS. */
    INFO_SECTIONS,
} info_section_t;

/* The cells of each section. A row's first is always its rank. */
enum {
    INFO_RANK,
    INFO_MAX_CELLS = 9
};
enum {
    DEVICE_HOST = 1,
    DEVICE_NODE,
    DEVICE_GPU,
    DEVICE_NAME,
    DEVICE_PCI,
    DEVICE_GPUDIRECT,
    DEVICE_NIC,
    DEVICE_NOTE
};
enum {
    NIC_DEVICE = 1,
    NIC_PORT,
    NIC_TYPE,
    NIC_GIGABITS,
    NIC_GID_INDEX,
    NIC_GID,
    NIC_PROBLEM
};
enum {
    PAIR_PEER = 1,
    PAIR_PEER_ACCESS,
    PAIR_LINK,
    PAIR_CHECK,
    PAIR_REASON,
    PAIR_FAILURE
};
enum {
    SETTING_NAME = 1,
    SETTING_VALUE,
    SETTING_IS_SET
};
enum {
    WARNING_ID = 1,
    WARNING_PROBLEM,
    WARNING_REMEDY
};
enum {
    ERROR_MESSAGE = 1
};

typedef struct info_row {
    char *cells[INFO_MAX_CELLS]; /* Null where there is no value. */
} info_row_t;

typedef struct info_rows {
    info_row_t *each;
    size_t count;
    size_t capacity;
} info_rows_t;

/* It starts as zeros, except for `rank`, which is the rank that writes it. */
typedef struct info_report {
    int rank;
    info_rows_t sections[INFO_SECTIONS];
} info_report_t;

/* Adds a row. The pointer is valid until the next row is added to that section. */
info_row_t *info_add_row(info_report_t *report, info_section_t section);

/* An argument may be the cell's earlier text. */
void info_set(info_row_t *row, int cell, const char *format, ...) CC_PRINTF(3);
void info_set_flag(info_row_t *row, int cell, bool flag);

/* Adds a clause to what the cell says. */
void info_append(info_row_t *row, int cell, const char *format, ...) CC_PRINTF(3);

/* Gives an empty text in place of null. */
const char *info_cell(const info_row_t *row, int cell);
int info_number(const info_row_t *row, int cell);

void info_warn(info_report_t *report, const char *id, const char *remedy, const char *problem, ...)
    CC_PRINTF(4);
void info_error(info_report_t *report, const char *format, ...) CC_PRINTF(2);

/* Returns whether `status` is CCOMM_OK. If not, it adds the library's error text to the report. */
bool info_ok(info_report_t *report, ccomm_status_t status);

size_t info_count_failed_pairs(const info_report_t *report);

void info_row_free(info_row_t *row);
void info_report_free(info_report_t *report);

/* Gives zeroed memory. Running out of memory ends the program. */
void *info_allocate(size_t count, size_t bytes);

/* One rank's life, and the steps of it. Each step adds what it finds to the rank's report. */

typedef struct info_options {
    ccomm_device_kind_t device; /* CCOMM_DEVICE_AUTO or CCOMM_DEVICE_CPU. */
    bool needs_gpu;
    int ranks; /* 0 if it was not given. */
    bool check;
    bool json;
} info_options_t;

typedef struct info_rank {
    const info_options_t *options;
    const char *launcher; /* Null if the ranks are this program's threads. */
    const ccomm_id_t *id; /* Null under a launcher. */
    int number;
    int size;
    ccomm_context_t *context;
    ccomm_comm_t *comm;
    bool has_nic;
    bool on_gpu;
    bool on_cuda;
    info_report_t report;
} info_rank_t;

/* environment.c. The first lists the settings, and must run before the program changes any. */
void info_read_environment(info_report_t *report);
void info_warn_of_limits(info_rank_t *rank);

/* hardware.c */
void info_inspect_hardware(info_rank_t *rank);

/* pairs.c. Connects to every peer, and adds a row of INFO_ENDS for each. */
void info_try_pairs(info_rank_t *rank);

/* pairs.c. Makes each row of INFO_PAIRS from its two ranks' rows of INFO_ENDS. */
void info_join_ends(info_rank_t *rank, bool has_all_reports);

/* report.c. Rank 0 gathers the other ranks' rows, and afterwards sends them the exit status. */
void info_gather_reports(info_rank_t *rank);
void info_send_exit_code(info_rank_t *rank, int code);

/*
 * report.c. The other ranks send their rows, and wait for the exit status in `code`. It returns
 * false if rank 0 did not answer.
 */
bool info_send_report(info_rank_t *rank, int *code);

/* print.c. Returns false if standard output failed. */
bool info_print(const info_rank_t *rank);

#endif
