/*
 * The producers' side of a port's request FIFO. layout.h has the format, and the proxy is the
 * consumer.
 *
 * A producer reserves a position by adding to `head`. Once the proxy's tail is less than the FIFO's
 * depth behind that position, the slot is free, and the producer writes its request there. The tail
 * lies in pinned memory, so producers read a cached copy, `known_tail`, and refresh it only when
 * the FIFO looks full.
 */
#ifndef CCOMM_DEVICE_IMPL_FIFO_H
#define CCOMM_DEVICE_IMPL_FIFO_H

#include <ccomm/device/impl/spin.h>

/* A waiting producer sleeps this long for each request ahead of it, up to a limit. */
#define CCOMM_IMPL_FIFO_SLEEP_PER_REQUEST_NS 16u
#define CCOMM_IMPL_FIFO_MAX_SLEEP_REQUESTS 2048u

CCOMM_INLINE ccomm_impl_request_t ccomm_impl_bare_request(uint32_t command)
{
    ccomm_impl_request_t request = {command, 0, 0, 0};
    return request;
}

CCOMM_INLINE ccomm_impl_request_t ccomm_impl_copy_request(uint32_t command, ccomm_ref_t remote,
                                                          ccomm_ref_t local, uint64_t bytes)
{
    ccomm_impl_request_t request = {command | bytes << CCOMM_IMPL_BYTES_SHIFT, remote.offset,
                                    local.offset, remote.key | (uint64_t)local.key << 32};
    return request;
}

CCOMM_INLINE ccomm_impl_request_t ccomm_impl_value_request(ccomm_ref_t remote, uint64_t value)
{
    uint32_t top_bit = value & CCOMM_IMPL_LAP_BIT ? CCOMM_IMPL_VALUE_TOP_BIT : 0;
    ccomm_impl_request_t request = {CCOMM_IMPL_VALUE | top_bit, remote.offset, value, remote.key};
    return request;
}

CCOMM_INLINE ccomm_impl_request_t ccomm_impl_mailbox_request(uint32_t index, uint64_t value)
{
    uint32_t top_bit = value & CCOMM_IMPL_LAP_BIT ? CCOMM_IMPL_VALUE_TOP_BIT : 0;
    ccomm_impl_request_t request = {CCOMM_IMPL_MAILBOX_VALUE | top_bit, index, value, 0};
    return request;
}

CCOMM_INLINE uint64_t *ccomm_impl_fifo_slot(ccomm_channel_t channel, uint64_t position)
{
    uint32_t index = (uint32_t)position & (channel.ring_depth - 1);
    return channel.outbox + (uint64_t)index * CCOMM_IMPL_REQUEST_WORDS;
}

/*
 * The top bits are masked, because a value, or the offsets of an empty transfer, can have them set.
 */
CCOMM_INLINE void ccomm_impl_fifo_write(uint64_t *slot, uint64_t lap, ccomm_impl_request_t request)
{
    ccomm_impl_publish_pair(slot, request.command | lap,
                            (request.remote & ~CCOMM_IMPL_LAP_BIT) | lap);
    ccomm_impl_publish_pair(slot + 2, (request.local & ~CCOMM_IMPL_LAP_BIT) | lap,
                            request.keys | lap);
}

/* Gives how many slots from `position` on are known to be free; 0 or less if none is. */
CCOMM_INLINE int64_t ccomm_impl_fifo_room(ccomm_channel_t channel, uint64_t position, uint64_t tail)
{
    return (int64_t)(tail + channel.ring_depth - position);
}

/*
 * Polls the proxy's tail, and shares each value with the other producers through `known_tail`. If
 * this wait fails, they see the channel's poison.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_fifo_poll_tail(ccomm_impl_state_t *state, uint64_t needed)
{
    ccomm_impl_spin_t spin = ccomm_impl_cold_spin_start();
    if (!state->host_state)
        return ccomm_impl_fail(state, CCOMM_ERR_INVALID, CCOMM_IMPL_CLOSED, 0, 0);
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        uint64_t tail = ccomm_impl_load_acquire(&state->host_state->tail);
        ccomm_impl_store_gpu(&state->known_tail, tail);
        if (ccomm_impl_reached(tail, needed))
            return CCOMM_OK;
        if (!ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_ROOM, needed, tail))
            return spin.status;
        ccomm_impl_nanosleep(CCOMM_IMPL_FIFO_SLEEP_PER_REQUEST_NS);
    }
}

/*
 * Waits until the proxy's tail reaches `needed`. Reads of the tail cross PCIe one after another, so
 * only one producer at a time polls it and checks the deadline, while the others sleep. One lane of
 * a warp may need another lane's request to be posted first, which the independent thread
 * scheduling of sm_70 and later allows.
 */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_fifo_await_room(ccomm_impl_state_t *state,
                                                          uint64_t needed)
{
    CCOMM_IMPL_NO_UNROLL
    for (uint64_t since = CCOMM_IMPL_ON_CPU ? ccomm_impl_clock() : 0;;) {
        int64_t ahead = (int64_t)(needed - ccomm_impl_load_gpu(&state->known_tail));
        ccomm_status_t poison = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
        bool has_poller = ccomm_impl_load_gpu(&state->tail_poller) != 0;
        if (ahead <= 0)
            return CCOMM_OK;
        if (poison != CCOMM_OK)
            return poison;
        if (!has_poller && ccomm_impl_cas_zero(&state->tail_poller, 1) == 0)
            break;
        ahead =
            ahead < CCOMM_IMPL_FIFO_MAX_SLEEP_REQUESTS ? ahead : CCOMM_IMPL_FIFO_MAX_SLEEP_REQUESTS;
        ccomm_impl_nanosleep((uint32_t)ahead * CCOMM_IMPL_FIFO_SLEEP_PER_REQUEST_NS);
        if (CCOMM_IMPL_ON_CPU)
            ccomm_impl_idle(ccomm_impl_clock() - since);
    }
    ccomm_status_t status = ccomm_impl_fifo_poll_tail(state, needed);
    ccomm_impl_store_gpu(&state->tail_poller, 0);
    return status;
}

/*
 * Reserves one position, and waits until its slot is free. The two loads, the reservation and the
 * fence all start before any result is used. A call on a poisoned channel therefore reserves a slot
 * that it never fills, and the proxy stops there. On a lockstep target, only a FIFO's sole producer
 * may call this.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_fifo_reserve(ccomm_channel_t channel, bool release,
                                                    uint64_t *position)
{
    ccomm_impl_state_t *state = channel.state;
    *position = ccomm_impl_fetch_add(&state->head, 1);
    ccomm_status_t status = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
    uint64_t tail = ccomm_impl_load_gpu(&state->known_tail);
    if (release)
        ccomm_impl_fence();

    if (status == CCOMM_OK &&
        CCOMM_IMPL_UNLIKELY(ccomm_impl_fifo_room(channel, *position, tail) <= 0))
        status = ccomm_impl_fifo_await_room(state, *position + 1 - channel.ring_depth);
    return status;
}

CCOMM_INLINE void ccomm_impl_fifo_push_at(ccomm_channel_t channel, uint64_t position,
                                          ccomm_impl_request_t request)
{
    ccomm_impl_fifo_write(ccomm_impl_fifo_slot(channel, position),
                          CCOMM_IMPL_LAP((uint32_t)position, channel.ring_depth), request);
}

#if CCOMM_IMPL_LOCKSTEP
/*
 * Posts one request, and gives its position. A lane's slot may become free only after another lane
 * has posted, and a lane that left the loop would stand still until all had left. So each lane
 * posts inside the loop, and polls the tail for itself.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_fifo_push(ccomm_channel_t channel,
                                                 ccomm_impl_request_t request, bool release,
                                                 uint64_t *position)
{
    ccomm_impl_state_t *state = channel.state;
    ccomm_impl_spin_t spin = ccomm_impl_spin_start();
    *position = ccomm_impl_fetch_add(&state->head, 1);
    ccomm_status_t status = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
    uint64_t tail = ccomm_impl_load_gpu(&state->known_tail);
    if (release)
        ccomm_impl_fence();

    uint64_t needed = *position + 1 - channel.ring_depth;
    bool pending = status == CCOMM_OK;
    CCOMM_IMPL_NO_UNROLL
    for (;;) {
        if (pending && ccomm_impl_reached(tail, needed)) {
            ccomm_impl_fifo_push_at(channel, *position, request);
            pending = false;
        }
        if (CCOMM_IMPL_LIKELY(!ccomm_impl_lockstep_any(pending)))
            return ccomm_impl_record_if_closed(state, status);
        if (pending && !ccomm_impl_spin_again(&spin, state, CCOMM_IMPL_AWAIT_ROOM, needed, tail)) {
            status = spin.status;
            pending = false;
        }
        if (pending) {
            ccomm_impl_nanosleep(CCOMM_IMPL_FIFO_SLEEP_PER_REQUEST_NS);
            tail = ccomm_impl_load_acquire(&state->host_state->tail);
            ccomm_impl_store_gpu(&state->known_tail, tail);
        }
    }
}
#else
/* Posts one request, and gives its position. */
CCOMM_INLINE ccomm_status_t ccomm_impl_fifo_push(ccomm_channel_t channel,
                                                 ccomm_impl_request_t request, bool release,
                                                 uint64_t *position)
{
    ccomm_status_t status = ccomm_impl_fifo_reserve(channel, release, position);
    if (CCOMM_IMPL_LIKELY(status == CCOMM_OK))
        ccomm_impl_fifo_push_at(channel, *position, request);
    else
        ccomm_impl_record_if_closed(channel.state, status);
    return status;
}
#endif

#endif
