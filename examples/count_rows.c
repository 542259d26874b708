/*
 * Every block of every rank sends a row to each rank, which sums them. The last block to finish
 * tells the receiver for all, and the receiver waits on one counter, however many ranks send.
 */
#include "graph.h"

enum {
    RANKS = 4,
    COLUMNS = 512,
    STEPS = 10,
    ROWS_ARRIVED = 0, /* The index of the one counter. */
};

typedef uint32_t row_t[COLUMNS];

/* Every rank's region. */
typedef struct region {
    row_t input[BLOCKS];
    row_t inbox[BLOCKS][RANKS]; /* By block and sender. */
    row_t sums[BLOCKS];
    uint64_t arrivals[RANKS]; /* This rank's blocks that have sent their rows, by receiver. */
    uint64_t rows_so_far;
    ccomm_counters_t counters;
} region_t;

CCOMM_INLINE void run_block(ccomm_peers_t peers, void *memory, uint32_t index)
{
    ccomm_team_t block = ccomm_team_block();
    region_t *region = (region_t *)memory;
    ccomm_counters_t counters = region->counters;
    ccomm_ref_t mine = ccomm_own_ref(peers, region->input[index]);

    /* A call that fails poisons its channel, so the host finds the error afterwards. */
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        ccomm_ref_t theirs = ccomm_peer_mirror(peers, rank, region->inbox[index][peers.rank]);
        ccomm_counter_t counter = ccomm_peer_counter(counters, rank, ROWS_ARRIVED);
        ccomm_put(block, counter.channel, theirs, mine, sizeof(row_t));
        ccomm_counter_arrive(block, counter, &region->arrivals[rank], BLOCKS, BLOCKS);
    }
    if (ccomm_counter_wait(block, counters, ROWS_ARRIVED, CCOMM_ALL_RANKS, region->rows_so_far,
                           NULL) != CCOMM_OK)
        return;

    for (uint32_t i = block.rank; i < COLUMNS; i += block.size) {
        uint32_t sum = 0;
        for (uint32_t sender = 0; sender < RANKS; sender++)
            sum += region->inbox[index][sender][i];
        region->sums[index][i] = sum;
    }
    for (uint32_t rank = 0; rank < RANKS; rank++)
        ccomm_flush(block, ccomm_peer_counter(counters, rank, ROWS_ARRIVED).channel);
}

static void run_rank(const rank_t *rank)
{
    ccomm_memory_t *region;
    check(ccomm_memory_alloc(rank->context, sizeof(region_t), CCOMM_MEMORY_DEVICE, &region));
    graph_t graph = graph_capture(rank, region);

    ccomm_counter_array_t *array;
    ccomm_counters_t counters;
    ccomm_counter_config_t config = CCOMM_COUNTER_CONFIG_INIT;
    config.count = 1;
    check(ccomm_counter_array_create(graph.mesh, &config, &array));
    check(ccomm_counter_array_handle(array, &counters));
    check(ccomm_memory_write(region, offsetof(region_t, counters), &counters, sizeof counters));

    uint32_t numbers[BLOCKS * COLUMNS];
    for (uint32_t step = 0; step < STEPS; step++) {
        for (uint32_t i = 0; i < BLOCKS * COLUMNS; i++)
            numbers[i] = noise(step, (uint32_t)rank->number, i);
        check(ccomm_memory_write(region, offsetof(region_t, input), numbers, sizeof numbers));
        /* A counter is never reset, so the target rises with each step. */
        uint64_t rows = (uint64_t)(step + 1) * RANKS * BLOCKS;
        check(ccomm_memory_write(region, offsetof(region_t, rows_so_far), &rows, sizeof rows));
        /* A rank that ran ahead would overwrite rows, and its adds would pass for another's. */
        check(ccomm_comm_barrier(rank->comm));
        graph_replay(&graph);
        check(ccomm_memory_read(region, offsetof(region_t, sums), numbers, sizeof numbers));
        for (uint32_t i = 0; i < BLOCKS * COLUMNS; i++) {
            for (uint32_t sender = 0; sender < RANKS; sender++)
                numbers[i] -= noise(step, sender, i);
            require(numbers[i] == 0, "a sum is wrong");
        }
    }
    graph_destroy(&graph);
    check(ccomm_counter_array_close(array));
}

int main(void)
{
    return run_ranks(RANKS, 0);
}
