#include "collectives/reference.h"

#include <math.h>

static const struct {
    int bytes;
    bool is_signed;
    int fraction; /* 0 for an integer. */
} types[] = {
    [CCOMM_UINT8] = {1, false, 0},      [CCOMM_INT8] = {1, true, 0},
    [CCOMM_UINT32] = {4, false, 0},     [CCOMM_INT32] = {4, true, 0},
    [CCOMM_UINT64] = {8, false, 0},     [CCOMM_INT64] = {8, true, 0},
    [CCOMM_FLOAT8_E4M3] = {1, true, 3}, [CCOMM_FLOAT8_E5M2] = {1, true, 2},
    [CCOMM_FLOAT16] = {2, true, 10},    [CCOMM_BFLOAT16] = {2, true, 7},
    [CCOMM_FLOAT32] = {4, true, 23},    [CCOMM_FLOAT64] = {8, true, 52},
};

size_t element_bytes(ccomm_type_t type)
{
    return (size_t)types[type].bytes;
}

uint64_t scramble(uint64_t value)
{
    for (int round = 0; round < 3; round++)
        value = (value ^ value >> 29) * 0xd1342543de82ef95u + 1;
    return value ^ value >> 32;
}

static uint64_t all_bits(ccomm_type_t type)
{
    return UINT64_MAX >> (64 - 8 * types[type].bytes);
}

static int top_exponent(ccomm_type_t type)
{
    return (int)(all_bits(type) >> 1 >> types[type].fraction);
}

double float_value(ccomm_type_t type, uint64_t bits)
{
    int fraction_bits = types[type].fraction;
    uint64_t magnitude = bits & all_bits(type) >> 1;
    uint64_t one = (uint64_t)1 << fraction_bits;
    int exponent = (int)(magnitude / one);
    double value = ldexp((double)(magnitude % one + (exponent ? one : 0)),
                         (exponent ? exponent : 1) - top_exponent(type) / 2 - fraction_bits);
    if (type == CCOMM_FLOAT8_E4M3 ? magnitude == 0x7f : exponent == top_exponent(type))
        value = magnitude % one ? NAN : INFINITY;
    return bits == magnitude ? value : -value;
}

uint64_t nearest_float(ccomm_type_t type, double value)
{
    int fraction_bits = types[type].fraction;
    uint64_t sign = signbit(value) ? all_bits(type) / 2 + 1 : 0;
    if (isnan(value))
        return all_bits(type) >> 1;
    uint64_t limit = (uint64_t)top_exponent(type) << fraction_bits;
    if (types[type].bytes == 1)
        limit = type == CCOMM_FLOAT8_E4M3 ? 0x7e : 0x7b;
    if (isinf(value))
        return sign | limit;

    int least = 1 - top_exponent(type) / 2;
    int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
    uint64_t steps = (uint64_t)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    uint64_t code = ((uint64_t)(exponent - least) << fraction_bits) + steps;
    return sign | (code < limit ? code : limit);
}

uint64_t random_element(ccomm_type_t type, uint64_t seed)
{
    uint64_t bits = scramble(seed);
    if (!types[type].fraction || bits >> 58 == 0)
        return scramble(bits) & all_bits(type);
    return nearest_float(type, (double)(int64_t)scramble(bits) / 0x1p62);
}

bool same_element(ccomm_type_t type, uint64_t one, uint64_t other)
{
    return one == other || (types[type].fraction && isnan(float_value(type, one)) &&
                            isnan(float_value(type, other)));
}

static int64_t signed_value(ccomm_type_t type, uint64_t bits)
{
    return (int64_t)(bits > all_bits(type) / 2 ? bits | ~all_bits(type) : bits);
}

static uint64_t reduce_integers(ccomm_type_t type, ccomm_op_t op, const term_t *terms, int count)
{
    uint64_t result =
        op == CCOMM_OP_MIN || op == CCOMM_OP_MAX ? terms[0].bits : op == CCOMM_OP_PRODUCT;
    for (const term_t *term = terms; term < terms + count; term++) {
        bool is_less = types[type].is_signed
                           ? signed_value(type, term->bits) < signed_value(type, result)
                           : term->bits < result;
        if (op == CCOMM_OP_MIN || op == CCOMM_OP_MAX)
            result = is_less == (op == CCOMM_OP_MIN) ? term->bits : result;
        else if (op == CCOMM_OP_PRODUCT)
            result *= term->bits;
        else
            result += term->bits * (op == CCOMM_OP_PREMULTIPLIED_SUM ? term->scalar : 1);
    }
    result &= all_bits(type);
    if (op == CCOMM_OP_AVERAGE)
        result = types[type].is_signed ? (uint64_t)(signed_value(type, result) / count)
                                       : result / (uint64_t)count;
    return result & all_bits(type);
}

static double in_accumulator(ccomm_type_t type, double value)
{
    return type == CCOMM_FLOAT64 ? value : (float)value;
}

static double apply(ccomm_type_t type, ccomm_op_t op, double held, double next)
{
    if (op != CCOMM_OP_MIN && op != CCOMM_OP_MAX)
        return in_accumulator(type, op == CCOMM_OP_PRODUCT ? held * next : held + next);
    if (isnan(held) || isnan(next))
        return NAN;
    return (op == CCOMM_OP_MIN ? next < held : next > held) ? next : held;
}

static double term_value(ccomm_type_t type, ccomm_op_t op, term_t term)
{
    double value = float_value(type, term.bits);
    if (op != CCOMM_OP_PREMULTIPLIED_SUM)
        return value;
    double product = apply(type, CCOMM_OP_PRODUCT, value, float_value(type, term.scalar));
    return float_value(type, nearest_float(type, product));
}

uint64_t reduce_terms(ccomm_type_t type, ccomm_op_t op, const term_t *terms, int count)
{
    if (!types[type].fraction)
        return reduce_integers(type, op, terms, count);
    double result = 0;
    for (int group = 0, left = count; left > 0; group++) {
        double partial = 0;
        int members = 0;
        for (int i = 0; i < count; i++)
            if (terms[i].group == group) {
                double value = term_value(type, op, terms[i]);
                partial = members++ ? apply(type, op, partial, value) : value;
            }
        result = group ? apply(type, op, result, partial) : partial;
        left -= members;
    }
    if (op == CCOMM_OP_AVERAGE && !isfinite(result)) {
        long double sum = 0;
        for (int i = 0; i < count; i++)
            sum += term_value(type, op, terms[i]);
        return nearest_float(type, in_accumulator(type, (double)(sum / count)));
    }
    return nearest_float(type,
                         op == CCOMM_OP_AVERAGE ? in_accumulator(type, result / count) : result);
}
