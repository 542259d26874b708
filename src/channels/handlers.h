/* What the closing of a set needs of its ports' handlers. */
#ifndef CC_CHANNELS_HANDLERS_H
#define CC_CHANNELS_HANDLERS_H

#include "channels/set.h"

/*
 * Gives the set's requests until the deadline, as cc_port_set_close() does, and ends the handlers'
 * threads. It fails if a handler does not return, which is then left running, cut off from the set.
 * No other thread may be using the set's handle. A handler may need the set-up lock in order to
 * finish, so call this without it.
 */
ccomm_status_t cc_handlers_close(cc_set_t *set, uint64_t deadline);

#endif
