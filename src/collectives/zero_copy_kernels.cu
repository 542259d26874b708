/* The kernel of a rank that offers its buffers. It can fall back to any staged algorithm. */
#include <ccomm/collectives/device.h>

#include "kernels.h"
#include "norm_kernel.h"

/* Out of line, so that the loops of zero-copy do not pay for its registers. */
static __device__ __noinline__ ccomm_status_t fall_back(const ccomm_plan_t *plan, uint32_t state,
                                                        uint64_t number, bool reaches_outputs)
{
    ccoll_block_t block = {ccomm_team_block(), plan, blockIdx.x, state, number};
    return ccoll_finish_staged(&block, reaches_outputs);
}

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_with_zero_copy(const __grid_constant__ cc_coll_launch_t launch)
{
    __shared__ ccoll_claimed_t claimed;
    __shared__ ccoll_peer_buffers_t buffers[CCOLL_MAX_ZERO_COPY_RANKS];
    ccoll_block_t block = {cc_coll_block_team(), &launch.plan, blockIdx.x, 0, 0};
    /* A constant size makes the distances between a thread's vectors part of its instructions. */
    block.team.size = CC_COLL_THREADS;
    /* The table never changes, so it can be fetched while the kernel before is still running. */
    uint32_t rank = ccoll_rank_from_last(block.team);
    if (rank < launch.plan.peers.size)
        ccoll_prefetch((const char *)&launch.plan.mailboxes[rank]);
    cc_coll_await_turn(&launch);
    cc_coll_prefetch_residual(&launch);
    bool reaches_outputs = false;
    ccomm_status_t status =
        ccoll_try_zero_copy(&block, launch.generation, &claimed, buffers, true, &reaches_outputs);
    if (CCOLL_UNLIKELY(status == CCOMM_PENDING))
        status = fall_back(&launch.plan, block.state, block.number, reaches_outputs);
    cc_coll_normalize_if_asked(&launch, status);
}

const void *cc_coll_zero_copy_kernel(cc_coll_kernel_t kernel)
{
    return kernel == CC_COLL_WITH_ZERO_COPY ? (const void *)ccomm_collective_with_zero_copy : NULL;
}
