/* Starting the library's own threads. */
#ifndef CC_BASE_THREAD_H
#define CC_BASE_THREAD_H

#include <ccomm/types.h>

#include <pthread.h>

/* Starts a thread that takes none of the application's signals. `name` has up to 15 characters. */
ccomm_status_t cc_thread_start(const char *name, void *(*run)(void *), void *argument,
                               pthread_t *thread);

#endif
