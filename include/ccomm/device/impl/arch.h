/*
 * Chooses the one header that differs by target. Each defines the same primitives:
 *
 *   load_relaxed, store_relaxed, load_acquire, store_release   a word, at system scope
 *   load_pair, store_pair       two aligned words, each atomic and relaxed
 *   load_own, store_own         a word that only this team changes, from the nearest cache
 *   load_shared, store_shared   a word that this rank's teams share
 *   load_pair_if, store_pair_if   by predicate and not by branch, like every name with _if
 *   fence, publish_pair         together, a release of two words; one fence serves many pairs
 *   load_own_if                 a signal's loads
 *   publish_count_if            its stores
 *   late_zero                   a 0 that keeps what uses it after an earlier fence
 *   KEEP_POINTER, KEEP_NUMBER   hold a 64-bit or a 32-bit variable in registers from here on
 *   take, arrive, claim         read-modify-writes among this rank's teams
 *   block_index                 among all blocks of the grid; on the CPU, the thread's number
 *   clock, idle                 nanoseconds, and what a long wait does between polls
 *   nap                         a pause of some microseconds at most
 *   thread_index, thread_count, barrier, barrier_any
 *   warp_ballot, warp_any       votes among 32 lanes: a whole warp, or half a wavefront
 *   warp_take                   the value that one of those lanes gives
 *   with_top                    32 bits, with the top bit of another 32 for their own
 *   async_*                     copies that the hardware makes between shared and global memory
 *
 * A target sets CCOMM_IMPL_LOCKSTEP if a lane that waits holds up the others of its warp. It then
 * also defines lockstep_any, a vote among the lanes that run together.
 */
#ifndef CCOMM_DEVICE_IMPL_ARCH_H
#define CCOMM_DEVICE_IMPL_ARCH_H

#include <ccomm/types.h>

#if defined(__CUDACC_RTC__)
#define CCOMM_IMPL_TARGETS __device__
#elif defined(__HIP__)
#define CCOMM_IMPL_TARGETS __attribute__((host, device))
#elif defined(__CUDACC__)
#define CCOMM_IMPL_TARGETS __host__ __device__
#else
#define CCOMM_IMPL_TARGETS
#endif

#ifdef __CUDACC__
/** Declares a function that serves kernels and CPU ranks alike. Use it for your own too. */
#define CCOMM_INLINE static CCOMM_IMPL_TARGETS __forceinline__ __attribute__((unused))
#define CCOMM_IMPL_COLD static inline CCOMM_IMPL_TARGETS __noinline__ __attribute__((unused))
#else
#define CCOMM_INLINE static inline CCOMM_IMPL_TARGETS __attribute__((always_inline, unused))
#ifdef __HIP__
/* In a cold function, LLVM 15 clears an array by calling memset(), which the GPU lacks. */
#define CCOMM_IMPL_COLD static CCOMM_IMPL_TARGETS __attribute__((noinline, unused))
#else
#define CCOMM_IMPL_COLD static __attribute__((noinline, cold, unused))
#endif
#endif

#define CCOMM_IMPL_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define CCOMM_IMPL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

enum ccomm_impl_team_kind {
    CCOMM_IMPL_THREAD,
    CCOMM_IMPL_WARP,
    CCOMM_IMPL_WARPS,
    CCOMM_IMPL_BLOCK,
    CCOMM_IMPL_CPU_THREADS,
};

typedef struct ccomm_impl_pair {
    uint64_t first;
    uint64_t second;
} ccomm_impl_pair_t;

#ifndef __CUDACC_RTC__
CCOMM_BEGIN_DECLS

/* In the library, because strict C11 declares no monotonic clock, yield or thread number. */
CCOMM_API uint64_t ccomm_impl_cpu_clock(void);
CCOMM_API void ccomm_impl_cpu_idle(uint64_t waited_ns);
CCOMM_API uint32_t ccomm_impl_cpu_thread(void);

CCOMM_END_DECLS
#endif

#ifdef __CUDA_ARCH__
#include <ccomm/device/impl/arch_cuda.h>
#include <ccomm/device/impl/arch_cuda_votes.h>
#elif defined(__HIP_DEVICE_COMPILE__)
#include <ccomm/device/impl/arch_hip.h>
#include <ccomm/device/impl/arch_hip_votes.h>
#include <ccomm/device/impl/arch_plain.h>
#else
#include <ccomm/device/impl/arch_host.h>
#include <ccomm/device/impl/arch_host_votes.h>
#include <ccomm/device/impl/arch_plain.h>
#endif

#ifndef CCOMM_IMPL_LOCKSTEP
#define CCOMM_IMPL_LOCKSTEP 0
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#include <ccomm/device/impl/arch_cuda_bulk.h>
#else
#include <ccomm/device/impl/arch_host_bulk.h>
#endif

#endif
