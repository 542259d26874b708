/* Like faulty_transfers.h, for what chaos and soak must notice: leaks, a hang, a crash and a stray
 * error. */
#ifndef TESTS_PROGRAMS_FAULTY_LIFETIMES_H
#define TESTS_PROGRAMS_FAULTY_LIFETIMES_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ccomm/ccomm.h>

static inline bool faulty_by(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

static inline bool faulty_leaks(const char *name)
{
    return faulty_by(name) || faulty_by("leaks");
}

static inline void *faulty_idle(void *argument)
{
    pause();
    return argument;
}

static inline ccomm_status_t faulty_destroy(ccomm_comm_t *comm)
{
    static void *hoard;
    size_t bytes = faulty_by("leaks") ? 4 << 20 : 32 << 10;
    pthread_t thread;
    if (!comm)
        return CCOMM_OK;
    if (faulty_leaks("heap")) {
        void **block = (void **)malloc(bytes);
        if (!block)
            abort();
        memset((void *)block, 1, bytes);
        *block = __atomic_exchange_n(&hoard, (void *)block, __ATOMIC_RELAXED);
    }
    if (faulty_leaks("descriptor") && dup(STDERR_FILENO) < 0)
        abort();
    if (faulty_leaks("thread") && pthread_create(&thread, NULL, faulty_idle, NULL) == 0)
        pthread_detach(thread);
    if (faulty_leaks("mapping") &&
        mmap(NULL, bytes, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
        abort();
    if (faulty_by("crash"))
        _exit(3);
    return ccomm_comm_destroy(comm);
}

static inline ccomm_status_t faulty_abort(ccomm_comm_t *comm)
{
    return faulty_by("deaf") ? CCOMM_OK : ccomm_comm_abort(comm);
}

static inline ccomm_status_t faulty_finish(ccomm_setup_t *setup)
{
    ccomm_status_t status = ccomm_setup_finish(setup);
    return faulty_by("error") ? CCOMM_ERR_PEER_LOST : status;
}

#define ccomm_comm_destroy faulty_destroy
#define ccomm_comm_abort faulty_abort
#define ccomm_setup_finish faulty_finish

#endif
