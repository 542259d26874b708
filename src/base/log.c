#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static bool is_wanted(const cc_logger_t *logger, ccomm_log_level_t level)
{
    return logger && level <= logger->level && !(level == CCOMM_LOG_ERROR && logger->omits_errors);
}

static void write_line(const cc_logger_t *logger, ccomm_log_level_t level, const char *format,
                       va_list arguments)
{
    static const char *const labels[] = {
        [CCOMM_LOG_ERROR] = "error",
        [CCOMM_LOG_WARN] = "warning",
        [CCOMM_LOG_INFO] = "info",
        [CCOMM_LOG_DEBUG] = "debug",
    };
    /* A line often holds a whole error text, and a remedy after it. */
    char text[2 * CC_MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, arguments);

    if (logger->write)
        logger->write(logger->data, level, text);
    else
        fprintf(stderr, "ccomm[%d] %s: %s\n", (int)getpid(), labels[level], text);
}

void cc_log(const cc_logger_t *logger, ccomm_log_level_t level, const char *format, ...)
{
    if (!is_wanted(logger, level))
        return;
    va_list arguments;
    va_start(arguments, format);
    write_line(logger, level, format, arguments);
    va_end(arguments);
}

void cc_warn_once(const cc_logger_t *logger, cc_fallback_t fallback, const char *format, ...)
{
    static atomic_uint logged_by_process;
    if (!is_wanted(logger, CCOMM_LOG_WARN))
        return;
    atomic_uint *logged = logger->fallbacks_logged ? logger->fallbacks_logged : &logged_by_process;
    unsigned bit = 1u << fallback;
    /* The plain load comes first because the proxy can get here for every request. */
    if ((atomic_load(logged) & bit) || (atomic_fetch_or(logged, bit) & bit))
        return;
    va_list arguments;
    va_start(arguments, format);
    write_line(logger, CCOMM_LOG_WARN, format, arguments);
    va_end(arguments);
}
