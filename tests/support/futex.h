/*
 * How the harness sleeps until a word changes, across threads or processes. ThreadSanitizer sees no
 * order in a futex, as it would in a semaphore, so these calls cannot hide a race from it.
 */
#ifndef TESTS_SUPPORT_FUTEX_H
#define TESTS_SUPPORT_FUTEX_H

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Sleeps while the word holds `seen`, but at most for this part of a second. */
static inline void futex_wait(atomic_uint *word, unsigned seen, long microseconds)
{
    struct timespec limit = {.tv_nsec = microseconds * 1000};
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &limit, NULL, 0);
}

static inline void futex_wake_all(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

#endif
