#include "pipe/bulk.h"

CCOMM_INLINE scratch_t *choose_scratch(const relay_t *relay)
{
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
    __shared__ scratch_t shared;
    if (!relay->scratch)
        return &shared;
#endif
    return relay->scratch;
}

CCOMM_INLINE uint32_t tile_bytes(const relay_t *relay, uint32_t tile)
{
    uint32_t left = relay->bytes - tile * STAGE_BYTES;
    return left < STAGE_BYTES ? left : (uint32_t)STAGE_BYTES;
}

/* In two loads, which share an arrival. */
CCOMM_INLINE ccomm_status_t load_tile(ccomm_team_t team, const relay_t *relay, scratch_t *scratch,
                                      uint32_t tile)
{
    uint32_t bytes = tile_bytes(relay, tile);
    uint32_t cuts[3] = {0, bytes / 32 * 16, bytes};
    ccomm_status_t status = CCOMM_OK;
    ccomm_bulk_reclaim(team, STAGES - 2);
    for (uint32_t i = 0; i < 2 && status == CCOMM_OK; i++) {
        unsigned char *stage = scratch->stages[tile % STAGES] + relay->stage_skew + cuts[i];
        status =
            ccomm_bulk_load(team, relay->channel, relay->null_stage ? NULL : stage,
                            ccomm_ref_at(relay->source, (uint64_t)tile * STAGE_BYTES + cuts[i]),
                            cuts[i + 1] - cuts[i], &scratch->arrivals[tile % STAGES]);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t store_tile(ccomm_team_t team, const relay_t *relay, scratch_t *scratch,
                                       uint32_t tile)
{
    ccomm_status_t status =
        ccomm_bulk_wait(team, relay->channel, &scratch->arrivals[tile % STAGES]);
    if (status != CCOMM_OK)
        return status;
    unsigned char *stage = scratch->stages[tile % STAGES] + relay->stage_skew;
    for (uint32_t i = team.rank; i < tile_bytes(relay, tile); i += team.size)
        stage[i]++;
    return ccomm_bulk_store(team, relay->channel,
                            ccomm_ref_at(relay->target, (uint64_t)tile * STAGE_BYTES), stage,
                            tile_bytes(relay, tile));
}

CCOMM_INLINE void run_relay(kernel_self_t self, const relay_t *relay)
{
    ccomm_team_t team = relay->by_one_thread ? ccomm_team_thread() : self.block;
    if (self.block.rank >= team.size)
        return;
    scratch_t *scratch = choose_scratch(relay);
    for (uint32_t i = 0; i < STAGES; i++)
        ccomm_bulk_arrival_init(team, &scratch->arrivals[i]);

    uint32_t tiles = relay->bytes / STAGE_BYTES + 1;
    ccomm_status_t status = relay->waits_first ? ccomm_wait(team, relay->channel) : CCOMM_OK;
    for (uint32_t i = 0; i <= tiles && status == CCOMM_OK; i++) {
        if (i < tiles)
            status = load_tile(team, relay, scratch, i);
        if (i > 0 && status == CCOMM_OK)
            status = store_tile(team, relay, scratch, i - 1);
    }
    KERNEL_CHECK(self, status, relay->expect, 0);
    for (uint32_t i = 0; i < STAGES; i++) {
        KERNEL_CHECK(self, ccomm_bulk_wait(team, relay->channel, &scratch->arrivals[i]),
                     relay->expect, i);
        ccomm_bulk_arrival_destroy(team, &scratch->arrivals[i]);
    }
    KERNEL_CHECK(self, ccomm_bulk_flush(team, relay->channel), relay->expect, 0);
    KERNEL_CHECK(self, ccomm_signal(team, relay->channel), relay->expect, 0);
}

DEFINE_KERNEL(relay_kernel, run_relay, relay_t);

CCOMM_INLINE void run_put(kernel_self_t self, const relay_t *relay)
{
    ccomm_team_t team = relay->by_one_thread ? ccomm_team_thread() : self.block;
    if (self.block.rank >= team.size)
        return;
    scratch_t *scratch = choose_scratch(relay) + (relay->scratch ? self.block_index : 0);
    ccomm_status_t status = ccomm_bulk_put(
        ccomm_team_slice(team, self.block_index, self.block_count), relay->channel, relay->target,
        relay->source, relay->bytes,
        relay->null_stage ? NULL : (unsigned char *)scratch + relay->stage_skew, relay->room);
    KERNEL_CHECK(self, status, relay->expect, 0);
}

DEFINE_KERNEL(put_kernel, run_put, relay_t);
