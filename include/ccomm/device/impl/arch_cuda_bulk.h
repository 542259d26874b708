/* The asynchronous copies (TMA) of sm_90 and later. arch_fallback.h says what each is for. */
#ifndef CCOMM_DEVICE_IMPL_ARCH_CUDA_BULK_H
#define CCOMM_DEVICE_IMPL_ARCH_CUDA_BULK_H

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
