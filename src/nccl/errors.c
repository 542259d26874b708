#include "errors.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "../base/atfork.h"
#include "log.h"
#include "settings.h"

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
        /* Reading the settings' files may itself set ccomm's text. */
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
