/*
 * An all-reduce in two phases over a mesh. Each rank owns a share of the array: it gathers every
 * rank's values for that share, sums them, and sends the sums to all.
 */
#include "graph.h"

enum {
    RANKS = 4,
    SHARE = 500, /* The numbers that one block of one rank owns. */
    STEPS = 10,
};

typedef float array_t[BLOCKS][RANKS][SHARE];

/* Every rank's region. */
typedef struct region {
    array_t input;    /* By block and owner. */
    array_t output;   /* By block and owner. */
    array_t gathered; /* This rank's share, by block and sender. */
} region_t;

CCOMM_INLINE void run_block(ccomm_peers_t peers, void *memory, uint32_t index)
{
    ccomm_team_t block = ccomm_team_block();
    region_t *region = (region_t *)memory;
    uint32_t self = peers.rank;

    for (uint32_t owner = 0; owner < RANKS; owner++)
        put_to_rank(block, peers, owner, index, region->gathered[index][self],
                    region->input[index][owner], sizeof(float[SHARE]));
    if (ccomm_peers_sync(block, peers, index) != CCOMM_OK)
        return;

    float *sums = region->output[index][self];
    for (uint32_t i = block.rank; i < SHARE; i += block.size) {
        float sum = 0;
        for (uint32_t sender = 0; sender < RANKS; sender++)
            sum += region->gathered[index][sender][i];
        sums[i] = sum;
    }
    ccomm_team_sync(block);

    for (uint32_t turn = 1; turn < RANKS; turn++)
        put_to_rank(block, peers, (self + turn) % RANKS, index, sums, sums, sizeof(float[SHARE]));
    if (ccomm_peers_sync(block, peers, index) == CCOMM_OK)
        ccomm_peers_flush(block, peers, index);
}

/* Small whole numbers keep the sums exact. */
static float input(uint32_t step, uint32_t rank, uint32_t index)
{
    return (float)(noise(step, rank, index) % 1000);
}

static void run_rank(const rank_t *rank)
{
    ccomm_memory_t *region;
    check(ccomm_memory_alloc(rank->context, sizeof(region_t), CCOMM_MEMORY_DEVICE, &region));
    graph_t graph = graph_capture(rank, region);

    float numbers[BLOCKS * RANKS * SHARE];
    for (uint32_t step = 0; step < STEPS; step++) {
        for (uint32_t i = 0; i < BLOCKS * RANKS * SHARE; i++)
            numbers[i] = input(step, (uint32_t)rank->number, i);
        check(ccomm_memory_write(region, offsetof(region_t, input), numbers, sizeof numbers));
        graph_replay(&graph);
        check(ccomm_memory_read(region, offsetof(region_t, output), numbers, sizeof numbers));
        for (uint32_t i = 0; i < BLOCKS * RANKS * SHARE; i++) {
            for (uint32_t sender = 0; sender < RANKS; sender++)
                numbers[i] -= input(step, sender, i);
            require(numbers[i] == 0, "a sum is wrong");
        }
    }
    graph_destroy(&graph);
}

int main(void)
{
    return run_ranks(RANKS, 0);
}
