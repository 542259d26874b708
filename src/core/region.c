#include "core/region.h"

#include <stdlib.h>
#include <string.h>

#include "core/connection.h"

/*
 * A refusal is not yet a failure, and earns no warning, since the region may never travel by this
 * link. The reason is kept for the first transfer that needs it.
 */
static void register_ahead(cc_link_t *link, cc_region_t *region)
{
    if (!region->why_unregistered && cc_link_register_mr(link, region, true) != CCOMM_OK)
        region->why_unregistered = strdup(ccomm_last_error());
}

/*
 * Registers all of the user's regions, once the link has imported its first region from a peer: no
 * transfer is possible before that. By then this rank has exported its own regions for the same
 * batch, so those get the pinned memory first. It needs a pause.
 */
static void start_registering(cc_progress_t *progress, cc_link_t *link)
{
    progress->registering_link = link;
    for (uint32_t slot = 0; slot < progress->keys.count; slot++) {
        cc_region_t *region = progress->keys.slots[slot].region;
        if (region && region->is_user_region)
            register_ahead(link, region);
    }
}

ccomm_status_t cc_region_open_private(cc_context_t *context, cc_buffer_t *buffer, char *address,
                                      size_t bytes, cc_region_t *region)
{
    *region = (cc_region_t){
        .buffer = buffer,
        .address = address,
        .host = buffer->host ? buffer->host + (address - buffer->address) : NULL,
        .bytes = bytes,
        .owner = context->owner,
        .on_gpu = !buffer->host,
        .misalignment = (uint8_t)((uintptr_t)address % sizeof(uint64_t)),
    };
    cc_progress_pause(&context->progress);
    ccomm_status_t status = cc_keys_add(&context->progress.keys, region);
    cc_progress_resume(&context->progress);
    region->remote_key = region->key;
    return status;
}

ccomm_status_t cc_region_open(cc_context_t *context, cc_buffer_t *buffer, char *address,
                              size_t bytes, cc_region_t *region)
{
    cc_progress_t *progress = &context->progress;
    ccomm_status_t status = cc_region_open_private(context, buffer, address, bytes, region);
    if (status != CCOMM_OK)
        return status;
    cc_progress_pause(progress);
    region->is_user_region = true;
    cc_link_t *link = progress->registering_link;
    cc_progress_resume(progress);
    /*
     * Pinning a large region takes long, so the proxy runs meanwhile. That is safe because nobody
     * has the key yet.
     */
    if (link)
        register_ahead(link, region);
    return CCOMM_OK;
}

void cc_region_register(cc_connection_t *connection, cc_region_t *region)
{
    for (int route = 0; route < connection->endpoint_count; route++)
        if (cc_endpoint_has(connection->endpoints[route], CC_LINK_PINS_MEMORY))
            register_ahead(connection->endpoints[route]->link, region);
}

void cc_region_warn_unregistered(const cc_connection_t *connection, const cc_region_t *region,
                                 const char *reason)
{
    cc_warn_once(&connection->comm->context->logger,
                 region->on_gpu ? CC_FALLBACK_UNREGISTERED_GPU_MEMORY
                                : CC_FALLBACK_UNREGISTERED_HOST_MEMORY,
                 "%s memory of rank %d goes by tcp, not verbs: %s", region->on_gpu ? "GPU" : "host",
                 connection->comm->rank, reason);
}

static ccomm_status_t export_mapping(cc_connection_t *connection, cc_region_t *region,
                                     cc_writer_t *writer)
{
    cc_writer_t section = {0};
    ccomm_status_t status = CCOMM_OK;
    /* Ranks of one node can share host memory even if their GPUs cannot reach each other. */
    if (!connection->same_node || region->on_gpu)
        status = cc_connection_check_mappable(connection);
    if (status == CCOMM_OK) {
        cc_write_u64(&section, (uint64_t)(region->address - region->buffer->address));
        status = cc_buffer_export(region->buffer, connection->distance, &section);
    }
    cc_write_outcome(writer, status, ccomm_last_error());
    cc_write_section(writer, &section);
    return status;
}

static ccomm_status_t expose(cc_endpoint_t *endpoint, cc_region_t *region, cc_writer_t *writer)
{
    cc_writer_t section = {0};
    ccomm_status_t status = cc_link_register_mr(endpoint->link, region, true);
    if (status == CCOMM_OK && endpoint->link->ops->export_mr)
        status = endpoint->link->ops->export_mr(endpoint, region, &section);
    cc_write_outcome(writer, status, ccomm_last_error());
    cc_write_section(writer, &section);
    return status;
}

/*
 * Succeeds if any link can carry the region, unless the last one ran out of memory. Otherwise it
 * fails as the last link did, since that one is meant to carry what the others cannot.
 */
static ccomm_status_t export_on_links(cc_connection_t *connection, cc_region_t *region,
                                      bool unmappable, cc_writer_t *writer)
{
    cc_context_t *context = connection->comm->context;
    ccomm_status_t status = CCOMM_OK;
    bool exposed = false;
    cc_progress_pause(&context->progress);
    region->unmappable = unmappable;
    for (int route = 0; route < CC_ROUTES && connection->endpoints[route]; route++) {
        status = expose(connection->endpoints[route], region, writer);
        exposed |= status == CCOMM_OK;
        if (status != CCOMM_OK && route + 1 < connection->endpoint_count &&
            cc_endpoint_has(connection->endpoints[route], CC_LINK_PINS_MEMORY))
            cc_region_warn_unregistered(connection, region, ccomm_last_error());
    }
    cc_progress_resume(&context->progress);
    return exposed && status != CCOMM_ERR_NO_MEMORY ? CCOMM_OK : status;
}

ccomm_status_t cc_region_export(cc_connection_t *connection, cc_region_t *region,
                                cc_writer_t *writer)
{
    cc_write_u64(writer, region->bytes);
    cc_write_u32(writer, region->key);
    cc_write_u32(writer, region->on_gpu);
    cc_write_u32(writer, region->misalignment);
    ccomm_status_t mapping = export_mapping(connection, region, writer);
    if (mapping != CCOMM_OK && mapping != CCOMM_ERR_UNSUPPORTED)
        return mapping;
    bool unmappable = mapping != CCOMM_OK || (connection->mixed && region->on_gpu);
    ccomm_status_t linking = export_on_links(connection, region, unmappable, writer);
    return mapping == CCOMM_OK && linking != CCOMM_ERR_NO_MEMORY ? CCOMM_OK : linking;
}

static ccomm_status_t import_mapping(cc_connection_t *connection, cc_reader_t *reader,
                                     cc_region_t *region)
{
    cc_context_t *context = connection->comm->context;
    ccomm_status_t status = cc_read_outcome(reader, connection->peer);
    cc_reader_t section = cc_read_section(reader);
    uint64_t offset = cc_read_u64(&section);
    cc_buffer_t *buffer;
    if (status == CCOMM_OK)
        status = cc_buffer_import(context->device, &section, &buffer);
    if (status != CCOMM_OK)
        return status;
    if (offset > buffer->bytes || region->bytes > buffer->bytes - offset) {
        cc_buffer_release(buffer);
        return cc_fail_malformed(connection->peer);
    }
    region->buffer = buffer;
    region->address = buffer->address + offset;
    region->host = buffer->host ? buffer->host + offset : NULL;
    region->on_gpu = !buffer->host;
    return CCOMM_OK;
}

static ccomm_status_t import_on_links(cc_connection_t *connection, cc_reader_t *reader,
                                      cc_region_t *region)
{
    cc_progress_t *progress = &connection->comm->context->progress;
    for (int route = 0; route < connection->endpoint_count; route++) {
        cc_endpoint_t *endpoint = connection->endpoints[route];
        bool exposed = cc_read_outcome(reader, connection->peer) == CCOMM_OK;
        cc_reader_t section = cc_read_section(reader);
        if (reader->failed)
            return cc_fail_malformed(connection->peer);
        ccomm_status_t status = exposed ? endpoint->link->ops->import_mr(endpoint, region, &section)
                                        : CCOMM_ERR_UNSUPPORTED;
        if (status == CCOMM_OK)
            region->carried_by |= cc_link_bit(cc_endpoint_link(endpoint));
        else if (status != CCOMM_ERR_UNSUPPORTED)
            return status;
        if (status == CCOMM_OK && cc_endpoint_has(endpoint, CC_LINK_PINS_MEMORY) &&
            !progress->registering_link)
            start_registering(progress, endpoint->link);
    }
    return CCOMM_OK;
}

ccomm_status_t cc_region_import(cc_connection_t *connection, cc_reader_t *reader, bool must_map,
                                cc_region_t *region)
{
    cc_context_t *context = connection->comm->context;
    *region = (cc_region_t){.owner = connection->owner, .imported = true};
    region->bytes = cc_read_u64(reader);
    region->remote_key = cc_read_u32(reader);
    region->on_gpu = cc_read_u32(reader) != 0;
    region->misalignment = (uint8_t)cc_read_u32(reader);
    ccomm_status_t status = import_mapping(connection, reader, region);
    if (status != CCOMM_OK && (must_map || status != CCOMM_ERR_UNSUPPORTED))
        return status;
    /* GPUs that cannot map each other at all have had a warning of their own. */
    if (status != CCOMM_OK && connection->same_node && (connection->mappable || !region->on_gpu))
        cc_warn_once(&context->logger,
                     region->on_gpu ? CC_FALLBACK_UNMAPPED_GPU_MEMORY
                                    : CC_FALLBACK_UNMAPPED_HOST_MEMORY,
                     "a region of rank %d is not mapped, so rank %d's ports reach it over the "
                     "network, and collectives copy it through scratch: %s",
                     connection->peer, connection->comm->rank, ccomm_last_error());

    cc_progress_pause(&context->progress);
    status = cc_keys_add(&context->progress.keys, region);
    if (status == CCOMM_OK)
        status = import_on_links(connection, reader, region);
    cc_progress_resume(&context->progress);
    if (status != CCOMM_OK)
        cc_region_close(context, region, 0, CC_IDLE);
    return status;
}

ccomm_status_t cc_region_fail_revoked(const cc_region_t *region, int peer)
{
    ccomm_status_t status = (ccomm_status_t)__atomic_load_n(&region->revoked, __ATOMIC_RELAXED);
    return cc_fail(
        status,
        "rank %d has %s, and may have freed the memory that it registered: keep a region "
        "open until its importers have flushed",
        peer, status == CCOMM_ERR_PEER_LOST ? "left" : "closed its region");
}

cc_usage_t cc_region_close(cc_context_t *context, cc_region_t *region, uint64_t deadline,
                           cc_usage_t usage)
{
    if (region->key != 0)
        usage |= cc_progress_revoke(&context->progress, region, deadline);
    if (region->imported)
        cc_context_release(context, region->buffer, usage);
    free(region->why_unregistered);
    *region = (cc_region_t){0};
    return usage;
}
