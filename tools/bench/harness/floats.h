/* The floats of the collectives' data and floors. None of this uses the library's arithmetic. */
#ifndef BENCH_HARNESS_FLOATS_H
#define BENCH_HARNESS_FLOATS_H

#include <ccomm/collectives/types.h>

#include "harness/kernel.h"

CCOMM_INLINE float bench_float_of(uint32_t bits)
{
#if BENCH_ON_CPU
    float number;
    __builtin_memcpy(&number, &bits, sizeof number);
    return number;
#else
    return __uint_as_float(bits);
#endif
}

CCOMM_INLINE uint32_t bench_bits_of(float number)
{
#if BENCH_ON_CPU
    uint32_t bits;
    __builtin_memcpy(&bits, &number, sizeof bits);
    return bits;
#else
    return __float_as_uint(number);
#endif
}

/* Rounds a finite number to the nearest, and a tie to even. */
CCOMM_INLINE uint32_t bench_to_bf16(float number)
{
    uint32_t bits = bench_bits_of(number);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

CCOMM_INLINE float bench_from_bf16(uint32_t bits)
{
    return bench_float_of(bits << 16);
}

CCOMM_INLINE float bench_power_of_two(int exponent)
{
    return bench_float_of((uint32_t)(exponent + 127) << 23);
}

/* It has 3 bits of fraction, and a bias of 7. */
CCOMM_INLINE float bench_from_e4m3(uint32_t bits)
{
    int exponent = (int)(bits >> 3 & 15);
    float digits = (float)((bits & 7) + (exponent != 0 ? 8 : 0));
    float size = digits * bench_power_of_two((exponent != 0 ? exponent : 1) - 7 - 3);
    return bits & 0x80 ? -size : size;
}

CCOMM_INLINE uint32_t bench_to_bf16_pair(float low, float high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return bench_to_bf16(low) | bench_to_bf16(high) << 16;
#endif
}

/* Elements of fp32, bf16 or uint8. A byte keeps a number's low bits, as a sum of bytes does. */

CCOMM_INLINE uint32_t bench_element_bytes(ccomm_type_t type)
{
    return type == CCOMM_FLOAT32 ? 4 : type == CCOMM_BFLOAT16 ? 2 : 1;
}

CCOMM_INLINE uint32_t bench_encode(ccomm_type_t type, float number)
{
    if (type == CCOMM_FLOAT32)
        return bench_bits_of(number);
    return type == CCOMM_BFLOAT16 ? bench_to_bf16(number) : (uint32_t)number & 0xff;
}

CCOMM_INLINE float bench_decode(ccomm_type_t type, uint32_t bits)
{
    if (type == CCOMM_FLOAT32)
        return bench_float_of(bits);
    return type == CCOMM_BFLOAT16 ? bench_from_bf16(bits) : (float)bits;
}

CCOMM_INLINE uint32_t bench_load_element(ccomm_type_t type, const void *data, uint64_t at)
{
    if (type == CCOMM_FLOAT32)
        return ((const uint32_t *)data)[at];
    return type == CCOMM_BFLOAT16 ? ((const uint16_t *)data)[at] : ((const uint8_t *)data)[at];
}

CCOMM_INLINE void bench_store_element(ccomm_type_t type, void *data, uint64_t at, uint32_t bits)
{
    if (type == CCOMM_FLOAT32)
        ((uint32_t *)data)[at] = bits;
    else if (type == CCOMM_BFLOAT16)
        ((uint16_t *)data)[at] = (uint16_t)bits;
    else
        ((uint8_t *)data)[at] = (uint8_t)bits;
}

#endif
