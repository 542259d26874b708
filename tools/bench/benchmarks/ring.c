/*
 * The rate of a port's request FIFO: requests that a proxy carries out, against 32-byte entries
 * that a bare thread only reads. Each request is a put of 8 bytes that costs the link little,
 * because a batch's puts merge, and the others are in host memory.
 */
#include "harness/stream.h"

CCOMM_INLINE void post_strided(const bench_job_t *job, uint32_t round)
{
    (void)round;
    bench_layout_t layout = job->layout;
    ccomm_port_batch_t batch = ccomm_port_batch_begin(job->channel, layout.count);
    ccomm_port_batch_put_strided(&batch, job->remote, layout.pitch, job->local, layout.pitch,
                                 layout.bytes, layout.count);
    ccomm_port_batch_end(&batch);
}

BENCH_STREAM(ring_strided, post_strided, bench_flush_port)
BENCH_STREAM(ring_batched, bench_post_run, bench_flush_port)
BENCH_STREAM(ring_unbatched, bench_post_each, bench_flush_port)

CCOMM_INLINE uint64_t *slot_at(bench_pinned_t *pinned, uint64_t position)
{
    return pinned->ring + position % BENCH_RING_DEPTH * BENCH_REQUEST_WORDS;
}

/* Returns a tail that leaves room for `position`. */
CCOMM_INLINE uint64_t await_room(const bench_job_t *job, uint64_t position)
{
    uint64_t tail;
    BENCH_NO_UNROLL
    for (uint32_t polls = 0;
         (tail = bench_load_relaxed(job->pinned->done)) + BENCH_RING_DEPTH <= position;)
        bench_pause(++polls);
    return tail;
}

/* Every word of an entry is the launch's key plus the position, and so proves its own arrival. */
CCOMM_INLINE void write_entry(const bench_job_t *job, uint64_t position, bool release)
{
    uint64_t *slot = slot_at(job->pinned, position);
    uint64_t word = job->key + position;
    if (release)
        bench_release_pair(slot, word, word);
    else
        bench_store_pair(slot, word, word);
    bench_store_pair(slot + 2, word, word);
}

/* One thread keeps the position in a register, and needs no fence. */
CCOMM_INLINE void write_owned(const bench_job_t *job, uint32_t round)
{
    uint64_t position = (uint64_t)round * job->layout.count;
    uint64_t limit = BENCH_RING_DEPTH;
    for (uint32_t i = 0; i < job->layout.count; i++, position++) {
        if (position >= limit)
            limit = await_room(job, position) + BENCH_RING_DEPTH;
        write_entry(job, position, false);
    }
}

CCOMM_INLINE void write_shared(const bench_job_t *job, uint32_t round)
{
    (void)round;
    bench_report_t *shared = job->report;
    for (uint32_t i = bench_grid_thread(job); i < job->layout.count; i += bench_grid_threads(job)) {
        uint64_t position = bench_add(shared->ring_head, 1);
        if (position >= bench_load_relaxed(shared->known_tail) + BENCH_RING_DEPTH)
            bench_store_relaxed(shared->known_tail, await_room(job, position));
        write_entry(job, position, true);
    }
}

CCOMM_INLINE void await_drained(const bench_job_t *job, uint32_t rounds)
{
    bench_await(job->pinned->done, (uint64_t)rounds * job->layout.count);
}

BENCH_STREAM(ring_floor_owned, write_owned, await_drained)
BENCH_STREAM(ring_floor_shared, write_shared, await_drained)

#ifndef __CUDACC__
#include "harness/harness.h"

enum {
    TAIL_INTERVAL = 128,
    MANY_REQUESTS = 4 * BENCH_RING_DEPTH,
    FEW_REQUESTS = BENCH_RING_DEPTH / 4,
};

typedef struct producers {
    const char *variant;
    const bench_kernel_t *kernel;
    uint32_t blocks;
    uint32_t threads;
    uint32_t requests; /* A multiple of TAIL_INTERVAL. */
    bool needs_gpu;
} producers_t;

static bool has_arrived(const uint64_t *slot, uint64_t word)
{
    uint64_t difference = 0;
    for (int i = 0; i < BENCH_REQUEST_WORDS; i++)
        difference |= bench_load_acquire(&slot[i]) ^ word;
    return difference == 0;
}

static void drain(const bench_service_t *service)
{
    const bench_job_t *job = service->job;
    uint64_t total = (uint64_t)job->rounds * job->layout.count;
    for (uint64_t position = 0; position < total;) {
        const uint64_t *slot = slot_at(service->pinned, position);
        for (uint32_t polls = 0; !has_arrived(slot, job->key + position);)
            bench_pause(++polls);
        if (++position % TAIL_INTERVAL == 0)
            bench_store_release(service->pinned->done, position);
    }
}

static void measure(bench_rank_t *rank, const producers_t *producers)
{
    static bench_serve_fn *const serve[BENCH_LINKS] = {
        [CCOMM_LINK_DMA] = drain, [CCOMM_LINK_TCP] = drain, [CCOMM_LINK_VERBS] = drain};
    bool batched = producers->kernel != &ring_unbatched;
    bench_case_t spec = {.variant = producers->variant,
                         .traffic = BENCH_RATE,
                         .layout = bench_adjacent(BENCH_WORD_BYTES, producers->requests),
                         .data_memory = batched ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST,
                         .channel_kind = CCOMM_CHANNEL_PORT,
                         .ring_depth = BENCH_RING_DEPTH};
    bench_candidate_t grid = {
        .kernel = producers->kernel, .blocks = producers->blocks, .threads = producers->threads};
    spec.library = bench_only(grid);
    grid.kernel = batched ? &ring_floor_owned : &ring_floor_shared;
    grid.moves_no_data = true;
    grid.serve = serve;
    spec.floor = bench_only(grid);
    bench_measure(rank, &spec);
}

BENCH_DEFINE(bench_ring)
{
    (void)bytes;
    static const producers_t rows[] = {
        {"batched strided 1x1", &ring_strided, 1, 1, MANY_REQUESTS, false},
        {"batched 1x1", &ring_batched, 1, 1, MANY_REQUESTS, false},
        {"unbatched 1x1", &ring_unbatched, 1, 1, FEW_REQUESTS, false},
        {"unbatched 32x1", &ring_unbatched, 32, 1, MANY_REQUESTS, false},
        {"unbatched 128x1", &ring_unbatched, 128, 1, MANY_REQUESTS, true},
        {"unbatched 8x32", &ring_unbatched, 8, 32, MANY_REQUESTS, true},
    };
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        if (rank->on_gpu || !rows[i].needs_gpu)
            measure(rank, &rows[i]);
}
#endif
