/* The host's side of a context's table of outcomes, which collectives/failure.h explains. */
#ifndef CC_COLLECTIVES_OUTCOMES_H
#define CC_COLLECTIVES_OUTCOMES_H

#include "object.h"

/* Gives the object its entry, and its blank plan the table. The first object makes the table. */
ccomm_status_t cc_coll_add_to_failure_table(cc_coll_t *coll);

/* Frees the entry, if it has one. A failure in it counts as seen from now on. */
void cc_coll_remove_from_failure_table(cc_coll_t *coll);

/* What ccomm_coll_error() gives. It also takes the ticket for a launch that follows. */
ccomm_status_t cc_coll_check(cc_coll_t *coll, uint64_t *generation);

#endif
