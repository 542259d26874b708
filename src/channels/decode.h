/* Turning requests into transfers. A kernel can write anything into a ring, so all is checked. */
#ifndef CC_CHANNELS_DECODE_H
#define CC_CHANNELS_DECODE_H

#include "core/connection.h"

/* Gives a transfer of 0 bytes for a request that moves nothing. */
ccomm_status_t cc_decode_request(const cc_connection_t *connection,
                                 const ccomm_impl_request_t *request, cc_transfer_t *transfer);

/* Finds the best of the connection's routes that carries the transfer's regions. */
ccomm_status_t cc_choose_route(const cc_connection_t *connection, const cc_transfer_t *transfer,
                               int *route);

#endif
