/* What the collectives do differently on a GPU and on a CPU. */
#ifndef CCOMM_COLLECTIVES_ARCH_H
#define CCOMM_COLLECTIVES_ARCH_H

#include <ccomm/collectives/types.h>
#include <ccomm/device.h>

/*
 * Keeps a function out of line. Inlining large functions into all their callers would multiply the
 * time to compile.
 */
#if defined(__CUDACC_RTC__)
#define CCOLL_OUTLINE static inline __device__ __noinline__
#elif defined(__CUDACC__)
#define CCOLL_OUTLINE static inline __host__ __device__ __noinline__ __attribute__((unused))
#else
#define CCOLL_OUTLINE static CCOMM_IMPL_TARGETS __attribute__((noinline, unused))
#endif

#ifdef __CUDA_ARCH__
#define CCOLL_UNROLL _Pragma("unroll")
#define CCOLL_NO_UNROLL _Pragma("unroll 1")
#define CCOLL_COPY_BITS memcpy
#define CCOLL_POLLS 1024u
#define CCOLL_ALIASES
#elif defined(__HIP_DEVICE_COMPILE__)
#define CCOLL_UNROLL _Pragma("unroll")
#define CCOLL_NO_UNROLL _Pragma("unroll 1")
#define CCOLL_COPY_BITS __builtin_memcpy
#define CCOLL_POLLS 1024u
#define CCOLL_ALIASES __attribute__((may_alias))
#else
#define CCOLL_UNROLL
#define CCOLL_NO_UNROLL
#define CCOLL_COPY_BITS __builtin_memcpy
#define CCOLL_POLLS 16u
#define CCOLL_ALIASES __attribute__((may_alias))
#endif

/* Moves rare code out of the main path, since a GPU pays for each jump over it. */
#ifdef __CUDACC_RTC__
#define CCOLL_UNLIKELY(condition) (condition)
#else
#define CCOLL_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#endif

/*
 * How often a stalled wait checks for a timeout or a failure. On a GPU that check crosses PCIe, and
 * on a CPU it yields.
 */
#define CCOLL_POLLS_PER_CHECK (CCOLL_POLLS > 256u ? 256u : 4 * CCOLL_POLLS)

/*
 * Hides a number's origin, so that the compiler derives things from it only where they are used. It
 * would otherwise compute them at the start, and hold them in registers.
 */
CCOMM_INLINE uint32_t ccoll_afresh(uint32_t number)
{
    CCOMM_IMPL_KEEP_NUMBER(number);
    return number;
}

#define CCOLL_DEFINE_CAST(name, to_type, from_type) \
    CCOMM_INLINE to_type name(from_type from)       \
    {                                               \
        to_type to;                                 \
        CCOLL_COPY_BITS(&to, &from, sizeof to);     \
        return to;                                  \
    }

CCOLL_DEFINE_CAST(ccoll_float, float, uint32_t)
CCOLL_DEFINE_CAST(ccoll_float_bits, uint32_t, float)
CCOLL_DEFINE_CAST(ccoll_double, double, uint64_t)
CCOLL_DEFINE_CAST(ccoll_double_bits, uint64_t, double)

/* These three are atomic among this rank's own blocks. The first two give the word's old value. */
CCOMM_INLINE uint64_t ccoll_fetch_or(uint64_t *word, uint64_t bits)
{
#ifdef __CUDA_ARCH__
    return atomicOr((unsigned long long *)word, bits);
#else
    return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

CCOMM_INLINE uint64_t ccoll_fetch_add(uint64_t *word, uint64_t amount)
{
#ifdef __CUDA_ARCH__
    return atomicAdd((unsigned long long *)word, amount);
#else
    return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);
#endif
}

/* Says whether the word held `expected`, and so was replaced. */
CCOMM_INLINE bool ccoll_compare_and_swap(uint64_t *word, uint64_t expected, uint64_t value)
{
#ifdef __CUDA_ARCH__
    return atomicCAS((unsigned long long *)word, expected, value) == expected;
#else
    return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
#endif
}

/* These four have system scope, for words that a peer or the host accesses too. */
CCOMM_INLINE uint64_t ccoll_load_relaxed(const uint64_t *word)
{
#ifdef __CUDA_ARCH__
    uint64_t value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
#else
    return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

CCOMM_INLINE uint64_t ccoll_load_acquire(const uint64_t *word)
{
#ifdef __CUDA_ARCH__
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
#else
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
#endif
}

CCOMM_INLINE void ccoll_store_release(uint64_t *word, uint64_t value)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
#else
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

CCOMM_INLINE void ccoll_store_relaxed(uint64_t *word, uint64_t value)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
#else
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

/*
 * A fence and a later ccoll_publish() make a release. Apart, they let the fence overlap other work.
 * ThreadSanitizer does not understand fences, so on a CPU the store is a release by itself.
 */
CCOMM_INLINE void ccoll_fence(void)
{
#ifdef __CUDA_ARCH__
    asm volatile("fence.acq_rel.sys;" : : : "memory");
#elif !defined(__SANITIZE_THREAD__)
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
#endif
}

CCOMM_INLINE void ccoll_publish(uint64_t *word, uint64_t value)
{
#ifdef __CUDA_ARCH__
    ccoll_store_relaxed(word, value);
#else
    ccoll_store_release(word, value);
#endif
}

/*
 * Programmatic dependent launch. A kernel that may start early calls the first before it reads
 * anything that can change. The second lets the stream's next kernel start early, if it may.
 */
CCOMM_INLINE void ccoll_await_earlier_kernels(void)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

CCOMM_INLINE void ccoll_launch_dependents(void)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

CCOMM_INLINE void ccoll_prefetch(const char *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.L1 [%0];" : : "l"(address));
#elif defined(__HIP_DEVICE_COMPILE__)
    (void)address;
#else
    __builtin_prefetch(address);
#endif
}

/*
 * These two load and store a dense packet's trailer in one access.
 *
 * With zero-copy, a peer's result may overwrite the input from which this rank made the packet. On
 * a GPU that store follows the load because its value depends on it. In C it would be a data race,
 * so on a CPU the trailer is stored with release and loaded with acquire.
 */
CCOMM_INLINE uint16_t ccoll_load_trailer(const char *from)
{
#ifdef __CUDA_ARCH__
    uint16_t trailer;
    asm volatile("ld.relaxed.sys.u16 %0, [%1];" : "=h"(trailer) : "l"(from) : "memory");
    return trailer;
#else
    return __atomic_load_n((const uint16_t *)(const void *)from, __ATOMIC_ACQUIRE);
#endif
}

CCOMM_INLINE void ccoll_store_trailer(char *to, uint16_t trailer)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.relaxed.sys.u16 [%0], %1;" : : "l"(to), "h"(trailer) : "memory");
#else
    __atomic_store_n((uint16_t *)(void *)to, trailer, __ATOMIC_RELEASE);
#endif
}

typedef struct __attribute__((aligned(16))) CCOLL_ALIASES ccoll_vector {
    uint64_t words[2];
} ccoll_vector_t;

/* These two tell the cache to evict the line early, which leaves it more room for the scratch. */
CCOMM_INLINE ccoll_vector_t ccoll_load_streaming(const char *from)
{
#ifdef __CUDA_ARCH__
    ccoll_vector_t vector;
    asm volatile("ld.cs.v2.u64 {%0, %1}, [%2];"
                 : "=l"(vector.words[0]), "=l"(vector.words[1])
                 : "l"(from)
                 : "memory");
    return vector;
#else
    return *(const ccoll_vector_t *)(const void *)from;
#endif
}

CCOMM_INLINE void ccoll_store_streaming(char *to, ccoll_vector_t vector)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.cs.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(to), "l"(vector.words[0]), "l"(vector.words[1])
                 : "memory");
#else
    *(ccoll_vector_t *)(void *)to = vector;
#endif
}

/* What one prefetch is sure to bring to the L1 cache, and to the L2 cache. */
#define CCOLL_SECTOR_BYTES 32u
#define CCOLL_PREFETCH_BYTES 64u

/* For amounts that the L1 cache cannot hold. */
CCOMM_INLINE void ccoll_prefetch_l2(const char *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.L2 [%0];" : : "l"(address));
#else
    (void)address;
#endif
}

#endif
