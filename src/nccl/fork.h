#ifndef CC_NCCL_FORK_H
#define CC_NCCL_FORK_H

#include <pthread.h>

/*
 * Defines a function that runs in every forked child. The child has none of the parent's other
 * threads, so each file resets its locks there, and forgets the objects that belong to the parent.
 */
#define CC_NCCL_IN_FORKED_CHILD(name)                              \
    static void name(void);                                        \
    __attribute__((constructor)) static void register_##name(void) \
    {                                                              \
        pthread_atfork(NULL, NULL, name);                          \
    }                                                              \
    static void name(void)

/* Leaves a lock free, whoever held it. Call it before resetting the data that it guards. */
static inline void cc_nccl_reset_lock(pthread_mutex_t *inherited)
{
    /* Taking it, where that works, tells ThreadSanitizer that its earlier holders have finished. */
    if (pthread_mutex_trylock(inherited) == 0)
        pthread_mutex_unlock(inherited);
    else
        pthread_mutex_init(inherited, NULL);
}

#endif
