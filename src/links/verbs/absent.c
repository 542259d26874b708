/* Stands in for the verbs link in a build without rdma-core's headers. */
#include "links/verbs/verbs.h"

static ccomm_status_t refuse(const cc_link_params_t *params, cc_link_t **link)
{
    (void)params;
    (void)link;
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "ccomm was built without the headers of rdma-core 32 or later: install "
                   "libibverbs-dev or rdma-core-devel, and build it again");
}

ccomm_status_t cc_verbs_preview(const cc_link_params_t *params, int rank, const cc_region_t *region,
                                cc_nic_port_fn *visit, void *data, cc_verbs_preview_t *preview)
{
    (void)rank;
    (void)region;
    (void)visit;
    (void)data;
    (void)preview;
    return refuse(params, NULL);
}

static ccomm_status_t check_settings(const cc_settings_t *settings, const cc_logger_t *logger)
{
    (void)logger;
    if (!cc_nics_are_named(settings))
        return CCOMM_OK;
    refuse(NULL, NULL);
    return cc_fail_named_nics(settings);
}

const cc_link_ops_t cc_verbs_link = {
    .id = CCOMM_LINK_VERBS,
    .check_settings = check_settings,
    .has_hardware = cc_kernel_shows_nic,
    .open = refuse,
};
