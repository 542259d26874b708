/* The library's kernels. */
#ifndef CC_COLLECTIVES_KERNELS_H
#define CC_COLLECTIVES_KERNELS_H

#include <ccomm/device.h>

#include "executor.h"
#include "moe_layout.h"

typedef enum cc_coll_kernel {
    CC_COLL_SHORT, /* These take a cc_coll_launch_t. */
    CC_COLL_SHORT_WITH_NORM,
    CC_COLL_IN_PACKETS,
    CC_COLL_IN_DENSE_PACKETS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_SLOTS,
    CC_COLL_TRANSFER, /* It takes a cc_coll_p2p_t. */
    CC_COLL_MOE,      /* One for each half, which takes a cc_moe_launch_t. */
    /* These take a cc_coll_p2p_t too. Unlike the others, they never start early. */
    CC_COLL_SKIP = CC_COLL_MOE + CC_MOE_HALVES,
    CC_COLL_STORE_ENTRIES, /* Copies the argument's `entries` to its `table`. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

/* The kernels' blocks have one dimension, and to count with three would delay the first load. */
static __device__ __forceinline__ __attribute__((unused)) ccomm_team_t cc_coll_block_team(void)
{
    ccomm_team_t team = ccomm_team_block();
    team.rank = threadIdx.x;
    team.size = blockDim.x;
    return team;
}

/* Each file of kernels gives its own, and null for the others. */
const void *cc_coll_packet_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_zero_copy_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_moe_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_slot_kernel(cc_coll_kernel_t kernel);

#endif
