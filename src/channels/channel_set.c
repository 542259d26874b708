/* The public functions of channel sets. */
#include <ccomm/device.h>
#include <ccomm/setup.h>

#include "base/sized.h"
#include "channels/set.h"
#include "core/channel_states.h"

ccomm_status_t ccomm_setup_channels(ccomm_setup_t *setup, int peer,
                                    const ccomm_channel_config_t *config, ccomm_channel_set_t **set)
{
    cc_set_arguments_t arguments = {.type = &cc_channel_set_type, .config = config, .output = set};
    return cc_set_post(__func__, setup, peer, &arguments);
}

static ccomm_status_t post_kind(const char *function, ccomm_setup_t *setup, int peer,
                                ccomm_channel_kind_t kind, int count, ccomm_channel_set_t **set)
{
    ccomm_channel_config_t config = {sizeof config, kind, .count = count};
    cc_set_arguments_t arguments = {&cc_channel_set_type, &config, .output = set,
                                    .count_is_required = true};
    return cc_set_post(function, setup, peer, &arguments);
}

ccomm_status_t ccomm_setup_memory_channels(ccomm_setup_t *setup, int peer, int count,
                                           ccomm_channel_set_t **set)
{
    return post_kind(__func__, setup, peer, CCOMM_CHANNEL_MEMORY, count, set);
}

ccomm_status_t ccomm_setup_port_channels(ccomm_setup_t *setup, int peer, int count,
                                         ccomm_channel_set_t **set)
{
    return post_kind(__func__, setup, peer, CCOMM_CHANNEL_PORT, count, set);
}

ccomm_status_t cc_set_check_index(const cc_set_t *set, int index)
{
    if (index < 0 || index >= set->config.count)
        return cc_fail(CCOMM_ERR_RANGE, "index %d is out of range: the set has channels 0 to %d",
                       index, set->config.count - 1);
    return CCOMM_OK;
}

ccomm_status_t ccomm_channel_set_handle_versioned(ccomm_channel_set_t *handle, int index,
                                                  int layout_version, ccomm_channel_t *channel)
{
    cc_set_t *set;
    ccomm_status_t status = cc_set_use_for_kernel(
        "ccomm_channel_set_handle", handle, CC_KIND_CHANNEL_SET, layout_version, channel, &set);
    if (status != CCOMM_OK)
        return status;
    status = cc_set_check_index(set, index);
    if (status == CCOMM_OK)
        *channel = ccomm_impl_channel_at(cc_set_channel(set), (uint32_t)index);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_channel_set_info(ccomm_channel_set_t *handle, int index,
                                      ccomm_channel_info_t *info)
{
    cc_set_t *set = cc_handle_use(handle, CC_KIND_CHANNEL_SET);
    if (!set)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_set_check_index(set, index);
    if (status == CCOMM_OK) {
        ccomm_channel_info_t full = cc_states_inspect(&set->states, (uint32_t)index);
        status = cc_sized_write("ccomm_channel_info_t", &full, sizeof full, info);
    }
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_channel_set_close(ccomm_channel_set_t *set)
{
    return cc_set_close(__func__, set, CC_KIND_CHANNEL_SET);
}
