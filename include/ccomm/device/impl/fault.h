/*
 * How a call fails. It poisons its channel, by storing the status in the channel's state, so that
 * later calls on the channel fail too. The first failure of a communicator is also written to its
 * fault record, from which the host makes the error message.
 */
#ifndef CCOMM_DEVICE_IMPL_FAULT_H
#define CCOMM_DEVICE_IMPL_FAULT_H

#include <ccomm/device/impl/arch.h>
#include <ccomm/device/impl/layout.h>

/*
 * Records that the kernel was compiled for `version` of a layout that the library does not have. It
 * touches only the words whose places are the same in every version.
 */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_refuse_version(ccomm_impl_state_t *state, uint32_t cause,
                                                         uint32_t version)
{
    if (!state)
        return CCOMM_ERR_INVALID;
    uint64_t *words = (uint64_t *)state;
    uint64_t *fault_lock = (uint64_t *)ccomm_impl_load_gpu(words + CCOMM_IMPL_STATE_FAULT_LOCK);
    uint64_t *fault = (uint64_t *)ccomm_impl_load_gpu(words + CCOMM_IMPL_STATE_FAULT);
    ccomm_impl_cas_zero(words + CCOMM_IMPL_STATE_POISON, CCOMM_ERR_MISMATCH);
    if (fault_lock && ccomm_impl_cas_zero(fault_lock, 1) == 0) {
        ccomm_impl_store_relaxed(fault + CCOMM_IMPL_FAULT_CAUSE, cause);
        ccomm_impl_store_relaxed(fault + CCOMM_IMPL_FAULT_IDENTITY,
                                 ccomm_impl_load_gpu(words + CCOMM_IMPL_STATE_IDENTITY));
        ccomm_impl_store_relaxed(fault + CCOMM_IMPL_FAULT_EXPECTED, version);
        ccomm_impl_store_release(fault + CCOMM_IMPL_FAULT_STATUS, CCOMM_ERR_MISMATCH);
    }
    return CCOMM_ERR_MISMATCH;
}

/*
 * Records the communicator's first failure, and drops later ones. The channel state of a destroyed
 * communicator reads as zeros, so there is then nowhere to record anything.
 */
CCOMM_INLINE void ccomm_impl_write_fault(ccomm_impl_state_t *state, ccomm_status_t status,
                                         uint32_t cause, uint64_t expected, uint64_t seen)
{
    if (!state || !state->fault_lock || ccomm_impl_cas_zero(state->fault_lock, 1) != 0)
        return;
    ccomm_impl_fault_t *fault = state->fault;
    ccomm_impl_store_relaxed(&fault->cause, cause);
    ccomm_impl_store_relaxed(&fault->identity, state->identity);
    ccomm_impl_store_relaxed(&fault->expected, expected);
    ccomm_impl_store_relaxed(&fault->seen, seen);
    ccomm_impl_store_relaxed(&fault->timeout_ns,
                             ccomm_impl_load_relaxed(&state->host_state->timeout_ns));
    ccomm_impl_store_relaxed(&fault->call, ccomm_impl_load_gpu(&state->call));
    ccomm_impl_store_release(&fault->status, status);
}

CCOMM_IMPL_COLD void ccomm_impl_record_fault(ccomm_impl_state_t *state, ccomm_status_t status,
                                             uint32_t cause, uint64_t expected, uint64_t seen)
{
    ccomm_impl_write_fault(state, status, cause, expected, seen);
}

/*
 * Poisons the channel and records why. It returns `status` even if something else poisoned the
 * channel first, so that the members of a team agree without exchanging their results. The host
 * poisons a closed channel without recording anything, so the first use of one is recorded here.
 *
 * It calls no other function, because every wait can end here, and a kernel needs the registers of
 * its deepest chain of calls.
 */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_fail(ccomm_impl_state_t *state, ccomm_status_t status,
                                               uint32_t cause, uint64_t expected, uint64_t seen)
{
    if (!state)
        return status;
    uint64_t poison = ccomm_impl_cas_zero(&state->poison, status);
    bool closed = poison == CCOMM_IMPL_CLOSED_POISON;
    if (!closed) {
        if (poison != CCOMM_OK || !state->host_state)
            return status;
        ccomm_impl_store_relaxed(&state->host_state->poison, status);
    }
    ccomm_impl_write_fault(state, closed ? CCOMM_ERR_INVALID : status,
                           closed ? (uint32_t)CCOMM_IMPL_CLOSED : cause, expected, seen);
    return status;
}

/*
 * Passes on the status of a call that may have found poison. If the channel was closed, it records
 * that use.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_record_if_closed(ccomm_impl_state_t *state,
                                                        ccomm_status_t status)
{
    if (CCOMM_IMPL_UNLIKELY(status == CCOMM_ERR_INVALID))
        ccomm_impl_fail(state, CCOMM_ERR_INVALID, CCOMM_IMPL_CLOSED, 0, 0);
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_load_poison(const ccomm_impl_state_t *state)
{
    return (ccomm_status_t)ccomm_impl_load_cta(&state->poison);
}

#define CCOMM_IMPL_EITHER_KIND ((uint32_t)CCOMM_CHANNEL_MEMORY | (uint32_t)CCOMM_CHANNEL_PORT)

/*
 * Whether the library that made the handle has all that these headers rely on. It is false for a
 * handle without a state, which has no version either.
 */
CCOMM_INLINE bool ccomm_impl_is_compatible(ccomm_channel_t channel)
{
    return channel.local_owner >= (uint64_t)CCOMM_LAYOUT_VERSION << CCOMM_IMPL_VERSION_SHIFT;
}

/* Whether the handle is compatible and of one of these kinds. A zeroed handle has no kind. */
CCOMM_INLINE bool ccomm_impl_has_kind(ccomm_channel_t channel, uint32_t kinds)
{
    bool fits =
        kinds == CCOMM_IMPL_EITHER_KIND ? (channel.kind & kinds) != 0 : channel.kind == kinds;
    return fits & ccomm_impl_is_compatible(channel);
}

CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_refuse_slowly(ccomm_impl_state_t *state, uint32_t owner,
                                                        uint32_t reason, uint64_t wanted,
                                                        uint64_t available)
{
    if (state && owner >> CCOMM_IMPL_VERSION_SHIFT < CCOMM_LAYOUT_VERSION)
        return ccomm_impl_refuse_version(state, CCOMM_IMPL_NEWER_HEADERS, CCOMM_LAYOUT_VERSION);
    bool range = reason == CCOMM_IMPL_REMOTE_RANGE || reason == CCOMM_IMPL_LOCAL_RANGE ||
                 reason == CCOMM_IMPL_SLICE_INDEX || reason == CCOMM_IMPL_OVER_CAPACITY ||
                 reason == CCOMM_IMPL_MAILBOX_INDEX;
    return ccomm_impl_fail(state, range ? CCOMM_ERR_RANGE : CCOMM_ERR_INVALID, reason, wanted,
                           available);
}

/*
 * Fails a call for an invalid argument. If the handle is from an older library, that is recorded in
 * place of `reason`, because it is the likelier cause.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_refuse(ccomm_channel_t channel, uint32_t reason,
                                              uint64_t wanted, uint64_t available)
{
    ccomm_status_t status =
        ccomm_impl_refuse_slowly(channel.state, channel.local_owner, reason, wanted, available);
    /* This tells the compiler that the call has failed. */
    return status == CCOMM_OK ? CCOMM_ERR_INVALID : status;
}

/* Gives the cause for a word of `bytes` that does not lie at a multiple of its size. */
CCOMM_INLINE uint32_t ccomm_impl_misalignment(uint32_t bytes)
{
    return bytes == sizeof(uint32_t) ? CCOMM_IMPL_MISALIGNED_32 : CCOMM_IMPL_MISALIGNED;
}

/* Fails a call on a channel that ccomm_impl_has_kind() has rejected. */
CCOMM_INLINE ccomm_status_t ccomm_impl_refuse_kind(ccomm_channel_t channel)
{
    return ccomm_impl_refuse(channel, CCOMM_IMPL_WRONG_KIND, 0, channel.kind);
}

/*
 * Gives the status of a call that stopped because of `poison`, or because of the handle's kind or
 * version. It records a wrong kind or version, and the use of a closed channel. Any other poison
 * was recorded when it was set.
 */
CCOMM_INLINE ccomm_status_t ccomm_impl_explain_poison(ccomm_channel_t channel,
                                                      ccomm_status_t poison)
{
    ccomm_status_t refusal = ccomm_impl_refuse_kind(channel);
    return refusal == CCOMM_ERR_MISMATCH ? refusal : poison;
}

#endif
