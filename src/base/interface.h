/* Which of this host's IP addresses to give to peers. */
#ifndef CC_BASE_INTERFACE_H
#define CC_BASE_INTERFACE_H

#include "base/address.h"

/*
 * Gives an address with port 0. `setting` is CCOMM_SOCKET_INTERFACE, and decides unless it is
 * empty. Otherwise the route to `toward` does, which may be null; failing that, the likeliest
 * interface.
 */
ccomm_status_t cc_interface_choose(const char *setting, const cc_address_t *toward,
                                   cc_address_t *address);

#endif
