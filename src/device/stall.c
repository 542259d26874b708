#include "device/stall.h"

#include <time.h>

#include "base/clock.h"
#include "base/fork.h"

/* Above a tick of the coarse clock. */
#define SHORTEST_STALL (20 * CC_MILLISECOND)
/* Links ask about overdue work more often than this, so such answers belong to one stall. */
#define LONGEST_GAP (100 * CC_MILLISECOND)
#define FORGET_AFTER CC_SECOND

static pthread_mutex_t meters_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t meters = {&meters, &meters};

CC_IN_FORKED_CHILD(disown_meters)
{
    cc_fork_reset_lock(&meters_lock);
    cc_list_init(&meters);
}

/* A few nanoseconds, which the proxy can spare on each call. */
static uint64_t coarse_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * CC_SECOND + (uint64_t)now.tv_nsec;
}

void cc_stall_meter_start(cc_stall_meter_t *meter)
{
    *meter = (cc_stall_meter_t){0};
    pthread_mutex_lock(&meters_lock);
    cc_list_append(&meters, &meter->node);
    pthread_mutex_unlock(&meters_lock);
}

void cc_stall_meter_stop(cc_stall_meter_t *meter)
{
    pthread_mutex_lock(&meters_lock);
    cc_list_remove(&meter->node);
    pthread_mutex_unlock(&meters_lock);
}

void cc_stall_enter(cc_stall_meter_t *meter)
{
    atomic_store_explicit(&meter->entered, coarse_now(), memory_order_relaxed);
}

ccomm_status_t cc_stall_leave(cc_stall_meter_t *meter, ccomm_status_t status)
{
    uint64_t entered = atomic_load_explicit(&meter->entered, memory_order_relaxed);
    uint64_t now = coarse_now();
    if (status == CCOMM_PENDING || now - entered >= SHORTEST_STALL) {
        if (entered - meter->until > LONGEST_GAP)
            meter->from = entered;
        meter->until = now;
        if (now - meter->from >= meter->worst_length || now - meter->worst_until > FORGET_AFTER) {
            meter->worst_length = now - meter->from;
            meter->worst_until = now;
        }
    }
    /* Release: whoever sees the call ended also sees how long it took. */
    atomic_store_explicit(&meter->entered, 0, memory_order_release);
    return status;
}

uint64_t cc_longest_stall(uint64_t since)
{
    uint64_t longest = 0;
    pthread_mutex_lock(&meters_lock);
    CC_LIST_EACH (node, &meters) {
        cc_stall_meter_t *meter = CC_CONTAINER(node, cc_stall_meter_t, node);
        uint64_t entered = meter->entered;
        uint64_t running = entered ? coarse_now() - entered : 0;
        uint64_t ended = meter->worst_until >= since ? meter->worst_length : 0;
        longest = running > longest ? running : longest;
        longest = ended > longest ? ended : longest;
    }
    pthread_mutex_unlock(&meters_lock);
    return longest < SHORTEST_STALL ? 0 : longest;
}
