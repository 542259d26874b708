/*
 * A mixture-of-experts layer: dispatch tokens to their experts, apply the experts, and combine
 * their answers. The host never learns how many tokens go where, so a GPU replays it all from one
 * graph. Ranks of one node are reached by memory channels, and the others by ports.
 */
#include <string.h>

#include <ccomm/collectives/moe.h>

#include "ranks.h"

enum {
    RANKS = 4,
    RANKS_PER_NODE = 2,
    EXPERTS = 16,
    LOCAL_EXPERTS = EXPERTS / RANKS, /* Rank r has the experts from r * LOCAL_EXPERTS on. */
    TOP_K = 2,
    TOKENS = 24,
    CAPACITY = RANKS * TOKENS,
    HIDDEN = 128,
    STEPS = 10,
};

typedef uint16_t bf16_t;

/* What the model gives the layer, and what it gets back. */
typedef struct batch {
    bf16_t tokens[TOKENS][HIDDEN];
    bf16_t outputs[TOKENS][HIDDEN];
    int64_t indices[TOKENS][TOP_K];
    float weights[TOKENS][TOP_K];
} batch_t;

/* Any memory of the device will do. It needs no registration. */
typedef struct layer {
    batch_t batch;
    bf16_t packed[LOCAL_EXPERTS][CAPACITY][HIDDEN];
    int32_t counts[LOCAL_EXPERTS];
} layer_t;

CCOMM_INLINE float widen(bf16_t number)
{
    uint32_t bits = (uint32_t)number << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

/* This example's numbers all fit, so it need not round. */
CCOMM_INLINE bf16_t narrow(float number)
{
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return (bf16_t)(bits >> 16);
}

/* Stands in for a grouped GEMM. An expert adds its own number to its tokens, in place. */
CCOMM_INLINE void apply_expert(layer_t *layer, int rank, uint32_t expert)
{
    ccomm_team_t block = ccomm_team_block();
    float number = (float)((uint32_t)rank * LOCAL_EXPERTS + expert);
    for (int32_t row = 0; row < layer->counts[expert]; row++)
        for (uint32_t i = block.rank; i < HIDDEN; i += block.size)
            layer->packed[expert][row][i] = narrow(widen(layer->packed[expert][row][i]) + number);
}

#ifdef BUILT_FOR_GPU
static __global__ void experts_kernel(layer_t *layer, int rank)
{
    apply_expert(layer, rank, blockIdx.x);
}
#endif

static void queue_experts(const rank_t *rank, layer_t *layer, void *stream)
{
#ifdef BUILT_FOR_GPU
    if (rank->on_gpu) {
        experts_kernel<<<LOCAL_EXPERTS, HIDDEN, 0, (cudaStream_t)stream>>>(layer, rank->number);
        return;
    }
#endif
    (void)stream;
    for (uint32_t expert = 0; expert < LOCAL_EXPERTS; expert++)
        apply_expert(layer, rank->number, expert);
}

static void queue_layer(const rank_t *rank, ccomm_moe_t *moe, layer_t *layer, void *stream)
{
    ccomm_moe_dispatch_t dispatch = CCOMM_MOE_DISPATCH_INIT;
    dispatch.layer = 0; /* Give each layer its number, and ranks that are out of step will know. */
    dispatch.tokens = TOKENS;
    dispatch.input = layer->batch.tokens;
    dispatch.indices = layer->batch.indices;
    dispatch.output = layer->packed;
    dispatch.counts = layer->counts;
    check(ccomm_moe_dispatch(moe, &dispatch, stream));

    queue_experts(rank, layer, stream);

    ccomm_moe_combine_t combine = CCOMM_MOE_COMBINE_INIT;
    combine.tokens = TOKENS;
    combine.input = layer->packed; /* With fp8, the answers need a bf16 buffer of their own. */
    combine.weights = &layer->batch.weights[0][0];
    combine.output = layer->batch.outputs;
    check(ccomm_moe_combine(moe, &combine, stream));
}

/* Stands in for the router. Some tokens make no second choice. */
static void make_batch(batch_t *batch, int rank, int step)
{
    for (int token = 0; token < TOKENS; token++) {
        int key = token * token + 5 * rank + 3 * step;
        for (int i = 0; i < HIDDEN; i++)
            batch->tokens[token][i] = narrow((float)((key + i) % 16));
        batch->indices[token][0] = key % EXPERTS;
        batch->indices[token][1] = key % 3 == 0 ? -1 : (key + 1 + token % 7) % EXPERTS;
        batch->weights[token][0] = 0.75F;
        batch->weights[token][1] = 0.25F;
    }
}

static void check_batch(const batch_t *batch)
{
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < HIDDEN; i++) {
            float sum = 0;
            for (int k = 0; k < TOP_K && batch->indices[token][k] != -1; k++)
                sum += batch->weights[token][k] *
                       (widen(batch->tokens[token][i]) + (float)batch->indices[token][k]);
            require(widen(batch->outputs[token][i]) == sum, "a token's output is wrong");
        }
}

static void run_rank(const rank_t *rank)
{
    ccomm_moe_config_t config = CCOMM_MOE_CONFIG_INIT;
    config.experts = EXPERTS;
    config.top_k = TOP_K;
    config.hidden = HIDDEN;
    config.max_tokens = TOKENS;
    ccomm_moe_t *moe;
    check(ccomm_moe_create(rank->comm, &config, &moe));

    ccomm_memory_t *memory;
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    check(ccomm_memory_alloc(rank->context, sizeof(layer_t), CCOMM_MEMORY_DEVICE, &memory));
    check(ccomm_memory_info(memory, &info));
    layer_t *layer = (layer_t *)info.address;

#ifdef BUILT_FOR_GPU
    cudaStream_t stream = NULL;
    cudaGraphExec_t graph = NULL;
    if (rank->on_gpu) {
        cudaGraph_t captured;
        check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        queue_layer(rank, moe, layer, stream);
        check_cuda(cudaStreamEndCapture(stream, &captured));
        check_cuda(cudaGraphInstantiate(&graph, captured, 0));
        check_cuda(cudaGraphDestroy(captured));
        check_cuda(cudaGraphUpload(graph, stream));
        check_cuda(cudaStreamSynchronize(stream));
    }
#endif
    /* Loading a kernel waits for those that run, so all ranks load before any launches. */
    check(ccomm_comm_barrier(rank->comm));

    for (int step = 0; step < STEPS; step++) {
        batch_t batch;
        memset(&batch, 0, sizeof batch);
        make_batch(&batch, rank->number, step);
        check(ccomm_memory_write(memory, 0, &batch, sizeof batch));
#ifdef BUILT_FOR_GPU
        if (rank->on_gpu)
            check_cuda(cudaGraphLaunch(graph, stream));
#endif
        if (!rank->on_gpu)
            queue_layer(rank, moe, layer, NULL);
        check(ccomm_moe_synchronize(moe));
        check(ccomm_memory_read(memory, 0, &batch, sizeof batch));
        check_batch(&batch);
    }

    check(ccomm_comm_barrier(rank->comm));
#ifdef BUILT_FOR_GPU
    if (rank->on_gpu) {
        check_cuda(cudaGraphExecDestroy(graph));
        check_cuda(cudaStreamDestroy(stream));
    }
#endif
    check(ccomm_moe_destroy(moe));
}

int main(void)
{
    return run_ranks(RANKS, RANKS_PER_NODE);
}
