/* One rank's life, and the steps of it. Each step adds what it finds to the rank's report. */
#ifndef INFO_RANK_H
#define INFO_RANK_H

#include <ccomm/ccomm.h>

#include "report.h"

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

/* rank.c. Gives the rank a context on device `index`, or reports why it cannot. */
bool info_open_device(info_rank_t *rank, int index, info_report_t *errors);

/* rank.c. Runs a rank, prints if that falls to it, and returns an exit status. */
int info_run_rank(info_rank_t *rank);

/* environment.c. The first lists the settings, and must precede any change to them. */
void info_read_environment(info_report_t *report);
void info_warn_of_limits(info_rank_t *rank);

/* hardware.c */
void info_inspect_hardware(info_rank_t *rank);

/* pairs.c. Connects to every peer, and adds a row of INFO_ENDS for each. */
void info_try_pairs(info_rank_t *rank);

/* pairs.c. Makes the rows of INFO_PAIRS from the ends that the report has. */
void info_join_ends(info_rank_t *rank, bool has_all_reports);

/* gather.c. Rank 0 takes the others' rows, and afterwards tells them the exit status. */
void info_gather_reports(info_rank_t *rank);
void info_send_exit_code(info_rank_t *rank, int code);

/* gather.c. For the other ranks. Returns false unless rank 0 answered with a `code`. */
bool info_send_report(info_rank_t *rank, int *code);

/* print.c. Returns false if standard output failed. */
bool info_print(const info_rank_t *rank);

#endif
