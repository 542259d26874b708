#include "log.h"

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

/* The file's name may hold the process's id. */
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

void log_error(const char *text)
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

/* The level is read whenever there is something to log, so only the file must be found again. */
void ncclResetDebugInit(void)
{
    pthread_mutex_lock(&output_lock);
    close_output();
    pthread_mutex_unlock(&output_lock);
}
CC_NCCL_PROFILING_NAME(ncclResetDebugInit);

extern __typeof__(ncclResetDebugInit) ncclResetDebugInitInternal
    __attribute__((alias("ncclResetDebugInit")));
