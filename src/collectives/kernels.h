#ifndef CC_COLLECTIVES_KERNELS_H
#define CC_COLLECTIVES_KERNELS_H

typedef enum cc_coll_kernel {
    CC_COLL_SHORT, /* These six take a cc_coll_launch_t. */
    CC_COLL_SHORT_IN_TWO_HOPS,
    CC_COLL_IN_PACKETS,
    CC_COLL_IN_DENSE_PACKETS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_SLOTS,
    CC_COLL_TRANSFER, /* These two take a cc_coll_p2p_t. */
    CC_COLL_SKIP,
    CC_COLL_STORE_ENTRIES, /* Takes one too, and copies its `entries` to its `table`. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

const void *cc_coll_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel);

#endif
