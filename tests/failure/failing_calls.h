/* Stands between the library and each call by which it allocates or asks the system for anything.
 */
#ifndef TESTS_FAILURE_FAILING_CALLS_H
#define TESTS_FAILURE_FAILING_CALLS_H

#include <stdatomic.h>

/* If n > 0, the n-th such call from now fails, in whichever thread makes it. */
extern atomic_int call_fails_after;

/* The name of the last one that did. */
extern _Atomic(const char *) failed_call;

#endif
