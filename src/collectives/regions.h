/* The regions that peers may write results into. Each has the same index on all ranks. */
#ifndef CC_COLLECTIVES_REGIONS_H
#define CC_COLLECTIVES_REGIONS_H

#include "object.h"

/* Closes a region's imports, if it has any, and empties it. */
void cc_coll_close_region(const cc_coll_t *coll, cc_coll_region_t *region);

/* Posts the requests that share `mine` with a peer, and import the region that it shares. */
ccomm_status_t cc_coll_post_share_and_import(ccomm_setup_t *setup, int peer, ccomm_memory_t *mine,
                                             ccomm_memory_t **theirs);

/* Tells a plan which region holds its output of `bytes`. */
void cc_coll_find_region(const cc_coll_t *coll, size_t bytes, ccomm_plan_t *plan);

#endif
