/* Floats that round alike on every device, to nearest even: narrow formats, and a product. */
#ifndef CCOMM_COLLECTIVES_FLOATS_H
#define CCOMM_COLLECTIVES_FLOATS_H

#include <ccomm/collectives/arch.h>

#define CCOLL_INFINITY 0x7f800000u
#define CCOLL_MAGNITUDE 0x7fffffffu

/*
 * A product that is rounded before any sum takes it, so that a GPU and a CPU get the same bits. On
 * a CPU the call is enough, because a compiler may fuse the two only within one expression.
 */
CCOMM_INLINE float ccoll_multiply(float one, float other)
{
#ifdef __CUDA_ARCH__
    return __fmul_rn(one, other);
#else
    return one * other;
#endif
}

typedef struct ccoll_format_s {
    uint32_t sign_bit;
    uint32_t fraction_bits;
    uint32_t bias;
    uint32_t largest;  /* The code of the largest finite number. */
    uint32_t overflow; /* The code for anything larger. */
    bool has_infinity;
} ccoll_format_t;

CCOMM_INLINE ccoll_format_t ccoll_format(ccomm_type_t type)
{
    ccoll_format_t e4m3 = {7, 3, 7, 0x7e, 0x7e, false};
    ccoll_format_t e5m2 = {7, 2, 15, 0x7b, 0x7b, true};
    ccoll_format_t half = {15, 10, 15, 0x7bff, 0x7c00, true};
    return type == CCOMM_FLOAT8_E4M3 ? e4m3 : type == CCOMM_FLOAT8_E5M2 ? e5m2 : half;
}

/*
 * The bits of the fp32 power of two whose last place equals the format's smallest subnormal. Adding
 * it to a small number leaves that number's subnormal code in the fraction, correctly rounded.
 */
CCOMM_INLINE uint32_t ccoll_subnormal_base(ccoll_format_t format)
{
    return (127 + 23 + 1 - format.bias - format.fraction_bits) << 23;
}

CCOMM_INLINE uint32_t ccoll_decode(ccoll_format_t format, uint32_t code)
{
    uint32_t magnitude = code & ((1u << format.sign_bit) - 1);
    uint32_t base = ccoll_subnormal_base(format);
    uint32_t bits = (magnitude << (23 - format.fraction_bits)) + ((127 - format.bias) << 23);
    if (magnitude >> format.fraction_bits == 0)
        bits = ccoll_float_bits(ccoll_float(base + magnitude) - ccoll_float(base));
    if (magnitude > format.largest)
        bits = format.has_infinity && magnitude == format.largest + 1 ? CCOLL_INFINITY
                                                                      : CCOLL_MAGNITUDE;
    return bits | code >> format.sign_bit << 31;
}

CCOMM_INLINE uint32_t ccoll_round_off(uint32_t bits, uint32_t dropped)
{
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

CCOMM_INLINE uint32_t ccoll_encode(ccoll_format_t format, uint32_t bits)
{
    uint32_t magnitude = bits & CCOLL_MAGNITUDE;
    uint32_t base = ccoll_subnormal_base(format);
    uint32_t code =
        magnitude < (127 + 1 - format.bias) << 23
            ? ccoll_float_bits(ccoll_float(magnitude) + ccoll_float(base)) - base
            : ccoll_round_off(magnitude - ((127 - format.bias) << 23), 23 - format.fraction_bits);
    code = (code > format.largest ? format.overflow : code) | bits >> 31 << format.sign_bit;
    return magnitude > CCOLL_INFINITY ? (1u << format.sign_bit) - 1 : code;
}

CCOMM_INLINE uint32_t ccoll_from_half(uint32_t code)
{
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)code));
    return ccoll_float_bits(value);
#elif defined(__HIP_DEVICE_COMPILE__)
    return ccoll_float_bits((float)__builtin_bit_cast(_Float16, (uint16_t)code));
#else
    return ccoll_decode(ccoll_format(CCOMM_FLOAT16), code);
#endif
}

CCOMM_INLINE uint32_t ccoll_to_half(uint32_t bits)
{
#ifdef __CUDA_ARCH__
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(ccoll_float(bits)));
    return code;
#elif defined(__HIP_DEVICE_COMPILE__)
    /* The instruction would keep a NaN's sign and payload, which no other target does. */
    if ((bits & CCOLL_MAGNITUDE) > CCOLL_INFINITY)
        return 0x7fff;
    return __builtin_bit_cast(uint16_t, (_Float16)ccoll_float(bits));
#else
    return ccoll_encode(ccoll_format(CCOMM_FLOAT16), bits);
#endif
}

/* Two codes, the first in the low byte. The instruction saturates as ccoll_encode() does. */
CCOMM_INLINE uint32_t ccoll_to_fp8_pair(ccomm_type_t type, float low, float high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t codes;
    /* NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare instructions. */
    if (type == CCOMM_FLOAT8_E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
#else
    return ccoll_encode(ccoll_format(type), ccoll_float_bits(low)) |
           ccoll_encode(ccoll_format(type), ccoll_float_bits(high)) << 8;
#endif
}

CCOMM_INLINE uint32_t ccoll_to_bfloat(uint32_t bits)
{
    return (bits & CCOLL_MAGNITUDE) > CCOLL_INFINITY ? 0x7fff : ccoll_round_off(bits, 16);
}

/* Two fp16 or bf16 codes, the first in the low half. One instruction converts and packs both. */
CCOMM_INLINE uint32_t ccoll_to_short_pair(ccomm_type_t type, uint32_t low, uint32_t high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t codes;
    /* NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare instructions. */
    if (type == CCOMM_BFLOAT16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(codes)
            : "f"(ccoll_float(high)), "f"(ccoll_float(low)));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(codes)
            : "f"(ccoll_float(high)), "f"(ccoll_float(low)));
    return codes;
#else
    return type == CCOMM_BFLOAT16 ? ccoll_to_bfloat(low) | ccoll_to_bfloat(high) << 16
                                  : ccoll_to_half(low) | ccoll_to_half(high) << 16;
#endif
}

#endif
