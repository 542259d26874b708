/*
 * The primitives of arch.h for AMD's CDNA GPUs. Every ordering is a scoped atomic or fence, for
 * which the compiler chooses the cache instructions. It needs none of HIP's headers.
 */
#ifndef CCOMM_DEVICE_IMPL_ARCH_HIP_H
#define CCOMM_DEVICE_IMPL_ARCH_HIP_H

/* A kernel cannot ask for the rate of its clock, so each supported GPU's is listed here. */
#if defined(__gfx90a__)
#define CCOMM_IMPL_TICK_NS 40u
#elif defined(__gfx942__)
#define CCOMM_IMPL_TICK_NS 10u
#else
#error "ccomm supports the AMD GPUs gfx90a and gfx942: compile with --offload-arch set to those"
#endif

#define CCOMM_IMPL_ON_CPU 0
#define CCOMM_IMPL_LOCKSTEP 1
#define CCOMM_IMPL_WARP_SIZE 64u
#define CCOMM_IMPL_UNROLL _Pragma("unroll")
#define CCOMM_IMPL_NO_UNROLL _Pragma("unroll 1")
#define CCOMM_IMPL_POLLS_PER_CHECK 256u

/*
 * Accesses name the global address space. One through a generic (flat) pointer would also be
 * counted, and waited for, as an access to the block's shared memory.
 */
#define CCOMM_IMPL_GLOBAL(word) ((__attribute__((address_space(1))) uint64_t *)(uintptr_t)(word))
#define CCOMM_IMPL_GLOBAL32(word) ((__attribute__((address_space(1))) uint32_t *)(uintptr_t)(word))

#define CCOMM_IMPL_DEFINE_LOAD(name, order, scope)                                            \
    CCOMM_INLINE uint64_t name(const uint64_t *word)                                          \
    {                                                                                         \
        return __hip_atomic_load(CCOMM_IMPL_GLOBAL(word), order, __HIP_MEMORY_SCOPE_##scope); \
    }

#define CCOMM_IMPL_DEFINE_STORE(name, scope)                                 \
    CCOMM_INLINE void name(uint64_t *word, uint64_t value)                   \
    {                                                                        \
        __hip_atomic_store(CCOMM_IMPL_GLOBAL(word), value, __ATOMIC_RELAXED, \
                           __HIP_MEMORY_SCOPE_##scope);                      \
    }

CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_relaxed, __ATOMIC_RELAXED, SYSTEM)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_acquire, __ATOMIC_ACQUIRE, SYSTEM)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_cta, __ATOMIC_RELAXED, WORKGROUP)
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_gpu, __ATOMIC_RELAXED, AGENT)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_relaxed, SYSTEM)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_cta, WORKGROUP)
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_gpu, AGENT)

/* Waits until all that the wavefront has stored or written back has arrived. */
CCOMM_INLINE void ccomm_impl_await_stores(void)
{
    asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
}

/*
 * The empty scope name means the whole system. A release must wait for its write-back, but LLVM 22
 * drops that wait where it sees no other access under way, so the wait is explicit.
 */
CCOMM_INLINE void ccomm_impl_fence(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    ccomm_impl_await_stores();
}

CCOMM_INLINE void ccomm_impl_store_release(uint64_t *word, uint64_t value)
{
    ccomm_impl_fence();
    ccomm_impl_store_relaxed(word, value);
}

CCOMM_INLINE uint32_t ccomm_impl_load_acquire32(const uint32_t *word)
{
    return __hip_atomic_load(CCOMM_IMPL_GLOBAL32(word), __ATOMIC_ACQUIRE,
                             __HIP_MEMORY_SCOPE_SYSTEM);
}

CCOMM_INLINE void ccomm_impl_store_release32(uint32_t *word, uint32_t value)
{
    ccomm_impl_fence();
    __hip_atomic_store(CCOMM_IMPL_GLOBAL32(word), value, __ATOMIC_RELAXED,
                       __HIP_MEMORY_SCOPE_SYSTEM);
}

CCOMM_INLINE void ccomm_impl_publish_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_relaxed(words, first);
    ccomm_impl_store_relaxed(words + 1, second);
}

CCOMM_INLINE void ccomm_impl_publish_add_if(bool condition, uint64_t *word, uint64_t amount)
{
    if (condition)
        __hip_atomic_fetch_add(CCOMM_IMPL_GLOBAL(word), amount, __ATOMIC_RELAXED,
                               __HIP_MEMORY_SCOPE_SYSTEM);
}

#define ccomm_impl_load_before_fence(word) ccomm_impl_load_relaxed(word)
#define ccomm_impl_acquire_fence() __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "")

CCOMM_INLINE void ccomm_impl_semaphore_store_if(bool condition, uint64_t *semaphore, uint64_t *sent,
                                                uint64_t count, bool release)
{
    (void)release;
    if (!condition)
        return;
    ccomm_impl_store_relaxed(semaphore, count);
    ccomm_impl_store_cta(sent, count);
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_add(uint64_t *counter, uint64_t count)
{
    return __hip_atomic_fetch_add(CCOMM_IMPL_GLOBAL(counter), count, __ATOMIC_RELAXED,
                                  __HIP_MEMORY_SCOPE_AGENT);
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_inc_release(uint64_t *counter)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    ccomm_impl_await_stores();
    return ccomm_impl_fetch_add(counter, 1);
}

CCOMM_INLINE uint64_t ccomm_impl_cas_zero(uint64_t *word, uint64_t value)
{
    uint64_t before = 0;
    __hip_atomic_compare_exchange_strong(CCOMM_IMPL_GLOBAL(word), &before, value, __ATOMIC_RELAXED,
                                         __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return before;
}

#define CCOMM_IMPL_ATOMIC_LOAD(word) \
    __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define CCOMM_IMPL_ATOMIC_ADD(word, value) \
    __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define CCOMM_IMPL_ATOMIC_SWAP(word, value) \
    __hip_atomic_exchange(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#define CCOMM_IMPL_ATOMIC_CAS(word, expected, value)                              \
    __hip_atomic_compare_exchange_strong(word, expected, value, __ATOMIC_RELAXED, \
                                         __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)

CCOMM_INLINE uint64_t ccomm_impl_fetch_add_acq_rel(uint64_t *word, uint64_t count)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    ccomm_impl_await_stores();
    return __hip_atomic_fetch_add(word, count, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

/* The hardware's atomic adds of floats cannot be relied on in fine-grained memory. */
CCOMM_INLINE bool ccomm_impl_sum_natively(void *to, uint64_t bits, ccomm_reduction_t reduction)
{
    if (reduction == CCOMM_SUM_INT32)
        __hip_atomic_fetch_add(CCOMM_IMPL_GLOBAL32(to), (uint32_t)bits, __ATOMIC_RELAXED,
                               __HIP_MEMORY_SCOPE_SYSTEM);
    if (reduction == CCOMM_SUM_INT64)
        __hip_atomic_fetch_add(CCOMM_IMPL_GLOBAL(to), bits, __ATOMIC_RELAXED,
                               __HIP_MEMORY_SCOPE_SYSTEM);
    return reduction == CCOMM_SUM_INT32 || reduction == CCOMM_SUM_INT64;
}

CCOMM_INLINE uint32_t ccomm_impl_cas_system(void *to, uint32_t bytes, uint32_t expected,
                                            uint32_t value)
{
    uint16_t narrow = (uint16_t)expected;
    if (bytes == sizeof narrow)
        __hip_atomic_compare_exchange_strong((uint16_t *)to, &narrow, (uint16_t)value,
                                             __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                             __HIP_MEMORY_SCOPE_SYSTEM);
    else
        __hip_atomic_compare_exchange_strong(CCOMM_IMPL_GLOBAL32(to), &expected, value,
                                             __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                             __HIP_MEMORY_SCOPE_SYSTEM);
    return bytes == sizeof narrow ? narrow : expected;
}

CCOMM_INLINE uint64_t ccomm_impl_clock(void)
{
    return __builtin_amdgcn_s_memrealtime() * CCOMM_IMPL_TICK_NS;
}

CCOMM_INLINE void ccomm_impl_idle(uint64_t waited_ns)
{
    (void)waited_ns;
}

/* The instruction takes only a constant, in units of 64 cycles, so every pause is that long. */
CCOMM_INLINE void ccomm_impl_nanosleep(uint32_t nanoseconds)
{
    (void)nanoseconds;
    __builtin_amdgcn_s_sleep(1);
}

/* These only steer NVIDIA's assembler. Here they would force scalars into vector registers. */
#define CCOMM_IMPL_KEEP_POINTER(pointer) (void)(pointer)
#define CCOMM_IMPL_KEEP_NUMBER(number) (void)(number)

/* The hardware gives a grid's size in threads, and not in blocks. */
CCOMM_INLINE uint32_t ccomm_impl_block_index(void)
{
    uint32_t columns = __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
    uint32_t rows = __builtin_amdgcn_grid_size_y() / __builtin_amdgcn_workgroup_size_y();
    return __builtin_amdgcn_workgroup_id_x() +
           columns * (__builtin_amdgcn_workgroup_id_y() + rows * __builtin_amdgcn_workgroup_id_z());
}

CCOMM_INLINE uint32_t ccomm_impl_thread_index(void)
{
    uint32_t row = __builtin_amdgcn_workitem_id_y() +
                   __builtin_amdgcn_workgroup_size_y() * __builtin_amdgcn_workitem_id_z();
    return __builtin_amdgcn_workitem_id_x() + __builtin_amdgcn_workgroup_size_x() * row;
}

CCOMM_INLINE uint32_t ccomm_impl_thread_count(void)
{
    return (uint32_t)__builtin_amdgcn_workgroup_size_x() * __builtin_amdgcn_workgroup_size_y() *
           __builtin_amdgcn_workgroup_size_z();
}

/* It uses the primitives above. */
#include <ccomm/device/impl/arch_hip_barrier.h>

/* Votes and barriers among the 64-lane wavefronts of AMD's GPUs. */

/* Gives a bit for each running lane that votes true. 33 is LLVM's code for "not equal". */
CCOMM_INLINE uint64_t ccomm_impl_wavefront_ballot(bool vote)
{
    const int not_equal = 33;
    return __builtin_amdgcn_uicmp(vote, 0, not_equal);
}

/* The wave barrier emits no instruction. It keeps earlier code from moving behind the vote. */
CCOMM_INLINE bool ccomm_impl_lockstep_any(bool vote)
{
    __builtin_amdgcn_wave_barrier();
    return ccomm_impl_wavefront_ballot(vote) != 0;
}

/* Gives the first lane of the caller's half of its wavefront: 0 or 32. */
CCOMM_INLINE uint32_t ccomm_impl_half_start(void)
{
    return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)) & 32;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_ballot(bool vote)
{
    return (uint32_t)(ccomm_impl_wavefront_ballot(vote) >> ccomm_impl_half_start());
}

CCOMM_INLINE bool ccomm_impl_warp_any(bool vote)
{
    return ccomm_impl_warp_ballot(vote) != 0;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_shuffle(uint32_t value, uint32_t lane)
{
    int address = (int)((ccomm_impl_half_start() + lane) * sizeof value);
    return (uint32_t)__builtin_amdgcn_ds_bpermute(address, (int)value);
}

/*
 * A release at the scope of a block does not wait for stores to arrive, and the release to a peer
 * that follows the barrier waits only for its own wavefront's stores. So each wavefront waits for
 * its own before it enters the barrier.
 */
CCOMM_INLINE void ccomm_impl_before_barrier(void)
{
    ccomm_impl_await_stores();
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
}

CCOMM_INLINE void ccomm_impl_block_barrier(void)
{
    ccomm_impl_before_barrier();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

CCOMM_INLINE bool ccomm_impl_block_any(uint32_t size, bool vote)
{
    static __attribute__((shared)) uint32_t votes[CCOMM_IMPL_MAX_WAVEFRONTS];
    uint32_t thread = ccomm_impl_thread_index();
    uint32_t lane = thread % CCOMM_IMPL_WARP_SIZE;
    bool ours = ccomm_impl_lockstep_any(vote);
    if (lane == 0)
        votes[thread / CCOMM_IMPL_WARP_SIZE] = ours;
    ccomm_impl_block_barrier();
    /* Each lane reads all the votes, because the last wavefront may have only one lane. */
    uint32_t any = 0;
    CCOMM_IMPL_NO_UNROLL
    for (uint32_t wavefront = 0; wavefront * CCOMM_IMPL_WARP_SIZE < size; wavefront++)
        any |= votes[wavefront];
    ccomm_impl_block_barrier();
    return any != 0;
}

CCOMM_IMPL_COLD bool ccomm_impl_wavefronts_barrier(uint32_t first, uint32_t count, uint32_t self,
                                                   bool vote)
{
    static __attribute__((shared)) uint32_t slots[CCOMM_IMPL_MAX_WAVEFRONTS];
    return ccomm_impl_software_barrier(slots, first, count, self, vote);
}

/* For a team of several wavefronts, `barrier_id` is the number of the first of them. */
CCOMM_INLINE bool ccomm_impl_barrier_any(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                         uint64_t *cpu_barrier, bool vote)
{
    (void)cpu_barrier;
    if (kind != CCOMM_IMPL_WARP && kind != CCOMM_IMPL_WARPS)
        return ccomm_impl_block_any(size, vote);
    if (kind == CCOMM_IMPL_WARP) {
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
        vote = ccomm_impl_lockstep_any(vote);
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
        return vote;
    }
    uint32_t thread = ccomm_impl_thread_index();
    ccomm_impl_before_barrier();
    vote = ccomm_impl_lockstep_any(vote);
    if (thread % CCOMM_IMPL_WARP_SIZE == 0)
        vote = ccomm_impl_wavefronts_barrier(barrier_id, size / CCOMM_IMPL_WARP_SIZE,
                                             thread / CCOMM_IMPL_WARP_SIZE, vote);
    vote = ccomm_impl_lockstep_any(vote);
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    return vote;
}

CCOMM_INLINE void ccomm_impl_barrier(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                     uint64_t *cpu_barrier)
{
    if (kind == CCOMM_IMPL_WARP || kind == CCOMM_IMPL_WARPS)
        ccomm_impl_barrier_any(kind, size, barrier_id, cpu_barrier, false);
    else
        ccomm_impl_block_barrier();
}

/* A team has the word of its first wavefront. The second barrier frees it for the next call. */
CCOMM_INLINE uint64_t ccomm_impl_broadcast(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                           uint64_t *cpu_barrier, bool is_first, uint64_t value)
{
    if (kind == CCOMM_IMPL_WARP) {
        ccomm_impl_barrier(kind, size, barrier_id, cpu_barrier);
        uint32_t low = (uint32_t)__builtin_amdgcn_readlane((int)value, 0);
        uint32_t high = (uint32_t)__builtin_amdgcn_readlane((int)(value >> 32), 0);
        return (uint64_t)high << 32 | low;
    }
    static __attribute__((shared)) uint64_t values[CCOMM_IMPL_MAX_WAVEFRONTS];
    if (is_first)
        values[barrier_id] = value;
    ccomm_impl_barrier(kind, size, barrier_id, cpu_barrier);
    value = values[barrier_id];
    ccomm_impl_barrier(kind, size, barrier_id, cpu_barrier);
    return value;
}

#endif
