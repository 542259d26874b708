/* Opens and closes the ports of a set. While they are open, proxy.c serves them. */
#ifndef CC_CHANNELS_PORT_H
#define CC_CHANNELS_PORT_H

#include "channels/proxy.h"

/* Opens a queue on every route for each port. Close `*opened` even if this fails. */
ccomm_status_t cc_port_set_open(const cc_port_set_params_t *params, cc_writer_t *offer,
                                cc_port_set_t **opened);

/*
 * Connects the queues, and gives the ports to the progress thread. `inboxes` is the peer's, to
 * which signals go.
 */
ccomm_status_t cc_port_set_start(cc_port_set_t *set, cc_reader_t *offer, cc_region_t *inboxes);

/*
 * Whether all the requests that kernels have posted to a port are known to have finished. Any
 * thread may ask, with no pause.
 */
bool cc_port_is_idle(const cc_port_set_t *set, uint32_t index);

/* Has the proxy hand a port's user requests to `queue`, which must last until it is detached. */
ccomm_status_t cc_port_set_attach(cc_port_set_t *set, uint32_t index, cc_handler_queue_t *queue);

/*
 * Waits as cc_port_set_close() does, and then takes all handlers' queues from the proxy. Ports that
 * have not finished are stopped. Only closing may follow.
 */
void cc_port_set_detach(cc_port_set_t *set, uint64_t deadline);

/*
 * Gives the posted requests until the deadline to finish, and closes the ports. A deadline of 0
 * says that they have had their time. Ignores null.
 *
 * It returns the usage of the host states and of the memory that requests named. It sets `*dropped`
 * if it gave up requests whose kernel will get no error for them.
 */
cc_usage_t cc_port_set_close(cc_port_set_t *set, uint64_t deadline, bool *dropped);

#endif
