#include "base/clock.h"

#include <errno.h>
#include <stdio.h>
#include <time.h>

static struct timespec to_timespec(uint64_t time)
{
    return (struct timespec){(time_t)(time / CC_SECOND), (long)(time % CC_SECOND)};
}

uint64_t cc_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * CC_SECOND + (uint64_t)now.tv_nsec;
}

uint64_t cc_deadline_after(uint64_t timeout)
{
    uint64_t now = cc_now();
    return timeout > CCOMM_NEVER - now ? CCOMM_NEVER : now + timeout;
}

void cc_sleep(uint64_t duration)
{
    struct timespec span = to_timespec(duration);
    nanosleep(&span, NULL);
}

void cc_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool cc_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline)
{
    if (deadline == CCOMM_NEVER) {
        pthread_cond_wait(cond, mutex);
        return true;
    }
    struct timespec until = to_timespec(deadline);
    return pthread_cond_timedwait(cond, mutex, &until) != ETIMEDOUT;
}

cc_duration_text_t cc_duration_text(uint64_t duration)
{
    cc_duration_text_t result = {"for ever"};
    if (duration == CCOMM_NEVER)
        return result;
    bool seconds = duration >= CC_SECOND;
    snprintf(result.text, sizeof result.text, "%.4g %s",
             (double)duration / (double)(seconds ? CC_SECOND : CC_MILLISECOND),
             seconds ? "s" : "ms");
    return result;
}
