/*
 * Chooses the header of primitives for the target: CUDA, HIP or the CPU. All other bodies are
 * written on these primitives, and are the same for every target. Each name below starts with
 * ccomm_impl_ or CCOMM_IMPL_. A name that ends in _if takes a condition, which CUDA applies as a
 * predicate and not as a branch.
 *
 *   load_relaxed, store_relaxed   access a 64-bit word atomically, at system scope
 *   load_acquire, store_release   do the same, with ordering; the forms that end in 32, for 32 bits
 *   load_pair, store_pair         access two aligned words, each atomic and relaxed
 *   load_cta, store_cta           access a word that only one team changes, in the nearest cache
 *   load_gpu, store_gpu           access a word that all of this rank's teams share
 *   fence, publish_pair           together release two words; one fence serves many pairs
 *   publish_add_if                with the fence, releases an atomic add at system scope
 *   load_before_fence, acquire_fence
 *                                 together acquire words; one fence serves many loads
 *   semaphore_store_if            stores a signal's count at the peer, and in this rank's record
 *   zero_after_fence              gives a 0 that keeps its users from moving above a fence
 *   KEEP_POINTER, KEEP_NUMBER     hold any 64-bit or 32-bit variable in registers from here on
 *   fetch_add, fetch_inc_release  add atomically among this rank's teams
 *   add                           does the same, and does not wait for a result
 *   cas_zero                      sets a word if it is 0, and gives its earlier value
 *   ATOMIC_*                      relaxed among this rank's threads, for either width of word, in
 *                                 global or shared memory. CAS leaves what it found in `*expected`
 *   fetch_add_acq_rel             adds in the same way, and both releases and acquires
 *   sum_natively                  adds an element atomically at system scope, if the target can
 *   cas_system                    swaps in the 2 or 4 bytes of any other, and gives what it found
 *   sums_vectors, sum_vector      say whether it can add 16 bytes of elements at once, and do so
 *   block_index                   numbers the block in its grid, or the thread on a CPU
 *   thread_index, thread_count    number and count the threads of a block
 *   clock                         gives nanoseconds
 *   idle                          is called between the polls of a long wait; a CPU yields in it
 *   nanosleep                     pauses for some microseconds at most
 *   barrier, barrier_any          synchronise a team; the second also ORs a vote
 *   broadcast                     synchronises a team, and gives all its first member's value
 *   warp_ballot, warp_any         vote among 32 lanes: a whole warp, or half a wavefront
 *   warp_shuffle                  gives the value that one of those lanes passes
 *   with_top_bit                  replaces the top bit of 32 with that of another 32
 *   load_with_neighbour           loads a vector, and has L2 fetch the cache line beside it too
 *   async_*                       have the hardware copy between shared and global memory
 *
 * A target sets CCOMM_IMPL_LOCKSTEP if a lane that waits holds up the other lanes of its warp. It
 * then also defines lockstep_any, a vote among the lanes that run together.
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

/* These are in the library, because strict C11 has no monotonic clock, yield or thread number. */
CCOMM_API uint64_t ccomm_impl_cpu_clock(void);
CCOMM_API void ccomm_impl_cpu_idle(uint64_t waited_ns);
CCOMM_API uint32_t ccomm_impl_cpu_thread(void);

CCOMM_END_DECLS
#endif

#ifdef __CUDA_ARCH__
#include <ccomm/device/impl/arch_cuda.h>
#elif defined(__HIP_DEVICE_COMPILE__)
#include <ccomm/device/impl/arch_hip.h>
#else
#include <ccomm/device/impl/arch_host.h>
#endif

#ifndef CCOMM_IMPL_LOCKSTEP
#define CCOMM_IMPL_LOCKSTEP 0
#endif

#include <ccomm/device/impl/arch_fallback.h>

#endif
