#include "base/random.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/status.h"

enum {
    REMEMBERED_ANCESTORS = 16
};

static uint64_t process_seed;
static _Atomic uint64_t given_id; /* 0 until this process has been asked for its id. */
static uint64_t ancestors[REMEMBERED_ANCESTORS];
static unsigned ancestor_count;

CC_IN_FORKED_CHILD(remember_parent)
{
    uint64_t parent = atomic_exchange(&given_id, 0);
    if (parent != 0)
        ancestors[ancestor_count++ % REMEMBERED_ANCESTORS] = parent;
}

ccomm_status_t cc_random(void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = getrandom((char *)data + done, bytes - done, 0);
        if (count < 0 && errno != EINTR)
            return cc_fail_errno("getrandom() failed");
        if (count > 0)
            done += (size_t)count;
    }
    return CCOMM_OK;
}

static void draw_process_seed(void)
{
    if (cc_random(&process_seed, sizeof process_seed) != CCOMM_OK)
        process_seed = cc_now() * UINT64_C(0x9e3779b97f4a7c15);
}

uint64_t cc_process_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_process_seed);
    uint64_t id = process_seed + (uint64_t)getpid();
    atomic_store(&given_id, id);
    return id;
}

bool cc_process_is_ancestor(uint64_t id)
{
    for (unsigned i = 0; i < ancestor_count && i < REMEMBERED_ANCESTORS; i++)
        if (ancestors[i] == id)
            return true;
    return false;
}
