#include "nccl/types.h"

#include "nccl/device_api.h"
#include "nccl/facts.h"
#include "nccl/functions.h"
#include "support/test.h"

#define FACT_NAME(fact) #fact,

static void sizes_and_values_match_the_installed_header(void **state)
{
    (void)state;
    const char *names[] = {NCCL_FACTS(FACT_NAME)};
    const long long facts[] = {NCCL_FACTS(FACT_VALUE)};
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        if (facts[i] != installed_fact(i))
            fail_msg("%s is %lld, but %lld in nccl.h", names[i], facts[i], installed_fact(i));
}

static void the_version_is_the_level_that_is_served(void **state)
{
    (void)state;
    int version = 0;
    assert_int_equal(ncclGetVersion(&version), ncclSuccess);
    assert_int_equal(version, NCCL_VERSION_CODE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_and_values_match_the_installed_header),
        cmocka_unit_test(the_version_is_the_level_that_is_served),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
