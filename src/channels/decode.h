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

/* The ring's lap displaces the top bit of a request's value, which travels in its command. */
static inline uint64_t cc_request_value(const ccomm_impl_request_t *request)
{
    return request->local | (request->command & CCOMM_IMPL_VALUE_TOP_BIT ? CCOMM_IMPL_LAP_BIT : 0);
}

#endif
