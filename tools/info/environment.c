/* Lists the settings, and warns of misspelt variables and of limits that would slow a job. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/settings.h"
#include "collectives/config.h"
#include "info.h"

#define PREFIX "CCOMM_"
#define LINUX_MEMLOCK ((rlim_t)8 << 20)
#define AMPLE_MEMLOCK ((rlim_t)4 << 30)

enum {
    LONGEST_NAME = 64,
    MOST_TYPOS = 3,
    LEAST_STEM = sizeof PREFIX - 1 + 4,
    USUAL_WORK_QUEUES = 8,
};

/* These are the settings that the core library does not read. A test finds any that is missing. */
static const char *const other_settings[][2] = {
    {"CCOMM_COLL_ALGORITHM", "auto"},     {"CCOMM_COLL_BLOCKS", ""},
    {"CCOMM_COLL_DEPENDENT_LAUNCH", "1"}, {"CCOMM_COLL_GRAPH_MIXING", "1"},
    {"CCOMM_COLL_SCRATCH", "64MiB"},      {"CCOMM_COLL_TUNING", ""},
    {"CCOMM_NCCL_REGISTER_WAIT", "0"},    {"CCOMM_NCCL_SYSTEM_CONF", "/etc/nccl.conf"},
    {"CUDA_DEVICE_MAX_CONNECTIONS", "8"}, {"CUDA_MODULE_LOADING", "LAZY"},
    {"CUDA_VISIBLE_DEVICES", ""},
};

static void list_setting(info_report_t *report, const char *name, const char *fallback)
{
    const char *value = cc_getenv(name);
    info_row_t *row = info_add_row(report, INFO_SETTINGS);
    info_set(row, SETTING_NAME, "%s", name);
    info_set_flag(row, SETTING_IS_SET, value != NULL);
    /* Reports get pasted into public places. */
    if (value && strcmp(name, "CCOMM_TOKEN") == 0)
        value = "(hidden)";
    if (value || *fallback)
        info_set(row, SETTING_VALUE, "%s", value ? value : fallback);
}

static size_t smaller(size_t first, size_t second)
{
    return first < second ? first : second;
}

/* Levenshtein's distance, without regard to case. `known` is in capitals. */
static size_t count_typos(const char *typed, const char *known)
{
    size_t length = strnlen(known, LONGEST_NAME);
    size_t costs[LONGEST_NAME + 1];
    for (size_t i = 0; i <= length; i++)
        costs[i] = i;
    for (; *typed; typed++) {
        size_t diagonal = costs[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (toupper((unsigned char)*typed) != known[i - 1]);
            diagonal = costs[i];
            costs[i] = smaller(replaced, smaller(costs[i], costs[i - 1]) + 1);
        }
    }
    return costs[length];
}

/* Finds the setting that starts most like a guessed name, such as CCOMM_TRACE, or gives null. */
static const char *find_same_stem(const info_rows_t *settings, const char *name)
{
    const char *found = NULL;
    size_t stem = LEAST_STEM;
    for (size_t i = 0; i < settings->count; i++) {
        const char *known = info_cell(&settings->each[i], SETTING_NAME);
        for (; stem <= strlen(known) && strncasecmp(name, known, stem) == 0; stem++)
            found = known;
    }
    return found;
}

static void check_spelling(info_report_t *report, const char *name)
{
    const info_rows_t *settings = &report->sections[INFO_SETTINGS];
    const char *nearest = NULL;
    size_t fewest = MOST_TYPOS + 1;
    for (size_t i = 0; i < settings->count; i++) {
        const char *known = info_cell(&settings->each[i], SETTING_NAME);
        if (strcmp(name, known) == 0)
            return;
        size_t typos = count_typos(name, known);
        if (typos < fewest && strncmp(known, PREFIX, strlen(PREFIX)) == 0) {
            fewest = typos;
            nearest = known;
        }
    }
    /*
     * A name without the prefix counts only if it is one typo away, as CCOM_LINK is. Other
     * programs' variables differ by more.
     */
    if (strncasecmp(name, PREFIX, strlen(PREFIX)) != 0 && fewest > 1)
        return;
    char remedy[LONGEST_NAME + 32] = "unset it, or find the name that you meant under Settings";
    nearest = nearest ? nearest : find_same_stem(settings, name);
    if (nearest)
        snprintf(remedy, sizeof remedy, "rename it %s, if you meant that", nearest);
    info_warn(report, "unknown_variable", remedy, "%s is not a setting, so it has no effect", name);
}

void info_read_environment(info_report_t *report)
{
    const char *name;
    const char *fallback;
    for (size_t i = 0; cc_settings_describe(i, &name, &fallback); i++)
        list_setting(report, name, fallback);
    for (size_t i = 0; i < sizeof other_settings / sizeof *other_settings; i++)
        list_setting(report, other_settings[i][0], other_settings[i][1]);
    ccomm_coll_config_t config;
    info_ok(report, cc_coll_read_config(NULL, &config));

    for (char **entry = environ; *entry; entry++) {
        char variable[2 * LONGEST_NAME];
        snprintf(variable, sizeof variable, "%.*s", (int)strcspn(*entry, "="), *entry);
        check_spelling(report, variable);
    }
}

/* A variable that is set gets its warning even without a GPU, since a login node may pass it on. */
static void check_cuda(info_rank_t *rank)
{
    const char *loading = cc_getenv("CUDA_MODULE_LOADING");
    if (loading ? strcmp(loading, "EAGER") != 0 : rank->on_cuda)
        info_warn(&rank->report, "lazy_loading",
                  "export CUDA_MODULE_LOADING=EAGER, or launch every kernel once beforehand",
                  "CUDA's loading is lazy: a kernel's first launch waits for running kernels, and "
                  "stalls the proxy, so one that awaits a peer can time out");

    const char *text = cc_getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    int64_t queues;
    if (text && cc_parse_integer("", text, 1, USUAL_WORK_QUEUES - 1, &queues) == CCOMM_OK)
        info_warn(&rank->report, "few_work_queues",
                  "export CUDA_DEVICE_MAX_CONNECTIONS=32, or keep ports' data and signals in host "
                  "memory",
                  "CUDA_DEVICE_MAX_CONNECTIONS is %d: with %s, a port's copy can be queued behind "
                  "the kernel that waits for it",
                  (int)queues, queues == 1 ? "a single work queue" : "so few work queues");
}

static void check_memlock(info_rank_t *rank)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur < (rank->has_nic ? AMPLE_MEMLOCK : LINUX_MEMLOCK))
        info_warn(&rank->report, "low_memlock",
                  "`ulimit -l unlimited` where the ranks start, or Docker's `--ulimit memlock=-1`",
                  "the memlock limit is %llu KiB: a NIC cannot register more host memory than "
                  "that, and the rest goes by tcp",
                  (unsigned long long)limit.rlim_cur >> 10);
}

void info_warn_of_limits(info_rank_t *rank)
{
    check_cuda(rank);
    check_memlock(rank);
}
