#ifndef CC_COLLECTIVES_CONFIG_H
#define CC_COLLECTIVES_CONFIG_H

#include <ccomm/collectives.h>
#include <linux/limits.h>

/* As cc_sized_read(), but an unknown field is blamed on this library, and not on libccomm. */
ccomm_status_t cc_coll_read_sized(const char *type, const void *given, void *full,
                                  size_t full_bytes);

/* Fills in what the caller left to the environment. `max_blocks` may stay 0. */
ccomm_status_t cc_coll_read_config(const ccomm_coll_config_t *given, ccomm_coll_config_t *config);

/* Gives the path that a config's `tuning_file` stands for, which is empty if there is no file. */
ccomm_status_t cc_coll_read_tuning_path(const char *given, char path[PATH_MAX]);

ccomm_status_t cc_coll_check_algorithm(ccomm_algorithm_t algorithm);

/* `name` says in an error what the text is. */
ccomm_status_t cc_coll_parse_algorithm(const char *name, const char *text,
                                       ccomm_algorithm_t *algorithm);

/* Gives a bit for each algorithm that can serve a collective, on ranks that suit it. */
unsigned cc_coll_algorithms_for(ccomm_collective_t collective);

#endif
