#include "links/link.h"

#include "links/dma/dma.h"
#include "links/tcp/tcp.h"
#include "links/verbs/verbs.h"

static const cc_link_ops_t *const links[CC_LINK_COUNT] = {
    [CCOMM_LINK_DMA] = &cc_dma_link,
    [CCOMM_LINK_TCP] = &cc_tcp_link,
    [CCOMM_LINK_VERBS] = &cc_verbs_link,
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
        bool may_be_used = settings->link == CCOMM_LINK_AUTO || settings->link == id;
        if (may_be_used && links[id] && links[id]->check_settings)
            status = links[id]->check_settings(settings, logger);
    }
    return status;
}

bool cc_link_has_hardware(ccomm_link_t id, const cc_settings_t *settings)
{
    return links[id] && links[id]->has_hardware && links[id]->has_hardware(settings);
}

ccomm_status_t cc_link_register_mr(cc_link_t *link, cc_region_t *region, bool explain)
{
    uint8_t bit = cc_link_bit(link->ops->id);
    if (region->carried_by & bit)
        return CCOMM_OK;
    if ((region->refused_by & bit) && !explain)
        return CCOMM_ERR_UNSUPPORTED;
    ccomm_status_t status = link->ops->register_mr(link, region);
    if (status == CCOMM_OK)
        region->carried_by |= bit;
    else
        region->refused_by |= bit;
    return status;
}

void cc_copy_words(void *to, const void *from, size_t bytes)
{
    uint64_t *target = to;
    const uint64_t *source = from;
    for (size_t i = 0; i < bytes / sizeof *target; i++)
        __atomic_store_n(&target[i], __atomic_load_n(&source[i], __ATOMIC_RELAXED),
                         __ATOMIC_RELAXED);
}
