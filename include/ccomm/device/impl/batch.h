/*
 * A batch holds `reserved` slots from `position` on, of which the first `writable` are known to be
 * free. It will need `unreserved` more. After a failure none is writable.
 */
#ifndef CCOMM_DEVICE_IMPL_BATCH_H
#define CCOMM_DEVICE_IMPL_BATCH_H

#include <ccomm/device/batch.h>
#include <ccomm/device/impl/port.h>

CCOMM_INLINE void ccomm_impl_batch_set_room(ccomm_port_batch_t *batch, uint64_t tail)
{
    int64_t room = ccomm_impl_room(batch->channel, batch->position, tail);
    if (batch->status != CCOMM_OK || room <= 0)
        batch->writable = 0;
    else
        batch->writable = room < batch->reserved ? (uint32_t)room : batch->reserved;
}

/* At most a ring's worth at a time, so that a long batch cannot starve other producers. */
CCOMM_INLINE void ccomm_impl_batch_reserve(ccomm_port_batch_t *batch)
{
    ccomm_impl_state_t *state = batch->channel.state;
    uint32_t depth = batch->channel.ring_depth;
    uint32_t wanted = batch->unreserved ? batch->unreserved : 1;
    batch->reserved = wanted < depth ? wanted : depth;
    batch->unreserved = wanted - batch->reserved;
    batch->position = ccomm_impl_take(&state->head, batch->reserved);
    batch->status = (ccomm_status_t)ccomm_impl_load_shared(&state->poison);
    ccomm_impl_batch_set_room(batch, ccomm_impl_load_shared(&state->known_tail));
}

CCOMM_INLINE void ccomm_impl_batch_post(ccomm_port_batch_t *batch, ccomm_impl_request_t request)
{
    if (CCOMM_IMPL_UNLIKELY(batch->writable == 0)) {
        if (batch->status == CCOMM_OK && batch->reserved == 0)
            ccomm_impl_batch_reserve(batch);
        if (batch->status == CCOMM_OK && batch->writable == 0) {
            uint64_t tail;
            batch->status = ccomm_impl_await_room(batch->channel, batch->position, &tail);
            ccomm_impl_batch_set_room(batch, tail);
        }
        if (batch->status != CCOMM_OK)
            return;
    }
    ccomm_impl_fill_slot(batch->channel, batch->position, request);
    batch->position++;
    batch->writable--;
    batch->reserved--;
}

CCOMM_INLINE void ccomm_impl_batch_post_checked(ccomm_port_batch_t *batch, ccomm_status_t check,
                                                ccomm_impl_request_t request)
{
    if (CCOMM_IMPL_LIKELY(check == CCOMM_OK)) {
        ccomm_impl_batch_post(batch, request);
    } else if (batch->status == CCOMM_OK) {
        batch->status = check;
        batch->writable = 0;
    }
}

CCOMM_INLINE ccomm_port_batch_t ccomm_port_batch_begin(ccomm_channel_t channel, uint32_t count)
{
    ccomm_port_batch_t batch = {channel, 0, 0, 0, count, CCOMM_ERR_INVALID};
    if (ccomm_impl_has_kind(channel, CCOMM_CHANNEL_PORT)) {
        ccomm_impl_batch_reserve(&batch);
        ccomm_impl_fence();
    }
    return batch;
}

CCOMM_INLINE void ccomm_impl_batch_copy(ccomm_port_batch_t *batch, uint32_t command,
                                        ccomm_ref_t remote, ccomm_ref_t local, uint64_t bytes)
{
    ccomm_status_t check = ccomm_impl_check_copy(ccomm_team_thread(), batch->channel,
                                                 CCOMM_CHANNEL_PORT, remote, local, bytes);
    ccomm_impl_batch_post_checked(batch, check,
                                  ccomm_impl_copy_request(command, remote, local, bytes));
}

CCOMM_INLINE void ccomm_port_batch_put(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                       ccomm_ref_t local, uint64_t bytes)
{
    ccomm_impl_batch_copy(batch, CCOMM_IMPL_PUT, remote, local, bytes);
}

CCOMM_INLINE void ccomm_port_batch_get(ccomm_port_batch_t *batch, ccomm_ref_t local,
                                       ccomm_ref_t remote, uint64_t bytes)
{
    ccomm_impl_batch_copy(batch, CCOMM_IMPL_GET, remote, local, bytes);
}

CCOMM_INLINE void ccomm_port_batch_put_value(ccomm_port_batch_t *batch, ccomm_ref_t remote,
                                             uint64_t value)
{
    ccomm_status_t check = ccomm_impl_check_word(batch->channel, CCOMM_CHANNEL_PORT, remote);
    ccomm_impl_batch_post_checked(batch, check, ccomm_impl_value_request(remote, value));
}

CCOMM_INLINE void ccomm_port_batch_signal(ccomm_port_batch_t *batch)
{
    ccomm_impl_batch_post(batch, ccomm_impl_bare_request(CCOMM_IMPL_THEN_SIGNAL));
}

CCOMM_INLINE ccomm_status_t ccomm_port_batch_end(ccomm_port_batch_t *batch)
{
    CCOMM_IMPL_NO_UNROLL
    while (batch->reserved != 0 && batch->status == CCOMM_OK)
        ccomm_impl_batch_post(batch, ccomm_impl_bare_request(CCOMM_IMPL_NOTHING));
    return batch->status;
}

#endif
