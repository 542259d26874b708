#ifndef CC_CORE_ERRORS_H
#define CC_CORE_ERRORS_H

#include "core/channel_states.h"

/* Keeps the error with this thread's error text, unless an earlier one is known. */
void cc_comm_record(cc_comm_t *comm, ccomm_error_t error);

/*
 * Makes the sink, into which a mesh's look-ups point when they find nothing. It needs the set-up
 * lock and an open channel, and can be repeated.
 */
ccomm_status_t cc_comm_open_sink(cc_comm_t *comm);

/* Where kernels reach its middle. */
char *cc_comm_sink(const cc_comm_t *comm);

/* With the communicator's lock: takes up a kernel's fault, if that came first. */
void cc_comm_collect_fault(cc_comm_t *comm);

void cc_comm_fail_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status);

void cc_comm_lose_peer(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason);

/* Gives up on a peer for good, and tells it. This thread's error text says why. */
void cc_comm_drop_peer(cc_comm_t *comm, int peer, ccomm_status_t status);

/*
 * Whether the peer's end is open, and the communicator has no error but for waits that closing has
 * ended. Otherwise the user has no reason to expect that unfinished transfers arrive.
 */
bool cc_comm_expects_delivery(cc_channel_states_t *states);

void cc_comm_stop(cc_comm_t *comm, bool ports);

#endif
