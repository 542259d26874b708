/* Fails the program's own allocations on request. Link with --wrap for malloc, calloc, realloc. */
#ifndef TESTS_DEVICE_FAILING_MALLOC_H
#define TESTS_DEVICE_FAILING_MALLOC_H

#include <stdatomic.h>

/* If n > 0, the nth allocation from now fails. */
extern atomic_int allocation_fails_after;

#endif
