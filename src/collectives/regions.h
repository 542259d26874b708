/* The regions that peers may write results into. Ranks number them alike, by the order of calls. */
#ifndef CC_COLLECTIVES_REGIONS_H
#define CC_COLLECTIVES_REGIONS_H

#include "object.h"

/* Closes a region's imports, if it has any. */
void cc_coll_forget_region(cc_coll_t *coll, int index);

/* Ends a registration unless `status` is CCOMM_PENDING, undoes a failed one, and passes it on. */
ccomm_status_t cc_coll_settle_region(cc_coll_t *coll, ccomm_status_t status);

/* Tells a plan which region holds its output of `bytes`. */
void cc_coll_find_region(const cc_coll_t *coll, size_t bytes, ccomm_plan_t *plan);

#endif
