#include <ccomm/collectives/device.h>

#include "batch.h"
#include "kernels.h"
#include "runner.h"

static __global__ void __launch_bounds__(CC_COLL_PACKET_THREADS)
    ccomm_collective_in_packets(const __grid_constant__ ccomm_plan_t plan)
{
    ccoll_perform_in_packets(ccomm_team_block(), &plan, blockIdx.x);
}

enum {
    CACHED_RANKS = 64
};

/* Every meeting empties the L1 cache, so what the rounds look up is kept in shared memory. */
typedef struct cache {
    ccomm_plan_t plan;
    ccoll_link_t links[CACHED_RANKS];
    ccomm_channel_t channels[CACHED_RANKS];
} cache_t;

/* The three parts fall to different warps, so that their loads overlap. */
static __device__ __forceinline__ void fill_cache(cache_t *cache, const ccomm_plan_t *plan)
{
    uint32_t part = threadIdx.x / CACHED_RANKS;
    uint32_t rank = threadIdx.x % CACHED_RANKS;
    bool fits = plan->peers.size <= CACHED_RANKS;
    if (part == 1 && rank < plan->peers.size)
        cache->links[rank] = plan->groups[CCOLL_ALL].links[rank];
    if (part == 2 && rank < plan->peers.size)
        cache->channels[rank] = ccomm_peer_channel(plan->peers, rank, blockIdx.x);
    if (part == 3 && rank == 0) {
        cache->plan = *plan;
        if (fits) {
            cache->plan.groups[CCOLL_ALL].links = cache->links;
            cache->plan.channels = cache->channels;
        }
    }
}

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_rounds(const __grid_constant__ ccomm_plan_t plan)
{
    __shared__ __align__(16) cache_t cache;
    fill_cache(&cache, &plan);
    ccoll_perform_in_rounds(ccomm_team_block(), &plan, &cache.plan, blockIdx.x);
}

static __global__ void __launch_bounds__(CC_COLL_THREADS, 1)
    ccomm_transfers(const __grid_constant__ cc_coll_batch_t batch)
{
    ccomm_team_t team = ccomm_team_block();
    uint32_t sends = blockIdx.x % 2;
    uint32_t stream = blockIdx.x / 2 % batch.streams;
    uint32_t distance_class = blockIdx.x / 2 / batch.streams;
    uint64_t *word = batch.states + blockIdx.x * CCOLL_STATE_WORDS;
    uint32_t state;
    ccomm_status_t status = ccoll_claim(team, &batch.peers, word, &state);
    if (status != CCOMM_OK)
        return;
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < batch.count && status == CCOMM_OK; i++) {
        const cc_coll_entry_t *entry = &batch.entries[i];
        uint32_t streams = cc_coll_entry_streams(&batch, entry);
        if (entry->is_send == sends && entry->distance_class == distance_class && stream < streams)
            status = cc_coll_move_entry(ccomm_team_slice(team, stream, streams), &batch, entry);
    }
    ccoll_release(team, word, state, status);
}

const void *cc_coll_kernel(cc_coll_kernel_t kernel)
{
    if (kernel == CC_COLL_TRANSFER)
        return (const void *)ccomm_transfers;
    if (kernel == CC_COLL_IN_CELLS || kernel == CC_COLL_WITH_ZERO_COPY)
        return cc_coll_cell_kernel(kernel);
    return kernel == CC_COLL_IN_PACKETS ? (const void *)ccomm_collective_in_packets
                                        : (const void *)ccomm_collective_in_rounds;
}
