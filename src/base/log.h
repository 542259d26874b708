#ifndef CC_BASE_LOG_H
#define CC_BASE_LOG_H

#include <ccomm/context.h>

#include "base/status.h"

typedef struct cc_logger {
    ccomm_log_level_t level;
    ccomm_log_fn write; /* Null means standard error. */
    void *data;
} cc_logger_t;

/* A null or zeroed logger is silent. */
void cc_log(const cc_logger_t *logger, ccomm_log_level_t level, const char *format, ...)
    CC_PRINTF(3);

#endif
