#include "core/footprint.h"

#include <malloc.h>

#include "support/gpu.h"
#include "support/holdings.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
size_t __sanitizer_get_current_allocated_bytes(void);
#define heap_bytes() __sanitizer_get_current_allocated_bytes()
#define HEAP_SLACK (16 << 10)
#else
#define heap_bytes() mallinfo2().uordblks
/* The count includes what each of the allocator's arenas and threads has cached. */
#define HEAP_SLACK (256 << 10)
#endif

footprint_t footprint(const rank_t *rank)
{
    footprint_t now = {heap_bytes(), 0, count_mappings_named("memfd:"), count_descriptors(),
                       count_threads()};
#if TESTS_HAVE_CUDA
    size_t total;
    if (rank->on_gpu)
        check_cuda(cudaMemGetInfo(&now.gpu_free, &total));
#endif
    (void)rank;
    return now;
}

/* The allocator and the driver keep caches, and an id's thread ends in its own time. */
void check_returns_to(const rank_t *rank, const footprint_t *before)
{
    size_t heap_slack = rank->on_gpu ? 1 << 20 : HEAP_SLACK;
    size_t gpu_slack = 8 << 20;
    for (int tries = 0; tries < 5000; tries++, sleep_us(1000)) {
        footprint_t now = footprint(rank);
        check_note("heap %+td, free GPU memory %+td, mappings %+d, descriptors %+d, threads %+d",
                   (ptrdiff_t)(now.heap - before->heap),
                   (ptrdiff_t)(now.gpu_free - before->gpu_free),
                   now.shared_mappings - before->shared_mappings,
                   now.descriptors - before->descriptors, now.threads - before->threads);
        if (now.heap <= before->heap + heap_slack && now.gpu_free + gpu_slack >= before->gpu_free &&
            now.shared_mappings <= before->shared_mappings &&
            now.descriptors <= before->descriptors && now.threads <= before->threads)
            return;
    }
    check_failed(__FILE__, __LINE__, "the process did not return to its baseline");
}
