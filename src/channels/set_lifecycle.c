/*
 * The set-up, the kernels' handles and the closing of channel sets, packet buffers and pipes.
 *
 * A set closes in two steps. Whatever writes to the peer ends at once, and the peer gets a notice.
 * Whatever the peer writes to is freed only when the peer's own notice has come, or with the
 * communicator, since a late signal would otherwise land in memory that has been reused.
 */
#include <ccomm/device.h>
#include <ccomm/setup.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "channels/handlers.h"
#include "channels/host/engine.h"
#include "channels/proxy.h"
#include "channels/set.h"
#include "core/channel_states.h"
#include "core/connection.h"
#include "core/errors.h"

static const char *const kind_names[] = {"channels of either kind", "memory channels",
                                         "port channels"};

static uint64_t counter_start(const cc_set_t *set)
{
    return (uint64_t)set->comm->context->settings.counter_start;
}

static size_t inboxes_bytes(const cc_set_t *set)
{
    return (size_t)set->config.count * CCOMM_IMPL_INBOX_WORDS * sizeof(uint64_t);
}

static ccomm_status_t keyed_chunk_open(cc_set_t *set, ccomm_memory_kind_t kind, size_t bytes,
                                       const void *contents, cc_keyed_chunk_t *keyed)
{
    cc_comm_t *comm = set->comm;
    ccomm_status_t status = (keyed == &set->inboxes ? cc_arena_alloc_state : cc_arena_alloc)(
        &comm->arenas[kind], bytes, contents, cc_deadline_after(comm->setup_timeout),
        &keyed->chunk);
    if (status != CCOMM_OK)
        return status;
    return cc_region_open_private(comm->context, keyed->chunk.buffer, keyed->chunk.address, bytes,
                                  &keyed->region);
}

static void keyed_chunk_close(cc_set_t *set, cc_keyed_chunk_t *keyed, uint64_t deadline,
                              cc_usage_t usage)
{
    cc_arena_free(&keyed->chunk,
                  cc_region_close(set->comm->context, &keyed->region, deadline, usage));
}

/*
 * Closes the parts that write to the peer. It fails if that lost transfers, but closes them all the
 * same.
 */
static ccomm_status_t close_outward(cc_set_t *set, uint64_t deadline, cc_usage_t usage)
{
    bool dropped = atomic_exchange(&set->has_dropped_work, false);
    set->usage |= cc_port_set_close(set->ports, deadline, &dropped);
    set->ports = NULL;
    usage |= set->usage;
    cc_region_close(set->comm->context, &set->peer_inboxes, deadline, usage);
    cc_region_close(set->comm->context, &set->peer_buffer, deadline, usage);
    keyed_chunk_close(set, &set->send_buffer, deadline, usage);
    cc_arena_free(&set->fifos, usage);
    if (!dropped || !cc_comm_expects_delivery(&set->states))
        return CCOMM_OK;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank %d has closed the %s that starts at %s, but its last transfers with rank "
                   "%d had not finished, and may be lost: end every batch, and flush or wait for "
                   "the ticket before you close or destroy",
                   set->comm->rank, set->arguments.type->name,
                   cc_identity_text(set->states.identity).text, set->states.identity.peer);
}

/* The caller closes the handle. */
static void set_free(cc_set_t *set, cc_usage_t usage)
{
    /* A port's transfers never name this end's own inboxes or receive buffer. */
    usage |= set->usage & CC_KERNELS_PENDING;
    cc_engine_free_queues(set);
    cc_failure_keep(&set->comm->dropped, close_outward(set, 0, usage));
    uint64_t deadline = cc_deadline_after(CC_CLOSE_GRACE);
    cc_usage_t inboxes_usage =
        cc_region_close(set->comm->context, &set->inboxes.region, deadline, usage);
    /*
     * A kernel with a stale handle may still poll its inbox, so the inboxes are quarantined with
     * the states. They usually lie right behind the states, and then share their record.
     */
    bool quarantines = set->states.is_poisoned && inboxes_usage == CC_IDLE;
    keyed_chunk_close(set, &set->receive_buffer, deadline, usage);
    /* A kernel's fault is put into words now, while these states can still explain it. */
    pthread_mutex_lock(&set->comm->lock);
    cc_comm_collect_fault(set->comm);
    pthread_mutex_unlock(&set->comm->lock);
    cc_states_close(&set->states, usage | set->usage);
    if (quarantines)
        cc_arena_quarantine(&set->inboxes.chunk);
    else
        cc_arena_free(&set->inboxes.chunk, inboxes_usage);
    pthread_mutex_destroy(&set->handlers_lock);
    free(set);
}

static void close_handlers(cc_resource_t *resource)
{
    cc_set_t *set = CC_CONTAINER(resource, cc_set_t, resource);
    cc_failure_keep(&set->comm->dropped, cc_handlers_close(set, 0));
}

static void destroy(cc_resource_t *resource)
{
    cc_set_t *set = CC_CONTAINER(resource, cc_set_t, resource);
    cc_handle_close(set->handle);
    set_free(set, CC_KERNELS_PENDING);
}

static void free_those_closed_by_peers(cc_comm_t *comm)
{
    CC_LIST_EACH (node, &comm->deferred_free) {
        cc_set_t *set = CC_CONTAINER(node, cc_set_t, resource.node);
        if (cc_states_peer_closed(&set->states)) {
            cc_list_remove(node);
            set_free(set, CC_IDLE);
        }
    }
}

/* The first step of closing. free_those_closed_by_peers() takes the second. */
static void defer_free(cc_set_t *set, cc_failure_t *failure)
{
    cc_usage_t kernels = set->usage & CC_KERNELS_PENDING;
    if (kernels != CC_IDLE)
        cc_states_stop(&set->states, false);
    cc_failure_keep(failure, close_outward(set, cc_deadline_after(CC_CLOSE_GRACE), kernels));
    if (kernels != CC_IDLE)
        cc_states_stop(&set->states, true);
    /*
     * A copy or a kernel that is still queued could signal the peer, which must then keep its
     * inboxes.
     */
    bool may_write = set->usage != CC_IDLE;
    cc_states_announce_close(&set->states, set->peer_number, may_write);
    set->handle = NULL;
    cc_states_mark_closed(&set->states, kernels);
    cc_list_append(&set->comm->deferred_free, &set->resource.node);
}

static ccomm_status_t choose_kind(cc_set_t *set, const cc_connection_t *connection)
{
    ccomm_channel_config_t *config = &set->config;
    if (config->kind == CCOMM_CHANNEL_AUTO)
        config->kind = connection->mappable ? CCOMM_CHANNEL_MEMORY : CCOMM_CHANNEL_PORT;
    if (connection->mixed && connection->same_node)
        config->signal_memory = config->buffer_memory = CCOMM_MEMORY_HOST;
    if (cc_set_is_port(set))
        return cc_connection_check_linked(connection);
    if (cc_connection_check_mappable(connection) != CCOMM_OK)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s; open port channels instead", ccomm_last_error());
    return CCOMM_OK;
}

static ccomm_status_t open_states(cc_set_t *set, const cc_connection_t *connection)
{
    cc_identity_t identity = {.peer = (uint16_t)connection->peer};
    identity.type = cc_set_is_port(set) ? CC_TYPE_PORT : CC_TYPE_MEMORY;
    if (set->buffer_bytes)
        identity.type =
            set->arguments.type->kind == CC_KIND_PIPE_SET ? CC_TYPE_PIPE : CC_TYPE_PACKETS;
    if (cc_set_is_port(set))
        identity.link = (uint8_t)cc_endpoint_link(connection->endpoints[0]);
    return cc_states_open(set->comm, identity, (uint32_t)set->config.count, counter_start(set),
                          &set->states);
}

static ccomm_status_t offer_inboxes(cc_set_t *set, cc_connection_t *connection, cc_writer_t *offer)
{
    uint64_t *counts = NULL;
    if (counter_start(set) != 0) {
        counts = calloc(1, inboxes_bytes(set));
        if (!counts)
            return cc_fail_no_memory("channels");
        for (size_t i = 0; i < inboxes_bytes(set) / sizeof *counts; i++)
            if (i % CCOMM_IMPL_INBOX_WORDS < CCOMM_IMPL_MAILBOX_WORD)
                counts[i] = counter_start(set);
    }
    ccomm_status_t status =
        keyed_chunk_open(set, set->config.signal_memory, inboxes_bytes(set), counts, &set->inboxes);
    free(counts);
    if (status != CCOMM_OK)
        return status;
    set->inboxes.region.holds_signals = true;
    return cc_region_export(connection, &set->inboxes.region, offer);
}

static ccomm_status_t offer_buffers(cc_set_t *set, cc_connection_t *connection, cc_writer_t *offer)
{
    size_t bytes = set->buffer_bytes * (size_t)set->config.count;
    ccomm_status_t status =
        keyed_chunk_open(set, set->config.buffer_memory, bytes, NULL, &set->receive_buffer);
    if (status == CCOMM_OK && cc_set_is_port(set))
        status = keyed_chunk_open(set, set->config.buffer_memory, bytes, NULL, &set->send_buffer);
    if (status == CCOMM_OK && cc_set_is_port(set))
        cc_region_register(connection, &set->send_buffer.region);
    return status == CCOMM_OK ? cc_region_export(connection, &set->receive_buffer.region, offer)
                              : status;
}

static ccomm_status_t offer_ports(cc_set_t *set, cc_connection_t *connection, cc_writer_t *offer)
{
    cc_comm_t *comm = set->comm;
    uint32_t depth = (uint32_t)set->config.ring_depth;
    ccomm_status_t status = cc_arena_alloc(&comm->arenas[CCOMM_MEMORY_HOST],
                                           (size_t)set->config.count * cc_fifo_bytes(depth), NULL,
                                           CCOMM_NEVER, &set->fifos);
    if (status != CCOMM_OK)
        return status;
    cc_port_set_params_t params = {
        connection,        &set->states, (void *)set->fifos.host, depth, set->config.own_queue != 0,
        counter_start(set)};
    return cc_port_set_open(&params, offer, &set->ports);
}

static ccomm_status_t set_offer(cc_request_t *request, cc_connection_t *connection,
                                cc_writer_t *offer)
{
    cc_set_t *set = (cc_set_t *)request;
    free_those_closed_by_peers(set->comm);
    set->remote_owner = connection->owner;
    ccomm_status_t status = choose_kind(set, connection);
    if (status == CCOMM_OK)
        status = cc_engine_prepare(set->comm->context);
    if (status == CCOMM_OK)
        status = cc_handle_open(set->arguments.type->kind, set->comm->handle, set, &set->handle);
    if (status == CCOMM_OK)
        status = open_states(set, connection);
    if (status != CCOMM_OK)
        return status;

    cc_write_u32(offer, set->config.kind);
    cc_write_u32(offer, (uint32_t)set->config.count);
    cc_write_u64(offer, set->arguments.bytes);
    cc_write_u64(offer, counter_start(set));
    cc_write_u32(offer, set->states.identity.number);
    status = offer_inboxes(set, connection, offer);
    if (status == CCOMM_OK && set->buffer_bytes)
        status = offer_buffers(set, connection, offer);
    if (status == CCOMM_OK && cc_set_is_port(set))
        status = offer_ports(set, connection, offer);
    return status;
}

static ccomm_status_t check_agreement(const cc_set_t *set, int peer, cc_reader_t *offer)
{
    uint32_t kind = cc_read_u32(offer);
    uint32_t count = cc_read_u32(offer);
    uint64_t bytes = cc_read_u64(offer);
    uint64_t start = cc_read_u64(offer);
    int rank = set->comm->rank;
    if (offer->failed || kind > CCOMM_CHANNEL_PORT)
        return cc_fail_malformed(peer);
    if (kind != set->config.kind || count != (uint32_t)set->config.count)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d asks for %d %s, and rank %d for %" PRIu32
                       " %s: give both ends of the %s the same kind and count",
                       rank, set->config.count, kind_names[set->config.kind], peer, count,
                       kind_names[kind], set->arguments.type->name);
    if (bytes != set->arguments.bytes)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d asks for a %s of %zu bytes, and rank %d for one of %" PRIu64
                       ": give both ends the same size",
                       rank, set->arguments.type->name, set->arguments.bytes, peer, bytes);
    if (start != counter_start(set))
        return cc_fail(CCOMM_ERR_MISMATCH, "ranks %d and %d differ in CCOMM_COUNTER_START", rank,
                       peer);
    return CCOMM_OK;
}

static ccomm_status_t accept_region(cc_set_t *set, cc_connection_t *connection, cc_reader_t *offer,
                                    const cc_keyed_chunk_t *mine, cc_region_t *theirs)
{
    ccomm_status_t status = cc_region_import(connection, offer, !cc_set_is_port(set), theirs);
    if (status == CCOMM_OK && (theirs->bytes != mine->region.bytes || theirs->misalignment))
        return cc_fail_malformed(connection->peer);
    return status;
}

static ccomm_status_t set_accept(cc_request_t *request, cc_connection_t *connection,
                                 cc_reader_t *offer)
{
    cc_set_t *set = (cc_set_t *)request;
    ccomm_status_t status = check_agreement(set, connection->peer, offer);
    set->peer_number = cc_read_u32(offer);
    if (status == CCOMM_OK)
        status = accept_region(set, connection, offer, &set->inboxes, &set->peer_inboxes);
    if (status == CCOMM_OK && set->buffer_bytes)
        status = accept_region(set, connection, offer, &set->receive_buffer, &set->peer_buffer);
    if (status == CCOMM_OK && cc_set_is_port(set))
        status = cc_port_set_start(set->ports, offer, &set->peer_inboxes);
    return status;
}

static void set_commit(cc_request_t *request)
{
    cc_set_t *set = (cc_set_t *)request;
    cc_list_append(&set->comm->resources, &set->resource.node);
    memcpy(set->arguments.output, &set->handle, sizeof set->handle);
}

static void set_discard(cc_request_t *request, bool peer_may_use)
{
    cc_set_t *set = (cc_set_t *)request;
    cc_handle_close(set->handle);
    if (peer_may_use)
        defer_free(set, &(cc_failure_t){0});
    else
        set_free(set, CC_IDLE);
}

#define SET_OPS(objects, order)                                                             \
    &(const cc_request_ops_t){&(const cc_request_kind_t){objects, "opens", "opens", order}, \
                              set_offer, set_accept, set_commit, set_discard}

static const cc_set_type_t channel_set_type = {CC_KIND_CHANNEL_SET, SET_OPS("channel sets", 20),
                                               "channel set"};
static const cc_set_type_t packet_buffer_type = {CC_KIND_PACKET_BUFFER,
                                                 SET_OPS("packet buffers", 30), "packet buffer"};
static const cc_set_type_t pipe_set_type = {CC_KIND_PIPE_SET, SET_OPS("pipes", 50), "pipe"};

static ccomm_status_t resolve_config(const cc_settings_t *settings,
                                     const ccomm_channel_config_t *given,
                                     ccomm_channel_config_t *config)
{
    ccomm_status_t status = cc_sized_read("ccomm_channel_config_t", given, config, sizeof *config);
    if (status != CCOMM_OK)
        return status;
    config->count = config->count ? config->count : 1;
    int depth = config->ring_depth ? config->ring_depth : (int)settings->ring_depth;
    config->ring_depth = depth;
    if ((unsigned)config->kind > CCOMM_CHANNEL_PORT)
        return cc_fail(CCOMM_ERR_INVALID, "kind %d is not a ccomm_channel_kind_t",
                       (int)config->kind);
    if (config->count < 0 || config->count > CCOMM_MAX_SET_CHANNELS)
        return cc_fail(config->count < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "count is %d: give 1 to %d channels, and open more sets for more",
                       config->count, CCOMM_MAX_SET_CHANNELS);
    if (depth < 2 || depth > CCOMM_MAX_RING_DEPTH || (depth & (depth - 1)) != 0)
        return cc_fail(depth > CCOMM_MAX_RING_DEPTH ? CCOMM_ERR_LIMIT : CCOMM_ERR_INVALID,
                       "ring_depth is %d: give a power of two from 2 to %d", depth,
                       CCOMM_MAX_RING_DEPTH);
    if ((unsigned)config->signal_memory > CCOMM_MEMORY_HOST ||
        (unsigned)config->buffer_memory > CCOMM_MEMORY_HOST)
        return cc_fail(CCOMM_ERR_INVALID,
                       "signal_memory or buffer_memory is not a ccomm_memory_kind_t");
    return CCOMM_OK;
}

static ccomm_status_t make_set(cc_comm_t *comm, const void *given, cc_request_t **request)
{
    const cc_set_arguments_t *arguments = given;
    if (!arguments->output)
        return cc_fail(CCOMM_ERR_INVALID, "the pointer to the %s is null", arguments->type->name);
    if (arguments->count_is_required && arguments->config->count == 0)
        return cc_fail(CCOMM_ERR_INVALID, "count is 0: give 1 to %d channels",
                       CCOMM_MAX_SET_CHANNELS);
    cc_set_t *set = calloc(1, sizeof *set);
    if (!set)
        return cc_fail_no_memory("channels");
    set->request.ops = arguments->type->request_ops;
    set->resource.destroy = destroy;
    set->resource.before_destroy = close_handlers;
    set->comm = comm;
    set->arguments = *arguments;
    ccomm_status_t status =
        resolve_config(&comm->context->settings, arguments->config, &set->config);
    if (status == CCOMM_OK && arguments->measure)
        status = arguments->measure(arguments->bytes, set->config.count, &set->buffer_bytes);
    if (status != CCOMM_OK) {
        free(set);
        return status;
    }
    pthread_mutex_init(&set->handlers_lock, NULL);
    *request = &set->request;
    return CCOMM_OK;
}

/* Like cc_handle_use(), with the checks that every getter of a kernel's handle needs. */
static ccomm_status_t use_for_kernel(const char *function, const void *handle, cc_kind_t kind,
                                     int layout_version, const void *output, cc_set_t **set)
{
    if (!output)
        return cc_fail(CCOMM_ERR_INVALID, "%s: the pointer to the handle is null", function);
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    *set = cc_handle_use_in(function, handle, kind);
    return *set ? CCOMM_OK : CCOMM_ERR_INVALID;
}

static ccomm_status_t close_set(const char *function, const void *handle, cc_kind_t kind)
{
    if (cc_handle_needs_no_close(handle, kind))
        return CCOMM_OK;
    cc_set_t *set = cc_handle_take_in(function, handle, kind);
    if (!set)
        return CCOMM_ERR_INVALID;
    cc_handle_await_sole(handle);
    cc_failure_t failure = {0};
    cc_failure_keep(&failure, cc_handlers_close(set, cc_deadline_after(CC_CLOSE_GRACE)));
    cc_comm_t *comm = set->comm;
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_remove(&set->resource.node);
    defer_free(set, &failure);
    free_those_closed_by_peers(comm);
    pthread_mutex_unlock(&comm->setup_lock);
    cc_handle_close(handle);
    return cc_failure_raise(&failure);
}

ccomm_status_t cc_set_make_channels(cc_comm_t *comm, const ccomm_channel_config_t *config,
                                    ccomm_channel_set_t **output, cc_request_t **request)
{
    cc_set_arguments_t arguments = {&channel_set_type, config, .output = output};
    return make_set(comm, &arguments, request);
}

ccomm_status_t ccomm_setup_channels(ccomm_setup_t *setup, int peer,
                                    const ccomm_channel_config_t *config, ccomm_channel_set_t **set)
{
    cc_set_arguments_t arguments = {.type = &channel_set_type, .config = config, .output = set};
    return cc_setup_post(__func__, setup, peer, make_set, &arguments);
}

static ccomm_status_t post_kind(const char *function, ccomm_setup_t *setup, int peer,
                                ccomm_channel_kind_t kind, int count, ccomm_channel_set_t **set)
{
    ccomm_channel_config_t config = {sizeof config, kind, .count = count};
    cc_set_arguments_t arguments = {&channel_set_type, &config, .output = set,
                                    .count_is_required = true};
    return cc_setup_post(function, setup, peer, make_set, &arguments);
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

ccomm_status_t ccomm_channel_set_handle_versioned(ccomm_channel_set_t *handle, int index,
                                                  int layout_version, ccomm_channel_t *channel)
{
    cc_set_t *set;
    ccomm_status_t status = use_for_kernel("ccomm_channel_set_handle", handle, CC_KIND_CHANNEL_SET,
                                           layout_version, channel, &set);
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
    return close_set(__func__, set, CC_KIND_CHANNEL_SET);
}

enum {
    /* A buffer has two halves, in each of which the flags take as much room as the payload. */
    BUFFER_BYTES_PER_BYTE = 4
};

static ccomm_status_t measure_packets(size_t bytes, int count, size_t *buffer_bytes)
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
    cc_set_arguments_t arguments = {&packet_buffer_type, config, bytes, measure_packets,
                                    .output = buffer};
    return cc_setup_post(__func__, setup, peer, make_set, &arguments);
}

ccomm_status_t ccomm_packet_buffer_handle_versioned(ccomm_packet_buffer_t *handle,
                                                    int layout_version, ccomm_packets_t *packets)
{
    cc_set_t *set;
    ccomm_status_t status = use_for_kernel("ccomm_packet_buffer_handle", handle,
                                           CC_KIND_PACKET_BUFFER, layout_version, packets, &set);
    if (status != CCOMM_OK)
        return status;
    bool port = cc_set_is_port(set);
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
    return close_set(__func__, buffer, CC_KIND_PACKET_BUFFER);
}

static uint32_t capacity_for(size_t bytes)
{
    uint32_t capacity = CCOMM_PIPE_TILE_BYTES;
    while (capacity < bytes)
        capacity *= 2;
    return capacity;
}

static ccomm_status_t measure_pipe(size_t bytes, int count, size_t *buffer_bytes)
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
    cc_set_arguments_t arguments = {&pipe_set_type, config, capacity, measure_pipe, .output = set};
    return cc_setup_post(__func__, setup, peer, make_set, &arguments);
}

ccomm_status_t ccomm_pipe_set_handle_versioned(ccomm_pipe_set_t *handle, int layout_version,
                                               ccomm_pipe_t *pipe)
{
    cc_set_t *set;
    ccomm_status_t status = use_for_kernel("ccomm_pipe_set_handle", handle, CC_KIND_PIPE_SET,
                                           layout_version, pipe, &set);
    if (status != CCOMM_OK)
        return status;
    bool port = cc_set_is_port(set);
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
    return close_set(__func__, set, CC_KIND_PIPE_SET);
}
