/* The public functions of pipes. */
#include <ccomm/device.h>
#include <ccomm/setup.h>

#include "channels/set.h"

static uint32_t capacity_for(size_t bytes)
{
    uint32_t capacity = CCOMM_PIPE_TILE_BYTES;
    while (capacity < bytes)
        capacity *= 2;
    return capacity;
}

static ccomm_status_t measure(size_t bytes, int count, size_t *buffer_bytes)
{
    (void)count;
    if (bytes == 0 || bytes > CCOMM_MAX_PIPE_BYTES)
        return cc_fail(bytes == 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "a pipe of %zu bytes: give 1 to %zu, which carries longer messages too",
                       bytes, CCOMM_MAX_PIPE_BYTES);
    ccomm_pipe_t pipe = {.capacity = capacity_for(bytes)};
    *buffer_bytes = ccomm_impl_ring_words(pipe, 1) * sizeof(uint64_t);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_pipe(ccomm_setup_t *setup, int peer, size_t capacity,
                                const ccomm_channel_config_t *config, ccomm_pipe_set_t **set)
{
    cc_set_arguments_t arguments = {&cc_pipe_set_type, config, capacity, measure, .output = set};
    return cc_set_post(__func__, setup, peer, &arguments);
}

ccomm_status_t ccomm_pipe_set_handle_versioned(ccomm_pipe_set_t *handle, int layout_version,
                                               ccomm_pipe_t *pipe)
{
    cc_set_t *set;
    ccomm_status_t status = cc_set_use_for_kernel("ccomm_pipe_set_handle", handle, CC_KIND_PIPE_SET,
                                                  layout_version, pipe, &set);
    if (status != CCOMM_OK)
        return status;
    bool port = set->config.kind == CCOMM_CHANNEL_PORT;
    *pipe = (ccomm_pipe_t){
        .channel = cc_set_channel(set),
        .inbound = (void *)set->receive_buffer.region.address,
        .outbound = (void *)(port ? set->send_buffer.region.address : set->peer_buffer.address),
        .capacity = capacity_for(set->arguments.bytes),
        .origin = (uint32_t)set->comm->context->settings.counter_start,
        .local_key = set->send_buffer.region.key,
        .remote_key = set->peer_buffer.key,
        .inbox_key = set->peer_inboxes.key,
    };
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_pipe_set_close(ccomm_pipe_set_t *set)
{
    return cc_set_close(__func__, set, CC_KIND_PIPE_SET);
}
