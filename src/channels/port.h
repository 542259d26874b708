#ifndef CC_CHANNELS_PORT_H
#define CC_CHANNELS_PORT_H

#include "channels/proxy.h"

/* Opens a queue on every route for each port. Close `*proxy` even if this fails. */
ccomm_status_t cc_port_set_open(const cc_port_set_params_t *params, cc_writer_t *offer,
                                cc_port_set_t **opened);

/* Connects the queues, and starts to serve. Signals go to `inboxes`, the peer's. */
ccomm_status_t cc_port_set_start(cc_port_set_t *set, cc_reader_t *offer, cc_region_t *inboxes);

/*
 * Gives posted requests until the deadline, and closes. Returns the usage of
 * the monitors and of the memory that requests named. Ignores null. A deadline of 0 says that they
 * have had their time. It sets `*dropped` if it gave up requests whose kernel will not hear of it.
 */
cc_usage_t cc_port_set_close(cc_port_set_t *set, uint64_t deadline, bool *dropped);

#endif
