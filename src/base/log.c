#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void cc_log(const cc_logger_t *logger, ccomm_log_level_t level, const char *format, ...)
{
    static const char *const labels[] = {
        [CCOMM_LOG_ERROR] = "error",
        [CCOMM_LOG_WARN] = "warning",
        [CCOMM_LOG_INFO] = "info",
        [CCOMM_LOG_DEBUG] = "debug",
    };
    if (!logger || level > logger->level)
        return;

    char text[CC_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    if (logger->write)
        logger->write(logger->data, level, text);
    else
        fprintf(stderr, "ccomm[%d] %s: %s\n", (int)getpid(), labels[level], text);
}
