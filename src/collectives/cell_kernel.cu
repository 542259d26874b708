#include <ccomm/collectives/dense_packets.h>

#include "kernels.h"
#include "runner.h"

/* Two kernels, because one that could do both would run out of registers. */
static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_cells(const __grid_constant__ cc_coll_launch_t launch)
{
    ccoll_perform_in_cells(ccomm_team_block(), &launch.plan, blockIdx.x, launch.ticket, false);
}

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_with_zero_copy(const __grid_constant__ cc_coll_launch_t launch)
{
    ccoll_perform_in_cells(ccomm_team_block(), &launch.plan, blockIdx.x, launch.ticket, true);
}

const void *cc_coll_cell_kernel(cc_coll_kernel_t kernel)
{
    return kernel == CC_COLL_IN_CELLS ? (const void *)ccomm_collective_in_cells
                                      : (const void *)ccomm_collective_with_zero_copy;
}
