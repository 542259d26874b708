/* The primitives of arch.h in PTX, for sm_70 and later. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_CUDA_H
#define CCOMM_DEVICE_IMPL_ARCH_CUDA_H

#if __CUDA_ARCH__ < 700
#error "ccomm needs the memory model of sm_70 or later: compile with -arch=sm_70 or above"
#endif

#define CCOMM_IMPL_ON_CPU 0
#define CCOMM_IMPL_WARP_SIZE 32u
#define CCOMM_IMPL_UNROLL _Pragma("unroll")
#define CCOMM_IMPL_NO_UNROLL _Pragma("unroll 1")

/*
 * A wait's check for a stop or a timeout reads across PCIe, so it comes only after about 60
 * microseconds of polling.
 */
#define CCOMM_IMPL_POLLS_PER_CHECK 256u

#define CCOMM_IMPL_DEFINE_LOAD(name, instruction)                                               \
    CCOMM_INLINE uint64_t name(const uint64_t *word)                                            \
    {                                                                                           \
        uint64_t value;                                                                         \
        asm volatile(instruction ".global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory"); \
        return value;                                                                           \
    }

#define CCOMM_IMPL_DEFINE_STORE(name, instruction)                                              \
    CCOMM_INLINE void name(uint64_t *word, uint64_t value)                                      \
    {                                                                                           \
        asm volatile(instruction ".global.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory"); \
    }

CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_relaxed, "ld.relaxed.sys")
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_acquire, "ld.acquire.sys")
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_cta, "ld.relaxed.cta")
CCOMM_IMPL_DEFINE_LOAD(ccomm_impl_load_gpu, "ld.relaxed.gpu")
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_relaxed, "st.relaxed.sys")
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_release, "st.release.sys")
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_cta, "st.relaxed.cta")
CCOMM_IMPL_DEFINE_STORE(ccomm_impl_store_gpu, "st.relaxed.gpu")

CCOMM_INLINE uint32_t ccomm_impl_load_acquire32(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

CCOMM_INLINE void ccomm_impl_store_release32(uint32_t *word, uint32_t value)
{
    asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

CCOMM_INLINE ccomm_impl_pair_t ccomm_impl_load_pair(const uint64_t *words)
{
    ccomm_impl_pair_t pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.first), "=l"(pair.second)
                 : "l"(words)
                 : "memory");
    return pair;
}

CCOMM_INLINE void ccomm_impl_store_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(words), "l"(first), "l"(second)
                 : "memory");
}

CCOMM_INLINE void ccomm_impl_load_pair_if(bool condition, const uint64_t *words,
                                          ccomm_impl_pair_t *pair)
{
    asm volatile("{ .reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %3, 0;\n"
                 "@wanted ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2]; }"
                 : "+l"(pair->first), "+l"(pair->second)
                 : "l"(words), "r"((uint32_t)condition)
                 : "memory");
}

CCOMM_INLINE void ccomm_impl_store_pair_if(bool condition, uint64_t *words, uint64_t first,
                                           uint64_t second)
{
    asm volatile("{ .reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %3, 0;\n"
                 "@wanted st.relaxed.sys.global.v2.u64 [%0], {%1, %2}; }"
                 :
                 : "l"(words), "l"(first), "l"(second), "r"((uint32_t)condition)
                 : "memory");
}

CCOMM_INLINE void ccomm_impl_fence(void)
{
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

CCOMM_INLINE void ccomm_impl_publish_pair(uint64_t *words, uint64_t first, uint64_t second)
{
    ccomm_impl_store_pair(words, first, second);
}

CCOMM_INLINE void ccomm_impl_publish_add_if(bool condition, uint64_t *word, uint64_t amount)
{
    asm volatile("{ .reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %2, 0;\n"
                 "@wanted red.relaxed.sys.global.add.u64 [%0], %1; }"
                 :
                 : "l"(word), "l"(amount), "r"((uint32_t)condition)
                 : "memory");
}

#define ccomm_impl_load_before_fence(word) ccomm_impl_load_relaxed(word)
#define ccomm_impl_acquire_fence() ccomm_impl_fence()

CCOMM_INLINE uint64_t ccomm_impl_load_cta_if(bool condition, const uint64_t *word,
                                             uint64_t otherwise)
{
    asm volatile("{ .reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %2, 0;\n"
                 "@wanted ld.relaxed.cta.global.u64 %0, [%1]; }"
                 : "+l"(otherwise)
                 : "l"(word), "r"((uint32_t)condition)
                 : "memory");
    return otherwise;
}

CCOMM_INLINE void ccomm_impl_semaphore_store_if(bool condition, uint64_t *semaphore, uint64_t *sent,
                                                uint64_t count, bool release)
{
    (void)release;
    asm volatile("{ .reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %3, 0;\n"
                 "@wanted st.relaxed.sys.global.u64 [%0], %2;\n"
                 "@wanted st.relaxed.cta.global.u64 [%1], %2; }"
                 :
                 : "l"(semaphore), "l"(sent), "l"(count), "r"((uint32_t)condition)
                 : "memory");
}

/*
 * A load can be in flight during a fence. But the assembler hoists the first use of the loaded
 * value above the fence, which then starts one trip to L2 later. It cannot hoist what depends on
 * the clock, so callers mix this result into the value. `zero` must be a 0 that the compiler does
 * not know.
 */
CCOMM_INLINE uint32_t ccomm_impl_zero_after_fence(uint32_t zero)
{
    uint32_t clock;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(clock) : : "memory");
    return clock & zero;
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_add(uint64_t *counter, uint64_t count)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(counter), "l"(count)
                 : "memory");
    return before;
}

CCOMM_INLINE void ccomm_impl_add(uint64_t *counter, uint64_t count)
{
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;"
                 :
                 : "l"(counter), "l"(count)
                 : "memory");
}

CCOMM_INLINE uint64_t ccomm_impl_fetch_inc_release(uint64_t *counter)
{
    uint64_t before;
    asm volatile("atom.release.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(before)
                 : "l"(counter)
                 : "memory");
    return before;
}

CCOMM_INLINE uint64_t ccomm_impl_cas_zero(uint64_t *word, uint64_t value)
{
    uint64_t before;
    asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], 0, %2;"
                 : "=l"(before)
                 : "l"(word), "l"(value)
                 : "memory");
    return before;
}

/*
 * The compiler finds the address space for CUDA's own atomics, but they do not take the `long` that
 * uint64_t usually is. A volatile load is a relaxed one.
 */
#define CCOMM_IMPL_BY_WIDTH(atomic, word, ...)                                    \
    (sizeof *(word) == sizeof(unsigned) ? atomic((unsigned *)(word), __VA_ARGS__) \
                                        : atomic((unsigned long long *)(word), __VA_ARGS__))
#define CCOMM_IMPL_ATOMIC_LOAD(word) (*(const volatile decltype(+*(word)) *)(word))
#define CCOMM_IMPL_ATOMIC_ADD(word, value) CCOMM_IMPL_BY_WIDTH(atomicAdd, word, value)
#define CCOMM_IMPL_ATOMIC_SWAP(word, value) CCOMM_IMPL_BY_WIDTH(atomicExch, word, value)
#define CCOMM_IMPL_ATOMIC_CAS(word, expected, value) \
    (*(expected) = CCOMM_IMPL_BY_WIDTH(atomicCAS, word, *(expected), value))

CCOMM_INLINE uint64_t ccomm_impl_fetch_add_acq_rel(uint64_t *word, uint64_t count)
{
    uint64_t before;
    asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(word), "l"(count)
                 : "memory");
    return before;
}

/* NOLINTBEGIN(bugprone-branch-clone,bugprone-macro-parentheses): it cannot read asm. */
#define CCOMM_IMPL_RED(type, operand) \
    asm volatile("red.relaxed.sys.global.add." type " [%0], %1;" : : "l"(to), operand : "memory")

CCOMM_INLINE bool ccomm_impl_sum_natively(void *to, uint64_t bits, ccomm_reduction_t reduction)
{
    if (reduction == CCOMM_SUM_INT32)
        CCOMM_IMPL_RED("u32", "r"((uint32_t)bits));
    else if (reduction == CCOMM_SUM_INT64)
        CCOMM_IMPL_RED("u64", "l"(bits));
    else if (reduction == CCOMM_SUM_FLOAT32)
        CCOMM_IMPL_RED("f32", "f"(__uint_as_float((uint32_t)bits)));
    else if (reduction == CCOMM_SUM_FLOAT16)
        CCOMM_IMPL_RED("noftz.f16", "h"((uint16_t)bits));
    else
#if __CUDA_ARCH__ >= 900
        CCOMM_IMPL_RED("noftz.bf16", "h"((uint16_t)bits));
#else
        return false;
#endif
    return true;
}

#undef CCOMM_IMPL_RED
/* NOLINTEND(bugprone-branch-clone,bugprone-macro-parentheses) */

/* Only bf16 before sm_90 comes here. */
CCOMM_INLINE uint32_t ccomm_impl_cas_system(void *to, uint32_t bytes, uint32_t expected,
                                            uint32_t value)
{
    (void)bytes;
    uint16_t before;
    asm volatile("atom.relaxed.sys.global.cas.b16 %0, [%1], %2, %3;"
                 : "=h"(before)
                 : "l"(to), "h"((uint16_t)expected), "h"((uint16_t)value)
                 : "memory");
    return before;
}

CCOMM_INLINE uint64_t ccomm_impl_clock(void)
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

CCOMM_INLINE void ccomm_impl_idle(uint64_t waited_ns)
{
    (void)waited_ns;
}

CCOMM_INLINE void ccomm_impl_nanosleep(uint32_t nanoseconds)
{
    asm volatile("nanosleep.u32 %0;" : : "r"(nanoseconds));
}

/* Keeps the compiler from moving the caller's typed accesses across a copy by vectors. */
CCOMM_INLINE void ccomm_impl_compiler_barrier(void)
{
    asm volatile("" : : : "memory");
}

/* These make the compiler compute a value once, here, and not again at each later use. */
#define CCOMM_IMPL_KEEP_POINTER(pointer) asm volatile("" : "+l"(pointer))
#define CCOMM_IMPL_KEEP_NUMBER(number) asm volatile("" : "+r"(number))

CCOMM_INLINE void ccomm_impl_memcpy(void *to, const void *from, uint64_t bytes)
{
    memcpy(to, from, bytes);
}

/* Gives the 32 bits that start `shift` bits into `low` and continue in `high`. */
CCOMM_INLINE uint32_t ccomm_impl_funnel_shift(uint32_t low, uint32_t high, uint32_t shift)
{
    uint32_t bits;
    asm("shf.r.wrap.b32 %0, %1, %2, %3;" : "=r"(bits) : "r"(low), "r"(high), "r"(shift));
    return bits;
}

CCOMM_INLINE uint32_t ccomm_impl_block_index(void)
{
    return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}

CCOMM_INLINE uint32_t ccomm_impl_thread_index(void)
{
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

CCOMM_INLINE uint32_t ccomm_impl_thread_count(void)
{
    return blockDim.x * blockDim.y * blockDim.z;
}

CCOMM_INLINE uint32_t ccomm_impl_lane_mask(uint32_t size)
{
    return 0xffffffffu >> (CCOMM_IMPL_WARP_SIZE - size);
}

CCOMM_INLINE void ccomm_impl_barrier(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                     uint64_t *cpu_barrier)
{
    (void)cpu_barrier;
    if (kind == CCOMM_IMPL_WARP)
        __syncwarp(ccomm_impl_lane_mask(size));
    else if (kind == CCOMM_IMPL_WARPS)
        asm volatile("barrier.sync %0, %1;" : : "r"(barrier_id), "r"(size) : "memory");
    else
        __syncthreads();
}

CCOMM_INLINE bool ccomm_impl_barrier_any(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                         uint64_t *cpu_barrier, bool vote)
{
    (void)cpu_barrier;
    if (kind == CCOMM_IMPL_WARP) {
        /* A vote alone orders no memory, so the warp synchronises first. */
        __syncwarp(ccomm_impl_lane_mask(size));
        return __any_sync(ccomm_impl_lane_mask(size), vote) != 0;
    }
    if (kind != CCOMM_IMPL_WARPS)
        return __syncthreads_or(vote) != 0;

    uint32_t any;
    asm volatile("{ .reg .pred vote, any;\n"
                 "setp.ne.u32 vote, %3, 0;\n"
                 "barrier.red.or.pred any, %1, %2, vote;\n"
                 "selp.u32 %0, 1, 0, any; }"
                 : "=r"(any)
                 : "r"(barrier_id), "r"(size), "r"((uint32_t)vote)
                 : "memory");
    return any != 0;
}

/* Each named barrier has a word of shared memory. The second barrier frees it for the next call. */
CCOMM_INLINE uint64_t ccomm_impl_broadcast(uint32_t kind, uint32_t size, uint32_t barrier_id,
                                           uint64_t *cpu_barrier, bool is_first, uint64_t value)
{
    if (kind == CCOMM_IMPL_WARP) {
        __syncwarp(ccomm_impl_lane_mask(size));
        return __shfl_sync(ccomm_impl_lane_mask(size), (unsigned long long)value, 0);
    }
    __shared__ uint64_t values[16];
    if (is_first)
        values[barrier_id] = value;
    ccomm_impl_barrier(kind, size, barrier_id, cpu_barrier);
    value = values[barrier_id];
    ccomm_impl_barrier(kind, size, barrier_id, cpu_barrier);
    return value;
}

/* Votes and shuffles among all the lanes of a warp. They order no memory. */

CCOMM_INLINE uint32_t ccomm_impl_warp_ballot(bool vote)
{
    return __ballot_sync(0xffffffffu, vote);
}

CCOMM_INLINE bool ccomm_impl_warp_any(bool vote)
{
    return __any_sync(0xffffffffu, vote) != 0;
}

CCOMM_INLINE uint32_t ccomm_impl_warp_shuffle(uint32_t value, uint32_t lane)
{
    return __shfl_sync(0xffffffffu, value, (int)lane);
}

/* This takes one instruction, where the compiler would spend two. */
CCOMM_INLINE uint32_t ccomm_impl_with_top_bit(uint32_t value, uint32_t donor)
{
    asm("lop3.b32 %0, %0, %1, 0x80000000, 0xd8;" : "+r"(value) : "r"(donor));
    return value;
}

#if __CUDA_ARCH__ >= 900
/* The asynchronous copies (TMA) of sm_90 and later. arch_fallback.h says what each is for. */

/*
 * These are in PTX, because nvcc 13 can abort on __isShared() of a pointer that is chosen at run
 * time.
 */
#define CCOMM_IMPL_DEFINE_SPACE_TEST(name, space)                                              \
    CCOMM_INLINE bool name(const void *address)                                                \
    {                                                                                          \
        uint32_t inside;                                                                       \
        asm("{ .reg .pred inside; isspacep." space " inside, %1; selp.u32 %0, 1, 0, inside; }" \
            : "=r"(inside)                                                                     \
            : "l"(address));                                                                   \
        return inside != 0;                                                                    \
    }

CCOMM_IMPL_DEFINE_SPACE_TEST(ccomm_impl_async_is_shared, "shared")
CCOMM_IMPL_DEFINE_SPACE_TEST(ccomm_impl_async_is_global, "global")

#define ccomm_impl_has_neighbour_loads(address) ccomm_impl_async_is_global(address)

/* The hint makes a miss in L2 fetch the aligned 256 bytes around the vector. */
CCOMM_INLINE void ccomm_impl_load_with_neighbour(uint32_t *words, const void *global)
{
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(__cvta_generic_to_global(global))
                 : "memory");
}

#define ccomm_impl_sums_vectors(reduction) \
    ((reduction) != CCOMM_SUM_INT32 && (reduction) != CCOMM_SUM_INT64)

/* NOLINTBEGIN(bugprone-branch-clone): it cannot read asm. */
#define CCOMM_IMPL_RED_VECTOR(type)                                                    \
    asm volatile("red.relaxed.sys.global.add." type " [%0], {%1, %2, %3, %4};"         \
                 :                                                                     \
                 : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) \
                 : "memory")

CCOMM_INLINE void ccomm_impl_sum_vector(void *to, const uint32_t *words,
                                        ccomm_reduction_t reduction)
{
    if (reduction == CCOMM_SUM_FLOAT32)
        CCOMM_IMPL_RED_VECTOR("v4.f32");
    else if (reduction == CCOMM_SUM_FLOAT16)
        CCOMM_IMPL_RED_VECTOR("noftz.v4.f16x2");
    else
        CCOMM_IMPL_RED_VECTOR("noftz.v4.bf16x2");
}

#undef CCOMM_IMPL_RED_VECTOR
/* NOLINTEND(bugprone-branch-clone) */

CCOMM_INLINE uint32_t ccomm_impl_shared_offset(const void *address)
{
    return (uint32_t)__cvta_generic_to_shared(address);
}

/*
 * This fences each address space by name, because the form that names none waits for a trip to L2.
 */
CCOMM_INLINE void ccomm_impl_async_fence(void)
{
    asm volatile("fence.proxy.async.shared::cta; fence.proxy.async.global;" : : : "memory");
}

CCOMM_INLINE void ccomm_impl_async_init(uint64_t *barrier)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                 :
                 : "r"(ccomm_impl_shared_offset(barrier))
                 : "memory");
}

CCOMM_INLINE void ccomm_impl_async_destroy(uint64_t *barrier)
{
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];"
                 :
                 : "r"(ccomm_impl_shared_offset(barrier))
                 : "memory");
}

CCOMM_INLINE void ccomm_impl_async_load(void *shared, const void *global, uint32_t bytes,
                                        uint64_t *barrier)
{
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(ccomm_impl_shared_offset(shared)), "l"(__cvta_generic_to_global(global)),
                   "r"(bytes), "r"(ccomm_impl_shared_offset(barrier))
                 : "memory");
}

CCOMM_INLINE uint64_t ccomm_impl_async_commit_loads(uint64_t *barrier)
{
    uint64_t phase;
    asm volatile("mbarrier.arrive.shared::cta.b64 %0, [%1];"
                 : "=l"(phase)
                 : "r"(ccomm_impl_shared_offset(barrier))
                 : "memory");
    return phase;
}

CCOMM_INLINE bool ccomm_impl_async_try_wait(uint64_t *barrier, uint64_t phase)
{
    uint32_t landed;
    asm volatile("{ .reg .pred landed;\n"
                 "mbarrier.try_wait.shared::cta.b64 landed, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, landed; }"
                 : "=r"(landed)
                 : "r"(ccomm_impl_shared_offset(barrier)), "l"(phase)
                 : "memory");
    return landed != 0;
}

CCOMM_INLINE void ccomm_impl_async_store(void *global, const void *shared, uint32_t bytes)
{
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :
                 : "l"(__cvta_generic_to_global(global)), "r"(ccomm_impl_shared_offset(shared)),
                   "r"(bytes)
                 : "memory");
}

/* NOLINTBEGIN(bugprone-branch-clone): it cannot read asm. */
#define CCOMM_IMPL_BULK_ADD(type)                                                                  \
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add." type " [%0], [%1], %2;" \
                 :                                                                                 \
                 : "l"(__cvta_generic_to_global(global)), "r"(ccomm_impl_shared_offset(shared)),   \
                   "r"(bytes)                                                                      \
                 : "memory")

CCOMM_INLINE void ccomm_impl_async_reduce(void *global, const void *shared, uint32_t bytes,
                                          ccomm_reduction_t reduction)
{
    if (reduction == CCOMM_SUM_INT32)
        CCOMM_IMPL_BULK_ADD("u32");
    else if (reduction == CCOMM_SUM_INT64)
        CCOMM_IMPL_BULK_ADD("u64");
    else if (reduction == CCOMM_SUM_FLOAT32)
        CCOMM_IMPL_BULK_ADD("f32");
    else if (reduction == CCOMM_SUM_FLOAT16)
        CCOMM_IMPL_BULK_ADD("noftz.f16");
    else
        CCOMM_IMPL_BULK_ADD("noftz.bf16");
}

#undef CCOMM_IMPL_BULK_ADD
/* NOLINTEND(bugprone-branch-clone) */

CCOMM_INLINE void ccomm_impl_async_commit_stores(void)
{
    asm volatile("cp.async.bulk.commit_group;" : : : "memory");
}

/* The instruction's count must be a constant. Waiting for more groups than asked is harmless. */
#define CCOMM_IMPL_AWAIT_READS(count)                                             \
    if (pending >= (count)) {                                                     \
        asm volatile("cp.async.bulk.wait_group.read " #count ";" : : : "memory"); \
        return;                                                                   \
    }

CCOMM_INLINE void ccomm_impl_async_await_reads(uint32_t pending)
{
    CCOMM_IMPL_AWAIT_READS(7)
    CCOMM_IMPL_AWAIT_READS(6)
    CCOMM_IMPL_AWAIT_READS(5)
    CCOMM_IMPL_AWAIT_READS(4)
    CCOMM_IMPL_AWAIT_READS(3)
    CCOMM_IMPL_AWAIT_READS(2)
    CCOMM_IMPL_AWAIT_READS(1)
    asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory");
}

#undef CCOMM_IMPL_AWAIT_READS

CCOMM_INLINE void ccomm_impl_async_await_stores(void)
{
    asm volatile("cp.async.bulk.wait_group 0;" : : : "memory");
}
#endif

#endif
