/*
 * A put that reduces. The bulk engine takes what it can, and the members add the rest with atomics:
 * by vectors where the addresses allow, and otherwise by elements. A float that the target cannot
 * add atomically is added in fp32, and swapped in.
 */
#ifndef CCOMM_DEVICE_IMPL_REDUCE_H
#define CCOMM_DEVICE_IMPL_REDUCE_H

#include <ccomm/device/impl/bulk.h>
#include <ccomm/device/reduce.h>

#define CCOMM_IMPL_REDUCE_DEPTH 4u

CCOMM_INLINE uint32_t ccomm_impl_element_bytes(ccomm_reduction_t reduction)
{
    bool is_short = (reduction == CCOMM_SUM_FLOAT16) | (reduction == CCOMM_SUM_BFLOAT16);
    return is_short ? 2 : reduction == CCOMM_SUM_INT64 ? 8 : 4;
}

CCOMM_INLINE float ccomm_impl_float_of(uint32_t bits)
{
    float value;
    ccomm_impl_memcpy(&value, &bits, sizeof value);
    return value;
}

CCOMM_INLINE uint32_t ccomm_impl_bits_of(float value)
{
    uint32_t bits;
    ccomm_impl_memcpy(&bits, &value, sizeof bits);
    return bits;
}

/*
 * Puts the fields of any of the floats in those of an fp32. That scales a finite fp16 by 2^-112,
 * which a sum keeps, and which lines its subnormal numbers up with those of fp32.
 */
CCOMM_INLINE float ccomm_impl_widen(uint32_t code, ccomm_reduction_t reduction)
{
    if (reduction != CCOMM_SUM_FLOAT16)
        return ccomm_impl_float_of(reduction == CCOMM_SUM_BFLOAT16 ? code << 16 : code);
    uint32_t not_finite = (code & 0x7c00) == 0x7c00 ? 0x7f800000u : 0;
    return ccomm_impl_float_of((code & 0x8000) << 16 | (code & 0x7fff) << 13 | not_finite);
}

/* An fp32 has over twice the digits of the short floats, so rounding twice changes no sum. */
CCOMM_INLINE uint32_t ccomm_impl_add_floats(uint32_t one, uint32_t other,
                                            ccomm_reduction_t reduction)
{
    uint32_t sum =
        ccomm_impl_bits_of(ccomm_impl_widen(one, reduction) + ccomm_impl_widen(other, reduction));
    if (reduction == CCOMM_SUM_FLOAT32)
        return sum;
    uint32_t magnitude = sum & 0x7fffffffu;
    if (magnitude > 0x7f800000u)
        return 0x7fff;
    uint32_t dropped = reduction == CCOMM_SUM_BFLOAT16 ? 16 : 13;
    uint32_t infinity = reduction == CCOMM_SUM_BFLOAT16 ? 0x7f80 : 0x7c00;
    uint32_t code = (magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    return (code < infinity ? code : infinity) | sum >> 31 << 15;
}

CCOMM_INLINE void ccomm_impl_reduce_element(void *to, uint64_t bits, ccomm_reduction_t reduction)
{
    if (ccomm_impl_sum_natively(to, bits, reduction))
        return;
    uint32_t bytes = ccomm_impl_element_bytes(reduction);
    uint32_t expected;
    uint32_t seen = 0;
    CCOMM_IMPL_NO_UNROLL
    do {
        expected = seen;
        seen = ccomm_impl_cas_system(to, bytes, expected,
                                     ccomm_impl_add_floats(expected, (uint32_t)bits, reduction));
    } while (seen != expected);
}

/* Every target is little-endian. A CPU's typed loads could break C's rules of aliasing. */
CCOMM_INLINE uint64_t ccomm_impl_load_element(const void *from, uint32_t bytes)
{
    uint64_t bits = 0;
    if (CCOMM_IMPL_ON_CPU)
        ccomm_impl_memcpy(&bits, from, bytes);
    else
        bits = bytes == 2   ? *(const uint16_t *)from
               : bytes == 4 ? *(const uint32_t *)from
                            : *(const uint64_t *)from;
    return bits;
}

/* Gives the bytes that the team has added, which are none if the target cannot add vectors. */
CCOMM_INLINE uint64_t ccomm_impl_reduce_vectors(ccomm_team_t team, char *to, const char *from,
                                                uint64_t bytes, ccomm_reduction_t reduction)
{
    if (!ccomm_impl_sums_vectors(reduction) ||
        ((uintptr_t)to | (uintptr_t)from) % CCOMM_IMPL_VECTOR_BYTES != 0)
        return 0;
    uint64_t body = bytes - bytes % CCOMM_IMPL_VECTOR_BYTES;
    uint64_t stride = (uint64_t)team.size * CCOMM_IMPL_VECTOR_BYTES;
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t at = (uint64_t)team.rank * CCOMM_IMPL_VECTOR_BYTES; at < body;
         at += CCOMM_IMPL_REDUCE_DEPTH * stride) {
        ccomm_impl_vector_t held[CCOMM_IMPL_REDUCE_DEPTH] = {{{0}}};
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_REDUCE_DEPTH; i++)
            if (at + i * stride < body)
                held[i] = *(const ccomm_impl_vector_t *)(const void *)(from + at + i * stride);
        CCOMM_IMPL_UNROLL
        for (uint32_t i = 0; i < CCOMM_IMPL_REDUCE_DEPTH; i++)
            if (at + i * stride < body)
                ccomm_impl_sum_vector(to + at + i * stride, held[i].words, reduction);
    }
    return body;
}

/* These checks depend only on the arguments, so all members agree without synchronising. */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_reduce(ccomm_team_t team, ccomm_channel_t channel,
                                                    ccomm_ref_t remote, ccomm_ref_t local,
                                                    uint64_t bytes, ccomm_reduction_t reduction)
{
    ccomm_status_t status =
        ccomm_impl_check_copy(team, channel, CCOMM_CHANNEL_MEMORY, remote, local, bytes);
    if (status != CCOMM_OK)
        return status;
    if ((uint32_t)reduction - CCOMM_SUM_INT32 > CCOMM_SUM_FLOAT32 - CCOMM_SUM_INT32)
        return ccomm_impl_refuse(channel, CCOMM_IMPL_REDUCTION, (uint32_t)reduction, 0);
    uint32_t element_bytes = ccomm_impl_element_bytes(reduction);
    if (((uintptr_t)remote.address | (uintptr_t)local.address | bytes) & (element_bytes - 1))
        return ccomm_impl_refuse(channel, CCOMM_IMPL_PARTIAL_ELEMENT, element_bytes, 0);
    return CCOMM_OK;
}

/* The first member waits for the engine, so that a signal covers its adds as it does the others. */
CCOMM_INLINE ccomm_status_t ccomm_mem_put_reduce(ccomm_team_t team, ccomm_channel_t channel,
                                                 ccomm_ref_t remote, ccomm_ref_t local,
                                                 uint64_t bytes, ccomm_reduction_t reduction)
{
    ccomm_status_t status = ccomm_impl_check_reduce(team, channel, remote, local, bytes, reduction);
    if (status != CCOMM_OK)
        return status;
    ccomm_range_t range = ccomm_slice_range(team, bytes);
    ccomm_impl_bulk_sync(team);
    if (range.bytes == 0)
        return CCOMM_OK;

    char *to = (char *)remote.address + range.offset;
    const char *from = (const char *)local.address + range.offset;
    ccomm_impl_compiler_barrier();
    uint64_t done = ccomm_impl_bulk_body(from, to, (uint32_t)range.bytes);
    if (done == 0) {
        done = ccomm_impl_reduce_vectors(team, to, from, range.bytes, reduction);
    } else if (team.rank == 0) {
        ccomm_impl_async_reduce(to, from, (uint32_t)done, reduction);
        ccomm_impl_async_commit_stores();
        ccomm_impl_async_await_stores();
        ccomm_impl_async_fence();
    }
    uint64_t size = ccomm_impl_element_bytes(reduction);
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t at = done + team.rank * size; at < range.bytes; at += team.size * size)
        ccomm_impl_reduce_element(to + at, ccomm_impl_load_element(from + at, (uint32_t)size),
                                  reduction);
    ccomm_impl_compiler_barrier();
    return CCOMM_OK;
}

#endif
