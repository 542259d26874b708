/* The link for all that no other carries: a stream socket to each peer, served by the proxy. */
#ifndef CC_LINKS_TCP_TCP_H
#define CC_LINKS_TCP_TCP_H

#include "links/link.h"

extern const cc_link_ops_t cc_tcp_link;

#endif
