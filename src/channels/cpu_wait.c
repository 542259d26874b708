/* The clock, the thread's number and the idling that the device headers need on a CPU rank. */
#include <ccomm/device/impl/arch.h>

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* A peer on another core answers within SPIN_FOR. One that shares this core needs a yield. */
#define SPIN_FOR (2 * CC_MICROSECOND)
#define YIELD_FOR (5 * CC_MILLISECOND)
#define LONGEST_SLEEP (500 * CC_MICROSECOND)

uint64_t ccomm_impl_cpu_clock(void)
{
    return cc_now();
}

uint32_t ccomm_impl_cpu_thread(void)
{
    static _Thread_local uint32_t number;
    if (number == 0)
        number = (uint32_t)syscall(SYS_gettid);
    return number;
}

void ccomm_impl_cpu_idle(uint64_t waited_ns)
{
    if (waited_ns < SPIN_FOR)
        return;
    uint64_t length = waited_ns / 64;
    if (waited_ns < YIELD_FOR)
        sched_yield();
    else
        cc_sleep(length < LONGEST_SLEEP ? length : LONGEST_SLEEP);
}
