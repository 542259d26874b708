#include "links/registry.h"

#include "links/dma/dma.h"
#include "links/model/model.h"
#include "links/tcp/tcp.h"
#include "links/verbs/verbs.h"

static const cc_link_ops_t *const links[CC_LINK_COUNT] = {
    [CCOMM_LINK_DMA] = &cc_dma_link,
    [CCOMM_LINK_TCP] = &cc_tcp_link,
    [CCOMM_LINK_VERBS] = &cc_verbs_link,
    [CCOMM_LINK_MODELLED] = &cc_model_link,
};

ccomm_status_t cc_link_open(ccomm_link_t id, const cc_link_params_t *params, cc_link_t **link)
{
    if (!links[id])
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "this library has no %s link", cc_link_names[id]);
    return links[id]->open(params, link);
}

ccomm_status_t cc_links_check_settings(const cc_settings_t *settings, const cc_logger_t *logger)
{
    ccomm_status_t status = CCOMM_OK;
    for (int id = 0; id < CC_LINK_COUNT && status == CCOMM_OK; id++) {
        bool may_be_used =
            settings->link == CCOMM_LINK_AUTO || settings->link == id || id == CCOMM_LINK_MODELLED;
        if (may_be_used && links[id] && links[id]->check_settings)
            status = links[id]->check_settings(settings, logger);
    }
    return status;
}

bool cc_link_has_hardware(ccomm_link_t id, const cc_settings_t *settings)
{
    return links[id] && links[id]->has_hardware && links[id]->has_hardware(settings);
}

bool cc_link_has(ccomm_link_t id, cc_link_capability_t capability)
{
    return (unsigned)id < CC_LINK_COUNT && links[id] && (links[id]->capabilities & capability);
}

ccomm_link_t cc_link_preferred(bool mappable)
{
    return mappable ? CCOMM_LINK_DMA : CCOMM_LINK_VERBS;
}

ccomm_link_t cc_link_fallback(void)
{
    return CCOMM_LINK_TCP;
}
