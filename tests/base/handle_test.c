/* The handle table. The program links a second copy, as a process with two libraries has. */
#include <sys/wait.h>
#include <unistd.h>

#include "base/handle.h"
#include "base/other_handle_table.h"
#include "support/test.h"

static int object;

static void *open_handle(cc_kind_t kind)
{
    void *handle = NULL;
    assert_ok(cc_handle_open(kind, NULL, &object, &handle));
    return handle;
}

static void a_handle_of_another_kind_or_a_stale_one_is_refused_quietly(void **state)
{
    (void)state;
    void *stale = open_handle(CC_KIND_COLL);
    cc_handle_close(stale);
    void *handle = open_handle(CC_KIND_COLL);
    ccomm_set_last_error("earlier");
    assert_null(cc_handle_try_use(NULL, CC_KIND_COLL));
    assert_null(cc_handle_try_use(&object, CC_KIND_COLL));
    assert_null(cc_handle_try_use(stale, CC_KIND_COLL));
    assert_null(cc_handle_try_use(handle, CC_KIND_NCCL_COMM));
    assert_string_equal(ccomm_last_error(), "earlier");
    assert_ptr_equal(cc_handle_try_use(handle, CC_KIND_COLL), &object);
    cc_handle_unuse(handle);
    cc_handle_close(handle);
}

static void only_the_last_release_after_a_claim_frees_the_slot(void **state)
{
    (void)state;
    void *handle = open_handle(CC_KIND_NCCL_COMM);
    cc_handle_retain(handle);
    assert_false(cc_handle_release(handle));

    assert_non_null(cc_handle_try_use(handle, CC_KIND_NCCL_COMM));
    assert_true(cc_handle_claim(handle));
    assert_null(cc_handle_try_use(handle, CC_KIND_NCCL_COMM));
    cc_handle_retain(handle);
    assert_false(cc_handle_release(handle));
    assert_true(cc_handle_release(handle));
    assert_null(cc_handle_try_use(handle, CC_KIND_NCCL_COMM));
}

static bool child_tells_handles_apart(const void *own, const void *foreign)
{
    void *fresh = NULL;
    return cc_handle_is_inherited(own, CC_KIND_COLL) && !cc_handle_try_use(own, CC_KIND_COLL) &&
           !cc_handle_is_inherited(own, CC_KIND_COMM) &&
           !cc_handle_is_inherited(foreign, CC_KIND_COLL) &&
           cc_handle_open(CC_KIND_COLL, NULL, &object, &fresh) == CCOMM_OK &&
           !cc_handle_is_inherited(fresh, CC_KIND_COLL) && cc_handle_try_use(fresh, CC_KIND_COLL);
}

/* It runs first, so that both tables give out their first handle. */
static void another_tables_handle_is_refused_also_in_a_forked_child(void **state)
{
    (void)state;
    void *own = open_handle(CC_KIND_COLL);
    void *foreign = open_in_other_table(CC_KIND_COLL, &object);
    assert_non_null(foreign);
    assert_null(cc_handle_try_use(foreign, CC_KIND_COLL));

    pid_t child = fork();
    if (child == 0)
        _exit(child_tells_handles_apart(own, foreign) ? 0 : 1);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    cc_handle_close(own);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_tables_handle_is_refused_also_in_a_forked_child),
        cmocka_unit_test(a_handle_of_another_kind_or_a_stale_one_is_refused_quietly),
        cmocka_unit_test(only_the_last_release_after_a_claim_frees_the_slot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
