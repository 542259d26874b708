/* The kernels of MoE dispatch and combine: one for each half. */
#include "kernels.h"
#include "moe_combine.h"
#include "moe_dispatch.h"

static __global__ void __launch_bounds__(CC_MOE_THREADS)
    ccomm_moe_send_tokens(const __grid_constant__ cc_moe_launch_t launch)
{
    __shared__ cc_moe_token_sender_t shared;
    cc_moe_block_t block = {&launch, cc_coll_block_team(), blockIdx.x, 0};
    ccoll_await_earlier_kernels();
    cc_moe_send_tokens(&block, &shared);
}

static __global__ void __launch_bounds__(CC_MOE_THREADS)
    ccomm_moe_receive_tokens(const __grid_constant__ cc_moe_launch_t launch)
{
    __shared__ cc_moe_token_receiver_t shared;
    cc_moe_block_t block = {&launch, cc_coll_block_team(), blockIdx.x, 0};
    ccoll_await_earlier_kernels();
    cc_moe_receive_tokens(&block, &shared);
}

static __global__ void __launch_bounds__(CC_MOE_THREADS)
    ccomm_moe_send_answers(const __grid_constant__ cc_moe_launch_t launch)
{
    cc_moe_block_t block = {&launch, cc_coll_block_team(), blockIdx.x, 0};
    ccoll_await_earlier_kernels();
    cc_moe_send_answers(&block);
}

static __global__ void __launch_bounds__(CC_MOE_THREADS)
    ccomm_moe_receive_answers(const __grid_constant__ cc_moe_launch_t launch)
{
    __shared__ cc_moe_answer_receiver_t shared;
    cc_moe_block_t block = {&launch, cc_coll_block_team(), blockIdx.x, 0};
    ccoll_await_earlier_kernels();
    cc_moe_receive_answers(&block, &shared);
}

const void *cc_coll_moe_kernel(cc_coll_kernel_t kernel)
{
    switch ((int)kernel - CC_COLL_MOE) {
    case CC_MOE_SEND_TOKENS:
        return (const void *)ccomm_moe_send_tokens;
    case CC_MOE_RECEIVE_TOKENS:
        return (const void *)ccomm_moe_receive_tokens;
    case CC_MOE_SEND_ANSWERS:
        return (const void *)ccomm_moe_send_answers;
    case CC_MOE_RECEIVE_ANSWERS:
        return (const void *)ccomm_moe_receive_answers;
    default:
        return NULL;
    }
}
