/*
 * The link of last resort. It has a stream socket to each peer, which the progress thread serves.
 */
#ifndef CC_LINKS_TCP_TCP_H
#define CC_LINKS_TCP_TCP_H

#include "links/link.h"

extern const cc_link_ops_t cc_tcp_link;

#endif
