/*
 * Meshes. A mesh is a channel set to every rank and an import of every rank's region, with two
 * tables in which kernels look those up. The file has three parts: the tables, the set-up request
 * for one peer, and the public functions. The set-up lock guards every mesh.
 *
 * The offer to a peer carries the region and the channels together. It guesses that if the peer can
 * be mapped, its region can be too. If either end then finds otherwise, the pair retries the
 * exchange with ports in place of memory channels.
 */
#include "channels/mesh.h"

#include <stdlib.h>

#include "base/handle.h"
#include "base/sized.h"
#include "channels/set.h"
#include "core/connection.h"
#include "core/errors.h"
#include "core/memory.h"
#include "core/setup.h"

enum {
    FULL_DEPTH_CHANNELS = 8,
    LEAST_SHRUNK_DEPTH = 64,
};

/* The channels to every rank, which several meshes can share. The communicator owns the sets. */
typedef struct cc_mesh_channels {
    cc_resource_t resource;
    size_t users;
    /* Tells them from the channels of the communicator's other meshes. */
    uint32_t number;
    ccomm_mesh_config_t config;
    ccomm_peers_t peers; /* The kernels' handle, which lacks only the refs. */
    cc_arena_chunk_t table;
    ccomm_impl_peer_row_t *rows; /* The host's copy of `table`. */
    struct cc_mesh_peer {
        ccomm_channel_set_t *set;
        uint32_t their_number; /* That rank's `number` for these channels. */
    } by_rank[];
} cc_mesh_channels_t;

typedef struct cc_mesh {
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    cc_mesh_channels_t *channels;
    cc_arena_chunk_t table;
    ccomm_ref_t *refs; /* The host's copy of `table`. */

    /* These four are used only while the mesh's batch runs. */
    bool borrows_channels; /* It shares the channels of an earlier mesh. */
    int unaccepted;        /* How many peers' offers have yet to be accepted. */
    int unconcluded;       /* How many requests have yet to be committed or discarded. */
    ccomm_mesh_t **output;

    ccomm_memory_t *regions[]; /* Indexed by rank. The communicator owns the imports. */
} cc_mesh_t;

static size_t row_count(const cc_mesh_channels_t *channels)
{
    const ccomm_peers_t *peers = &channels->peers;
    return (size_t)peers->size + (peers->node_count > 1 ? peers->local_size : 0);
}

/*
 * Fills in each rank's node and local rank. It is a counting sort by node, which leaves the ranks
 * of each node in order.
 */
static void locate_ranks(const cc_comm_t *comm, ccomm_impl_peer_row_t *rows, ccomm_peers_t *peers)
{
    for (uint32_t rank = 0; rank < peers->size; rank++) {
        uint32_t node = (uint32_t)cc_bootstrap_node(comm->bootstrap, (int)rank);
        rows[rank].node = node;
        rows[rank].local_rank = rows[node].node_start++;
        if (node >= peers->node_count)
            peers->node_count = node + 1;
    }
    peers->node = rows[peers->rank].node;
    peers->local_rank = rows[peers->rank].local_rank;
    peers->local_size = rows[peers->node].node_start;

    for (uint32_t node = 0, start = 0; node < peers->node_count; node++) {
        uint32_t ranks = rows[node].node_start;
        rows[node].node_start = start;
        start += ranks;
    }
    for (uint32_t rank = 0; rank < peers->size; rank++)
        rows[rows[rows[rank].node].node_start + rows[rank].local_rank].by_node = rank;
}

static void channels_free(cc_mesh_channels_t *channels, cc_usage_t usage)
{
    cc_arena_free(&channels->table, usage);
    free(channels->rows);
    free(channels);
}

static void destroy_channels(cc_resource_t *resource)
{
    channels_free(CC_CONTAINER(resource, cc_mesh_channels_t, resource), CC_KERNELS_PENDING);
}

static cc_mesh_channels_t *channels_new(cc_comm_t *comm)
{
    size_t size = (size_t)comm->size;
    cc_mesh_channels_t *channels = calloc(1, sizeof *channels + size * sizeof *channels->by_rank);
    ccomm_impl_peer_row_t *rows = calloc(2 * size, sizeof *rows);
    if (!channels || !rows) {
        free(channels);
        free(rows);
        return NULL;
    }
    channels->resource.destroy = destroy_channels;
    channels->number = ++comm->mesh_channels_made;
    channels->rows = rows;
    channels->peers = (ccomm_peers_t){.rank = (uint32_t)comm->rank,
                                      .size = (uint32_t)size,
                                      .layout_version = CCOMM_LAYOUT_VERSION};
    locate_ranks(comm, rows, &channels->peers);
    return channels;
}

static void mesh_free(cc_mesh_t *mesh, cc_usage_t usage)
{
    cc_arena_free(&mesh->table, usage);
    free(mesh->refs);
    free(mesh);
}

static void destroy_mesh(cc_resource_t *resource)
{
    cc_mesh_t *mesh = CC_CONTAINER(resource, cc_mesh_t, resource);
    cc_handle_close(mesh->handle);
    mesh_free(mesh, CC_KERNELS_PENDING);
}

/*
 * Runs when this rank closes a region. Kernels then find the region empty, so their transfers are
 * refused and their stores land in the sink.
 */
static void clear_own_region(cc_resource_t *resource, const void *memory)
{
    cc_mesh_t *mesh = CC_CONTAINER(resource, cc_mesh_t, resource);
    const ccomm_peers_t *peers = &mesh->channels->peers;
    if (mesh->regions[peers->rank] != memory)
        return;
    mesh->regions[peers->rank] = NULL;
    mesh->refs[peers->rank].bytes = 0;
    mesh->refs[peers->size + peers->local_rank].bytes = 0;
    /* A write that misses its deadline is still queued, and lands before any later one. */
    cc_arena_write(&mesh->table, mesh->refs, row_count(mesh->channels) * sizeof *mesh->refs,
                   cc_deadline_after(CC_CLOSE_GRACE));
}

static void channels_close(cc_mesh_channels_t *channels)
{
    cc_list_remove(&channels->resource.node);
    cc_arena_quarantine(&channels->table);
    channels_free(channels, CC_IDLE);
}

/* Frees a mesh that never reached its user. */
static void discard_mesh(cc_mesh_t *mesh)
{
    /* If this leaves borrowed channels without users, they stay until the communicator goes. */
    if (mesh->borrows_channels)
        mesh->channels->users--;
    else if (mesh->channels)
        channels_free(mesh->channels, CC_IDLE);
    cc_handle_close(mesh->handle);
    mesh_free(mesh, CC_IDLE);
}

/*
 * Gives a mesh that has no regions and is in no list. Without `channels`, it gets new ones that
 * have no sets yet.
 */
static ccomm_status_t mesh_new(cc_comm_t *comm, cc_mesh_channels_t *channels, cc_mesh_t **made)
{
    size_t size = (size_t)comm->size;
    cc_mesh_t *mesh = calloc(1, sizeof *mesh + size * sizeof(ccomm_memory_t *));
    if (!mesh)
        return cc_fail_no_memory("a mesh");
    mesh->resource.destroy = destroy_mesh;
    mesh->resource.on_region_closed = clear_own_region;
    mesh->comm = comm;
    mesh->borrows_channels = channels != NULL;
    mesh->channels = channels ? channels : channels_new(comm);
    if (mesh->channels)
        mesh->channels->users++;
    mesh->refs = calloc(2 * size, sizeof *mesh->refs);
    ccomm_status_t status = mesh->channels && mesh->refs
                                ? cc_handle_open(CC_KIND_MESH, comm->handle, mesh, &mesh->handle)
                                : cc_fail_no_memory("a mesh");
    if (status == CCOMM_OK)
        *made = mesh;
    else
        discard_mesh(mesh);
    return status;
}

/* Appends this node's ranks to the tables once more, numbered as if they were the whole mesh. */
static void repeat_own_node(cc_mesh_t *mesh)
{
    const ccomm_peers_t *peers = &mesh->channels->peers;
    ccomm_impl_peer_row_t *rows = mesh->channels->rows;
    for (uint32_t local = 0; local < peers->local_size; local++) {
        uint32_t rank = rows[rows[peers->node].node_start + local].by_node;
        mesh->refs[peers->size + local] = mesh->refs[rank];
        if (!mesh->borrows_channels)
            rows[peers->size + local] =
                (ccomm_impl_peer_row_t){rows[rank].channel, .local_rank = local, .by_node = local};
    }
}

static ccomm_status_t upload(cc_comm_t *comm, const void *contents, size_t bytes,
                             cc_arena_chunk_t *table)
{
    cc_arena_free(table, CC_IDLE);
    return cc_arena_alloc_state(&comm->arenas[CCOMM_MEMORY_DEVICE], bytes, contents,
                                cc_deadline_after(comm->setup_timeout), table);
}

/* Copies the refs to the device, and the rows too unless they are borrowed. It can be repeated. */
static ccomm_status_t upload_tables(cc_mesh_t *mesh)
{
    cc_mesh_channels_t *channels = mesh->channels;
    size_t count = row_count(channels);
    repeat_own_node(mesh);
    ccomm_status_t status = cc_comm_open_sink(mesh->comm);
    if (status == CCOMM_OK)
        status = upload(mesh->comm, mesh->refs, count * sizeof *mesh->refs, &mesh->table);
    if (status != CCOMM_OK || mesh->borrows_channels)
        return status;
    status = upload(mesh->comm, channels->rows, count * sizeof *channels->rows, &channels->table);
    channels->peers.rows = (const void *)channels->table.address;
    channels->peers.channels = channels->rows[0].channel.count;
    return status;
}

/* Leaves every region empty for any kernel that still has the mesh's handle. */
static void quarantine_refs(cc_mesh_t *mesh)
{
    size_t count = row_count(mesh->channels);
    for (size_t i = 0; i < count; i++)
        mesh->refs[i] = (ccomm_ref_t){cc_comm_sink(mesh->comm), .owner = mesh->refs[i].owner};
    if (cc_arena_write(&mesh->table, mesh->refs, count * sizeof *mesh->refs,
                       cc_deadline_after(CC_CLOSE_GRACE)) == CCOMM_OK)
        cc_arena_quarantine(&mesh->table);
    else
        cc_arena_free(&mesh->table, CC_TRANSFERS_PENDING);
}

typedef struct peer_request {
    cc_request_t request;
    cc_mesh_t *mesh;
    int peer;
    cc_memory_t *import;
    cc_request_t *set; /* Null if the mesh borrows its channels. */
} peer_request_t;

static bool is_with_self(const peer_request_t *peer_request)
{
    return peer_request->peer == peer_request->mesh->comm->rank;
}

static ccomm_channel_kind_t choose_kind(const peer_request_t *peer_request,
                                        const cc_connection_t *connection)
{
    ccomm_channel_kind_t asked = peer_request->mesh->channels->config.kind;
    /*
     * This rank's own region is no import, and only a link that uses mappings can reach such a
     * region as the remote end.
     */
    if (is_with_self(peer_request) && asked == CCOMM_CHANNEL_PORT &&
        (connection->endpoint_count == 0 ||
         !cc_endpoint_has(connection->endpoints[0], CC_LINK_USES_MAPPINGS)))
        return CCOMM_CHANNEL_MEMORY;
    if (asked != CCOMM_CHANNEL_AUTO)
        return asked;
    return connection->mappable && !peer_request->request.retry ? CCOMM_CHANNEL_MEMORY
                                                                : CCOMM_CHANNEL_PORT;
}

static ccomm_status_t make_set(peer_request_t *peer_request, ccomm_channel_kind_t kind)
{
    cc_mesh_channels_t *channels = peer_request->mesh->channels;
    const ccomm_mesh_config_t *asked = &channels->config;
    ccomm_channel_config_t config = {
        .struct_size = sizeof config,
        .kind = kind,
        .count = asked->channels,
        .ring_depth = asked->ring_depth,
        .signal_memory =
            kind == CCOMM_CHANNEL_PORT ? asked->port_signal_memory : asked->mem_signal_memory,
        .own_queue = asked->own_queue,
    };
    if (peer_request->set)
        peer_request->set->ops->discard(peer_request->set, false);
    peer_request->set = NULL;
    return cc_set_make_channels(peer_request->mesh->comm, &config,
                                &channels->by_rank[peer_request->peer].set, &peer_request->set);
}

static ccomm_status_t offer_region(peer_request_t *peer_request, cc_connection_t *connection,
                                   cc_writer_t *offer)
{
    const cc_mesh_t *mesh = peer_request->mesh;
    const ccomm_memory_t *own = is_with_self(peer_request) ? NULL : mesh->regions[mesh->comm->rank];
    cc_write_u32(offer, mesh->borrows_channels);
    cc_write_u32(offer, mesh->channels->number);
    cc_write_u32(offer, mesh->channels->config.kind);
    cc_write_u32(offer, own != NULL);
    return own ? cc_memory_offer("the mesh's region", own, connection, offer) : CCOMM_OK;
}

static ccomm_status_t mesh_offer(cc_request_t *request, cc_connection_t *connection,
                                 cc_writer_t *offer)
{
    peer_request_t *peer_request = (peer_request_t *)request;
    ccomm_status_t status =
        request->retry ? CCOMM_OK : offer_region(peer_request, connection, offer);
    if (status != CCOMM_OK || peer_request->mesh->borrows_channels)
        return status;
    status = make_set(peer_request, choose_kind(peer_request, connection));
    return status == CCOMM_OK ? peer_request->set->ops->offer(peer_request->set, connection, offer)
                              : status;
}

static ccomm_status_t check_agreement(peer_request_t *peer_request, cc_reader_t *offer)
{
    const cc_mesh_t *mesh = peer_request->mesh;
    struct cc_mesh_peer *peer_channels = &mesh->channels->by_rank[peer_request->peer];
    bool borrows = cc_read_u32(offer) != 0;
    uint32_t number = cc_read_u32(offer);
    uint32_t kind = cc_read_u32(offer);
    int rank = mesh->comm->rank;
    if (offer->failed)
        return cc_fail_malformed(peer_request->peer);
    if (borrows != mesh->borrows_channels)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d creates a mesh, and rank %d shares a region over one: make these "
                       "calls in the same order on all ranks",
                       borrows ? rank : peer_request->peer, borrows ? peer_request->peer : rank);
    if (borrows && number != peer_channels->their_number)
        return cc_fail(
            CCOMM_ERR_MISMATCH,
            "ranks %d and %d share regions over different meshes: give both the same one", rank,
            peer_request->peer);
    if (kind != mesh->channels->config.kind)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "ranks %d and %d ask for different kinds of channel: give all ranks of a "
                       "mesh the same `kind`",
                       rank, peer_request->peer);
    if (!borrows)
        peer_channels->their_number = number;
    return CCOMM_OK;
}

static ccomm_status_t accept_region(peer_request_t *peer_request, cc_connection_t *connection,
                                    cc_reader_t *offer)
{
    ccomm_ref_t *ref = &peer_request->mesh->refs[peer_request->peer];
    ccomm_status_t status = check_agreement(peer_request, offer);
    if (status != CCOMM_OK)
        return status;
    if (!cc_read_u32(offer)) {
        ref->owner = connection->owner;
        return CCOMM_OK;
    }
    status = cc_memory_import(connection, offer, false, &peer_request->import);
    if (status == CCOMM_OK)
        *ref = cc_memory_ref(peer_request->import);
    return status;
}

/* Checks that the channels can reach the peer's region, and asks for a retry if ports would. */
static ccomm_status_t check_reach(peer_request_t *peer_request)
{
    const cc_mesh_t *mesh = peer_request->mesh;
    if (!peer_request->import)
        return CCOMM_OK;
    const cc_region_t *region = &peer_request->import->region;
    if (mesh->channels->rows[peer_request->peer].channel.kind == CCOMM_CHANNEL_PORT)
        return region->carried_by ? CCOMM_OK
                                  : cc_fail(CCOMM_ERR_UNSUPPORTED,
                                            "no link carries rank %d's region to rank %d: leave "
                                            "CCOMM_LINK unset, or see the warning in the log",
                                            peer_request->peer, mesh->comm->rank);
    if (region->address)
        return CCOMM_OK;
    if (mesh->borrows_channels || mesh->channels->config.kind == CCOMM_CHANNEL_MEMORY)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "rank %d has memory channels to rank %d, but cannot map its region: take "
                       "that from ccomm_memory_alloc(), or create a mesh for it that may use ports",
                       mesh->comm->rank, peer_request->peer);
    peer_request->request.retry = true;
    return CCOMM_OK;
}

static ccomm_status_t accept_channels(peer_request_t *peer_request, cc_connection_t *connection,
                                      cc_reader_t *offer)
{
    ccomm_status_t status = peer_request->set->ops->accept(peer_request->set, connection, offer);
    if (status == CCOMM_OK)
        peer_request->mesh->channels->rows[peer_request->peer].channel =
            cc_set_channel((cc_set_t *)peer_request->set);
    return status;
}

static ccomm_status_t mesh_accept(cc_request_t *request, cc_connection_t *connection,
                                  cc_reader_t *offer)
{
    peer_request_t *peer_request = (peer_request_t *)request;
    cc_mesh_t *mesh = peer_request->mesh;
    ccomm_status_t status = CCOMM_OK;
    if (!request->retry) {
        mesh->unaccepted--;
        status = accept_region(peer_request, connection, offer);
    }
    if (status == CCOMM_OK && peer_request->set)
        status = accept_channels(peer_request, connection, offer);
    if (status == CCOMM_OK)
        status = check_reach(peer_request);
    /* The tables are uploaded after the last offer, and not in the commit, which cannot fail. */
    return status == CCOMM_OK && mesh->unaccepted == 0 ? upload_tables(mesh) : status;
}

static void mesh_commit(cc_request_t *request)
{
    peer_request_t *peer_request = (peer_request_t *)request;
    cc_mesh_t *mesh = peer_request->mesh;
    cc_list_t *resources = &mesh->comm->resources;
    if (peer_request->set) {
        peer_request->set->ops->commit(peer_request->set);
        cc_handle_set_held_by_mesh(mesh->channels->by_rank[peer_request->peer].set, true);
    }
    if (peer_request->import) {
        cc_handle_set_held_by_mesh(peer_request->import->handle, true);
        cc_list_append(resources, &peer_request->import->resource.node);
        mesh->regions[peer_request->peer] = peer_request->import->handle;
    }
    free(peer_request);
    if (--mesh->unconcluded > 0)
        return;
    if (!mesh->borrows_channels)
        cc_list_append(resources, &mesh->channels->resource.node);
    cc_list_append(resources, &mesh->resource.node);
    *mesh->output = mesh->handle;
}

static void drop(cc_mesh_t *mesh)
{
    if (--mesh->unconcluded == 0)
        discard_mesh(mesh);
}

static void mesh_discard(cc_request_t *request, bool peer_may_use)
{
    peer_request_t *peer_request = (peer_request_t *)request;
    if (peer_request->set)
        peer_request->set->ops->discard(peer_request->set, peer_may_use);
    if (peer_request->import)
        cc_memory_free(peer_request->import, CC_IDLE);
    drop(peer_request->mesh);
    free(peer_request);
}

static const cc_request_kind_t mesh_kind = {"meshes", "opens", "opens", .order = 40};
static const cc_request_ops_t mesh_ops = {&mesh_kind, mesh_offer, mesh_accept, mesh_commit,
                                          mesh_discard};

static ccomm_status_t post_peer_request(cc_mesh_t *mesh, int peer, cc_batch_t *batch)
{
    peer_request_t *peer_request = malloc(sizeof *peer_request);
    if (!peer_request)
        return cc_fail_no_memory("a set-up request");
    *peer_request = (peer_request_t){.request.ops = &mesh_ops, .mesh = mesh, .peer = peer};
    mesh->unconcluded++;
    ccomm_status_t status = cc_batch_add(batch, peer, &peer_request->request);
    /* This set is made only to find a bad config now, before any peer hears of the batch. */
    if (status == CCOMM_OK && !mesh->borrows_channels && is_with_self(peer_request))
        status = make_set(peer_request, mesh->channels->config.kind);
    return status;
}

/* Adds a request for each rank to the batch. It takes over the mesh, also when it fails. */
static ccomm_status_t post_requests(cc_mesh_t *mesh, cc_batch_t *batch)
{
    const cc_comm_t *comm = mesh->comm;
    ccomm_status_t status = CCOMM_OK;
    mesh->unaccepted = comm->size;
    mesh->unconcluded = 1;
    for (int turn = 1; turn <= comm->size && status == CCOMM_OK; turn++)
        status = post_peer_request(mesh, (comm->rank + turn) % comm->size, batch);
    /* After a failure the batch discards the requests, and the last of them frees the mesh. */
    drop(mesh);
    return status;
}

typedef struct arguments {
    ccomm_memory_t *memory;
    const ccomm_mesh_config_t *config;
    ccomm_mesh_t *base_mesh;
    ccomm_mesh_t **output;
} arguments_t;

static ccomm_status_t post(cc_batch_t *batch, const arguments_t *arguments,
                           cc_mesh_channels_t *channels, const ccomm_mesh_config_t *config)
{
    cc_comm_t *comm = cc_batch_comm(batch);
    if (!arguments->output)
        return cc_fail(CCOMM_ERR_INVALID, "the pointer to the new mesh is null");
    ccomm_ref_t own = {0};
    ccomm_status_t status =
        arguments->memory ? cc_memory_check_shareable(comm, arguments->memory, &own) : CCOMM_OK;
    if (status == CCOMM_OK && arguments->memory)
        status = cc_memory_subscribe_resources(arguments->memory, comm);
    cc_mesh_t *mesh;
    if (status == CCOMM_OK)
        status = mesh_new(comm, channels, &mesh);
    if (status != CCOMM_OK)
        return status;
    if (config)
        mesh->channels->config = *config;
    mesh->regions[comm->rank] = arguments->memory;
    mesh->refs[comm->rank] = own;
    mesh->output = arguments->output;
    return post_requests(mesh, batch);
}

/*
 * FIFOs account for most of a mesh's pinned memory and set-up time. More channels share the same
 * traffic, so each gets a shorter FIFO.
 */
static int default_ring_depth(const cc_comm_t *comm, int channels)
{
    int depth = (int)comm->context->settings.ring_depth;
    for (int served = FULL_DEPTH_CHANNELS; served < channels && depth > LEAST_SHRUNK_DEPTH;
         served *= 2)
        depth /= 2;
    return depth;
}

static ccomm_status_t post_creation(cc_batch_t *batch, const void *given)
{
    const arguments_t *arguments = given;
    ccomm_mesh_config_t config;
    ccomm_status_t status =
        cc_sized_read("ccomm_mesh_config_t", arguments->config, &config, sizeof config);
    if (status != CCOMM_OK)
        return status;
    if ((unsigned)config.mem_signal_memory > CCOMM_MEMORY_HOST ||
        (unsigned)config.port_signal_memory > CCOMM_MEMORY_HOST)
        return cc_fail(CCOMM_ERR_INVALID,
                       "mem_signal_memory or port_signal_memory is not a ccomm_memory_kind_t");
    if (config.channels < 0 || config.channels > CCOMM_MAX_SET_CHANNELS)
        return cc_fail(config.channels < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "channels is %d: give 1 to %d, and create more meshes for more",
                       config.channels, CCOMM_MAX_SET_CHANNELS);
    if (config.ring_depth == 0)
        config.ring_depth = default_ring_depth(cc_batch_comm(batch), config.channels);
    return post(batch, arguments, NULL, &config);
}

static ccomm_status_t post_share(cc_batch_t *batch, const void *given)
{
    const arguments_t *arguments = given;
    cc_mesh_t *base_mesh = cc_handle_use_in("`mesh`", arguments->base_mesh, CC_KIND_MESH);
    if (!base_mesh)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status =
        base_mesh->comm == cc_batch_comm(batch)
            ? post(batch, arguments, base_mesh->channels, NULL)
            : cc_fail(CCOMM_ERR_INVALID, "the mesh belongs to another communicator than the batch");
    cc_handle_unuse(arguments->base_mesh);
    return status;
}

ccomm_status_t ccomm_mesh_create(ccomm_comm_t *comm, ccomm_memory_t *memory,
                                 const ccomm_mesh_config_t *config, ccomm_mesh_t **mesh)
{
    return cc_setup_run(__func__, comm, post_creation, &(arguments_t){memory, config, NULL, mesh});
}

ccomm_status_t ccomm_setup_mesh(ccomm_setup_t *setup, ccomm_memory_t *memory,
                                const ccomm_mesh_config_t *config, ccomm_mesh_t **mesh)
{
    return cc_setup_fill(__func__, setup, post_creation,
                         &(arguments_t){memory, config, NULL, mesh});
}

ccomm_status_t cc_mesh_use_comm(const char *function, ccomm_mesh_t *handle, cc_comm_t **comm)
{
    const cc_mesh_t *mesh = cc_handle_use_in(function, handle, CC_KIND_MESH);
    if (!mesh)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_comm_use_in(function, mesh->comm->handle, comm);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_mesh_share(ccomm_mesh_t *handle, ccomm_memory_t *memory, ccomm_mesh_t **shared)
{
    cc_mesh_t *mesh = cc_handle_use(handle, CC_KIND_MESH);
    if (!mesh)
        return CCOMM_ERR_INVALID;
    const void *comm = mesh->comm->handle;
    cc_handle_unuse(handle);
    return cc_setup_run(__func__, comm, post_share, &(arguments_t){memory, NULL, handle, shared});
}

ccomm_status_t ccomm_setup_mesh_share(ccomm_setup_t *setup, ccomm_mesh_t *mesh,
                                      ccomm_memory_t *memory, ccomm_mesh_t **shared)
{
    return cc_setup_fill(__func__, setup, post_share, &(arguments_t){memory, NULL, mesh, shared});
}

ccomm_status_t ccomm_mesh_handle_versioned(ccomm_mesh_t *handle, int layout_version,
                                           ccomm_peers_t *peers)
{
    if (!peers)
        return cc_fail(CCOMM_ERR_INVALID, "ccomm_mesh_handle: `peers` is null");
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    cc_mesh_t *mesh = cc_handle_use_in("ccomm_mesh_handle", handle, CC_KIND_MESH);
    if (!mesh)
        return CCOMM_ERR_INVALID;
    *peers = mesh->channels->peers;
    peers->refs = (const void *)mesh->table.address;
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_mesh_peer_info(ccomm_mesh_t *handle, int rank, ccomm_peer_info_t *info)
{
    cc_mesh_t *mesh = cc_handle_use(handle, CC_KIND_MESH);
    if (!mesh)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_comm_check_rank(mesh->comm, rank);
    if (status == CCOMM_OK) {
        ccomm_peer_info_t full = {
            .channels = mesh->channels->by_rank[rank].set,
            .memory = mesh->regions[rank],
            .bytes = mesh->refs[rank].bytes,
            .kind = (ccomm_channel_kind_t)mesh->channels->rows[rank].channel.kind,
        };
        status = cc_sized_write("ccomm_peer_info_t", &full, sizeof full, info);
    }
    cc_handle_unuse(handle);
    return status;
}

/*
 * Any other failure means that another thread is destroying the communicator, which then closes
 * that part itself.
 */
static void keep_timeout(cc_failure_t *failure, ccomm_status_t status)
{
    if (status == CCOMM_ERR_TIMEOUT)
        cc_failure_keep(failure, status);
}

/* The channels close first, so that ports drain while the regions that they name are still open. */
static void close_parts(const cc_mesh_t *mesh, bool with_channels, cc_failure_t *failure)
{
    for (int rank = 0; with_channels && rank < mesh->comm->size; rank++) {
        ccomm_channel_set_t *set = mesh->channels->by_rank[rank].set;
        cc_handle_set_held_by_mesh(set, false);
        keep_timeout(failure, ccomm_channel_set_close(set));
    }
    for (int rank = 0; rank < mesh->comm->size; rank++) {
        if (rank == mesh->comm->rank)
            continue;
        cc_handle_set_held_by_mesh(mesh->regions[rank], false);
        keep_timeout(failure, ccomm_memory_close(mesh->regions[rank]));
    }
}

ccomm_status_t ccomm_mesh_close(ccomm_mesh_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_MESH))
        return CCOMM_OK;
    cc_mesh_t *mesh = cc_handle_take(handle, CC_KIND_MESH);
    if (!mesh)
        return CCOMM_ERR_INVALID;
    cc_handle_await_sole(handle);
    cc_comm_t *comm = mesh->comm;
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_remove(&mesh->resource.node);
    quarantine_refs(mesh);
    bool last = --mesh->channels->users == 0;
    pthread_mutex_unlock(&comm->setup_lock);

    cc_failure_t failure = {0};
    close_parts(mesh, last, &failure);

    pthread_mutex_lock(&comm->setup_lock);
    if (last)
        channels_close(mesh->channels);
    mesh_free(mesh, CC_IDLE);
    pthread_mutex_unlock(&comm->setup_lock);
    /* This comes last, because the handle's use is what keeps the communicator from being freed. */
    cc_handle_close(handle);
    return cc_failure_raise(&failure);
}
