/*
 * The step after a tensor-parallel matmul, as one kernel in bf16: all-reduce the ranks' partial
 * sums, add the residual, and apply RMSNorm. It is replayed from a CUDA graph with changing input.
 *
 * Each token has one owner, which gathers its partial sums, does the arithmetic in fp32, and sends
 * the result to all. So every rank gets the same bits.
 */
#include <math.h>
#include <string.h>

#include "graph.h"

enum {
    RANKS = 4,
    SHARE = 8, /* The tokens that one block of one rank owns. */
    HIDDEN = 512,
    STEPS = 10,
};

#define EPSILON 1e-5F

typedef uint16_t bf16_t;
typedef bf16_t tokens_t[BLOCKS][RANKS][SHARE][HIDDEN]; /* By block and owner. */

/* Every rank's region. */
typedef struct layer {
    bf16_t weights[HIDDEN];
    tokens_t partial;
    tokens_t residual; /* The kernel adds the sum to it. */
    tokens_t normed;
    tokens_t gathered; /* This rank's share, by block and sender. */
} layer_t;

CCOMM_INLINE float widen(bf16_t narrow)
{
    uint32_t bits = (uint32_t)narrow << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds a finite number to the nearest, and a tie to even. */
CCOMM_INLINE bf16_t narrow(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bf16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

CCOMM_INLINE float sum_over_warp(float value)
{
#ifdef __CUDA_ARCH__
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0U, value, distance);
#elif defined(__HIP_DEVICE_COMPILE__)
    for (int distance = 32; distance > 0; distance /= 2)
        value += __shfl_xor(value, distance);
#endif
    return value;
}

CCOMM_INLINE void add_and_norm(ccomm_team_t warp, layer_t *layer, uint32_t block, uint32_t owner,
                               uint32_t token)
{
    bf16_t *residual = layer->residual[block][owner][token];
    float squares = 0;
    for (uint32_t i = warp.rank; i < HIDDEN; i += warp.size) {
        float sum = widen(residual[i]);
        for (uint32_t sender = 0; sender < RANKS; sender++)
            sum += widen(layer->gathered[block][sender][token][i]);
        residual[i] = narrow(sum);
        squares += widen(residual[i]) * widen(residual[i]);
    }
    float scale = 1 / sqrtf(sum_over_warp(squares) / HIDDEN + EPSILON);
    for (uint32_t i = warp.rank; i < HIDDEN; i += warp.size)
        layer->normed[block][owner][token][i] =
            narrow(widen(residual[i]) * scale * widen(layer->weights[i]));
}

CCOMM_INLINE void put_share(ccomm_peers_t peers, uint32_t rank, uint32_t block, const void *to,
                            const void *from)
{
    put_to_rank(ccomm_team_block(), peers, rank, block, to, from, sizeof(bf16_t) * SHARE * HIDDEN);
}

CCOMM_INLINE void run_block(ccomm_peers_t peers, void *region, uint32_t index)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_team_t warp = ccomm_team_warp();
    layer_t *layer = (layer_t *)region;
    uint32_t self = peers.rank;

    for (uint32_t owner = 0; owner < RANKS; owner++)
        put_share(peers, owner, index, layer->gathered[index][self], layer->partial[index][owner]);
    if (ccomm_peers_sync(block, peers, index) != CCOMM_OK)
        return; /* The host reads why from the communicator. */

    for (uint32_t token = block.rank / warp.size; token < SHARE; token += block.size / warp.size)
        add_and_norm(warp, layer, index, self, token);
    ccomm_team_sync(block);

    for (uint32_t turn = 1; turn < RANKS; turn++) {
        uint32_t other = (self + turn) % RANKS;
        put_share(peers, other, index, layer->residual[index][self], layer->residual[index][self]);
        put_share(peers, other, index, layer->normed[index][self], layer->normed[index][self]);
    }
    /* What follows the kernel may write to these sources, which a port could still be reading. */
    if (ccomm_peers_sync(block, peers, index) == CCOMM_OK)
        ccomm_peers_flush(block, peers, index);
}

/* Eighths from -8 to 8, so that sums are exact in any order. */
static bf16_t input(uint32_t step, uint32_t rank, uint32_t index)
{
    return narrow((float)(noise(step, rank, index) % 129) / 8 - 8);
}

/* Brings `residual`, the host's own record of one token's, up to this step. */
static void verify(const layer_t *layer, uint32_t step, uint32_t start, bf16_t *residual)
{
    double squares = 0;
    for (uint32_t i = 0; i < HIDDEN; i++) {
        float sum = widen(residual[i]);
        for (uint32_t rank = 0; rank < RANKS; rank++)
            sum += widen(input(step, rank, start + i));
        residual[i] = narrow(sum);
        require(((const bf16_t *)layer->residual)[start + i] == residual[i], "a residual is wrong");
        squares += (double)widen(residual[i]) * widen(residual[i]);
    }
    for (uint32_t i = 0; i < HIDDEN; i++) {
        double wanted =
            widen(residual[i]) / sqrt(squares / HIDDEN + EPSILON) * widen(layer->weights[i]);
        double got = widen(((const bf16_t *)layer->normed)[start + i]);
        require(fabs(got - wanted) <= fabs(wanted) / 250, "an output is off by more than rounding");
    }
}

static void run_rank(const rank_t *rank)
{
    const uint32_t count = sizeof(tokens_t) / sizeof(bf16_t);
    layer_t *copy = (layer_t *)allocate(sizeof *copy);
    bf16_t *residual = (bf16_t *)allocate(sizeof(tokens_t));
    for (uint32_t i = 0; i < HIDDEN; i++)
        copy->weights[i] = input(STEPS, 0, i);

    ccomm_memory_t *region;
    check(ccomm_memory_alloc(rank->context, sizeof(layer_t), CCOMM_MEMORY_DEVICE, &region));

    graph_t graph = graph_capture(rank, region);
    for (uint32_t step = 0; step < STEPS; step++) {
        for (uint32_t i = 0; i < count; i++)
            ((bf16_t *)copy->partial)[i] = input(step, (uint32_t)rank->number, i);
        check(ccomm_memory_write(region, 0, copy, offsetof(layer_t, residual)));
        graph_replay(&graph);
        check(ccomm_memory_read(region, 0, copy, offsetof(layer_t, gathered)));
        for (uint32_t start = 0; start < count; start += HIDDEN)
            verify(copy, step, start, residual + start);
    }
    free(residual);
    free(copy);
    graph_destroy(&graph);
}

int main(void)
{
    return run_ranks(RANKS, 0);
}
