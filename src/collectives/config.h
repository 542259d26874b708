#ifndef CC_COLLECTIVES_CONFIG_H
#define CC_COLLECTIVES_CONFIG_H

#include <ccomm/collectives.h>

/* As cc_sized_read(), but an unknown field is blamed on this library, and not on libccomm. */
ccomm_status_t cc_coll_read_sized(const char *type, const void *given, void *full,
                                  size_t full_bytes);

/* Fills in what the caller left to the environment. `max_blocks` may stay 0. */
ccomm_status_t cc_coll_read_config(const ccomm_coll_config_t *given, ccomm_coll_config_t *config);

ccomm_status_t cc_coll_check_algorithm(ccomm_algorithm_t algorithm);

#endif
