#include <ccomm/collectives.h>
#include <ccomm/collectives/arithmetic.h>
#include <math.h>

#include "collectives/reference.h"
#include "support/test.h"

static const ccomm_type_t narrow_types[] = {CCOMM_FLOAT8_E4M3, CCOMM_FLOAT8_E5M2, CCOMM_FLOAT16,
                                            CCOMM_BFLOAT16};

static void the_reference_knows_each_format(void **state)
{
    (void)state;
    assert_true(float_value(CCOMM_FLOAT8_E4M3, 0x7e) == 448);
    assert_true(float_value(CCOMM_FLOAT8_E4M3, 0x81) == -0x1p-9);
    assert_true(float_value(CCOMM_FLOAT8_E5M2, 0x7b) == 57344);
    assert_true(float_value(CCOMM_FLOAT16, 0x7bff) == 65504);
    assert_true(float_value(CCOMM_BFLOAT16, 0x3fc0) == 1.5);
    assert_int_equal(nearest_float(CCOMM_FLOAT16, 65520), 0x7c00);
    assert_int_equal(nearest_float(CCOMM_FLOAT8_E4M3, -INFINITY), 0xfe);
}

static void check_rounding(ccomm_type_t type, uint32_t bits)
{
    ccoll_wide_t wide = {{bits}};
    assert_true(
        same_element(type, ccoll_narrow(type, wide), nearest_float(type, ccoll_float(bits))));
}

static void every_code_widens_exactly_and_every_tie_goes_to_even(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(narrow_types); i++) {
        ccomm_type_t type = narrow_types[i];
        for (uint32_t code = 0; code < 1u << 8 * element_bytes(type); code++) {
            double value = float_value(type, code);
            uint32_t bits = ccoll_widen(type, code).at[0];
            assert_true(same_element(CCOMM_FLOAT32, bits, ccoll_float_bits((float)value)));
            double next = float_value(type, (code + 1) % (1u << 8 * element_bytes(type)));
            uint32_t tie = ccoll_float_bits((float)((value + next) / 2));
            const uint32_t near[] = {bits, tie - 1, tie, tie + 1, (uint32_t)scramble(code)};
            for (size_t j = 0; j < COUNT_OF(near); j++)
                check_rounding(type, near[j]);
        }
    }
}

static void the_shared_library_names_algorithms(void **state)
{
    (void)state;
    assert_string_equal(ccomm_algorithm_name(CCOMM_ALGORITHM_TWO_PHASE), "two-phase");
    assert_fails(ccomm_barrier(NULL, NULL), CCOMM_ERR_INVALID, "null");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_knows_each_format),
        cmocka_unit_test(every_code_widens_exactly_and_every_tie_goes_to_even),
        cmocka_unit_test(the_shared_library_names_algorithms),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
