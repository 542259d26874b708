/* The public functions of packet buffers. */
#include <ccomm/device.h>
#include <ccomm/setup.h>

#include "channels/set.h"

enum {
    /* Two halves, in each of which the flags take as much room as the payload. */
    BUFFER_BYTES_PER_BYTE = 4
};

static ccomm_status_t measure(size_t bytes, int count, size_t *buffer_bytes)
{
    if (bytes == 0 || bytes > CCOMM_MAX_PACKET_BYTES)
        return cc_fail(bytes == 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "a packet buffer of %zu bytes: give 1 to %zu, and use puts for more", bytes,
                       CCOMM_MAX_PACKET_BYTES);
    *buffer_bytes = BUFFER_BYTES_PER_BYTE * ccomm_impl_max_slice_bytes(bytes, (uint32_t)count);
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_packet_buffer(ccomm_setup_t *setup, int peer, size_t bytes,
                                         const ccomm_channel_config_t *config,
                                         ccomm_packet_buffer_t **buffer)
{
    cc_set_arguments_t arguments = {&cc_packet_buffer_type, config, bytes, measure,
                                    .output = buffer};
    return cc_set_post(__func__, setup, peer, &arguments);
}

ccomm_status_t ccomm_packet_buffer_handle_versioned(ccomm_packet_buffer_t *handle,
                                                    int layout_version, ccomm_packets_t *packets)
{
    cc_set_t *set;
    ccomm_status_t status = cc_set_use_for_kernel(
        "ccomm_packet_buffer_handle", handle, CC_KIND_PACKET_BUFFER, layout_version, packets, &set);
    if (status != CCOMM_OK)
        return status;
    bool port = set->config.kind == CCOMM_CHANNEL_PORT;
    *packets = (ccomm_packets_t){
        .channel = cc_set_channel(set),
        .inbound = (void *)set->receive_buffer.region.address,
        .outbound = (void *)(port ? set->send_buffer.region.address : set->peer_buffer.address),
        .local_key = set->send_buffer.region.key,
        .remote_key = set->peer_buffer.key,
        .slice_bytes = (uint32_t)(set->buffer_bytes / BUFFER_BYTES_PER_BYTE),
    };
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_packet_buffer_close(ccomm_packet_buffer_t *buffer)
{
    return cc_set_close(__func__, buffer, CC_KIND_PACKET_BUFFER);
}
