/* Error texts, and structs that start with their size. */
#include <errno.h>
#include <pthread.h>

#include "base/sized.h"
#include "base/status.h"
#include "support/test.h"

static void every_status_has_a_name(void **state)
{
    (void)state;
    for (int status = CCOMM_OK; status <= CCOMM_ERR_LINK; status++)
        assert_memory_equal(ccomm_status_name((ccomm_status_t)status), "CCOMM_", 6);
    assert_string_equal(ccomm_status_name(CCOMM_ERR_TIMEOUT), "CCOMM_ERR_TIMEOUT");
}

static void a_text_may_quote_the_last_and_is_cut_to_fit(void **state)
{
    (void)state;
    cc_describe("inner");
    errno = EMFILE;
    assert_fails(cc_fail_errno("outer (%s)", ccomm_last_error()), CCOMM_ERR_SYSTEM,
                 "outer (inner): Too many open files (raise `ulimit -n`)");
    assert_int_equal(errno, EMFILE);
    cc_describe("%*s", 2 * CC_MESSAGE_BYTES, "");
    assert_int_equal(strlen(ccomm_last_error()), CC_MESSAGE_BYTES - 1);
}

static void *fail_twice(void *failure)
{
    cc_failure_keep(failure, CCOMM_OK);
    cc_failure_keep(failure, cc_fail(CCOMM_ERR_RANGE, "first"));
    cc_failure_keep(failure, cc_fail(CCOMM_ERR_LINK, "second"));
    return NULL;
}

static void the_first_kept_failure_crosses_threads(void **state)
{
    (void)state;
    pthread_t thread;
    cc_failure_t failure = {0};
    cc_describe("mine");
    assert_int_equal(pthread_create(&thread, NULL, fail_twice, &failure), 0);
    pthread_join(thread, NULL);
    assert_string_equal(ccomm_last_error(), "mine");
    assert_fails(cc_failure_raise(&failure), CCOMM_ERR_RANGE, "first");
}

static void older_and_newer_structs_are_read(void **state)
{
    (void)state;
    size_t full[3];
    size_t given[4] = {2 * sizeof(size_t), 5, 6, 0};
    assert_ok(cc_sized_read("config", given, full, sizeof full));
    assert_true(full[1] == 5 && full[2] == 0);
    given[0] = sizeof given;
    assert_ok(cc_sized_read("config", given, full, sizeof full));
    assert_int_equal(full[2], 6);
    given[3] = 1;
    assert_fails(cc_sized_read("config", given, full, sizeof full), CCOMM_ERR_MISMATCH, "config");
    assert_ok(cc_sized_read("config", NULL, full, sizeof full));
    assert_int_equal(full[1], 0);

    const size_t unset[] = {0, sizeof(size_t), 17, SIZE_MAX - 7};
    for (size_t i = 0; i < COUNT_OF(unset); i++)
        assert_fails(cc_sized_read("config", &unset[i], full, sizeof full), CCOMM_ERR_INVALID,
                     "_INIT");
}

static void only_the_callers_room_is_written(void **state)
{
    (void)state;
    const size_t full[3] = {0, 1, 2};
    size_t given[4] = {2 * sizeof(size_t), 9, 9, 9};
    assert_ok(cc_sized_write("info", full, sizeof full, given));
    assert_true(given[0] == 2 * sizeof(size_t) && given[1] == 1 && given[2] == 9);
    given[0] = sizeof given;
    assert_ok(cc_sized_write("info", full, sizeof full, given));
    assert_true(given[0] == sizeof given && given[2] == 2 && given[3] == 0);
    assert_fails(cc_sized_write("info", full, sizeof full, NULL), CCOMM_ERR_INVALID, "null");
}

static void another_layout_version_is_refused(void **state)
{
    (void)state;
    assert_ok(cc_check_layout_version(CCOMM_LAYOUT_VERSION));
    assert_fails(cc_check_layout_version(CCOMM_LAYOUT_VERSION + 1), CCOMM_ERR_MISMATCH, "rebuild");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_status_has_a_name),
        cmocka_unit_test(a_text_may_quote_the_last_and_is_cut_to_fit),
        cmocka_unit_test(the_first_kept_failure_crosses_threads),
        cmocka_unit_test(older_and_newer_structs_are_read),
        cmocka_unit_test(only_the_callers_room_is_written),
        cmocka_unit_test(another_layout_version_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
