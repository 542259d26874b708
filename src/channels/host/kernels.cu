/* The library's own kernels. The build embeds their image, and launch.c finds them by name. */
#include "channels/host/job.h"

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define __grid_constant__
#endif

extern "C" __global__ void __launch_bounds__(CC_COPY_BLOCK_THREADS)
    ccomm_copy_pages(const __grid_constant__ cc_job_t job)
{
    const uint32_t warps = CC_COPY_TEAM_THREADS / CCOMM_IMPL_WARP_SIZE;
    uint32_t team = threadIdx.x / CC_COPY_TEAM_THREADS;
    cc_job_copy(&job, ccomm_team_warps(team * warps, warps, 1 + team),
                team * gridDim.x + blockIdx.x, CC_COPY_BLOCK_TEAMS * gridDim.x);
}

extern "C" __global__ void ccomm_channel_step(const __grid_constant__ cc_job_t job)
{
    cc_job_step(&job);
}
