/* What libccomm_nccl needs beyond the public API. It can call these, since it links statically. */
#ifndef CC_COLLECTIVES_NCCL_SUPPORT_H
#define CC_COLLECTIVES_NCCL_SUPPORT_H

#include <ccomm/collectives.h>

/* Gives the scratch's size for a config that leaves it to CCOMM_COLL_SCRATCH or the default. */
ccomm_status_t cc_coll_read_scratch(size_t *scratch_bytes);

/*
 * A rank's sends to itself pair up, in order, with its receives from itself. This gives the index
 * of the first that has no counterpart of the same length, or `count` if all have one.
 */
size_t cc_coll_find_unpaired_self_transfer(const ccomm_coll_transfer_t *transfers, size_t count,
                                           int rank);

/*
 * ccomm_coll_deregister() for a local region, in two steps. The first waits for nothing, and keeps
 * later calls from using the region. The second waits only for a call that is running, and other
 * threads can make calls meanwhile.
 */
void cc_coll_hide_local(ccomm_coll_t *handle, const ccomm_memory_t *memory);
ccomm_status_t cc_coll_deregister_local(ccomm_coll_t *handle, const ccomm_memory_t *memory);

#endif
