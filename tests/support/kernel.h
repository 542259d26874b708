/*
 * A test kernel is written once, and runs on the GPU or on CPU threads. In a .cu file, which builds
 * as C where there is no nvcc:
 *
 *     CCOMM_INLINE void ping(kernel_self_t self, const ping_args_t *args)
 *     {
 *         KERNEL_CHECK(self, ccomm_signal(self.block, args->channel), CCOMM_OK, 0);
 *     }
 *     DEFINE_KERNEL(ping_kernel, ping, ping_args_t);
 *
 * A header declares `extern const kernel_t ping_kernel`, and launch.h runs it.
 */
#ifndef TESTS_SUPPORT_KERNEL_H
#define TESTS_SUPPORT_KERNEL_H

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#include <ccomm/device.h>

#include "support/check.h"

CCOMM_BEGIN_DECLS

#define KERNEL_MAX_THREADS 512

/* A kernel's first failed check. It is valid once `line` is set. */
typedef struct kernel_failure {
    uint64_t claimed;
    uint64_t line;
    uint64_t got;
    uint64_t wanted;
    uint64_t detail;
    uint32_t block;
    uint32_t thread;
} kernel_failure_t;

/* What a thread knows of its place. */
typedef struct kernel_self {
    ccomm_team_t block;
    uint32_t block_index;
    uint32_t block_count;
    kernel_failure_t *failure;
} kernel_self_t;

typedef struct kernel {
    const char *file;
    void (*on_cpu)(kernel_self_t self, const void *args);
    const void *on_gpu;
} kernel_t;

/* Fails the test unless the two are equal, and says whether they are. `detail` is printed too. */
#define KERNEL_CHECK(self, got, wanted, detail) \
    kernel_check_at(self, (uint64_t)(got), (uint64_t)(wanted), detail, __LINE__)

CCOMM_END_DECLS

CCOMM_INLINE bool kernel_check_at(kernel_self_t self, uint64_t got, uint64_t wanted,
                                  uint64_t detail, uint64_t line)
{
    if (got == wanted)
        return true;
    if (ccomm_impl_cas_zero(&self.failure->claimed, 1) == 0) {
        self.failure->got = got;
        self.failure->wanted = wanted;
        self.failure->detail = detail;
        self.failure->block = self.block_index;
        self.failure->thread = self.block.rank;
        ccomm_impl_store_release(&self.failure->line, line);
    }
    return false;
}

CCOMM_INLINE void kernel_delay(uint64_t nanoseconds)
{
    for (uint64_t start = ccomm_impl_clock(); ccomm_impl_clock() - start < nanoseconds;)
        ccomm_impl_idle(nanoseconds);
}

#if defined(__CUDACC__) || defined(__HIP__)
#define DEFINE_GPU_ENTRY(entry, body, args_type)                                   \
    static __global__ void __launch_bounds__(KERNEL_MAX_THREADS)                   \
        entry(const void *args, kernel_failure_t *failure)                         \
    {                                                                              \
        kernel_self_t self = {ccomm_team_block(), blockIdx.x, gridDim.x, failure}; \
        body(self, (const args_type *)args);                                       \
    }
#define GPU_ENTRY(entry) ((const void *)(entry))
#else
#define DEFINE_GPU_ENTRY(entry, body, args_type)
#define GPU_ENTRY(entry) NULL
#endif

/* hipcc copies constants to the GPU, where a host function has no address. */
#ifdef __HIP_DEVICE_COMPILE__
#define CPU_ENTRY(entry) (false ? (entry) : NULL)
#else
#define CPU_ENTRY(entry) (entry)
#endif

#define DEFINE_KERNEL(name, body, args_type)                        \
    static void name##_on_cpu(kernel_self_t self, const void *args) \
    {                                                               \
        body(self, (const args_type *)args);                        \
    }                                                               \
    DEFINE_GPU_ENTRY(name##_on_gpu, body, args_type)                \
    const kernel_t name = {__FILE__, CPU_ENTRY(name##_on_cpu), GPU_ENTRY(name##_on_gpu)}

#endif
