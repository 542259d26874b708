/*
 * The list of links, and the order in which a pair of ranks tries them. The core and the channels
 * ask for a capability, and name a link only in messages.
 *
 * A new link needs a folder beside dma/ with its cc_link_ops_t, a value of ccomm_link_t (which
 * CC_LINK_COUNT must cover), a name in cc_link_names, and a row in the table in registry.c.
 */
#ifndef CC_LINKS_REGISTRY_H
#define CC_LINKS_REGISTRY_H

#include "links/link.h"

ccomm_status_t cc_link_open(ccomm_link_t id, const cc_link_params_t *params, cc_link_t **link);

/* Calls check_settings() of every link that the settings allow. */
ccomm_status_t cc_links_check_settings(const cc_settings_t *settings, const cc_logger_t *logger);

/* Whether this machine has an RDMA NIC for the link. If so, doing without it earns a warning. */
bool cc_link_has_hardware(ccomm_link_t id, const cc_settings_t *settings);

/* Gives false for CCOMM_LINK_AUTO, and for any number that is not a link's. */
bool cc_link_has(ccomm_link_t id, cc_link_capability_t capability);

/* The link that a pair tries first, unless one is forced. `mappable` is the connection's. */
ccomm_link_t cc_link_preferred(bool mappable);

/* The link that such a pair opens as well, for whatever the preferred one cannot carry. */
ccomm_link_t cc_link_fallback(void);

#endif
