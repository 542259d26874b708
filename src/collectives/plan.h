#ifndef CC_COLLECTIVES_PLAN_H
#define CC_COLLECTIVES_PLAN_H

#include "object.h"

/* Checks a call, and chooses its algorithm and grid from facts that all ranks share. */
ccomm_status_t cc_coll_make_plan(const cc_coll_t *coll, const ccomm_coll_call_t *call,
                                 ccomm_plan_t *plan);

#endif
