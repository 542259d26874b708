/*
 * The modelled link, which stands in for a NIC between the pretend nodes of one host. It holds each
 * transfer until network.h says that it arrives, and then has the dma link carry it out.
 */
#ifndef CC_LINKS_MODEL_MODEL_H
#define CC_LINKS_MODEL_MODEL_H

#include "links/link.h"
#include "links/model/network.h"

extern const cc_link_ops_t cc_model_link;

/* Gives what has been posted to and from the link's rank so far. Any thread may call it. */
cc_model_nic_t cc_model_traffic(const cc_link_t *link);

#endif
