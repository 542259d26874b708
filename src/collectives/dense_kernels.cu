/* The kernel of dense packets. */
#include <ccomm/collectives/dense_packets.h>

#include "kernels.h"
#include "norm_kernel.h"

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_dense_packets(const __grid_constant__ cc_coll_launch_t launch)
{
    cc_coll_await_turn(&launch);
    cc_coll_prefetch_residual(&launch);
    ccomm_status_t status = ccoll_perform_in_dense_packets(ccomm_team_block(), &launch.plan,
                                                           blockIdx.x, launch.generation);
    cc_coll_normalize_if_asked(&launch, status);
}

const void *cc_coll_dense_kernel(cc_coll_kernel_t kernel)
{
    return kernel == CC_COLL_IN_DENSE_PACKETS ? (const void *)ccomm_collective_in_dense_packets
                                              : NULL;
}
