/* Setting this thread's error message, through the core's public API. */
#ifndef CC_COLLECTIVES_FAIL_H
#define CC_COLLECTIVES_FAIL_H

#include <ccomm/status.h>
#include <stdio.h>

/* A macro, so that analysers see which status comes back. */
#define cc_coll_fail(status, ...) (ccomm_set_last_error(__VA_ARGS__), (ccomm_status_t)(status))

#define cc_coll_fail_no_memory() \
    cc_coll_fail(CCOMM_ERR_NO_MEMORY, "out of host memory for the collectives")

enum {
    CC_COLL_ERROR_BYTES = 640
};

/*
 * A copy of this thread's error message. It keeps the message across clean-up, whose calls may fail
 * harmlessly and replace it.
 */
typedef struct cc_coll_error {
    char text[CC_COLL_ERROR_BYTES];
} cc_coll_error_t;

static inline cc_coll_error_t cc_coll_save_error(void)
{
    cc_coll_error_t error;
    snprintf(error.text, sizeof error.text, "%s", ccomm_last_error());
    return error;
}

static inline void cc_coll_restore_error(const cc_coll_error_t *error)
{
    ccomm_set_last_error("%s", error->text);
}

#endif
