#include "base/random.h"

#include <errno.h>
#include <pthread.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"

static uint64_t process_seed;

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
    return process_seed + (uint64_t)getpid();
}
