/* Poisoning a channel, and telling the host why. */
#ifndef CCOMM_DEVICE_IMPL_FAULT_H
#define CCOMM_DEVICE_IMPL_FAULT_H

#include <ccomm/device/impl/arch.h>
#include <ccomm/device/impl/layout.h>

/* Records the communicator's first failure. Later ones are dropped. */
CCOMM_IMPL_COLD void ccomm_impl_report(ccomm_impl_state_t *state, ccomm_status_t status,
                                       uint32_t cause, uint64_t expected, uint64_t seen)
{
    if (!state || ccomm_impl_claim(state->election, 1) != 0)
        return;
    ccomm_impl_fault_t *fault = state->fault;
    ccomm_impl_store_relaxed(&fault->cause, cause);
    ccomm_impl_store_relaxed(&fault->identity, state->identity);
    ccomm_impl_store_relaxed(&fault->expected, expected);
    ccomm_impl_store_relaxed(&fault->seen, seen);
    ccomm_impl_store_relaxed(&fault->timeout_ns,
                             ccomm_impl_load_relaxed(&state->monitor->timeout_ns));
    ccomm_impl_store_release(&fault->status, status);
}

/* Returns `status`, whatever poisoned the channel first, so that members need not compare notes. */
CCOMM_IMPL_COLD ccomm_status_t ccomm_impl_fail(ccomm_impl_state_t *state, ccomm_status_t status,
                                               uint32_t cause, uint64_t expected, uint64_t seen)
{
    if (state && ccomm_impl_claim(&state->poison, status) == 0) {
        ccomm_impl_store_relaxed(&state->monitor->poison, status);
        ccomm_impl_report(state, status, cause, expected, seen);
    }
    return status;
}

CCOMM_INLINE ccomm_status_t ccomm_impl_poison(const ccomm_impl_state_t *state)
{
    return (ccomm_status_t)ccomm_impl_load_own(&state->poison);
}

#define CCOMM_IMPL_EITHER_KIND ((uint32_t)CCOMM_CHANNEL_MEMORY | (uint32_t)CCOMM_CHANNEL_PORT)

/* Also catches a zeroed handle, which has no kind. */
CCOMM_INLINE bool ccomm_impl_has_kind(ccomm_channel_t channel, uint32_t kinds)
{
    if (CCOMM_IMPL_LIKELY(channel.kind & kinds))
        return true;
    ccomm_impl_fail(channel.state, CCOMM_ERR_INVALID, CCOMM_IMPL_WRONG_KIND, kinds, channel.kind);
    return false;
}

#endif
