/*
 * Error texts, and the log that NCCL_DEBUG and NCCL_DEBUG_FILE ask for.
 *
 * The function that diagnoses a failure describes it, in a buffer of its thread, and its callers
 * pass the result up. The exported function then reports it, which makes it the last error and logs
 * it.
 */
#ifndef CC_NCCL_ERRORS_H
#define CC_NCCL_ERRORS_H

#include <ccomm/context.h>
#include <ccomm/status.h>

#include "types.h"

#include "functions.h"

/* A result with its description, kept for another thread or a later call. */
typedef struct cc_nccl_failure {
    ncclResult_t result;
    char text[1024];
} cc_nccl_failure_t;

__attribute__((format(printf, 1, 2))) void cc_nccl_describe(const char *format, ...);

/* Macros, so that analysers see which result comes back. */
#define cc_nccl_fail(result, ...) (cc_nccl_describe(__VA_ARGS__), (ncclResult_t)(result))
#define cc_nccl_fail_null(name) cc_nccl_fail(ncclInvalidArgument, "`%s` is null", name)
#define cc_nccl_fail_no_memory() cc_nccl_fail(ncclSystemError, "out of host memory")

/* Translates the status of a ccomm call. An error's text becomes this thread's description. */
ncclResult_t cc_nccl_check(ccomm_status_t status);

static inline bool cc_nccl_is_error(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

/* Keeps an error with this thread's description, unless `failure` holds one already. */
void cc_nccl_failure_keep(cc_nccl_failure_t *failure, ncclResult_t result);

/* Gives the kept result, and makes its text this thread's description. */
ncclResult_t cc_nccl_failure_raise(const cc_nccl_failure_t *failure);

/* Passes a result on. An error becomes the last one, and is logged if NCCL_DEBUG asks for it. */
ncclResult_t cc_nccl_report(const char *function, ncclResult_t result);

/*
 * Makes the description the last error without logging it, for an error that is polled repeatedly.
 */
void cc_nccl_set_last_error(const char *function);

/* This thread's last reported error, or if it has none, the process's. */
const char *cc_nccl_last_error(void);

/* Says once which library this is, at any level of NCCL_DEBUG. */
void cc_nccl_log_version(void);

/* Prints a problem that no call returns. Like ccomm's own warnings, it is printed by default. */
__attribute__((format(printf, 1, 2))) void cc_nccl_warn(const char *format, ...);

/* Gives the callback that sends a context's log to NCCL_DEBUG_FILE, or null if there is no file. */
ccomm_log_fn cc_nccl_log_callback(void);

#endif
