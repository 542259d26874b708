/*
 * A communicator's first error, whether a kernel or the host met it, and the failures that stop its
 * channels.
 */
#ifndef CC_CORE_ERRORS_H
#define CC_CORE_ERRORS_H

#include "core/channel_states.h"

/* Keeps the error, with this thread's error text, unless an earlier one is known. */
void cc_comm_record(cc_comm_t *comm, ccomm_error_t error);

/*
 * Makes the sink: spare memory to which a mesh's look-up points when it is out of range, so that a
 * store through the result harms nothing. It needs the set-up lock and an open channel, and does
 * nothing the second time.
 */
ccomm_status_t cc_comm_open_sink(cc_comm_t *comm);

/* Gives the address by which kernels reach the middle of the sink. */
char *cc_comm_sink(const cc_comm_t *comm);

/*
 * Makes a kernel's fault the first error, if there is none yet. It needs the communicator's lock.
 */
void cc_comm_collect_fault(cc_comm_t *comm);

/* Ends the waits of one port, on which the proxy has failed. This thread's error text says why. */
void cc_comm_fail_port(cc_channel_states_t *states, uint32_t index, ccomm_status_t status);

/*
 * Ends the waits for a peer that has left. That is an error, unless the peer closed in good order.
 */
void cc_comm_lose_peer(cc_comm_t *comm, int peer, cc_departure_t how, const char *reason);

/* Gives up on a peer for good, and tells it so. This thread's error text says why. */
void cc_comm_drop_peer(cc_comm_t *comm, int peer, ccomm_status_t status);

/*
 * Whether the user has reason to expect that unfinished transfers arrive: the peer's end is open,
 * and the communicator has no error other than a wait that closing has ended.
 */
bool cc_comm_expects_delivery(cc_channel_states_t *states);

/* Stops all channels, present and future, as cc_states_stop() does, for an abort or a shutdown. */
void cc_comm_stop(cc_comm_t *comm, bool ports);

#endif
