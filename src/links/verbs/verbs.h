/* Transfers by RDMA, over reliable connections on InfiniBand or RoCE. */
#ifndef CC_LINKS_VERBS_VERBS_H
#define CC_LINKS_VERBS_VERBS_H

#include "links/link.h"

extern const cc_link_ops_t cc_verbs_link;

#endif
