/*
 * The bounded spin behind every wait. A wait polls its word, and only after
 * CCOMM_IMPL_POLLS_PER_CHECK fruitless polls does it look at the poison, the host's stop word and
 * the clock.
 */
#ifndef CCOMM_DEVICE_IMPL_SPIN_H
#define CCOMM_DEVICE_IMPL_SPIN_H

#include <ccomm/device/impl/fault.h>

/* A wait that succeeds at once does not see an abort, so one wait in this many looks anyway. */
#define CCOMM_IMPL_WAITS_PER_CHECK 1024u

typedef struct ccomm_impl_spin {
    uint64_t since;
    uint32_t polls;
    ccomm_status_t status;
    bool is_cold;
} ccomm_impl_spin_t;

CCOMM_INLINE bool ccomm_impl_reached(uint64_t count, uint64_t target)
{
    return (int64_t)(count - target) >= 0;
}

CCOMM_INLINE bool ccomm_impl_has_reached(const uint64_t *counter, uint64_t target, bool acquire)
{
    return ccomm_impl_reached(
        acquire ? ccomm_impl_load_acquire(counter) : ccomm_impl_load_relaxed(counter), target);
}

/*
 * Gives the reason why a stalled wait must end, or CCOMM_OK. It also shows the host what the wait
 * expects and has seen.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_stall_inline(ccomm_impl_state_t *state, uint32_t cause,
                                                          uint64_t waited_ns, uint64_t expected,
                                                          uint64_t seen)
{
    uint64_t poison = ccomm_impl_load_gpu(&state->poison);
    if (poison)
        return (ccomm_status_t)poison;

    ccomm_impl_host_state_t *host_state = state->host_state;
    /* The state of a destroyed communicator reads as zeros. */
    if (!host_state)
        return CCOMM_ERR_INVALID;
    ccomm_impl_store_relaxed(&host_state->awaited, expected);
    ccomm_impl_store_relaxed(&host_state->seen, seen);
    ccomm_impl_store_relaxed(&host_state->waited_ns, waited_ns);

    bool on_proxy = cause == CCOMM_IMPL_AWAIT_ROOM || cause == CCOMM_IMPL_AWAIT_FLUSH;
    uint64_t timeout_ns = ccomm_impl_load_relaxed(&host_state->timeout_ns);
    /* Acquire: the poll that follows must see what the peer sent before it left. */
    uint64_t stop = ccomm_impl_load_acquire(on_proxy ? &host_state->port_stop : &host_state->stop);
    if (stop)
        return (ccomm_status_t)stop;
    if (cause != CCOMM_IMPL_AWAIT_POLLED && waited_ns >= timeout_ns)
        return CCOMM_ERR_TIMEOUT;
    ccomm_impl_idle(waited_ns);
    return CCOMM_OK;
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_check_stall(ccomm_impl_state_t *state, uint32_t cause,
                                                      uint64_t waited_ns, uint64_t expected,
                                                      uint64_t seen)
{
    return ccomm_impl_check_stall_inline(state, cause, waited_ns, expected, seen);
}

CCOMM_INLINE ccomm_impl_spin_t ccomm_impl_spin_start(void)
{
    ccomm_impl_spin_t spin = {0, 0, CCOMM_OK, false};
    return spin;
}

/* A wait that is itself out of line makes its checks in line, since a call would take registers. */
CCOMM_INLINE ccomm_impl_spin_t ccomm_impl_cold_spin_start(void)
{
    ccomm_impl_spin_t spin = {0, 0, CCOMM_OK, true};
    return spin;
}

/*
 * Call this after each poll that found nothing, and poll again if it returns true. Once there is a
 * reason to stop, it allows one more poll, so that data which has arrived is not lost to an error.
 * After that it poisons the channel and returns false, with the reason in `spin->status`.
 */
CCOMM_INLINE bool ccomm_impl_spin_again(ccomm_impl_spin_t *spin, ccomm_impl_state_t *state,
                                        uint32_t cause, uint64_t expected, uint64_t seen)
{
    if (CCOMM_IMPL_LIKELY(++spin->polls < CCOMM_IMPL_POLLS_PER_CHECK))
        return true;
    if (spin->status != CCOMM_OK) {
        ccomm_impl_fail(state, spin->status, cause, expected, seen);
        return false;
    }
    uint64_t now = ccomm_impl_clock();
    if (spin->since == 0)
        spin->since = now;
    uint64_t waited_ns = now - spin->since;
    spin->status = spin->is_cold
                       ? ccomm_impl_check_stall_inline(state, cause, waited_ns, expected, seen)
                       : ccomm_impl_check_stall(state, cause, waited_ns, expected, seen);
    if (spin->status == CCOMM_OK)
        spin->polls = 0;
    return true;
}

/*
 * Waits start with this loop, and go on out of line only if it fails. Each instruction between the
 * word's arrival and the caller's next step costs nanoseconds, so the loop holds nothing else.
 */
CCOMM_INLINE bool ccomm_impl_poll_briefly(const uint64_t *counter, uint64_t target, bool acquire)
{
    bool reached;
    uint32_t polls = CCOMM_IMPL_POLLS_PER_CHECK;
    CCOMM_IMPL_NO_UNROLL
    do {
        reached = ccomm_impl_has_reached(counter, target, acquire);
    } while (!reached & (--polls != 0));
    return reached;
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_await_slowly(ccomm_impl_state_t *state, uint32_t cause,
                                                       const uint64_t *counter, uint64_t target)
{
    ccomm_impl_spin_t spin = ccomm_impl_cold_spin_start();
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        uint64_t seen = ccomm_impl_load_acquire(counter);
        if (ccomm_impl_reached(seen, target))
            return CCOMM_OK;
        if (!ccomm_impl_spin_again(&spin, state, cause, target, seen))
            return spin.status;
    }
}

CCOMM_INLINE ccomm_status_t ccomm_impl_await_count(ccomm_impl_state_t *state, uint32_t cause,
                                                   const uint64_t *counter, uint64_t target,
                                                   bool acquire)
{
    if (CCOMM_IMPL_LIKELY(ccomm_impl_poll_briefly(counter, target, acquire)))
        return CCOMM_OK;
    return ccomm_impl_await_slowly(state, cause, counter, target);
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_check_abort(ccomm_impl_state_t *state, uint32_t cause,
                                                      uint64_t count)
{
    if (!state->host_state)
        return CCOMM_ERR_INVALID;
    if (ccomm_impl_load_relaxed(&state->host_state->stop) != CCOMM_ERR_ABORTED)
        return CCOMM_OK;
    return ccomm_impl_fail(state, CCOMM_ERR_ABORTED, cause, count, count - 1);
}

/*
 * Gives the status that keeps the channel's wait number `count` from starting, or CCOMM_OK: the
 * channel's poison or, now and then, an abort.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_check_before_wait(ccomm_impl_state_t *state,
                                                         ccomm_status_t poison, uint32_t cause,
                                                         uint64_t count)
{
    if (CCOMM_IMPL_UNLIKELY(count % CCOMM_IMPL_WAITS_PER_CHECK == 0) && poison == CCOMM_OK)
        return ccomm_impl_check_abort(state, cause, count);
    return poison;
}

#endif
