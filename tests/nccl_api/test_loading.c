/* The ways in which clients reach NCCL. It runs with ccomm's libnccl.so.2 preloaded. */
#include <dlfcn.h>

#include "nccl/types.h"

#include "nccl/functions.h"
#include "support/test.h"

#define FUNCTION_OF(library, name) __extension__(__typeof__(name) *) find(library, #name)

static void *find(void *library, const char *name)
{
    assert_non_null(library);
    void *function = dlsym(library, name);
    assert_non_null(function);
    return function;
}

static int version_of(void *library)
{
    int version = 0;
    assert_int_equal((FUNCTION_OF(library, ncclGetVersion))(&version), ncclSuccess);
    return version;
}

/* As PyTorch and CuPy do. */
static void a_program_that_links_another_nccl_gets_ccomm(void **state)
{
    (void)state;
    int version = 0;
    assert_int_equal(ncclGetVersion(&version), ncclSuccess);
    assert_int_equal(version, NCCL_VERSION_CODE);
}

/* As JAX does, and vLLM after PyTorch. CuPy first asks whether that name is loaded already. */
static void the_name_gives_ccomm_after_another_nccl_was_loaded_by_path(void **state)
{
    (void)state;
    assert_int_equal(version_of(dlopen(OTHER_NCCL, RTLD_NOW | RTLD_GLOBAL)), 1);
    assert_int_equal(version_of(dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD)), NCCL_VERSION_CODE);
    assert_int_equal(version_of(dlopen("libnccl.so.2", RTLD_NOW)), NCCL_VERSION_CODE);
}

static void two_copies_refuse_each_others_communicators(void **state)
{
    (void)state;
    void *copies[] = {dlopen("libnccl.so.2", RTLD_NOW), dlopen(CCOMM_NCCL, RTLD_NOW)};
    ncclComm_t comms[2];
    for (int i = 0; i < 2; i++)
        assert_int_equal((FUNCTION_OF(copies[i], ncclCommInitAll))(&comms[i], 1, NULL),
                         ncclSuccess);
    for (int i = 0; i < 2; i++) {
        assert_int_equal((FUNCTION_OF(copies[i], ncclCommDestroy))(comms[1 - i]),
                         ncclInvalidArgument);
        assert_int_equal((FUNCTION_OF(copies[i], ncclCommDestroy))(comms[i]), ncclSuccess);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_program_that_links_another_nccl_gets_ccomm),
        cmocka_unit_test(the_name_gives_ccomm_after_another_nccl_was_loaded_by_path),
        cmocka_unit_test(two_copies_refuse_each_others_communicators),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
