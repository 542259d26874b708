#include "channels/decode.h"

#include <inttypes.h>

#include "core/region.h"

__attribute__((cold)) static ccomm_status_t refuse_range(const cc_region_t *region, uint32_t owner,
                                                         const char *side, uint64_t offset,
                                                         uint64_t bytes)
{
    if (!region)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the %s ref's key was released: its region was closed before the proxy took "
                       "the request, so flush before you close",
                       side);
    if (region->owner != owner)
        return cc_fail(CCOMM_ERR_INVALID, "the %s ref names memory of the wrong peer", side);
    return cc_fail(CCOMM_ERR_RANGE,
                   "%" PRIu64 " bytes at offset %" PRIu64
                   " are out of range: the %s region has %" PRIu64,
                   bytes, offset, side, region->bytes);
}

static inline ccomm_status_t find_range(const cc_connection_t *connection, bool remote,
                                        uint32_t key, uint64_t offset, uint64_t bytes,
                                        cc_region_t **found)
{
    const cc_context_t *context = connection->comm->context;
    uint32_t owner = remote ? connection->owner : context->owner;
    cc_region_t *region = cc_keys_find(&context->progress.keys, key);
    if (!region || region->owner != owner ||
        (bytes != 0 && (offset > region->bytes || bytes > region->bytes - offset)))
        return refuse_range(region, owner, remote ? "remote" : "local", offset, bytes);
    *found = region;
    return remote ? cc_region_check_revoked(region, connection->peer) : CCOMM_OK;
}

static bool is_aligned(const cc_region_t *region, uint64_t offset, uint64_t bytes)
{
    return ((region->misalignment + offset) | bytes) % sizeof(uint64_t) == 0;
}

ccomm_status_t cc_decode_request(const cc_connection_t *connection,
                                 const ccomm_impl_request_t *request, cc_transfer_t *transfer)
{
    *transfer = (cc_transfer_t){.remote_offset = request->remote,
                                .local_offset = request->local,
                                .bytes = request->command >> CCOMM_IMPL_BYTES_SHIFT};
    switch (request->command & CCOMM_IMPL_OPERATION_MASK) {
    case CCOMM_IMPL_NOTHING:
        transfer->bytes = 0;
        return CCOMM_OK;
    case CCOMM_IMPL_PUT:
        transfer->operation = CC_PUT;
        break;
    case CCOMM_IMPL_GET:
        transfer->operation = CC_GET;
        break;
    case CCOMM_IMPL_PACKETS:
        transfer->operation = CC_PACKETS;
        break;
    case CCOMM_IMPL_VALUE:
        transfer->operation = CC_VALUE;
        transfer->bytes = sizeof(uint64_t);
        transfer->value = cc_request_value(request);
        break;
    default:
        return cc_fail(CCOMM_ERR_INVALID, "its ring holds an unknown request: check the kernel for "
                                          "stray stores");
    }

    ccomm_status_t status = find_range(connection, true, (uint32_t)request->keys,
                                       transfer->remote_offset, transfer->bytes, &transfer->remote);
    if (status == CCOMM_OK && transfer->operation != CC_VALUE)
        status = find_range(connection, false, (uint32_t)(request->keys >> 32),
                            transfer->local_offset, transfer->bytes, &transfer->local);
    if (status != CCOMM_OK || transfer->operation == CC_PUT || transfer->operation == CC_GET)
        return status;
    if (!is_aligned(transfer->remote, transfer->remote_offset, transfer->bytes) ||
        (transfer->local && !is_aligned(transfer->local, transfer->local_offset, 0)))
        return cc_fail(CCOMM_ERR_INVALID,
                       "the word is misaligned: its address must be a multiple of 8");
    return CCOMM_OK;
}

/* Set-up has registered all that it could, because doing so here would stall every port. */
static ccomm_status_t check_local(const cc_connection_t *connection, cc_link_t *link,
                                  cc_region_t *local, bool is_last_route)
{
    if (!(link->ops->capabilities & CC_LINK_PINS_MEMORY))
        return cc_link_register_mr(link, local, is_last_route);
    if (local->carried_by & cc_link_bit(link->ops->id))
        return CCOMM_OK;
    const char *reason =
        local->why_unregistered ? local->why_unregistered : "the NIC has not registered it";
    if (is_last_route)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s", reason);
    cc_region_warn_unregistered(connection, local, reason);
    return CCOMM_ERR_UNSUPPORTED;
}

static ccomm_status_t check_route(const cc_connection_t *connection, int route,
                                  const cc_transfer_t *transfer)
{
    cc_endpoint_t *endpoint = connection->endpoints[route];
    bool explain = route == connection->endpoint_count - 1;
    ccomm_link_t link = cc_endpoint_link(endpoint);
    cc_region_t *remote = transfer->remote;
    bool maps = cc_endpoint_has(endpoint, CC_LINK_USES_MAPPINGS);
    /* On a channel to oneself, the remote region may be one that was never shared. */
    if (!remote->imported && maps)
        cc_link_register_mr(endpoint->link, remote, false);
    if (!(remote->carried_by & cc_link_bit(link)) || (!remote->imported && !maps))
        return !explain ? CCOMM_ERR_UNSUPPORTED
                        : cc_fail(CCOMM_ERR_UNSUPPORTED,
                                  "the %s link cannot reach the remote region, which is %s: leave "
                                  "CCOMM_LINK unset, or see the warning in the log",
                                  cc_link_names[link],
                                  !remote->imported ? "not an import"
                                  : remote->address ? "refused by it"
                                                    : "not mapped");
    return transfer->local ? check_local(connection, endpoint->link, transfer->local, explain)
                           : CCOMM_OK;
}

ccomm_status_t cc_choose_route(const cc_connection_t *connection, const cc_transfer_t *transfer,
                               int *route)
{
    ccomm_status_t status = CCOMM_ERR_UNSUPPORTED;
    for (int i = 0; i < CC_ROUTES && connection->endpoints[i] && status != CCOMM_OK; i++) {
        status = check_route(connection, i, transfer);
        *route = i;
    }
    return status;
}
