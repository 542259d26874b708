/* The kernels that fill a job's data before a launch, and verify it afterwards. */
#include "harness/kernel.h"

#define DATA_THREADS 256

CCOMM_INLINE uint64_t key_of(const bench_job_t *job, bool leader)
{
    return leader ? job->key : ~job->key;
}

CCOMM_INLINE void fill(const bench_job_t *job)
{
    uint64_t *report = (uint64_t *)job->report;
    for (uint32_t i = bench_grid_thread(job); i < sizeof *job->report / BENCH_WORD_BYTES;
         i += bench_grid_threads(job))
        report[i] = 0;

    uint64_t *words = (uint64_t *)job->local.address;
    uint64_t count = bench_span(job->layout) / BENCH_WORD_BYTES;
    uint64_t key = key_of(job, job->leads);
    for (uint64_t i = bench_grid_thread(job); i < count; i += bench_grid_threads(job))
        words[i] = bench_random(key, i);
}

/* Selects the bytes that belong to a piece, in the word at `offset`. */
CCOMM_INLINE uint64_t piece_mask(bench_layout_t layout, uint64_t offset)
{
    uint64_t end = layout.count * layout.pitch;
    if (offset >= end)
        return 0;
    if (layout.pitch == layout.bytes)
        return bench_leading_bytes(end - offset);
    uint64_t cell = offset / layout.pitch;
    uint64_t start = cell * layout.pitch + bench_start_in_cell(layout, cell);
    end = start + layout.bytes;
    return start <= offset && offset < end ? bench_leading_bytes(end - offset) : 0;
}

CCOMM_INLINE void verify(const bench_job_t *job, bool moved)
{
    const uint64_t *words = (const uint64_t *)job->local.address;
    uint64_t count = bench_span(job->layout) / BENCH_WORD_BYTES;
    for (uint64_t i = bench_grid_thread(job); i < count; i += bench_grid_threads(job)) {
        uint64_t sent = moved ? piece_mask(job->layout, i * BENCH_WORD_BYTES) : 0;
        uint64_t expected = sent ? bench_random(key_of(job, true), i) & sent : 0;
        if (~sent)
            expected |= bench_random(key_of(job, job->leads), i) & ~sent;
        bench_count_wrong(job, words[i] ^ expected);
    }
}

CCOMM_INLINE void verify_moved(const bench_job_t *job)
{
    verify(job, true);
}

CCOMM_INLINE void verify_untouched(const bench_job_t *job)
{
    verify(job, false);
}

BENCH_KERNEL(data_fill, fill, BENCH_UP_TO(DATA_THREADS))
BENCH_KERNEL(data_verify_moved, verify_moved, BENCH_UP_TO(DATA_THREADS))
BENCH_KERNEL(data_verify_untouched, verify_untouched, BENCH_UP_TO(DATA_THREADS))

#ifndef __CUDACC__
#include "harness/harness.h"

static void sweep(const bench_rank_t *rank, const bench_kernel_t *kernel, bench_job_t job)
{
    const uint64_t block_bytes = 16 << 10;
    const uint64_t most_blocks = rank->on_gpu ? 512 : 1;
    uint64_t blocks = bench_span(job.layout) / block_bytes + 1;
    job.blocks = (uint32_t)(blocks < most_blocks ? blocks : most_blocks);
    bench_device_t *device = rank->device;
    device->ops->load(kernel);
    device->ops->launch(device, kernel, &job, DATA_THREADS);
    device->ops->join(device);
}

void bench_fill_data(const bench_rank_t *rank, bench_job_t job)
{
    sweep(rank, &data_fill, job);
}

void bench_verify_data(const bench_rank_t *rank, bench_job_t job, bool moved)
{
    sweep(rank, moved ? &data_verify_moved : &data_verify_untouched, job);
}
#endif
