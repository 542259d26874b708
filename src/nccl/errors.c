#include "errors.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../base/atfork.h"
#include "../base/parse.h"
#include "settings.h"

enum {
    PATH_BYTES = 4096,
    LINE_BYTES = 2304,
    UNOPENED = -1,
};

static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;
static int output = UNOPENED;
static char opened_path[PATH_BYTES];

static void close_output(void)
{
    if (output != UNOPENED && output != STDERR_FILENO)
        close(output);
    output = UNOPENED;
}

/* A child opens the file again, because its name may hold the process's id. */
CC_IN_FORKED_CHILD(reopen_output)
{
    cc_fork_reset_lock(&output_lock);
    close_output();
}

static bool is_silenced(void)
{
    const char *level = cc_nccl_setting("CCOMM_LOG");
    return level && cc_spells(level, CC_SILENT_SPELLINGS);
}

static bool is_logging(bool errors)
{
    const char *level = cc_nccl_setting("NCCL_DEBUG");
    if (!level || cc_spells(level, "none|" CC_NO_SPELLINGS) || is_silenced())
        return false;
    return !errors || !cc_spells(level, "version");
}

/* As in NCCL, the file is used only from the level WARN on. */
static const char *file_setting(void)
{
    return is_logging(true) ? cc_nccl_setting("NCCL_DEBUG_FILE") : NULL;
}

/* Replaces %h by the host's name up to its first dot, and %p by the process's id. */
static bool expand_path(const char *pattern, char path[PATH_BYTES])
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    host[strcspn(host, ".")] = '\0';
    size_t used = 0;
    for (path[0] = '\0'; *pattern && used < PATH_BYTES; pattern++) {
        int code = pattern[0] == '%' && pattern[1] && strchr("hp%", pattern[1]) ? *++pattern : 0;
        char *end = path + used;
        size_t room = PATH_BYTES - used;
        used += (size_t)(code == 'h'   ? snprintf(end, room, "%s", host)
                         : code == 'p' ? snprintf(end, room, "%d", (int)getpid())
                                       : snprintf(end, room, "%c", *pattern));
    }
    return used < PATH_BYTES;
}

/* Lines are appended, so that ranks which share one file do not overwrite each other's. */
static int open_output(void)
{
    const char *setting = file_setting();
    if (!setting)
        return STDERR_FILENO;
    char pattern[PATH_BYTES];
    char path[PATH_BYTES];
    errno = EINVAL;
    int file = -1;
    if (cc_parse_path("NCCL_DEBUG_FILE", setting, pattern, sizeof pattern) == CCOMM_OK &&
        expand_path(pattern, path)) {
        bool is_new = strcmp(path, opened_path) != 0 && strncmp(path, "/dev/", 5) != 0;
        file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (is_new ? O_TRUNC : 0), 0666);
        memcpy(opened_path, path, sizeof path);
    }
    if (file >= 0)
        return file;
    fprintf(stderr,
            "ccomm[%d] warning: NCCL_DEBUG_FILE is \"%s\", which cannot be opened (%s), so the log "
            "goes to standard error: correct it\n",
            (int)getpid(), setting, strerror(errno));
    return STDERR_FILENO;
}

static void write_line(const char *label, const char *text)
{
    pthread_mutex_lock(&output_lock);
    if (output == UNOPENED)
        output = open_output();
    dprintf(output, "ccomm[%d] %s %s\n", (int)getpid(), label, text);
    pthread_mutex_unlock(&output_lock);
}

void cc_nccl_log_version(void)
{
    static atomic_bool has_logged;
    if (!is_logging(false) || atomic_exchange(&has_logged, true))
        return;
    char text[128];
    snprintf(text, sizeof text, "version %d.%d.%d, served by ccomm %s", NCCL_VERSION_CODE / 10000,
             NCCL_VERSION_CODE / 100 % 100, NCCL_VERSION_CODE % 100, ccomm_version());
    write_line("NCCL", text);
}

static void log_error(const char *text)
{
    if (is_logging(true))
        write_line("NCCL WARN", text);
}

void cc_nccl_warn(const char *format, ...)
{
    if (is_silenced())
        return;
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    write_line("warning:", text);
}

static void log_for_context(void *data, ccomm_log_level_t level, const char *message)
{
    (void)data;
    static const char *const labels[] = {
        [CCOMM_LOG_ERROR] = "error:",
        [CCOMM_LOG_WARN] = "warning:",
        [CCOMM_LOG_INFO] = "info:",
        [CCOMM_LOG_DEBUG] = "debug:",
    };
    write_line(labels[level], message);
}

ccomm_log_fn cc_nccl_log_callback(void)
{
    return file_setting() ? log_for_context : NULL;
}

/* The level is read anew for every line, so only the file needs to be opened again. */
void ncclResetDebugInit(void)
{
    pthread_mutex_lock(&output_lock);
    close_output();
    pthread_mutex_unlock(&output_lock);
}
CC_NCCL_PROFILING_NAME(ncclResetDebugInit);

extern __typeof__(ncclResetDebugInit) ncclResetDebugInitInternal
    __attribute__((alias("ncclResetDebugInit")));

enum {
    TEXT_BYTES = sizeof(((cc_nccl_failure_t *)0)->text),
    REPORT_BYTES = TEXT_BYTES + 64,
};

static _Thread_local char description[TEXT_BYTES];
static _Thread_local char thread_last_error[REPORT_BYTES];
static _Thread_local bool has_reported;

static pthread_mutex_t last_error_lock = PTHREAD_MUTEX_INITIALIZER;
static char process_last_error[REPORT_BYTES];

CC_IN_FORKED_CHILD(reset_last_error_lock)
{
    cc_fork_reset_lock(&last_error_lock);
}

void cc_nccl_describe(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

static ncclResult_t result_of(ccomm_status_t status)
{
    switch (status) {
    case CCOMM_OK:
        return ncclSuccess;
    case CCOMM_PENDING:
        return ncclInProgress;
    case CCOMM_ERR_INVALID:
    case CCOMM_ERR_RANGE:
        return ncclInvalidArgument;
    case CCOMM_ERR_ABORTED:
    case CCOMM_ERR_MISMATCH:
    case CCOMM_ERR_UNSUPPORTED:
    case CCOMM_ERR_LIMIT:
        return ncclInvalidUsage;
    case CCOMM_ERR_TIMEOUT:
    case CCOMM_ERR_PEER_LOST:
    case CCOMM_ERR_LINK:
        return ncclRemoteError;
    case CCOMM_ERR_NO_MEMORY:
    case CCOMM_ERR_SYSTEM:
        return ncclSystemError;
    case CCOMM_ERR_DEVICE:
        return ncclUnhandledCudaError;
    }
    return ncclInternalError;
}

ncclResult_t cc_nccl_check(ccomm_status_t status)
{
    ncclResult_t result = result_of(status);
    if (cc_nccl_is_error(result)) {
        /* The text is copied first, because reading nccl.conf may overwrite ccomm's last error. */
        char text[TEXT_BYTES];
        snprintf(text, sizeof text, "%s", ccomm_last_error());
        cc_nccl_rename_settings(text, description, sizeof description);
    }
    return result;
}

void cc_nccl_failure_keep(cc_nccl_failure_t *failure, ncclResult_t result)
{
    if (failure->result != ncclSuccess || !cc_nccl_is_error(result))
        return;
    failure->result = result;
    memcpy(failure->text, description, sizeof failure->text);
}

ncclResult_t cc_nccl_failure_raise(const cc_nccl_failure_t *failure)
{
    if (failure->result != ncclSuccess)
        memcpy(description, failure->text, sizeof description);
    return failure->result;
}

void cc_nccl_set_last_error(const char *function)
{
    snprintf(thread_last_error, sizeof thread_last_error, "%s: %s", function, description);
    has_reported = true;
    pthread_mutex_lock(&last_error_lock);
    memcpy(process_last_error, thread_last_error, sizeof process_last_error);
    pthread_mutex_unlock(&last_error_lock);
}

ncclResult_t cc_nccl_report(const char *function, ncclResult_t result)
{
    if (!cc_nccl_is_error(result))
        return result;
    cc_nccl_set_last_error(function);
    log_error(thread_last_error);
    return result;
}

const char *cc_nccl_last_error(void)
{
    if (!has_reported) {
        pthread_mutex_lock(&last_error_lock);
        memcpy(thread_last_error, process_last_error, sizeof thread_last_error);
        pthread_mutex_unlock(&last_error_lock);
    }
    return thread_last_error;
}

ncclResult_t ncclGetVersion(int *version)
{
    if (!version)
        return cc_nccl_report(__func__, cc_nccl_fail_null("version"));
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclGetVersion);

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const names[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "unhandled cuda error (NCCL_DEBUG=WARN prints the cause)",
        [ncclSystemError] = "unhandled system error (NCCL_DEBUG=WARN prints the cause)",
        [ncclInternalError] = "internal error (NCCL_DEBUG=WARN prints the cause)",
        [ncclInvalidArgument] = "invalid argument (NCCL_DEBUG=WARN prints the cause)",
        [ncclInvalidUsage] = "invalid usage (NCCL_DEBUG=WARN prints the cause)",
        [ncclRemoteError] = "a remote rank was lost or late, or the network failed",
        [ncclInProgress] = "operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? names[result] : "unknown result code";
}
CC_NCCL_PROFILING_NAME(ncclGetErrorString);
