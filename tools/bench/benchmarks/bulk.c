/*
 * One thread of each block moves tiles through a ring in shared memory, from this rank to the peer.
 * The floor is the same ring in bare instructions, with no check, bound or fence between tiles.
 * Each takes the faster of two ways to divide the same memory into stages.
 */
#include "harness/stream.h"

#define STORES_IN_FLIGHT 1u
#define ARRIVALS_BYTES 128u

/* A block's share of the data is every `blocks`-th tile. */
typedef struct ring {
    ccomm_bulk_arrival_t *arrivals;
    char *stages;
    uint32_t tile_bytes;
    uint32_t tiles;
    uint32_t depth;
} ring_t;

CCOMM_INLINE ring_t open_ring(const bench_job_t *job, uint32_t depth)
{
    uint32_t tile_bytes = (job->shared_bytes - ARRIVALS_BYTES) / depth & ~127u;
    uint32_t tiles = (uint32_t)((job->layout.bytes + tile_bytes - 1) / tile_bytes);
    ring_t ring = {(ccomm_bulk_arrival_t *)(void *)bench_shared_memory(),
                   bench_shared_memory() + ARRIVALS_BYTES, tile_bytes,
                   (tiles + job->blocks - 1 - bench_block(job)) / job->blocks, depth};
    return ring;
}

typedef struct tile {
    char *stage;
    ccomm_bulk_arrival_t *arrival;
    uint64_t offset;
    uint32_t bytes;
    uint32_t lap;
} tile_t;

CCOMM_INLINE tile_t find_tile(const bench_job_t *job, ring_t ring, uint32_t round, uint32_t index)
{
    uint32_t turn = round * ring.tiles + index;
    uint64_t offset = ((uint64_t)index * job->blocks + bench_block(job)) * ring.tile_bytes;
    uint64_t left = job->layout.bytes - offset;
    tile_t tile = {ring.stages + (size_t)(turn % ring.depth * ring.tile_bytes),
                   &ring.arrivals[turn % ring.depth], offset,
                   left < ring.tile_bytes ? (uint32_t)left : ring.tile_bytes,
                   turn / ring.depth % 2};
    return tile;
}

CCOMM_INLINE void library_init(ccomm_bulk_arrival_t *arrival)
{
    ccomm_bulk_arrival_init(ccomm_team_thread(), arrival);
}

CCOMM_INLINE void library_load(const bench_job_t *job, tile_t tile)
{
    ccomm_bulk_reclaim(ccomm_team_thread(), STORES_IN_FLIGHT);
    ccomm_bulk_load(ccomm_team_thread(), job->channel, tile.stage,
                    ccomm_ref_at(job->local, tile.offset), tile.bytes, tile.arrival);
}

CCOMM_INLINE void library_store(const bench_job_t *job, tile_t tile)
{
    if (ccomm_bulk_wait(ccomm_team_thread(), job->channel, tile.arrival) == CCOMM_OK)
        ccomm_bulk_store(ccomm_team_thread(), job->channel, ccomm_ref_at(job->remote, tile.offset),
                         tile.stage, tile.bytes);
}

CCOMM_INLINE void library_flush(const bench_job_t *job)
{
    ccomm_bulk_flush(ccomm_team_thread(), job->channel);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900

#define SHARED(address) "r"((uint32_t)__cvta_generic_to_shared(address))

CCOMM_INLINE void floor_init(ccomm_bulk_arrival_t *arrival)
{
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" : : SHARED(arrival));
}

CCOMM_INLINE void floor_load(const bench_job_t *job, tile_t tile)
{
    asm volatile("cp.async.bulk.wait_group.read %4;\n"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : SHARED(tile.stage), "l"((char *)job->local.address + tile.offset),
                   "r"(tile.bytes), SHARED(tile.arrival), "n"(STORES_IN_FLIGHT));
}

CCOMM_INLINE void floor_store(const bench_job_t *job, tile_t tile)
{
    /* NOLINTNEXTLINE(bugprone-infinite-loop): the assembly sets `landed`. */
    for (uint32_t landed = 0, polls = 0; !landed; bench_pause(++polls))
        asm volatile("{ .reg .pred landed;\n"
                     "mbarrier.try_wait.parity.shared.b64 landed, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, landed; }"
                     : "=r"(landed)
                     : SHARED(tile.arrival), "r"(tile.lap));
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;"
                 :
                 : "l"((char *)job->remote.address + tile.offset), SHARED(tile.stage),
                   "r"(tile.bytes));
}

CCOMM_INLINE void floor_flush(const bench_job_t *job)
{
    (void)job;
    asm volatile("cp.async.bulk.wait_group 0;" : : : "memory");
}

#else

#define floor_init(arrival) (void)(arrival)
#define floor_flush(job) (void)(job)

CCOMM_INLINE void floor_load(const bench_job_t *job, tile_t tile)
{
    bench_copy(0, 1, tile.stage, (char *)job->local.address + tile.offset, tile.bytes,
               BENCH_MAX_DEPTH);
}

CCOMM_INLINE void floor_store(const bench_job_t *job, tile_t tile)
{
    bench_copy(0, 1, (char *)job->remote.address + tile.offset, tile.stage, tile.bytes,
               BENCH_MAX_DEPTH);
}

#endif

#define BULK_STREAM(who, depth)                                                  \
    CCOMM_INLINE void who##_pass_##depth(const bench_job_t *job, uint32_t round) \
    {                                                                            \
        const uint32_t ahead = (depth) - STORES_IN_FLIGHT - 1;                   \
        ring_t ring = open_ring(job, depth);                                     \
        for (uint32_t i = 0; round == 0 && i < (depth); i++)                     \
            who##_init(&ring.arrivals[i]);                                       \
        BENCH_NO_UNROLL                                                          \
        for (uint32_t i = 0; i < ring.tiles + ahead; i++) {                      \
            if (i < ring.tiles)                                                  \
                who##_load(job, find_tile(job, ring, round, i));                 \
            if (i >= ahead)                                                      \
                who##_store(job, find_tile(job, ring, round, i - ahead));        \
        }                                                                        \
        who##_flush(job);                                                        \
    }                                                                            \
    BENCH_STREAM(bulk_##who##_##depth, who##_pass_##depth, bench_do_nothing)

BULK_STREAM(library, 4)
BULK_STREAM(library, 6)
BULK_STREAM(floor, 4)
BULK_STREAM(floor, 12)

#ifndef __CUDACC__
#include "harness/harness.h"

static bench_candidates_t either(const bench_kernel_t *one, const bench_kernel_t *other)
{
    return (bench_candidates_t){{{.kernel = one, .threads = 1}, {.kernel = other, .threads = 1}},
                                2};
}

BENCH_DEFINE(bench_bulk)
{
    bench_case_t spec = {.traffic = BENCH_BANDWIDTH,
                         .layout = bench_adjacent(bytes, 1),
                         .channel_kind = CCOMM_CHANNEL_MEMORY,
                         .shared_bytes = BENCH_SHARED_BYTES};
    spec.library = either(&bulk_library_4, &bulk_library_6);
    /* The bare instructions move only multiples of 16 bytes. */
    if (bytes != 0 && bytes % sizeof(bench_vector_t) == 0)
        spec.floor = either(&bulk_floor_4, &bulk_floor_12);
    bench_measure_by_blocks(rank, spec);
}
#endif
