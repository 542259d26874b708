#include "device/fixture.h"

static void a_missing_symbol_is_named_and_the_cpu_still_works(void **state)
{
    (void)state;
    cc_device_t *device;
    assert_fails(cc_device_open(CCOMM_DEVICE_AUTO, 0, NULL, &device), CCOMM_ERR_UNSUPPORTED,
                 "lacks cuDriverGetVersion");
    cc_device_close(open_device(CCOMM_DEVICE_CPU, 0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_missing_symbol_is_named_and_the_cpu_still_works),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
