/* Holds the library's own declarations of the HIP runtime to ROCm's headers, where installed. */
#include <stdio.h>

#include "support/test.h"

#if __has_include(<hip/hip_runtime_api.h>)
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "device/hip/runtime_lists.h"

#define CHECK_CONSTANT(name, value) _Static_assert((name) == (value), #name);
CC_HIP_CONSTANTS(CHECK_CONSTANT)

#define CHECK_CALL(result, symbol, ...) \
    _Static_assert(_Generic(&(symbol), result (*)(__VA_ARGS__): 1, default: 0), #symbol);
CC_HIP_CALLS(CHECK_CALL)

typedef struct layout {
    const char *name;
    size_t offset;
    size_t bytes;
} layout_t;

#define TYPE(type) {#type, _Alignof(type), sizeof(type)}
#define FIELD(field)                                 \
    {#field, offsetof(hipPointerAttribute_t, field), \
     sizeof(__typeof__(((hipPointerAttribute_t *)0)->field))}
#define LAYOUTS                                                                                \
    TYPE(hipError_t), TYPE(hipDevice_t), TYPE(hipMemcpyKind), TYPE(hipPointer_attribute),      \
        TYPE(hipStreamCaptureMode), TYPE(hipStream_t), TYPE(hipModule_t), TYPE(hipFunction_t), \
        TYPE(hipUUID), TYPE(hipIpcMemHandle_t), TYPE(hipPointerAttribute_t), FIELD(device),    \
        FIELD(devicePointer), FIELD(hostPointer), FIELD(isManaged)

static void types_are_laid_out_as_in_the_headers(void **state)
{
    (void)state;
    const layout_t theirs[] = {LAYOUTS};
    {
        /* The library's types hide HIP's within this block. Its constants are checked above. */
#pragma GCC diagnostic ignored "-Wshadow"
#undef CC_HIP_CONSTANTS
#define CC_HIP_CONSTANTS(X) X(NO_CONSTANTS, 0)
#include "device/hip/runtime_types.h"
        const layout_t ours[] = {LAYOUTS};
        for (size_t i = 0; i < COUNT_OF(ours); i++)
            if (ours[i].offset != theirs[i].offset || ours[i].bytes != theirs[i].bytes)
                fail_msg("%s differs", ours[i].name);
    }
}

/* The headers rename a call that has a newer version, which the prototypes would then follow. */
static void no_symbol_has_been_superseded(void **state)
{
    (void)state;
#define QUOTE(text) #text
#define CHECK_NAME(result, symbol, ...) assert_string_equal(#symbol, QUOTE(symbol));
    CC_HIP_CALLS(CHECK_NAME)
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(types_are_laid_out_as_in_the_headers),
        cmocka_unit_test(no_symbol_has_been_superseded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void)
{
    puts("skipped, because HIP's headers are not installed: see scripts/check-hip");
    return EXIT_SKIPPED;
}
#endif
