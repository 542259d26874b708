/* The link that transfers by RDMA, over reliable connections on InfiniBand or RoCE. */
#ifndef CC_LINKS_VERBS_VERBS_H
#define CC_LINKS_VERBS_VERBS_H

#include "links/link.h"
#include "links/verbs/topology.h"

extern const cc_link_ops_t cc_verbs_link;

/* What the link would choose for a rank. */
typedef struct cc_verbs_preview {
    char nic[CC_NIC_NAME_BYTES];
    cc_failure_t registration;
} cc_verbs_preview_t;

/*
 * For diagnosis: visits each port that the choice of a NIC looks at, and tries to register `region`
 * with the chosen one. It reaches no peer, and fails if there is no port to choose.
 */
ccomm_status_t cc_verbs_preview(const cc_link_params_t *params, int rank, const cc_region_t *region,
                                cc_nic_port_fn *visit, void *data, cc_verbs_preview_t *preview);

#endif
