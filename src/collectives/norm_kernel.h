/*
 * The device code that follows an all-reduce in ccomm_all_reduce_rms_norm(). A block adds the
 * residual to its range of the sums and squares that, and once it has each row's sum of squares,
 * it scales the range. A range is whole rows, or else a cluster of blocks shares one row.
 *
 * A row's sum of squares must not depend on the grid, so its order is fixed:
 * 1. The squares in a vector of 16 bytes are added from left to right.
 * 2. A group of 32 vectors is added as a butterfly, which a warp does by shuffles. A row is padded
 *    with zeros to whole groups.
 * 3. Lane i adds the row's groups i, i + 32 and so on, and another butterfly adds the lanes.
 *
 * Every step is one correctly rounded operation in fp32, so a CPU gets the same bits as a GPU.
 */
#ifndef CC_COLLECTIVES_NORM_KERNEL_H
#define CC_COLLECTIVES_NORM_KERNEL_H

#include <ccomm/collectives/block.h>

#include "executor.h"

enum {
    CC_COLL_GROUP_VECTORS = 32,
    /* The most groups between two barriers, and so in a row. */
    CC_COLL_NORM_GROUPS = CCOMM_NORM_MAX_ROW_BYTES / CC_COLL_GROUP_BYTES,
    CC_COLL_NORM_DEPTH = 4, /* The most vectors that a thread loads at once. */
};

/* The rows that a block works on between two barriers. Vectors are counted with their padding. */
typedef struct cc_coll_rows {
    /* It is a copy, since a GPU would read the launch's anew after every store. */
    cc_coll_norm_t norm;
    char *receive;
    uint64_t start;       /* The offset of the first row. */
    uint32_t row_vectors; /* In whole groups. */
    uint32_t reciprocal;  /* 2^16 over a row's groups, rounded up, which spares a division. */
    uint32_t first;       /* The block's vectors, counted from the first row. */
    uint32_t end;
    char *sums; /* The all-reduce's results, from the first row on. */
    char *kept; /* Where those stay between the two passes, with the residual added. */
    /* Without this, the block touches no buffer, and only keeps its cluster from waiting. */
    bool owns_buffers;
    /* On a GPU the sums of groups, in shared memory. On a CPU those of vectors. */
    float *squares;
    float *factors; /* By row. They follow the squares. */
} cc_coll_rows_t;

#ifdef __CUDA_ARCH__

/* A published sum has no sign, so it differs from this, which marks one that has not come. */
#define CC_COLL_NOT_PUBLISHED 0xffffffffu
#define CC_COLL_SQUARES CC_COLL_NORM_GROUPS

CCOMM_INLINE float cc_coll_inverse_root(float value)
{
    return __frcp_rn(__fsqrt_rn(value));
}

CCOMM_INLINE float cc_coll_add_lanes(float value)
{
    CCOLL_EACH(5) value += __shfl_xor_sync(0xffffffffu, value, 16 >> i);
    return value;
}

/* Lets the blocks of a cluster publish to each other. All threads call it before they do. */
CCOMM_INLINE void cc_coll_open_cluster(const cc_coll_norm_t *norm, float *squares)
{
#if __CUDA_ARCH__ >= 900
    if (norm->cluster == 1)
        return;
    for (uint32_t i = threadIdx.x; i < norm->row_bytes / CC_COLL_GROUP_BYTES; i += blockDim.x)
        squares[i] = ccoll_float(CC_COLL_NOT_PUBLISHED);
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
#else
    (void)norm;
    (void)squares;
#endif
}

/*
 * A whole warp calls it. In a cluster, lane i stores the sum to block i, which polls for it: a
 * cluster's barrier would first wait for all of the block's stores to global memory.
 */
CCOMM_INLINE void cc_coll_publish_squares(const cc_coll_rows_t *rows, uint32_t vector, float sum)
{
    uint32_t bits = ccoll_float_bits(cc_coll_add_lanes(sum)) & CCOLL_MAGNITUDE;
    uint32_t lane = vector % CC_COLL_GROUP_VECTORS;
    float *group = rows->squares + vector / CC_COLL_GROUP_VECTORS;
    if (rows->norm.cluster == 1 && lane == 0)
        *group = ccoll_float(bits);
#if __CUDA_ARCH__ >= 900
    if (rows->norm.cluster != 1 && lane < rows->norm.cluster)
        asm volatile("{ .reg .u32 theirs;\n"
                     "mapa.shared::cluster.u32 theirs, %0, %1;\n"
                     "st.relaxed.cluster.shared::cluster.u32 [theirs], %2; }"
                     :
                     : "r"((uint32_t)__cvta_generic_to_shared(group)), "r"(lane), "r"(bits)
                     : "memory");
#endif
}

/* The poll is bounded, because the cluster's blocks run together and all their waits are. */
CCOMM_INLINE float cc_coll_row_squares(const cc_coll_rows_t *rows, uint32_t row)
{
    uint32_t groups = rows->row_vectors / CC_COLL_GROUP_VECTORS;
    const volatile uint32_t *published = (const volatile uint32_t *)rows->squares + row * groups;
    float sum = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = threadIdx.x % CC_COLL_GROUP_VECTORS; i < groups; i += CC_COLL_GROUP_VECTORS) {
        uint32_t bits = published[i];
        while (bits == CC_COLL_NOT_PUBLISHED)
            bits = published[i];
        sum += ccoll_float(bits);
    }
    return cc_coll_add_lanes(sum);
}

#else

#define CC_COLL_SQUARES (CC_COLL_NORM_GROUPS * CC_COLL_GROUP_VECTORS)

CCOMM_INLINE float cc_coll_inverse_root(float value)
{
    return 1 / __builtin_sqrtf(value);
}

CCOMM_INLINE float cc_coll_add_lanes(const float *lanes)
{
    float sums[CC_COLL_GROUP_VECTORS];
    CCOLL_EACH(CC_COLL_GROUP_VECTORS) sums[i] = lanes[i];
    for (uint32_t half = CC_COLL_GROUP_VECTORS / 2; half != 0; half /= 2)
        CCOLL_EACH(half) sums[i] += sums[i + half];
    return sums[0];
}

/* A CPU rank runs the blocks of a cluster in turn, with one array of squares. */
CCOMM_INLINE void cc_coll_open_cluster(const cc_coll_norm_t *norm, const float *squares)
{
    (void)norm;
    (void)squares;
}

CCOMM_INLINE void cc_coll_publish_squares(const cc_coll_rows_t *rows, uint32_t vector, float sum)
{
    rows->squares[vector] = sum;
}

CCOMM_INLINE float cc_coll_row_squares(const cc_coll_rows_t *rows, uint32_t row)
{
    const float *vectors = rows->squares + row * rows->row_vectors;
    float lanes[CC_COLL_GROUP_VECTORS] = {0};
    CCOLL_EACH(rows->row_vectors / CC_COLL_GROUP_VECTORS)
    lanes[i % CC_COLL_GROUP_VECTORS] += cc_coll_add_lanes(vectors + i * CC_COLL_GROUP_VECTORS);
    return cc_coll_add_lanes(lanes);
}

#endif

/* The room for a block's squares and factors. */
#define CC_COLL_NORM_FLOATS (CC_COLL_SQUARES + CC_COLL_NORM_GROUPS)

/* A whole warp calls it. */
CCOMM_INLINE float cc_coll_row_factor(const cc_coll_rows_t *rows, uint32_t row, ccomm_type_t type)
{
    uint32_t hidden = rows->norm.row_bytes / ccoll_type_bytes(type);
    return cc_coll_inverse_root(cc_coll_row_squares(rows, row) / (float)hidden +
                                rows->norm.epsilon);
}

/* It is exact because there are at most 2^8 groups. */
CCOMM_INLINE uint32_t cc_coll_row_of(const cc_coll_rows_t *rows, uint32_t vector)
{
    CCOMM_STATIC_ASSERT(CC_COLL_NORM_GROUPS <= 1 << 8);
    return vector / CC_COLL_GROUP_VECTORS * rows->reciprocal >> 16;
}

/* Where a vector lies. One that is padding, or is not the block's, is not `is_real`. */
typedef struct cc_coll_vector_place {
    uint32_t row;
    uint32_t column; /* These two are in bytes. */
    uint32_t at;
    bool is_real;
} cc_coll_vector_place_t;

CCOMM_INLINE cc_coll_vector_place_t cc_coll_place_vector(const cc_coll_rows_t *rows,
                                                         uint32_t vector)
{
    uint32_t row = cc_coll_row_of(rows, vector);
    uint32_t column = (vector - row * rows->row_vectors) * (uint32_t)sizeof(ccoll_vector_t);
    cc_coll_vector_place_t place = {row, column, row * rows->norm.row_bytes + column,
                                    vector < rows->end && column < rows->norm.row_bytes &&
                                        rows->owns_buffers};
    return place;
}

CCOMM_INLINE ccoll_vector_t cc_coll_load_vector(bool exists, const char *from, uint64_t at)
{
    ccoll_vector_t vector = {{0}};
    if (exists)
        vector = *(const ccoll_vector_t *)(const void *)(from + at);
    return vector;
}

CCOMM_INLINE void cc_coll_store_vector(char *to, uint64_t at, ccoll_vector_t vector)
{
    *(ccoll_vector_t *)(void *)(to + at) = vector;
}

/* Adds the residual to a vector, rounds that, and gives the sum of its squares. */
CCOMM_INLINE float cc_coll_add_and_square(ccomm_type_t type, ccoll_vector_t *vector,
                                          ccoll_vector_t residual, bool has_residual)
{
    float sum = 0;
    CCOLL_UNROLL
    for (uint32_t word = 0; word < 2; word++) {
        ccoll_wide_t wide = ccoll_widen(type, vector->words[word]);
        ccoll_apply_op(type, CCOMM_OP_SUM, &wide, ccoll_widen(type, residual.words[word]));
        vector->words[word] = has_residual ? ccoll_narrow(type, wide) : vector->words[word];
        wide = ccoll_widen(type, vector->words[word]);
        CCOLL_EACH(2 * ccoll_widening(type))
        sum += ccoll_multiply(ccoll_float(wide.at[i]), ccoll_float(wide.at[i]));
    }
    return sum;
}

/* The first pass. The team has whole warps, and `depth` is a constant. */
CCOMM_INLINE void cc_coll_add_residual(ccomm_team_t team, const cc_coll_rows_t *rows,
                                       ccomm_type_t type, uint32_t depth)
{
    const cc_coll_norm_t *norm = &rows->norm;
    CCOLL_NO_UNROLL
    for (uint32_t first = rows->first + team.rank; first < rows->end; first += depth * team.size) {
        cc_coll_vector_place_t places[CC_COLL_NORM_DEPTH];
        ccoll_vector_t sums[CC_COLL_NORM_DEPTH];
        ccoll_vector_t residuals[CC_COLL_NORM_DEPTH];
        CCOLL_EACH(depth)
        {
            if (first + i * team.size >= rows->end)
                break;
            places[i] = cc_coll_place_vector(rows, first + i * team.size);
            sums[i] = cc_coll_load_vector(places[i].is_real, rows->sums, places[i].at);
            residuals[i] = cc_coll_load_vector(places[i].is_real && norm->residual, norm->residual,
                                               rows->start + places[i].at);
        }
        CCOLL_EACH(depth)
        {
            if (first + i * team.size >= rows->end)
                break;
            cc_coll_publish_squares(
                rows, first + i * team.size,
                cc_coll_add_and_square(type, &sums[i], residuals[i], norm->residual != 0));
            if (places[i].is_real && norm->residual_out)
                cc_coll_store_vector(norm->residual_out, rows->start + places[i].at, sums[i]);
            if (places[i].is_real && rows->kept == rows->sums)
                cc_coll_store_vector(rows->kept, places[i].at, sums[i]);
        }
    }
}

/* A word's elements, normalised and weighted, and not yet rounded. */
CCOMM_INLINE ccoll_wide_t cc_coll_weigh(ccomm_type_t type, uint64_t word, float factor,
                                        uint64_t weights, float weight_offset)
{
    ccoll_wide_t wide = ccoll_widen(type, word);
    ccoll_wide_t weight = ccoll_widen(type, weights);
    CCOLL_EACH(2 * ccoll_widening(type))
    wide.at[i] = ccoll_float_bits(ccoll_float(wide.at[i]) * factor *
                                  (ccoll_float(weight.at[i]) + weight_offset));
    return wide;
}

CCOMM_INLINE void cc_coll_store_fp8(const cc_coll_norm_t *norm, ccomm_type_t type, uint64_t at,
                                    const ccoll_wide_t *words, float inverse_scale)
{
    const uint32_t count = 2 * ccoll_widening(type);
    uint64_t codes = 0;
    CCOLL_EACH(count)
    {
        const ccoll_wide_t *wide = &words[2 * i / count];
        codes |= (uint64_t)ccoll_to_fp8_pair(
                     norm->fp8_type, ccoll_float(wide->at[2 * i % count]) * inverse_scale,
                     ccoll_float(wide->at[2 * i % count + 1]) * inverse_scale)
                 << 16 * i;
    }
    void *to = norm->fp8_output + at / ccoll_type_bytes(type);
    if (type == CCOMM_FLOAT32)
        *(uint32_t CCOLL_ALIASES *)to = (uint32_t)codes;
    else
        *(ccoll_word_t *)to = codes;
}

/* Stores a vector's result, which lies at `at` in the call's output. */
CCOMM_INLINE void cc_coll_store_result(const cc_coll_rows_t *rows, ccomm_type_t type, uint64_t at,
                                       ccoll_vector_t value, ccoll_vector_t weight, float factor,
                                       float inverse_scale)
{
    const cc_coll_norm_t *norm = &rows->norm;
    const ccoll_wide_t words[2] = {
        cc_coll_weigh(type, value.words[0], factor, weight.words[0], norm->weight_offset),
        cc_coll_weigh(type, value.words[1], factor, weight.words[1], norm->weight_offset)};
    if (norm->fp8_output) {
        cc_coll_store_fp8(norm, type, at, words, inverse_scale);
    } else {
        ccoll_vector_t rounded = {{ccoll_narrow(type, words[0]), ccoll_narrow(type, words[1])}};
        cc_coll_store_vector(rows->receive, at, rounded);
    }
}

/* The second pass. A thread has the same vectors as in the first. */
CCOMM_INLINE void cc_coll_scale_rows(ccomm_team_t team, const cc_coll_rows_t *rows,
                                     ccomm_type_t type, uint32_t depth)
{
    const cc_coll_norm_t *norm = &rows->norm;
    const uint32_t lanes = team.size < CC_COLL_GROUP_VECTORS ? 1 : CC_COLL_GROUP_VECTORS;
    float scale = norm->fp8_scale && rows->owns_buffers ? *norm->fp8_scale : 1;
    CCOLL_NO_UNROLL
    for (uint32_t row = team.rank / lanes; row * rows->row_vectors < rows->end;
         row += team.size / lanes)
        rows->factors[row] = cc_coll_row_factor(rows, row, type);
    ccomm_team_sync(team);
    float inverse_scale = 1 / scale;
    CCOLL_NO_UNROLL
    for (uint32_t first = rows->first + team.rank; first < rows->end; first += depth * team.size) {
        cc_coll_vector_place_t places[CC_COLL_NORM_DEPTH];
        ccoll_vector_t values[CC_COLL_NORM_DEPTH];
        ccoll_vector_t weights[CC_COLL_NORM_DEPTH];
        CCOLL_EACH(depth)
        {
            places[i] = cc_coll_place_vector(rows, first + i * team.size);
            values[i] = cc_coll_load_vector(places[i].is_real, rows->kept, places[i].at);
            weights[i] = cc_coll_load_vector(places[i].is_real, norm->weight, places[i].column);
        }
        CCOLL_EACH(depth)
        {
            if (places[i].is_real)
                cc_coll_store_result(rows, type, rows->start + places[i].at, values[i], weights[i],
                                     rows->factors[places[i].row], inverse_scale);
        }
    }
}

/* The rows of a block's range from `done` bytes on, or as many as fit between two barriers. */
CCOMM_INLINE cc_coll_rows_t cc_coll_next_rows(const cc_coll_launch_t *launch, uint32_t block,
                                              uint64_t *done, float *squares, bool owns_buffers)
{
    const ccomm_plan_t *plan = &launch->plan;
    const cc_coll_norm_t *norm = &launch->norm;
    uint32_t groups = (norm->row_bytes + CC_COLL_GROUP_BYTES - 1) / CC_COLL_GROUP_BYTES;
    uint64_t offset = block * plan->block_bytes + *done;
    uint32_t column = (block & (norm->cluster - 1)) * (uint32_t)plan->block_bytes;
    cc_coll_rows_t rows = {*norm,
                           plan->receive,
                           offset - column,
                           groups * CC_COLL_GROUP_VECTORS,
                           ((1u << 16) + groups - 1) / groups,
                           column / (uint32_t)sizeof(ccoll_vector_t),
                           0,
                           0,
                           0,
                           owns_buffers,
                           squares,
                           squares + CC_COLL_SQUARES};
    rows.sums = plan->receive + rows.start;
    rows.kept = norm->residual_out ? norm->residual_out + rows.start : rows.sums;
    uint64_t left = ccoll_clip(offset, plan->block_bytes - *done, plan->bytes).bytes;
    if (left <= norm->row_bytes) {
        rows.end = norm->cluster == 1 ? rows.row_vectors
                                      : rows.first + (uint32_t)(left / sizeof(ccoll_vector_t));
        *done = plan->block_bytes;
        return rows;
    }
    uint32_t most = CC_COLL_NORM_GROUPS / groups * norm->row_bytes;
    rows.end = (left < most ? (uint32_t)left : most) / norm->row_bytes * rows.row_vectors;
    *done = left <= most ? plan->block_bytes : *done + most;
    return rows;
}

CCOMM_INLINE void cc_coll_run_passes(ccomm_team_t team, const cc_coll_rows_t *rows,
                                     ccomm_type_t type, uint32_t depth)
{
    cc_coll_add_residual(team, rows, type, depth);
    ccomm_team_sync(team);
    cc_coll_scale_rows(team, rows, type, depth);
}

CCOMM_INLINE void cc_coll_normalize_rows(ccomm_team_t team, const cc_coll_rows_t *rows,
                                         ccomm_type_t type, uint32_t depth)
{
    if (type == CCOMM_BFLOAT16)
        cc_coll_run_passes(team, rows, CCOMM_BFLOAT16, depth);
    else if (type == CCOMM_FLOAT16)
        cc_coll_run_passes(team, rows, CCOMM_FLOAT16, depth);
    else
        cc_coll_run_passes(team, rows, CCOMM_FLOAT32, depth);
}

/* A failed all-reduce has filled its range with NaN if it could, and the norm passes that on. */
CCOMM_INLINE bool cc_coll_has_sums(const ccomm_plan_t *plan, ccomm_status_t status)
{
    return status == CCOMM_OK || ccoll_still_owns_buffers(plan, status);
}

#ifdef __CUDACC__
/* Normalises a block's range of whole rows, after an all-reduce that has ended with `status`. */
static __device__ __noinline__ __attribute__((unused)) void
cc_coll_normalize_range(const cc_coll_launch_t *launch, ccomm_status_t status)
{
    __shared__ float squares[CC_COLL_NORM_FLOATS];
    bool owns_buffers = cc_coll_has_sums(&launch->plan, status);
    for (uint64_t done = 0; done < launch->plan.block_bytes;) {
        cc_coll_rows_t rows = cc_coll_next_rows(launch, blockIdx.x, &done, squares, owns_buffers);
        __syncthreads();
        cc_coll_normalize_rows(ccomm_team_block(), &rows, launch->plan.type, CC_COLL_NORM_DEPTH);
    }
}

/* Starts to bring the first of the block's residual to L2, so that this overlaps the all-reduce. */
static __device__ __forceinline__ void cc_coll_prefetch_residual(const cc_coll_launch_t *launch)
{
    const ccomm_plan_t *plan = &launch->plan;
    if (launch->norm.row_bytes == 0 || !launch->norm.residual)
        return;
    ccomm_range_t range =
        ccoll_clip(blockIdx.x * plan->block_bytes, plan->block_bytes, plan->bytes);
    CCOLL_EACH(2)
    {
        uint32_t at = (i * blockDim.x + threadIdx.x) * CCOLL_PREFETCH_BYTES;
        if (at < range.bytes)
            ccoll_prefetch_l2(launch->norm.residual + range.offset + at);
    }
}

/* Every kernel that can serve an all-reduce ends with this. */
static __device__ __forceinline__ void cc_coll_normalize_if_asked(const cc_coll_launch_t *launch,
                                                                  ccomm_status_t status)
{
    if (launch->norm.row_bytes != 0)
        cc_coll_normalize_range(launch, status);
}
#endif

#endif
