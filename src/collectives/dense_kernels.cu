/*
 * The kernels of dense packets. There are two, because one that could run both with and without
 * zero-copy would run out of registers.
 */
#include <ccomm/collectives/dense_packets.h>

#include "executor.h"

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_dense_packets(const __grid_constant__ cc_coll_launch_t launch)
{
    ccoll_perform_in_dense_packets(ccomm_team_block(), &launch.plan, blockIdx.x, launch.generation,
                                   false);
}

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_with_zero_copy(const __grid_constant__ cc_coll_launch_t launch)
{
    ccoll_perform_in_dense_packets(ccomm_team_block(), &launch.plan, blockIdx.x, launch.generation,
                                   true);
}

const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel)
{
    return kernel == CC_COLL_IN_DENSE_PACKETS ? (const void *)ccomm_collective_in_dense_packets
                                              : (const void *)ccomm_collective_with_zero_copy;
}
