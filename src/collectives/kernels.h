#ifndef CC_COLLECTIVES_KERNELS_H
#define CC_COLLECTIVES_KERNELS_H

typedef enum cc_coll_kernel {
    CC_COLL_IN_PACKETS, /* These four take a ccomm_plan_t. */
    CC_COLL_IN_CELLS,
    CC_COLL_WITH_ZERO_COPY,
    CC_COLL_IN_ROUNDS,
    CC_COLL_TRANSFER, /* Takes a cc_coll_batch_t. */
    CC_COLL_KERNELS,
} cc_coll_kernel_t;

const void *cc_coll_kernel(cc_coll_kernel_t kernel);
const void *cc_coll_cell_kernel(cc_coll_kernel_t kernel);

#endif
