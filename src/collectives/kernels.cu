/*
 * The kernels of the slot protocol, and of sends and receives. Each protocol has its own, so that
 * it does not pay for the registers of the others. gpu_launch.cu chooses among them.
 */
#include <ccomm/collectives/device.h>

#include "kernels.h"
#include "norm_kernel.h"
#include "p2p_kernel.h"

enum {
    CACHED_RANKS = 64
};

/*
 * Every barrier empties the L1 cache, so the tables that each round reads are kept in shared
 * memory.
 */
typedef struct cache {
    ccomm_plan_t plan;
    ccoll_peer_slots_t peer_slots[CACHED_RANKS];
    ccomm_channel_t channels[CACHED_RANKS];
} cache_t;

/* Different warps fill the three parts, so that their loads overlap. */
static __device__ __forceinline__ void fill_cache(cache_t *cache, const ccomm_plan_t *plan)
{
    uint32_t part = threadIdx.x / CACHED_RANKS;
    uint32_t rank = threadIdx.x % CACHED_RANKS;
    bool fits = plan->peers.size <= CACHED_RANKS;
    if (part == 1 && rank < plan->peers.size)
        cache->peer_slots[rank] = plan->scopes[CCOLL_ALL].peer_slots[rank];
    if (part == 2 && rank < plan->peers.size)
        cache->channels[rank] = ccomm_peer_channel(plan->peers, rank, blockIdx.x);
    if (part == 3 && rank == 0) {
        cache->plan = *plan;
        if (fits) {
            cache->plan.scopes[CCOLL_ALL].peer_slots = cache->peer_slots;
            cache->plan.channels = cache->channels;
        }
    }
}

static __global__ void __launch_bounds__(CC_COLL_THREADS)
    ccomm_collective_in_slots(const __grid_constant__ cc_coll_launch_t launch)
{
    __shared__ __align__(16) cache_t cache;
    cc_coll_await_turn(&launch);
    fill_cache(&cache, &launch.plan);
    ccoll_block_t block = {ccomm_team_block(), &launch.plan, blockIdx.x, 0, 0};
    ccomm_status_t status = ccoll_begin_call(&block, launch.generation, false);
    if (status == CCOMM_OK) {
        /* The claim has synchronised the block, so the cache is complete. */
        block.plan = &cache.plan;
        status = ccoll_end_call(&block, ccoll_run_in_slots(&block, false));
    }
    cc_coll_normalize_if_asked(&launch, status);
}

static __global__ void __launch_bounds__(CC_COLL_THREADS, 1)
    ccomm_transfers(const __grid_constant__ cc_coll_p2p_t p2p)
{
    __shared__ cc_coll_p2p_shared_t shared;
    cc_coll_run_p2p(ccomm_team_block(), &p2p, blockIdx.x, &shared);
}

static __global__ void ccomm_skip(const __grid_constant__ cc_coll_p2p_t p2p)
{
    cc_coll_skip_p2p(&p2p, blockIdx.x);
}

static __global__ void ccomm_store_entries(const __grid_constant__ cc_coll_p2p_t p2p)
{
    p2p.table[threadIdx.x] = p2p.entries[threadIdx.x];
}

const void *cc_coll_slot_kernel(cc_coll_kernel_t kernel)
{
    switch (kernel) {
    case CC_COLL_IN_SLOTS:
        return (const void *)ccomm_collective_in_slots;
    case CC_COLL_TRANSFER:
        return (const void *)ccomm_transfers;
    case CC_COLL_SKIP:
        return (const void *)ccomm_skip;
    case CC_COLL_STORE_ENTRIES:
        return (const void *)ccomm_store_entries;
    default:
        return NULL;
    }
}
