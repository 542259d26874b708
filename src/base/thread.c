#include "base/thread.h"

#include <errno.h>
#include <signal.h>

#include "base/status.h"

ccomm_status_t cc_thread_start(const char *name, void *(*run)(void *), void *argument,
                               pthread_t *thread)
{
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    /* A blocked fault kills the process without running its crash handler. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);

    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error) {
        errno = error;
        return cc_fail_errno("cannot start the thread %s (check `ulimit -u`)", name);
    }
    pthread_setname_np(*thread, name);
    return CCOMM_OK;
}
