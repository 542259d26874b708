#include <string.h>

#include "links/verbs/memory.h"

ccomm_status_t cc_verbs_preview(const cc_link_params_t *params, int rank, const cc_region_t *region,
                                cc_nic_port_fn *visit, void *data, cc_verbs_preview_t *preview)
{
    cc_nic_t nic;
    ccomm_status_t status = cc_nic_open(params, rank, visit, data, &nic);
    if (status != CCOMM_OK)
        return status;
    *preview = (cc_verbs_preview_t){0};
    memcpy(preview->nic, nic.address.name, sizeof preview->nic);
    cc_verbs_mr_t memory = {0};
    cc_failure_keep(&preview->registration, cc_verbs_register(&nic, region, &memory));
    cc_verbs_deregister(&memory);
    cc_nic_close(&nic);
    return CCOMM_OK;
}
