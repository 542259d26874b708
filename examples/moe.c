/*
 * A mixture-of-experts layer in one kernel: dispatch tokens to their experts, apply the experts,
 * and combine their answers. The host never learns how many tokens go where. Ranks of one node are
 * reached by memory channels and the others by ports, with the same calls.
 *
 * Each block has tokens and a channel index of its own, so blocks never wait for each other.
 */
#include "graph.h"

enum {
    RANKS = 4,
    RANKS_PER_NODE = 2,
    EXPERTS = 16, /* Expert e lives on rank e % RANKS. */
    CHOICES = 2,
    TOKENS = 24, /* Of one block. */
    HIDDEN = 128,
    STEPS = 10,
};

typedef struct token {
    float values[HIDDEN];
} token_t;

typedef struct choice {
    uint32_t expert;
    float weight;
    uint32_t slot; /* Where the kernel put the token in that expert's queue. */
} choice_t;

typedef struct queue {
    uint64_t count;
    __attribute__((aligned(16))) token_t tokens[TOKENS];
} queue_t;

typedef struct batch {
    token_t tokens[TOKENS];
    choice_t choices[TOKENS][CHOICES];
    token_t outputs[TOKENS];
} batch_t;

/* Every rank's region. */
typedef struct layer {
    batch_t batches[BLOCKS];
    queue_t requests[BLOCKS][EXPERTS / RANKS][RANKS]; /* By this rank's expert, and by sender. */
    token_t answers[BLOCKS][EXPERTS][TOKENS];
} layer_t;

CCOMM_INLINE float apply_expert(uint32_t expert, float value)
{
    return value * (float)(expert + 2) + 1;
}

CCOMM_INLINE void dispatch(ccomm_team_t warp, ccomm_peers_t peers, layer_t *layer, uint32_t block,
                           uint32_t expert)
{
    uint32_t host = expert % RANKS;
    batch_t *batch = &layer->batches[block];
    queue_t *queue = &layer->requests[block][expert / RANKS][peers.rank];
    uint32_t count = 0;
    for (uint32_t token = 0; token < TOKENS; token++) {
        for (choice_t *choice = batch->choices[token]; choice < batch->choices[token] + CHOICES;
             choice++) {
            if (choice->expert != expert)
                continue;
            put_to_rank(warp, peers, host, block, &queue->tokens[count], &batch->tokens[token],
                        sizeof(token_t));
            if (warp.rank == 0)
                choice->slot = count;
            count++;
        }
    }
    ccomm_put_value(warp, ccomm_peer_channel(peers, host, block),
                    ccomm_peer_mirror(peers, host, &queue->count), count);
}

CCOMM_INLINE void answer(ccomm_team_t warp, ccomm_peers_t peers, layer_t *layer, uint32_t block,
                         uint32_t local_expert, uint32_t sender)
{
    uint32_t expert = local_expert * RANKS + peers.rank;
    queue_t *queue = &layer->requests[block][local_expert][sender];
    for (token_t *token = queue->tokens; token < queue->tokens + queue->count; token++)
        for (uint32_t i = warp.rank; i < HIDDEN; i += warp.size)
            token->values[i] = apply_expert(expert, token->values[i]);
    ccomm_team_sync(warp);
    put_to_rank(warp, peers, sender, block, layer->answers[block][expert], queue->tokens,
                queue->count * sizeof(token_t));
}

CCOMM_INLINE void combine(ccomm_team_t warp, layer_t *layer, uint32_t block, uint32_t token)
{
    const choice_t *choices = layer->batches[block].choices[token];
    for (uint32_t i = warp.rank; i < HIDDEN; i += warp.size) {
        float sum = 0;
        for (const choice_t *choice = choices; choice < choices + CHOICES; choice++)
            sum += choice->weight * layer->answers[block][choice->expert][choice->slot].values[i];
        layer->batches[block].outputs[token].values[i] = sum;
    }
}

/* Each barrier also proves that the buffers of the phase before it are free for the next step. */
CCOMM_INLINE void run_block(ccomm_peers_t peers, void *region, uint32_t block_index)
{
    ccomm_team_t block = ccomm_team_block();
    ccomm_team_t warp = ccomm_team_warp();
    uint32_t first = block.rank / warp.size;
    uint32_t warps = block.size / warp.size;
    layer_t *layer = (layer_t *)region;

    for (uint32_t expert = first; expert < EXPERTS; expert += warps)
        dispatch(warp, peers, layer, block_index, expert);
    if (ccomm_peers_sync(block, peers, block_index) != CCOMM_OK)
        return; /* The host reads why from the communicator. */

    for (uint32_t queue = first; queue < EXPERTS; queue += warps)
        answer(warp, peers, layer, block_index, queue / RANKS, queue % RANKS);
    if (ccomm_peers_sync(block, peers, block_index) != CCOMM_OK)
        return;

    for (uint32_t token = first; token < TOKENS; token += warps)
        combine(warp, layer, block_index, token);
}

/* Small whole numbers keep the arithmetic exact. Step 0 fills two queues, and empties the rest. */
static void route(batch_t *batch, uint32_t step, uint32_t source)
{
    for (uint32_t token = 0; token < TOKENS; token++) {
        for (uint32_t i = 0; i < HIDDEN; i++)
            batch->tokens[token].values[i] = (float)(noise(step, source, token * HIDDEN + i) % 999);
        uint32_t bits = step == 0 ? 0 : noise(step + STEPS, source, token);
        for (uint32_t k = 0; k < CHOICES; k++) {
            batch->choices[token][k].expert = (bits + k * (1 + (bits >> 8) % 7)) % EXPERTS;
            batch->choices[token][k].weight = (float)(k + 1) / 4;
        }
    }
}

static void verify(const batch_t *batch)
{
    for (uint32_t token = 0; token < TOKENS; token++) {
        for (uint32_t i = 0; i < HIDDEN; i++) {
            float wanted = 0;
            for (uint32_t k = 0; k < CHOICES; k++)
                wanted +=
                    batch->choices[token][k].weight *
                    apply_expert(batch->choices[token][k].expert, batch->tokens[token].values[i]);
            require(batch->outputs[token].values[i] == wanted, "an output is wrong");
        }
    }
}

static void run_rank(const rank_t *rank)
{
    ccomm_memory_t *region;
    check(ccomm_memory_alloc(rank->context, sizeof(layer_t), CCOMM_MEMORY_DEVICE, &region));

    graph_t graph = graph_capture(rank, region);
    batch_t *batches = (batch_t *)allocate(BLOCKS * sizeof *batches);
    for (uint32_t step = 0; step < STEPS; step++) {
        for (uint32_t block = 0; block < BLOCKS; block++)
            route(&batches[block], step, (uint32_t)rank->number * BLOCKS + block);
        check(ccomm_memory_write(region, 0, batches, BLOCKS * sizeof *batches));
        graph_replay(&graph);
        check(ccomm_memory_read(region, 0, batches, BLOCKS * sizeof *batches));
        for (uint32_t block = 0; block < BLOCKS; block++)
            verify(&batches[block]);
    }
    free(batches);
    graph_destroy(&graph);
}

int main(void)
{
    return run_ranks(RANKS, RANKS_PER_NODE);
}
