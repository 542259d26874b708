/* The function that diagnoses a failure describes it here; its callers pass the status up. */
#ifndef CC_BASE_STATUS_H
#define CC_BASE_STATUS_H

#include <ccomm/status.h>

enum {
    CC_MESSAGE_BYTES = 640
};

#define CC_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Sets this thread's error text. The arguments may include ccomm_last_error(). Keeps errno. */
void cc_describe(const char *format, ...) CC_PRINTF(1);

/* A macro, so that analysers see which status comes back. */
#define cc_fail(status, ...) (cc_describe(__VA_ARGS__), (ccomm_status_t)(status))

#define cc_fail_no_memory(what) cc_fail(CCOMM_ERR_NO_MEMORY, "out of host memory for %s", what)
#define cc_fail_null(name) cc_fail(CCOMM_ERR_INVALID, "%s: `%s` is null", __func__, name)

/* Appends errno's text, and the remedy if it has a usual one. */
void cc_describe_errno(const char *format, ...) CC_PRINTF(1);

#define cc_fail_errno(...) (cc_describe_errno(__VA_ARGS__), CCOMM_ERR_SYSTEM)

/* A failure that is kept for later, or for another thread. Only the first one is kept. */
typedef struct cc_failure {
    ccomm_status_t status;
    char message[CC_MESSAGE_BYTES];
} cc_failure_t;

/* Keeps `status` with this thread's error text, unless it is CCOMM_OK or one is already kept. */
void cc_failure_keep(cc_failure_t *failure, ccomm_status_t status);

/* Returns the kept status, and makes its text this thread's. */
ccomm_status_t cc_failure_raise(const cc_failure_t *failure);

#endif
