#include "links/link.h"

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
