/*
 * Requests of your own, from a kernel to a handler on this rank's host. <ccomm/requests.h> has the
 * host's side. Include <ccomm/device.h>.
 */
#include <ccomm/device.h> /* Before the guard, so that this header also works on its own. */

#ifndef CCOMM_DEVICE_REQUESTS_H
#define CCOMM_DEVICE_REQUESTS_H

#include <ccomm/device/team.h>

/**
 * Has the port's handler called once, with a tag and three values that mean what you like. It only
 * posts the request, and blocks while the port's FIFO is full. A memory channel refuses it.
 *
 * The handler runs once the port's earlier requests have finished, and sees what the team wrote
 * before this call. Its transfers are ordered as if the kernel had posted them here. After a later
 * flush it has returned, its transfers have finished, and the team sees what it wrote.
 *
 * If the port has no handler, or the handler fails, nothing after the request is carried out, and
 * the port's flushes and waits fail.
 */
CCOMM_INLINE ccomm_status_t ccomm_port_request(ccomm_team_t team, ccomm_channel_t channel,
                                               uint32_t tag, uint64_t first, uint64_t second,
                                               uint64_t third);

#endif
