/* Logging, to standard error or to the application's callback. */
#ifndef CC_BASE_LOG_H
#define CC_BASE_LOG_H

#include <ccomm/context.h>

#include <stdatomic.h>

#include "base/status.h"

typedef struct cc_logger {
    ccomm_log_level_t level;
    ccomm_log_fn write; /* Null means standard error. */
    void *data;
    /* Leaves out the level CCOMM_LOG_ERROR, whose lines repeat what a status tells the caller. */
    bool omits_errors;
    /* Has a bit for each cc_fallback_t that was logged. If null, one word serves the process. */
    atomic_uint *fallbacks_logged;
} cc_logger_t;

/* The ways in which a job can get something slower than it asked for, and still succeed. */
typedef enum cc_fallback {
    CC_FALLBACK_NO_GPU,
    CC_FALLBACK_SPLIT_HOST,
    CC_FALLBACK_UNMAPPED_PAIR,
    CC_FALLBACK_UNMAPPED_HOST_MEMORY,
    CC_FALLBACK_UNMAPPED_GPU_MEMORY,
    CC_FALLBACK_NO_RDMA,
    CC_FALLBACK_ABSENT_NIC,
    CC_FALLBACK_UNUSABLE_NIC,
    CC_FALLBACK_UNREGISTERED_HOST_MEMORY,
    CC_FALLBACK_UNREGISTERED_GPU_MEMORY,
    CC_FALLBACK_STRICT_ORDERING,
    CC_FALLBACK_SHARED_QUEUE,
    CC_FALLBACK_SHALLOW_QUEUE,
    CC_FALLBACK_UNPINNED_PROXY,
    CC_FALLBACK_UNMAPPED_IN_PROXY,
} cc_fallback_t;

/* A null or zeroed logger is silent. */
void cc_log(const cc_logger_t *logger, ccomm_log_level_t level, const char *format, ...)
    CC_PRINTF(3);

/* Warns of a fall-back the first time that it happens. Give its cause and its remedy. */
void cc_warn_once(const cc_logger_t *logger, cc_fallback_t fallback, const char *format, ...)
    CC_PRINTF(3);

#endif
