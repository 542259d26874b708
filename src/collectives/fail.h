#ifndef CC_COLLECTIVES_FAIL_H
#define CC_COLLECTIVES_FAIL_H

#include <ccomm/status.h>

/* A macro, so that analysers see which status comes back. */
#define cc_coll_fail(status, ...) (ccomm_set_last_error(__VA_ARGS__), (ccomm_status_t)(status))

#define cc_coll_fail_no_memory() \
    cc_coll_fail(CCOMM_ERR_NO_MEMORY, "out of host memory for the collectives")

#endif
