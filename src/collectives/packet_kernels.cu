/* The kernels of packets. */
#include <ccomm/collectives/short_call.h>

#include "kernels.h"
#include "norm_kernel.h"

static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_in_packets(const __grid_constant__ cc_coll_launch_t launch)
{
    cc_coll_await_turn(&launch);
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

/*
 * A thread's first vector of the norm. All that does not depend on the sums is worked out and
 * loaded ahead of them, so that little code remains to run after the last packet.
 */
typedef struct piece {
    cc_coll_vector_place_t place;
    uint32_t vector;
    uint32_t offset; /* From the start of the call's buffers. */
    bool is_only;    /* No thread has a second vector. */
    bool is_in_group;
    ccoll_vector_t residual;
    ccoll_vector_t weight;
    float scale;
} piece_t;

static __device__ __forceinline__ piece_t place_piece(const cc_coll_launch_t *launch,
                                                      float *squares)
{
    uint64_t done = 0;
    cc_coll_rows_t rows = cc_coll_next_rows(launch, blockIdx.x, &done, squares, true);
    uint32_t vector = rows.first + threadIdx.x;
    piece_t piece = {cc_coll_place_vector(&rows, vector), vector};
    piece.offset = (uint32_t)rows.start + piece.place.at;
    piece.is_only = rows.end - rows.first <= blockDim.x;
    piece.is_in_group = vector < rows.end;
    CCOMM_IMPL_KEEP_NUMBER(piece.place.row);
    CCOMM_IMPL_KEEP_NUMBER(piece.vector);
    CCOMM_IMPL_KEEP_NUMBER(piece.offset);
    return piece;
}

static __device__ __forceinline__ void load_piece(const cc_coll_norm_t *norm, piece_t *piece)
{
    bool is_real = piece->place.is_real;
    piece->residual = cc_coll_load_vector(is_real && norm->residual, norm->residual, piece->offset);
    piece->weight = cc_coll_load_vector(is_real, norm->weight, piece->place.column);
    piece->scale = norm->fp8_scale ? *norm->fp8_scale : 1;
}

/* Both passes of the norm, for a block whose threads have no other vectors. */
static __device__ __forceinline__ void normalize_piece(const cc_coll_launch_t *launch,
                                                       const piece_t *piece, const char *stage,
                                                       float *squares, ccomm_type_t type)
{
    const cc_coll_norm_t *norm = &launch->norm;
    cc_coll_rows_t rows = {*norm, launch->plan.receive};
    rows.row_vectors =
        (norm->row_bytes + CC_COLL_GROUP_BYTES - 1) / CC_COLL_GROUP_BYTES * CC_COLL_GROUP_VECTORS;
    rows.squares = squares;
    uint32_t staged = piece->offset - blockIdx.x * (uint32_t)launch->plan.block_bytes;
    ccoll_vector_t value = cc_coll_load_vector(piece->place.is_real, stage, staged);
    float sum = cc_coll_add_and_square(type, &value, piece->residual, norm->residual != NULL);
    if (piece->is_in_group)
        cc_coll_publish_squares(&rows, piece->vector, sum);
    if (piece->place.is_real && norm->residual_out)
        cc_coll_store_vector(norm->residual_out, piece->offset, value);
    float inverse_scale = 1 / piece->scale;
    if (norm->cluster == 1)
        __syncthreads();
    if (!piece->is_in_group)
        return;
    float factor = cc_coll_row_factor(&rows, piece->place.row, type);
    if (piece->place.is_real)
        cc_coll_store_result(&rows, type, piece->offset, value, piece->weight, factor,
                             inverse_scale);
}

/* The norm of any short call. */
static __device__ __forceinline__ void normalize_stage(const cc_coll_launch_t *launch, char *stage,
                                                       float *squares, ccomm_status_t status)
{
    uint64_t done = 0;
    cc_coll_rows_t rows = cc_coll_next_rows(launch, blockIdx.x, &done, squares,
                                            cc_coll_has_sums(&launch->plan, status));
    rows.sums = rows.kept = stage - rows.first * sizeof(ccoll_vector_t);
    cc_coll_normalize_rows(cc_coll_block_team(), &rows, launch->plan.type, 1);
}

/* Gives the outcome of the fast path. With a `piece`, the block's sums go to `stage`. */
static __device__ __forceinline__ attempt_t try_form(const cc_coll_launch_t *launch, piece_t *piece,
                                                     char *stage, uint32_t ranks, uint32_t hops,
                                                     bool has_parts)
{
    const ccomm_plan_t *plan = &launch->plan;
    const ccoll_short_form_t form = {ranks, hops, has_parts, true};
    ccoll_short_call_t call = ccoll_prepare_short_call(
        cc_coll_block_team(), plan, blockIdx.x, form,
        piece ? stage : plan->receive + blockIdx.x * (uint32_t)plan->block_bytes);
    cc_coll_await_turn(launch);
    if (piece)
        load_piece(&launch->norm, piece);
    uint32_t outcome = ccoll_try_short_call(&call, form);
    return {outcome, call.block.state, call.block.number};
}

/* Each form has its own code, since even an instruction that is switched off takes time. */
static __device__ __forceinline__ attempt_t try_short_call(const cc_coll_launch_t *launch,
                                                           piece_t *piece, char *stage)
{
    const uint32_t most = CCOLL_SHORT_RANKS;
    uint32_t size = launch->plan.peers.size;
    if (launch->plan.packet_hops == 2)
        return size <= 4 ? try_form(launch, piece, stage, 4, 2, true)
                         : try_form(launch, piece, stage, most, 2, true);
    if (!piece && launch->plan.send_pitch != 0)
        return size <= 2   ? try_form(launch, piece, stage, 2, 1, true)
               : size <= 4 ? try_form(launch, piece, stage, 4, 1, true)
                           : try_form(launch, piece, stage, most, 1, true);
    return size <= 2   ? try_form(launch, piece, stage, 2, 1, false)
           : size <= 4 ? try_form(launch, piece, stage, 4, 1, false)
                       : try_form(launch, piece, stage, most, 1, false);
}

static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_short(const __grid_constant__ cc_coll_launch_t launch)
{
    attempt_t attempt = try_short_call(&launch, NULL, NULL);
    if (CCOLL_UNLIKELY(attempt.outcome != CCOLL_SHORT_DONE))
        finish_slowly(&launch.plan, launch.generation, attempt);
}

/* The sums stay in shared memory, which saves two trips to global memory. */
static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_short_with_norm(const __grid_constant__ cc_coll_launch_t launch)
{
    __shared__ float squares[CC_COLL_NORM_FLOATS];
    extern __shared__ ccoll_vector_t staged_vectors[];
    char *stage = (char *)staged_vectors;
    cc_coll_open_cluster(&launch.norm, squares);
    piece_t piece = place_piece(&launch, squares);
    attempt_t attempt = try_short_call(&launch, &piece, stage);
    bool is_done = attempt.outcome == CCOLL_SHORT_DONE;
    if (CCOLL_UNLIKELY(!is_done || !piece.is_only))
        normalize_stage(&launch, stage, squares,
                        is_done ? CCOMM_OK : finish_into_stage(&launch, stage, attempt));
    else if (launch.plan.type == CCOMM_BFLOAT16)
        normalize_piece(&launch, &piece, stage, squares, CCOMM_BFLOAT16);
    else if (launch.plan.type == CCOMM_FLOAT16)
        normalize_piece(&launch, &piece, stage, squares, CCOMM_FLOAT16);
    else
        normalize_piece(&launch, &piece, stage, squares, CCOMM_FLOAT32);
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
