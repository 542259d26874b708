/* ccomm beside the toolkit's own headers, which declare the same integer types under NVRTC. */
#ifdef CCOMM_FIRST
#include <ccomm/collectives/device.h>
#endif

#include <cooperative_groups.h>
#include <cuda/atomic>

/* The CUB of CUDA 12.4 does not compile under NVRTC at all. */
#if __CUDACC_VER_MAJOR__ >= 13
#include <cub/block/block_reduce.cuh>
#endif

#include <ccomm/collectives/device.h>

extern "C" __global__ void sum_and_tell(ccomm_channel_t channel, ccomm_ref_t theirs, uint64_t *word)
{
    cuda::atomic_ref<cuda::std::uint64_t, cuda::thread_scope_device> counter(*word);
    uint64_t sum = counter.fetch_add(1);
#if __CUDACC_VER_MAJOR__ >= 13
    using reduce = cub::BlockReduce<cuda::std::uint64_t, 32>;
    __shared__ reduce::TempStorage storage;
    sum = reduce(storage).Sum(sum);
#endif
    cooperative_groups::this_thread_block().sync();
    if (threadIdx.x == 0)
        ccomm_put_value(ccomm_team_thread(), channel, theirs, sum);
}
