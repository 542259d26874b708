/* Handlers for a forked child. The upper libraries include this too, so it needs libc alone. */
#ifndef CC_BASE_ATFORK_H
#define CC_BASE_ATFORK_H

#include <pthread.h>

/*
 * Defines a function that runs in every forked child, before the application's own handlers. A file
 * with a global lock that a child can reach needs one, since a thread that the child lacks may have
 * held that lock.
 */
#define CC_IN_FORKED_CHILD(name)                                   \
    static void name(void);                                        \
    __attribute__((constructor)) static void register_##name(void) \
    {                                                              \
        pthread_atfork(NULL, NULL, name);                          \
    }                                                              \
    static void name(void)

/* For such a function: leaves a lock free, whoever held it. Call it before resetting the data. */
static inline void cc_fork_reset_lock(pthread_mutex_t *inherited)
{
    /* Taking it, where that works, tells ThreadSanitizer that its earlier holders have finished. */
    if (pthread_mutex_trylock(inherited) == 0)
        pthread_mutex_unlock(inherited);
    else
        pthread_mutex_init(inherited, NULL);
}

#endif
