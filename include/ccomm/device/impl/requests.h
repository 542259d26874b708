/* A request of the user's own is one more entry in a port's FIFO. layout.h has its format. */
#ifndef CCOMM_DEVICE_IMPL_REQUESTS_H
#define CCOMM_DEVICE_IMPL_REQUESTS_H

#include <ccomm/device/impl/port.h>
#include <ccomm/device/requests.h>

CCOMM_INLINE ccomm_status_t ccomm_port_request(ccomm_team_t team, ccomm_channel_t channel,
                                               uint32_t tag, uint64_t first, uint64_t second,
                                               uint64_t third)
{
    if (CCOMM_IMPL_UNLIKELY(!ccomm_impl_has_kind(channel, CCOMM_CHANNEL_PORT)))
        return ccomm_impl_refuse(channel, CCOMM_IMPL_NEEDS_PORT, 0, channel.kind);
    uint64_t top_bits = first >> 63 | second >> 63 << 1 | third >> 63 << 2;
    ccomm_impl_request_t request = {CCOMM_IMPL_USER | (uint64_t)tag << CCOMM_IMPL_TAG_SHIFT |
                                        top_bits << CCOMM_IMPL_TOP_BITS_SHIFT,
                                    first, second, third & ~CCOMM_IMPL_LAP_BIT};
    return ccomm_impl_port_post(team, channel, request, true);
}

#endif
