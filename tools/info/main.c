/*
 * The start of ccomm-info: what each rank does, the command line, and starting the ranks or joining
 * a launcher's.
 */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/thread.h"
#include "info.h"

/* Gives the rank a context on device `index`, or reports why it cannot. */
static bool open_device(info_rank_t *rank, int index, info_report_t *errors)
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

/* Runs a rank, prints if that falls to it, and returns an exit status. */
static int run_rank(info_rank_t *rank)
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
        /*
         * The others get the status only after the report is printed, because a launcher ends all
         * ranks once one of them has failed.
         */
        info_send_exit_code(rank, code);
    } else if (!rank->comm || !info_send_report(rank, &code)) {
        /* A process that cannot reach rank 0 prints its own findings. */
        if (rank->number == 0 || rank->launcher)
            code = print_and_judge(rank, false);
    }
    ccomm_context_destroy(rank->context);
    info_report_free(&rank->report);
    return code;
}

/* The command line, and the start of the ranks. */

enum {
    EXIT_USAGE = 2,
    MAX_OWN_RANKS = 64,
};

typedef struct rank_thread {
    info_rank_t rank;
    pthread_t thread;
} rank_thread_t;

static const char help[] =
    "Usage: ccomm-info [OPTION...]\n"
    "Shows the GPUs, the NICs, the link that each pair of ranks gets, and the settings, and warns\n"
    "of what would slow or stall a job. Under mpirun, torchrun or srun it joins their ranks;\n"
    "otherwise it starts one on each GPU, and at least two.\n\n"
    "  --check                 move checked data between all pairs, and name those that fail\n"
    "  --json                  print one JSON object\n"
    "  --device auto|gpu|cpu   auto takes GPUs if there are any\n"
    "  --ranks N               ranks to start, without a launcher\n"
    "  --version\n\n"
    "Exit status: 0, also with warnings; 1 after an error or a failed pair; 2 after a mistake in\n"
    "the command.";

static _Noreturn void refuse(const char *message)
{
    fprintf(stderr, "ccomm-info: %s\n", message);
    exit(EXIT_USAGE);
}

static void apply(info_options_t *options, int flag, const char *value)
{
    enum {
        AUTO,
        CPU,
        GPU
    };
    static const char *const devices[] = {[AUTO] = "auto", [CPU] = "cpu", [GPU] = "gpu", NULL};
    int device;
    int64_t ranks;
    switch (flag) {
    case 'c':
        options->check = true;
        break;
    case 'd':
        if (cc_parse_choice("--device", value, devices, &device) != CCOMM_OK)
            refuse(ccomm_last_error());
        options->device = device == CPU ? CCOMM_DEVICE_CPU : CCOMM_DEVICE_AUTO;
        options->needs_gpu = device == GPU;
        break;
    case 'h':
        puts(help);
        exit(EXIT_SUCCESS);
    case 'j':
        options->json = true;
        break;
    case 'r':
        if (cc_parse_integer("--ranks", value, 1, MAX_OWN_RANKS, &ranks) != CCOMM_OK)
            refuse(ccomm_last_error());
        options->ranks = (int)ranks;
        break;
    case 'v':
        printf("ccomm %s\n", ccomm_version());
        exit(EXIT_SUCCESS);
    default:
        /* getopt_long() has said what is wrong. */
        refuse("--help lists the options");
    }
}

static info_options_t parse_options(int argc, char **argv)
{
    static const struct option flags[] = {
        {"check", no_argument, NULL, 'c'},
        {"device", required_argument, NULL, 'd'},
        {"help", no_argument, NULL, 'h'},
        {"json", no_argument, NULL, 'j'},
        {"ranks", required_argument, NULL, 'r'},
        {"version", no_argument, NULL, 'v'},
        {NULL, 0, NULL, 0},
    };
    info_options_t options = {.device = CCOMM_DEVICE_AUTO};
    for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;)
        apply(&options, flag, optarg);
    if (optind < argc) {
        cc_describe("\"%s\" is not an option; --help lists them", argv[optind]);
        refuse(ccomm_last_error());
    }
    if (options.check && options.ranks == 1)
        refuse("--check needs a pair of ranks: give --ranks 2 or more");
    return options;
}

static int join_launcher(info_rank_t *rank, const ccomm_launcher_info_t *launcher, int devices)
{
    if (rank->options->ranks != 0 && rank->options->ranks != launcher->size) {
        cc_describe("--ranks is %d, but %s started %d; leave --ranks out", rank->options->ranks,
                    launcher->name, launcher->size);
        refuse(ccomm_last_error());
    }
    rank->launcher = launcher->name;
    rank->size = launcher->size;
    if (devices > 0)
        open_device(rank, launcher->local_rank % devices, &rank->report);
    return run_rank(rank);
}

static void *run_thread(void *rank)
{
    run_rank(rank);
    return NULL;
}

/* A GPU that cannot be opened is an error, and the others go on without it. */
static int open_devices(info_rank_t *first, rank_thread_t *others, int wanted, int devices)
{
    int opened = 0;
    if (devices == 0)
        return 0;
    for (int i = 0; i < wanted; i++) {
        info_rank_t *rank = opened == 0 ? first : &others[opened].rank;
        rank->options = first->options;
        rank->number = rank->report.rank = opened;
        opened += open_device(rank, i % devices, &first->report);
    }
    return opened;
}

static int start_own_ranks(info_rank_t *first, int devices)
{
    setenv("CCOMM_SOCKET_INTERFACE", "lo", false);
    int wanted = first->options->ranks ? first->options->ranks : devices > 2 ? devices : 2;
    rank_thread_t *others = info_allocate((size_t)wanted, sizeof *others);
    first->size = open_devices(first, others, wanted, devices);
    ccomm_id_t id;
    if (first->size > 0 && info_ok(&first->report, ccomm_id_create(&id)))
        first->id = &id;
    for (int i = 1; i < first->size; i++) {
        others[i].rank.id = first->id;
        others[i].rank.size = first->size;
        if (cc_thread_start("ccomm-info", run_thread, &others[i].rank, &others[i].thread)) {
            fprintf(stderr, "ccomm-info: %s; use fewer --ranks\n", ccomm_last_error());
            _exit(EXIT_FAILURE);
        }
    }
    int code = run_rank(first);
    for (int i = 1; i < first->size; i++)
        pthread_join(others[i].thread, NULL);
    first->id = NULL;
    free(others);
    return code;
}

int main(int argc, char **argv)
{
    info_options_t options = parse_options(argc, argv);
    info_rank_t rank = {.options = &options};
    ccomm_launcher_info_t launcher = CCOMM_LAUNCHER_INFO_INIT;
    info_ok(&rank.report, ccomm_launcher_info(&launcher));
    rank.number = rank.report.rank = launcher.rank;
    info_read_environment(&rank.report);

    int devices = 0;
    info_ok(&rank.report, ccomm_device_count(options.device, &devices));
    return launcher.size > 1 ? join_launcher(&rank, &launcher, devices)
                             : start_own_ranks(&rank, devices);
}
