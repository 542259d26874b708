#include <ccomm/collectives/dense_packets.h>

#include "kernels.h"
#include "runner.h"

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_cells(const __grid_constant__ ccomm_plan_t plan)
{
    ccoll_perform_in_cells(ccomm_team_block(), &plan, blockIdx.x);
}

const void *cc_coll_cell_kernel(void)
{
    return (const void *)ccomm_collective_in_cells;
}
