/*
 * A mesh's set-up with one rank. The offer carries the region and the channels together. It guesses
 * that a peer which can be mapped has a region that can be too. If either end then finds otherwise,
 * the pair trades its memory channels for ports in a second exchange.
 */
#include <stdlib.h>

#include "channels/mesh.h"
#include "channels/set.h"
#include "core/connection.h"
#include "core/memory.h"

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
    /* Only dma reaches a region that is no import, which this rank's own must be to serve as local.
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
    cc_set_arguments_t arguments = {.type = &cc_channel_set_type,
                                    .config = &config,
                                    .output = &channels->by_rank[peer_request->peer].set};
    if (peer_request->set)
        peer_request->set->ops->discard(peer_request->set, false);
    peer_request->set = NULL;
    return cc_set_make(peer_request->mesh->comm, &arguments, &peer_request->set);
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
    status = cc_memory_import(connection, offer, &peer_request->import);
    if (status == CCOMM_OK)
        *ref = cc_memory_ref(peer_request->import);
    return status;
}

/* Asks for the second exchange, if that can mend it. */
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
    /* Here, because a commit cannot fail. */
    return status == CCOMM_OK && mesh->unaccepted == 0 ? cc_mesh_publish(mesh) : status;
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
        cc_mesh_discard(mesh);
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
    /* Only to find a bad config now, before any peer hears of the batch. */
    if (status == CCOMM_OK && !mesh->borrows_channels && is_with_self(peer_request))
        status = make_set(peer_request, mesh->channels->config.kind);
    return status;
}

ccomm_status_t cc_mesh_post(cc_mesh_t *mesh, cc_batch_t *batch)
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
