/* The kernels of packets. They may start before the kernel ahead of them has ended. */
#include <ccomm/collectives/short_call.h>

#include "kernels.h"
#include "norm_kernel.h"

static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_in_packets(const __grid_constant__ cc_coll_launch_t launch)
{
    ccoll_await_earlier_kernels();
    ccomm_status_t status =
        ccoll_perform_in_packets(ccomm_team_block(), &launch.plan, blockIdx.x, launch.generation);
    cc_coll_normalize_if_asked(&launch, status);
}

typedef struct attempt {
    uint32_t outcome;
    uint32_t state;
    uint64_t number;
} attempt_t;

/* All rare cases share this one call, across which no value lives, so that none is spilled. */
static __device__ __noinline__ ccomm_status_t finish_slowly(const ccomm_plan_t *plan,
                                                            uint64_t generation, attempt_t attempt)
{
    const ccoll_block_t block = {cc_coll_block_team(), plan, blockIdx.x, attempt.state,
                                 attempt.number};
    return attempt.outcome == CCOLL_SHORT_NOT_BEGUN
               ? ccoll_perform_in_packets(block.team, plan, block.index, generation)
               : ccoll_finish_short_call(block, attempt.outcome);
}

/*
 * The slow path finds the output in the plan, so it gets a plan whose output is the stage. On the
 * stack, that would exceed CUDA's default of 1 KiB, and the driver waits for the GPU to raise that.
 */
static __device__ __noinline__ ccomm_status_t finish_into_stage(const cc_coll_launch_t *launch,
                                                                char *stage, attempt_t attempt)
{
    __shared__ ccomm_plan_t plan;
    if (threadIdx.x == 0) {
        plan = launch->plan;
        plan.receive = (char *)((uintptr_t)stage - blockIdx.x * plan.block_bytes);
    }
    __syncthreads();
    ccomm_status_t status = finish_slowly(&plan, launch->generation, attempt);
    __syncthreads();
    return status;
}

/* Starts to load what the block's norm will need, so that this overlaps the all-reduce. */
static __device__ __forceinline__ void prefetch_for_norm(const cc_coll_launch_t *launch)
{
    const cc_coll_norm_t *norm = &launch->norm;
    uint32_t bytes = (uint32_t)launch->plan.block_bytes;
    uint32_t offset = blockIdx.x * bytes;
    const char *weight = norm->weight + (blockIdx.x & (norm->cluster - 1)) * bytes;
    CCOLL_NO_UNROLL
    for (uint32_t at = threadIdx.x * CCOLL_SECTOR_BYTES; at < bytes;
         at += blockDim.x * CCOLL_SECTOR_BYTES) {
        if (norm->residual && offset + at < (uint32_t)launch->plan.bytes)
            ccoll_prefetch(norm->residual + (offset + at));
        if (at < norm->row_bytes)
            ccoll_prefetch(weight + at);
    }
    if (norm->fp8_scale)
        ccoll_prefetch((const char *)norm->fp8_scale);
}

/* With a norm, the block's sums go to `stage`. */
static __device__ __forceinline__ ccomm_status_t perform_form(const cc_coll_launch_t *launch,
                                                              bool has_norm, char *stage,
                                                              uint32_t ranks, uint32_t hops,
                                                              bool has_parts)
{
    const ccomm_plan_t *plan = &launch->plan;
    const ccoll_short_form_t form = {ranks, hops, has_parts, true};
    ccoll_short_call_t call = ccoll_prepare_short_call(
        cc_coll_block_team(), plan, blockIdx.x, form,
        has_norm ? stage : plan->receive + blockIdx.x * (uint32_t)plan->block_bytes);
    ccoll_await_earlier_kernels();
    if (launch->launches_next_early)
        ccoll_launch_dependents();
    if (has_norm)
        prefetch_for_norm(launch);
    uint32_t outcome = ccoll_try_short_call(&call, form);
    attempt_t attempt = {outcome, call.block.state, call.block.number};
    if (CCOLL_UNLIKELY(outcome != CCOLL_SHORT_DONE))
        return has_norm ? finish_into_stage(launch, stage, attempt)
                        : finish_slowly(plan, launch->generation, attempt);
    return CCOMM_OK;
}

/* Each form has its own code, since even an instruction that is switched off takes time. */
static __device__ __forceinline__ ccomm_status_t perform_short_call(const cc_coll_launch_t *launch,
                                                                    bool has_norm, char *stage)
{
    const uint32_t most = CCOLL_SHORT_RANKS;
    uint32_t size = launch->plan.peers.size;
    if (launch->plan.packet_hops == 2)
        return size <= 4 ? perform_form(launch, has_norm, stage, 4, 2, true)
                         : perform_form(launch, has_norm, stage, most, 2, true);
    if (!has_norm && launch->plan.send_pitch != 0)
        return size <= 2   ? perform_form(launch, has_norm, stage, 2, 1, true)
               : size <= 4 ? perform_form(launch, has_norm, stage, 4, 1, true)
                           : perform_form(launch, has_norm, stage, most, 1, true);
    return size <= 2   ? perform_form(launch, has_norm, stage, 2, 1, false)
           : size <= 4 ? perform_form(launch, has_norm, stage, 4, 1, false)
                       : perform_form(launch, has_norm, stage, most, 1, false);
}

static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_short(const __grid_constant__ cc_coll_launch_t launch)
{
    perform_short_call(&launch, false, NULL);
}

/* The sums stay in shared memory, which saves two trips to global memory. */
static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_short_with_norm(const __grid_constant__ cc_coll_launch_t launch)
{
    __shared__ float squares[CC_COLL_NORM_GROUPS];
    extern __shared__ ccoll_vector_t staged_vectors[];
    char *stage = (char *)staged_vectors;
    cc_coll_open_cluster(&launch.norm, squares);
    bool owns_buffers = cc_coll_has_sums(&launch.plan, perform_short_call(&launch, true, stage));
    uint64_t done = 0;
    cc_coll_rows_t rows = cc_coll_next_rows(&launch, blockIdx.x, &done, squares, owns_buffers);
    rows.sums = rows.kept = stage - rows.first * sizeof(ccoll_vector_t);
    cc_coll_normalize_rows(cc_coll_block_team(), &rows, launch.plan.type, 1);
}

const void *cc_coll_packet_kernel(cc_coll_kernel_t kernel)
{
    switch (kernel) {
    case CC_COLL_SHORT:
        return (const void *)ccomm_collective_short;
    case CC_COLL_SHORT_WITH_NORM:
        return (const void *)ccomm_collective_short_with_norm;
    case CC_COLL_IN_PACKETS:
        return (const void *)ccomm_collective_in_packets;
    default:
        return NULL;
    }
}
