/*
 * The reduction operators, applied to the elements of one 8-byte word. A reduction widens each
 * input word, applies the operator, and rounds the result once, in ccoll_finish().
 *
 * The type and the operator are plain arguments. Where a caller passes constants, the compiler
 * removes the branches, and elsewhere one copy of the code serves every type.
 */
#ifndef CCOMM_COLLECTIVES_ARITHMETIC_H
#define CCOMM_COLLECTIVES_ARITHMETIC_H

#include <ccomm/collectives/floats.h>
#include <ccomm/collectives/scratch_layout.h>

/* The wide form of a word: its elements at 32 bits each. A 64-bit element takes two entries. */
typedef struct ccoll_wide {
    uint32_t at[CCOLL_WORD_BYTES];
} ccoll_wide_t;

typedef uint64_t CCOLL_ALIASES ccoll_word_t;

/* The size of one element. */
CCOMM_INLINE uint32_t ccoll_type_bytes(ccomm_type_t type)
{
    if (type == CCOMM_UINT64 || type == CCOMM_INT64 || type == CCOMM_FLOAT64)
        return 8;
    if (type == CCOMM_UINT32 || type == CCOMM_INT32 || type == CCOMM_FLOAT32)
        return 4;
    return type == CCOMM_FLOAT16 || type == CCOMM_BFLOAT16 ? 2 : 1;
}

/* How many times larger the wide form is. */
CCOMM_INLINE uint32_t ccoll_widening(ccomm_type_t type)
{
    uint32_t bytes = ccoll_type_bytes(type);
    return bytes == 1 ? 4 : bytes == 2 ? 2 : 1;
}

CCOMM_INLINE bool ccoll_is_float(ccomm_type_t type)
{
    return type >= CCOMM_FLOAT8_E4M3;
}

CCOMM_INLINE bool ccoll_is_signed(ccomm_type_t type)
{
    return type == CCOMM_INT8 || type == CCOMM_INT32 || type == CCOMM_INT64;
}

CCOMM_INLINE bool ccoll_adds(ccomm_op_t op)
{
    return op == CCOMM_OP_SUM || op >= CCOMM_OP_AVERAGE;
}

/*
 * Loads a word at any alignment. If fewer than 8 bytes are `left`, the missing ones read as zero.
 */
CCOMM_INLINE uint64_t ccoll_load(const char *from, uint64_t left)
{
    if (left >= CCOLL_WORD_BYTES && (uintptr_t)from % CCOLL_WORD_BYTES == 0)
        return *(const ccoll_word_t *)(const void *)from;
    uint64_t word = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < CCOLL_WORD_BYTES && i < left; i++)
        word |= (uint64_t)(uint8_t)from[i] << 8 * i;
    return word;
}

CCOMM_INLINE void ccoll_store(char *to, uint64_t left, uint64_t word)
{
    if (left >= CCOLL_WORD_BYTES && (uintptr_t)to % CCOLL_WORD_BYTES == 0) {
        *(ccoll_word_t *)(void *)to = word;
        return;
    }
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < CCOLL_WORD_BYTES && i < left; i++)
        to[i] = (char)(word >> 8 * i);
}

CCOMM_INLINE uint64_t ccoll_pair(const ccoll_wide_t *wide, uint32_t index)
{
    return wide->at[2 * index] | (uint64_t)wide->at[2 * index + 1] << 32;
}

CCOMM_INLINE void ccoll_set_pair(ccoll_wide_t *wide, uint32_t index, uint64_t bits)
{
    wide->at[2 * index] = (uint32_t)bits;
    wide->at[2 * index + 1] = (uint32_t)(bits >> 32);
}

#define CCOLL_EACH(count) CCOLL_UNROLL for (uint32_t i = 0; i < (count); i++)

CCOMM_INLINE ccoll_wide_t ccoll_widen(ccomm_type_t type, uint64_t word)
{
    ccoll_wide_t wide = {{0}};
    if (ccoll_type_bytes(type) >= 4) {
        ccoll_set_pair(&wide, 0, word);
    } else if (type == CCOMM_BFLOAT16) {
        CCOLL_EACH(4) wide.at[i] = (uint32_t)(word >> 16 * i) << 16;
    } else if (type == CCOMM_FLOAT16) {
        CCOLL_EACH(4) wide.at[i] = ccoll_from_half((uint16_t)(word >> 16 * i));
    } else if (ccoll_is_float(type)) {
        CCOLL_EACH(8) wide.at[i] = ccoll_decode(ccoll_format(type), (uint8_t)(word >> 8 * i));
    } else {
        uint32_t sign = type == CCOMM_INT8 ? 0x80 : 0;
        CCOLL_EACH(8) wide.at[i] = ((uint8_t)(word >> 8 * i) ^ sign) - sign;
    }
    return wide;
}

CCOMM_INLINE uint64_t ccoll_narrow(ccomm_type_t type, ccoll_wide_t wide)
{
    uint64_t word = 0;
    if (ccoll_type_bytes(type) >= 4) {
        word = ccoll_pair(&wide, 0);
    } else if (ccoll_type_bytes(type) == 2) {
        word = ccoll_to_short_pair(type, wide.at[0], wide.at[1]) |
               (uint64_t)ccoll_to_short_pair(type, wide.at[2], wide.at[3]) << 32;
    } else if (ccoll_is_float(type)) {
        CCOLL_EACH(8) word |= (uint64_t)ccoll_encode(ccoll_format(type), wide.at[i]) << 8 * i;
    } else {
        CCOLL_EACH(8) word |= (uint64_t)(uint8_t)wide.at[i] << 8 * i;
    }
    return word;
}

/* Whether `next` replaces `result` in a minimum or a maximum. */
#define CCOLL_REPLACES(op, next, result) \
    ((op) == CCOMM_OP_MIN ? (next) < (result) : (next) > (result))

CCOMM_INLINE uint64_t ccoll_apply_op_64(ccomm_type_t type, ccomm_op_t op, uint64_t result,
                                        uint64_t next)
{
    if (type == CCOMM_FLOAT64) {
        double left = ccoll_double(result);
        double right = ccoll_double(next);
        bool is_nan = next << 1 > (uint64_t)0x7ff << 53;
        if (ccoll_adds(op) || op == CCOMM_OP_PRODUCT)
            return ccoll_double_bits(op == CCOMM_OP_PRODUCT ? left * right : left + right);
        return is_nan || CCOLL_REPLACES(op, right, left) ? next : result;
    }
    uint64_t sign = (uint64_t)ccoll_is_signed(type) << 63;
    if (ccoll_adds(op) || op == CCOMM_OP_PRODUCT)
        return op == CCOMM_OP_PRODUCT ? result * next : result + next;
    return CCOLL_REPLACES(op, next ^ sign, result ^ sign) ? next : result;
}

CCOMM_INLINE void ccoll_apply_op_floats(ccomm_op_t op, uint32_t *result, const uint32_t *next)
{
    if (ccoll_adds(op)) {
        CCOLL_EACH(8) result[i] = ccoll_float_bits(ccoll_float(result[i]) + ccoll_float(next[i]));
    } else if (op == CCOMM_OP_PRODUCT) {
        CCOLL_EACH(8) result[i] = ccoll_float_bits(ccoll_float(result[i]) * ccoll_float(next[i]));
    } else {
        CCOLL_EACH(8)
        {
            bool is_nan = (next[i] & CCOLL_MAGNITUDE) > CCOLL_INFINITY;
            bool replaces = CCOLL_REPLACES(op, ccoll_float(next[i]), ccoll_float(result[i]));
            result[i] = (is_nan | replaces) ? next[i] : result[i];
        }
    }
}

CCOMM_INLINE void ccoll_apply_op(ccomm_type_t type, ccomm_op_t op, ccoll_wide_t *result,
                                 ccoll_wide_t next)
{
    if (ccoll_type_bytes(type) == 8) {
        ccoll_set_pair(result, 0,
                       ccoll_apply_op_64(type, op, ccoll_pair(result, 0), ccoll_pair(&next, 0)));
    } else if (ccoll_is_float(type)) {
        ccoll_apply_op_floats(op, result->at, next.at);
    } else if (ccoll_adds(op)) {
        CCOLL_EACH(8) result->at[i] += next.at[i];
    } else if (op == CCOMM_OP_PRODUCT) {
        CCOLL_EACH(8) result->at[i] *= next.at[i];
    } else {
        /* Flipping these bits turns a signed comparison or a maximum into an unsigned minimum. */
        uint32_t flip = (uint32_t)ccoll_is_signed(type) << 31 ^ (op == CCOMM_OP_MAX ? ~0u : 0);
        CCOLL_EACH(8)
        result->at[i] = (next.at[i] ^ flip) < (result->at[i] ^ flip) ? next.at[i] : result->at[i];
    }
}

CCOLL_OUTLINE uint64_t ccoll_divide_integers(ccomm_type_t type, uint64_t word, uint32_t divisor)
{
    uint32_t bits = 8 * ccoll_type_bytes(type);
    uint64_t mask = ~(uint64_t)0 >> (64 - bits);
    uint64_t quotients = 0;
    CCOLL_NO_UNROLL
    for (uint32_t shift = 0; shift < 64; shift += bits) {
        uint64_t sum = word >> shift & mask;
        bool is_negative = ccoll_is_signed(type) && sum >> (bits - 1);
        uint64_t quotient = (is_negative ? (0 - sum) & mask : sum) / divisor;
        quotients |= ((is_negative ? 0 - quotient : quotient) & mask) << shift;
    }
    return quotients;
}

/*
 * Divides a result and rounds it to its type. `divisor` is the number of ranks for an average, and
 * otherwise 1.
 */
CCOMM_INLINE uint64_t ccoll_finish(ccomm_type_t type, ccoll_wide_t wide, uint32_t divisor)
{
    if (divisor != 1 && ccoll_is_float(type)) {
        /*
         * This is exact for a power of two, and otherwise off by far less than an fp32's last
         * place.
         */
        double reciprocal = 1.0 / divisor;
        if (type == CCOMM_FLOAT64)
            return ccoll_double_bits(ccoll_double(ccoll_pair(&wide, 0)) / divisor);
        CCOLL_EACH(8) wide.at[i] = ccoll_float_bits((float)(ccoll_float(wide.at[i]) * reciprocal));
    }
    uint64_t word = ccoll_narrow(type, wide);
    return divisor != 1 && !ccoll_is_float(type) ? ccoll_divide_integers(type, word, divisor)
                                                 : word;
}

/* For fp32, fp16 and bf16, a word whose elements change no sum. They are -0, since 0 + -0 is 0. */
CCOMM_INLINE uint64_t ccoll_neutral_word(ccomm_type_t type)
{
    return type == CCOMM_FLOAT32 ? 0x8000000080000000u : 0x8000800080008000u;
}

/* Whether dense packets and zero-copy have code that is specialised for a reduction. */
CCOMM_INLINE bool ccoll_is_common_sum(const ccomm_plan_t *plan)
{
    return (plan->op == CCOMM_OP_SUM || plan->op == CCOMM_OP_AVERAGE) &&
           plan->type >= CCOMM_FLOAT16 && plan->type <= CCOMM_FLOAT32;
}

CCOMM_INLINE uint32_t ccoll_divisor(const ccomm_plan_t *plan)
{
    return plan->op == CCOMM_OP_AVERAGE ? plan->peers.size : 1;
}

/*
 * The functions from here to ccoll_finish_mean() handle an average whose sum overflows although its
 * mean would not. Such an element is summed again from inputs that were first divided by a power of
 * two, which is exact. The word's other elements keep their bits.
 */
CCOMM_INLINE bool ccoll_may_overflow(ccomm_type_t type, uint32_t divisor)
{
    return divisor != 1 && type >= CCOMM_BFLOAT16;
}

/* A 64-bit element has its exponent in its second entry. */
CCOMM_INLINE bool ccoll_is_finite(ccomm_type_t type, const ccoll_wide_t *wide, uint32_t index)
{
    const uint32_t long_infinity = 0x7ff00000u;
    return type == CCOMM_FLOAT64 ? (wide->at[1] & long_infinity) != long_infinity
                                 : (wide->at[index] & CCOLL_INFINITY) != CCOLL_INFINITY;
}

/* Whether an element of an average's sum is not finite, so that the word must be summed again. */
CCOMM_INLINE bool ccoll_has_overflowed(ccomm_type_t type, ccoll_wide_t sum, uint32_t divisor)
{
    bool is_finite = true;
    CCOLL_EACH(4) is_finite &= i >= 2 * ccoll_widening(type) || ccoll_is_finite(type, &sum, i);
    return ccoll_may_overflow(type, divisor) && !is_finite;
}

/* The sums of a word's elements, each divided by ccoll_mean_scale(). */
typedef struct ccoll_scaled {
    double at[4];
} ccoll_scaled_t;

/*
 * Twice the least power of two that is at least `ranks`, so that rounding cannot overflow either.
 */
CCOMM_INLINE double ccoll_mean_scale(uint32_t ranks)
{
    uint32_t scale = 2;
    while (scale < 2 * ranks)
        scale *= 2;
    return scale;
}

/*
 * In the hierarchical algorithm, a node's sum that has overflowed travels to other nodes as a NaN
 * whose payload is the scaled sum. The payload counts in this unit, which is the last place of the
 * wide form's largest numbers. A payload of all ones stands for a true NaN.
 */
CCOMM_INLINE double ccoll_payload_unit(ccomm_type_t type)
{
    return ccoll_double((uint64_t)(type == CCOMM_FLOAT64 ? 1023 + 971 : 1023 + 104) << 52);
}

CCOMM_INLINE uint64_t ccoll_payload_mask(ccomm_type_t type)
{
    return ((uint64_t)1 << (type == CCOMM_FLOAT64 ? 52 : 23)) - 1;
}

/* Adds a scaled word to `sums`. With `is_partial`, it decodes the NaNs that carry a scaled sum. */
CCOLL_OUTLINE ccoll_scaled_t ccoll_add_scaled(ccomm_type_t type, ccoll_scaled_t sums,
                                              ccoll_wide_t next, uint32_t ranks, bool is_partial)
{
    bool is_long = type == CCOMM_FLOAT64;
    uint64_t mask = ccoll_payload_mask(type);
    double reciprocal = 1 / ccoll_mean_scale(ranks);
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < 4; i++) {
        uint64_t bits = is_long ? ccoll_pair(&next, 0) : next.at[i];
        double value = (is_long ? ccoll_double(bits) : ccoll_float(next.at[i])) * reciprocal;
        uint64_t payload = bits & mask;
        if (is_partial && !ccoll_is_finite(type, &next, i) && payload != 0 && payload != mask)
            value =
                (double)payload * (bits >> (is_long ? 63 : 31) ? -1 : 1) * ccoll_payload_unit(type);
        sums.at[i] += value;
    }
    return sums;
}

/* Replaces the elements of a node's `sum` that are not finite with NaNs that carry `scaled`. */
CCOLL_OUTLINE ccoll_wide_t ccoll_encode_partial(ccomm_type_t type, ccoll_wide_t sum,
                                                ccoll_scaled_t scaled)
{
    bool is_long = type == CCOMM_FLOAT64;
    uint64_t mask = ccoll_payload_mask(type);
    uint64_t sign = (uint64_t)1 << (is_long ? 63 : 31);
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i < 4; i++) {
        if (ccoll_is_finite(type, &sum, i) || (is_long && i != 0))
            continue;
        bool is_negative = scaled.at[i] < 0;
        double units = (is_negative ? -scaled.at[i] : scaled.at[i]) / ccoll_payload_unit(type);
        uint64_t payload = units > 2.0 * (double)mask ? 0 : mask; /* An infinity, or a NaN. */
        if (units <= 2.0 * (double)mask)
            payload = units < (double)(mask - 1) ? ((uint64_t)(2 * units) + 1) / 2 : mask - 1;
        uint64_t bits = ((sign - 1) & ~mask) | payload | (is_negative ? sign : 0);
        if (units < 0.5)
            bits = 0;
        if (is_long)
            ccoll_set_pair(&sum, 0, bits);
        else
            sum.at[i] = (uint32_t)bits;
    }
    return sum;
}

/*
 * ccoll_finish() for an average that has overflowed. The elements of `sum` that are not finite are
 * taken from `scaled`.
 */
CCOLL_OUTLINE uint64_t ccoll_finish_mean(ccomm_type_t type, ccoll_wide_t sum, ccoll_scaled_t scaled,
                                         uint32_t ranks)
{
    bool is_long = type == CCOMM_FLOAT64;
    double largest = is_long ? ccoll_double(~(uint64_t)0 >> 1 ^ (uint64_t)1 << 52)
                             : ccoll_float(CCOLL_INFINITY - 1);
    uint32_t bits = 8 * ccoll_type_bytes(type);
    uint64_t word = 0;
    CCOLL_NO_UNROLL
    for (uint32_t i = 0; i * bits < 64; i++) {
        /* An input that is not finite decides the result, whatever else has overflowed. */
        bool has_mean = scaled.at[i] <= largest && scaled.at[i] >= -largest;
        double mean = scaled.at[i] / ranks * ccoll_mean_scale(ranks);
        if (has_mean && (mean > largest || mean < -largest))
            mean = mean < 0 ? -largest : largest;
        if (is_long)
            return ccoll_double_bits(mean);
        if (ccoll_is_finite(type, &sum, i))
            mean = ccoll_float(sum.at[i]) * (1.0 / ranks);
        uint32_t single = ccoll_float_bits((float)mean);
        word |= (uint64_t)(type == CCOMM_BFLOAT16 ? ccoll_to_bfloat(single) : single) << i * bits;
    }
    return word;
}

/* The pre-multiplied sum's scalar, in every element of a word. */
CCOMM_INLINE uint64_t ccoll_factor(const ccomm_plan_t *plan)
{
    uint32_t bytes = ccoll_type_bytes(plan->type);
    uint64_t word = plan->scalar_address ? ccoll_load(plan->scalar_address, bytes) : plan->scalar;
    CCOLL_NO_UNROLL
    for (; bytes < CCOLL_WORD_BYTES; bytes *= 2)
        word |= word << 8 * bytes;
    return word;
}

/*
 * Multiplies a word by the scalar, and rounds it to the type. It must stay out of line, or a
 * compiler could fuse the product into the sum, which would give some ranks different bits.
 */
CCOLL_OUTLINE uint64_t ccoll_scale(ccomm_type_t type, uint64_t word, uint64_t factor)
{
    ccoll_wide_t wide = ccoll_widen(type, word);
    ccoll_apply_op(type, CCOMM_OP_PRODUCT, &wide, ccoll_widen(type, factor));
    return ccoll_narrow(type, wide);
}

#endif
