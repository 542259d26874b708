/* CMocka, and assertions that print the library's error text. */
#ifndef TESTS_SUPPORT_TEST_H
#define TESTS_SUPPORT_TEST_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include <ccomm/status.h>

/* The exit status by which CTest knows that a program skipped its tests. */
#define EXIT_SKIPPED 77

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static inline void assert_status_at(ccomm_status_t got, ccomm_status_t wanted, const char *mention,
                                    const char *file, int line)
{
    if (got == wanted && (!mention || strstr(ccomm_last_error(), mention)))
        return;
    print_error("wanted %s \"%s\", got %s: %s\n", ccomm_status_name(wanted), mention ? mention : "",
                ccomm_status_name(got), ccomm_last_error());
    _fail(file, line);
    abort(); /* Not reached, which analysers cannot see. */
}

#define assert_ok(call) assert_status_at(call, CCOMM_OK, NULL, __FILE__, __LINE__)

/* The call fails with `status`, and the error text contains `mention`. */
#define assert_fails(call, status, mention) \
    assert_status_at(call, status, mention, __FILE__, __LINE__)

#endif
