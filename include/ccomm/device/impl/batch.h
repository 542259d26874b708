/*
 * Batches of requests from one thread. A batch has `writable` slots, from index `slot` on, that are
 * known to be free and need no further check. It has reserved `reserved` more from `position` on,
 * and expects to need `unreserved` more after those. After a failure, no slot is writable.
 *
 * On a lockstep target, a lane that waited for room would keep the other lanes from filling the
 * slots before its own. There a batch reserves nothing, counts one slot as writable, and posts its
 * requests one by one.
 */
#ifndef CCOMM_DEVICE_IMPL_BATCH_H
#define CCOMM_DEVICE_IMPL_BATCH_H

#include <ccomm/device/batch.h>
#include <ccomm/device/impl/port.h>

/* Makes those reserved slots writable that are free and come before the FIFO wraps. */
CCOMM_INLINE void ccomm_impl_batch_open_slots(ccomm_port_batch_t *batch, int64_t room)
{
    uint32_t depth = batch->channel.ring_depth;
    uint32_t to_end = depth - ((uint32_t)batch->position & (depth - 1));
    uint32_t count = batch->reserved < to_end ? batch->reserved : to_end;
    if (room < count)
        count = room > 0 ? (uint32_t)room : 0;
    batch->writable = batch->status == CCOMM_OK ? count : 0;
    batch->slot = depth - to_end;
    batch->lap = (uint32_t)(CCOMM_IMPL_LAP((uint32_t)batch->position, depth) >> 32);
    batch->position += count;
    batch->reserved -= count;
}

CCOMM_INLINE int64_t ccomm_impl_batch_room(const ccomm_port_batch_t *batch)
{
    return ccomm_impl_fifo_room(batch->channel, batch->position,
                                ccomm_impl_load_gpu(&batch->channel.state->known_tail));
}

/* Reserves at most the FIFO's depth at a time, so that a long batch cannot starve others. */
CCOMM_INLINE void ccomm_impl_batch_reserve(ccomm_port_batch_t *batch)
{
    ccomm_impl_state_t *state = batch->channel.state;
    uint32_t depth = batch->channel.ring_depth;
    uint32_t wanted = batch->unreserved ? batch->unreserved : 1;
    batch->reserved = wanted < depth ? wanted : depth;
    batch->unreserved = wanted - batch->reserved;
    batch->position = ccomm_impl_fetch_add(&state->head, batch->reserved);
    batch->status = (ccomm_status_t)ccomm_impl_load_gpu(&state->poison);
}

CCOMM_INLINE void ccomm_impl_batch_refill(ccomm_port_batch_t *batch)
{
    if (batch->reserved == 0)
        ccomm_impl_batch_reserve(batch);
    int64_t room = ccomm_impl_batch_room(batch);
    if (room <= 0 && batch->status == CCOMM_OK) {
        batch->status = ccomm_impl_fifo_await_room(batch->channel.state,
                                                   batch->position + 1 - batch->channel.ring_depth);
        /*
         * Another producer may have stored an older tail since, but this one slot is known to be
         * free.
         */
        room = ccomm_impl_batch_room(batch);
        room = room > 0 ? room : 1;
    }
    ccomm_impl_batch_open_slots(batch, room);
}

CCOMM_INLINE void ccomm_impl_batch_fill(ccomm_port_batch_t *batch, ccomm_impl_request_t request)
{
    if (CCOMM_IMPL_LOCKSTEP) {
        batch->status = ccomm_impl_fifo_push(batch->channel, request, false, &batch->position);
        batch->writable = batch->status == CCOMM_OK;
        return;
    }
    ccomm_impl_fifo_write(batch->channel.outbox + (uint64_t)batch->slot * CCOMM_IMPL_REQUEST_WORDS,
                          (uint64_t)batch->lap << 32, request);
    batch->slot++;
    batch->writable--;
}

/* Takes the result of a request's `check`, and returns whether a slot is ready for the request. */
CCOMM_INLINE bool ccomm_impl_batch_ensure_slot(ccomm_port_batch_t *batch, ccomm_status_t check)
{
    if (batch->status == CCOMM_OK)
        batch->status = check;
    if (CCOMM_IMPL_UNLIKELY(batch->status != CCOMM_OK))
        batch->writable = 0;
#if !CCOMM_IMPL_LOCKSTEP
    else if (CCOMM_IMPL_UNLIKELY(batch->writable == 0))
        ccomm_impl_batch_refill(batch);
#endif
    return batch->writable != 0;
}

CCOMM_INLINE void ccomm_impl_batch_post(ccomm_port_batch_t *batch, ccomm_status_t check,
                                        ccomm_impl_request_t request)
{
    if (ccomm_impl_batch_ensure_slot(batch, check))
        ccomm_impl_batch_fill(batch, request);
}

CCOMM_INLINE ccomm_port_batch_t ccomm_port_batch_begin(ccomm_channel_t channel, uint32_t count)
{
    ccomm_port_batch_t batch = {channel, 0, 0, 0, 0, 0, count, CCOMM_ERR_INVALID};
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_PORT))) {
        batch.status = ccomm_impl_refuse_kind(channel);
    } else {
        if (CCOMM_IMPL_LOCKSTEP) {
            batch.status = (ccomm_status_t)ccomm_impl_load_gpu(&channel.state->poison);
            batch.writable = batch.status == CCOMM_OK;
            ccomm_impl_fence();
            return batch;
        }
        ccomm_impl_batch_reserve(&batch);
        int64_t room = ccomm_impl_batch_room(&batch);
        ccomm_impl_fence();
        ccomm_impl_batch_open_slots(&batch, room);
    }
    return batch;
}

/* The handle's kind and version were checked when the batch began. */
CCOMM_INLINE ccomm_status_t ccomm_impl_batch_check(const ccomm_port_batch_t *batch,
                                                   ccomm_ref_t remote, ccomm_ref_t local,
                                                   uint64_t bytes)
{
    if (CCOMM_IMPL_LIKELY(
            ccomm_impl_refs_fit(batch->channel, CCOMM_CHANNEL_PORT, remote, local, bytes)))
        return CCOMM_OK;
    return ccomm_impl_refuse_copy(ccomm_team_thread(), batch->channel, CCOMM_CHANNEL_PORT, remote,
                                  local, bytes);
}

CCOMM_INLINE void ccomm_impl_batch_copy(ccomm_port_batch_t *batch, uint32_t command,
                                        ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    /*
     * There is only one branch for each request, because a second would take a lone thread as long
     * as the stores do.
     */
    bool fast = ccomm_impl_refs_fit(batch->channel, CCOMM_CHANNEL_PORT, remote, local, bytes) &
                (batch->writable != 0);
    if (CCOMM_IMPL_LIKELY(fast)) {
        ccomm_impl_batch_fill(batch, ccomm_impl_copy_request(command, remote, local, bytes));
        return;
    }
    if (ccomm_impl_batch_ensure_slot(batch, ccomm_impl_batch_check(batch, remote, local, bytes)))
        ccomm_impl_batch_fill(batch, ccomm_impl_copy_request(command, remote, local, bytes));
}

CCOMM_INLINE void ccomm_port_batch_put(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                       ccomm_ref_t local, uint64_t bytes)
{
    ccomm_impl_batch_copy(batch, CCOMM_IMPL_PUT, remote, local, bytes);
}

/* Moves a ref on by `index` pitches. If that offset overflows, the result lies past the end. */
CCOMM_INLINE ccomm_ref_t ccomm_impl_strided_ref(ccomm_ref_t ref, uint64_t pitch, uint32_t index)
{
    uint64_t high = (pitch >> 32) * index + ((uint64_t)(uint32_t)pitch * index >> 32);
    return ccomm_ref_at(ref, high >> 32 ? ~(uint64_t)0 : pitch * index);
}

/* Only the last piece is checked: if it is in range, all are. */
CCOMM_INLINE void ccomm_port_batch_put_strided(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                               uint64_t remote_pitch, ccomm_ref_t local,
                                               uint64_t local_pitch, uint64_t bytes, uint32_t count)
{
    if (count == 0)
        return;
    ccomm_status_t check =
        ccomm_impl_batch_check(batch, ccomm_impl_strided_ref(remote, remote_pitch, count - 1),
                               ccomm_impl_strided_ref(local, local_pitch, count - 1), bytes);
    ccomm_impl_request_t request = ccomm_impl_copy_request(CCOMM_IMPL_PUT, remote, local, bytes);
    CCOMM_IMPL_NO_UNROLL
    while (count != 0 && ccomm_impl_batch_ensure_slot(batch, check)) {
        uint32_t run = count < batch->writable ? count : batch->writable;
        count -= run;
        for (; run != 0; run--) {
            ccomm_impl_batch_fill(batch, request);
            request.remote += remote_pitch;
            request.local += local_pitch;
        }
    }
}

CCOMM_INLINE void ccomm_port_batch_get(ccomm_port_batch_t *batch, ccomm_ref_t local,
                                       ccomm_ref_t remote, uint64_t bytes)
{
    ccomm_impl_batch_copy(batch, CCOMM_IMPL_GET, remote, local, bytes);
}

CCOMM_INLINE void ccomm_port_batch_put_value(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                             uint64_t value)
{
    ccomm_status_t check =
        ccomm_impl_check_word(batch->channel, CCOMM_CHANNEL_PORT, remote, sizeof value);
    ccomm_impl_batch_post(batch, check, ccomm_impl_value_request(remote, value));
}

CCOMM_INLINE void ccomm_port_batch_signal(ccomm_port_batch_t *batch)
{
    ccomm_impl_batch_post(batch, CCOMM_OK, ccomm_impl_bare_request(CCOMM_IMPL_THEN_SIGNAL));
}

CCOMM_INLINE ccomm_status_t ccomm_port_batch_end(ccomm_port_batch_t *batch)
{
    CCOMM_IMPL_NO_UNROLL
    while (!CCOMM_IMPL_LOCKSTEP && (batch->writable | batch->reserved) != 0 &&
           batch->status == CCOMM_OK)
        ccomm_impl_batch_post(batch, CCOMM_OK, ccomm_impl_bare_request(CCOMM_IMPL_NOTHING));
    return ccomm_impl_record_if_closed(batch->channel.state, batch->status);
}

#endif
