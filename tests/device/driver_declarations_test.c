/* Holds the library's own declarations of the driver API to cuda.h. */
#include <cuda.h>

#include "device/cuda/driver_lists.h"
#include "device/driver_layouts.h"
#include "support/test.h"

#define CHECK_CONSTANT(name, value) _Static_assert((name) == (value), #name);
CC_CUDA_CONSTANTS(CHECK_CONSTANT)

#define CHECK_CALL(symbol, ...) \
    _Static_assert(_Generic(&(symbol), CUresult (*)(__VA_ARGS__): 1, default: 0), #symbol);
CC_CUDA_CALLS(CHECK_CALL)

static void types_are_laid_out_as_in_cuda_h(void **state)
{
    (void)state;
    const layout_t layouts[] = {DRIVER_LAYOUTS};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        if (layouts[i].offset != own_layouts[i].offset || layouts[i].bytes != own_layouts[i].bytes)
            fail_msg("%s differs", layouts[i].name);
    }
}

/* cuda.h renames a call that has a newer version, which the prototypes above would then follow. */
static void no_symbol_has_been_superseded(void **state)
{
    (void)state;
#define QUOTE(text) #text
#define CHECK_NAME(symbol, ...) assert_string_equal(#symbol, QUOTE(symbol));
    CC_CUDA_CALLS(CHECK_NAME)
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_are_laid_out_as_in_cuda_h),
        cmocka_unit_test(no_symbol_has_been_superseded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
