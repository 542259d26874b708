#include "rank.h"

#include <stdlib.h>

bool info_open_device(info_rank_t *rank, int index, info_report_t *errors)
{
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_kind = rank->options->device;
    config.device_index = index;
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    if (!info_ok(errors, ccomm_context_create(&config, &rank->context)) ||
        !info_ok(errors, ccomm_context_info(rank->context, &info)))
        return false;
    rank->on_gpu = info.device_kind != CCOMM_DEVICE_CPU;
    rank->on_cuda = info.device_kind == CCOMM_DEVICE_CUDA;
    return true;
}

static void join(info_rank_t *rank)
{
    ccomm_comm_config_t config = CCOMM_COMM_CONFIG_INIT;
    if (rank->id) {
        config.id = rank->id;
        config.rank = rank->number;
        config.size = rank->size;
    }
    info_ok(&rank->report, ccomm_comm_create(rank->context, &config, &rank->comm));
}

static int print_and_judge(info_rank_t *rank, bool has_all_reports)
{
    info_join_ends(rank, has_all_reports);
    bool printed = info_print(rank);
    bool passed = rank->report.sections[INFO_ERRORS].count == 0 &&
                  info_count_failed_pairs(&rank->report) == 0;
    return printed && passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

int info_run_rank(info_rank_t *rank)
{
    if (rank->context && (rank->launcher || rank->id))
        join(rank);
    if (rank->context)
        info_inspect_hardware(rank);
    info_warn_of_limits(rank);
    if (rank->comm)
        info_try_pairs(rank);

    int code = EXIT_FAILURE;
    if (rank->number == 0 && rank->comm) {
        info_gather_reports(rank);
        code = print_and_judge(rank, true);
        /* Only now, because a launcher ends all ranks once one of them has failed. */
        info_send_exit_code(rank, code);
    } else if (!rank->comm || !info_send_report(rank, &code)) {
        /* A process that cannot reach rank 0 says for itself what it found. */
        if (rank->number == 0 || rank->launcher)
            code = print_and_judge(rank, false);
    }
    ccomm_context_destroy(rank->context);
    info_report_free(&rank->report);
    return code;
}
