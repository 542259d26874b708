/*
 * A mesh's set-up with one rank. The offer carries the region and the channels together. It guesses
 * that a peer which can be mapped has a region that can be too. If either end then finds otherwise,
 * the pair trades its memory channels for ports in a second exchange.
 */
#include <stdlib.h>

#include "channels/mesh.h"
#include "channels/set.h"
#include "core/memory.h"
#include "core/outcome.h"

typedef struct pairing {
    cc_request_t request;
    cc_mesh_t *mesh;
    int peer;
    cc_memory_t *import;
    cc_request_t *set; /* Null if the mesh borrows its channels. */
} pairing_t;

static bool is_with_self(const pairing_t *pairing)
{
    return pairing->peer == pairing->mesh->comm->rank;
}

static ccomm_channel_kind_t choose_kind(const pairing_t *pairing, const cc_connection_t *connection)
{
    ccomm_channel_kind_t asked = pairing->mesh->wiring->config.kind;
    /* Only dma reaches a region that is no import, which this rank's own must be to serve as local.
     */
    if (is_with_self(pairing) && asked == CCOMM_CHANNEL_PORT &&
        (connection->endpoint_count == 0 ||
         cc_endpoint_link(connection->endpoints[0]) != CCOMM_LINK_DMA))
        return CCOMM_CHANNEL_MEMORY;
    if (asked != CCOMM_CHANNEL_AUTO)
        return asked;
    return connection->mappable && !pairing->request.again ? CCOMM_CHANNEL_MEMORY
                                                           : CCOMM_CHANNEL_PORT;
}

static ccomm_status_t make_set(pairing_t *pairing, ccomm_channel_kind_t kind)
{
    cc_wiring_t *wiring = pairing->mesh->wiring;
    const ccomm_mesh_config_t *asked = &wiring->config;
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
                                    .output = &wiring->wires[pairing->peer].set};
    if (pairing->set)
        pairing->set->ops->discard(pairing->set, false);
    pairing->set = NULL;
    return cc_set_make(pairing->mesh->comm, &arguments, &pairing->set);
}

static ccomm_status_t offer_region(pairing_t *pairing, cc_connection_t *connection,
                                   cc_writer_t *offer)
{
    const cc_mesh_t *mesh = pairing->mesh;
    const ccomm_memory_t *own = is_with_self(pairing) ? NULL : mesh->regions[mesh->comm->rank];
    cc_write_u32(offer, mesh->borrows_wiring);
    cc_write_u32(offer, mesh->wiring->number);
    cc_write_u32(offer, mesh->wiring->config.kind);
    cc_write_u32(offer, own != NULL);
    return own ? cc_memory_offer("the mesh's region", own, connection, offer) : CCOMM_OK;
}

static ccomm_status_t pairing_offer(cc_request_t *request, cc_connection_t *connection,
                                    cc_writer_t *offer)
{
    pairing_t *pairing = (pairing_t *)request;
    ccomm_status_t status = request->again ? CCOMM_OK : offer_region(pairing, connection, offer);
    if (status != CCOMM_OK || pairing->mesh->borrows_wiring)
        return status;
    status = make_set(pairing, choose_kind(pairing, connection));
    return status == CCOMM_OK ? pairing->set->ops->offer(pairing->set, connection, offer) : status;
}

static ccomm_status_t check_agreement(pairing_t *pairing, cc_reader_t *offer)
{
    const cc_mesh_t *mesh = pairing->mesh;
    struct cc_wire *wire = &mesh->wiring->wires[pairing->peer];
    bool borrows = cc_read_u32(offer) != 0;
    uint32_t number = cc_read_u32(offer);
    uint32_t kind = cc_read_u32(offer);
    int rank = mesh->comm->rank;
    if (offer->failed)
        return cc_fail_malformed(pairing->peer);
    if (borrows != mesh->borrows_wiring)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d creates a mesh, and rank %d shares a region over one: make these "
                       "calls in the same order on all ranks",
                       borrows ? rank : pairing->peer, borrows ? pairing->peer : rank);
    if (borrows && number != wire->their_number)
        return cc_fail(
            CCOMM_ERR_MISMATCH,
            "ranks %d and %d share regions over different meshes: give both the same one", rank,
            pairing->peer);
    if (kind != mesh->wiring->config.kind)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "ranks %d and %d ask for different kinds of channel: give all ranks of a "
                       "mesh the same `kind`",
                       rank, pairing->peer);
    if (!borrows)
        wire->their_number = number;
    return CCOMM_OK;
}

static ccomm_status_t accept_region(pairing_t *pairing, cc_connection_t *connection,
                                    cc_reader_t *offer)
{
    ccomm_ref_t *ref = &pairing->mesh->refs[pairing->peer];
    ccomm_status_t status = check_agreement(pairing, offer);
    if (status != CCOMM_OK)
        return status;
    if (!cc_read_u32(offer)) {
        ref->owner = connection->owner;
        return CCOMM_OK;
    }
    status = cc_memory_import(connection, offer, &pairing->import);
    if (status == CCOMM_OK)
        *ref = cc_memory_ref(pairing->import);
    return status;
}

/* Asks for the second exchange, if that can mend it. */
static ccomm_status_t check_reach(pairing_t *pairing)
{
    const cc_mesh_t *mesh = pairing->mesh;
    if (!pairing->import)
        return CCOMM_OK;
    const cc_region_t *region = &pairing->import->region;
    if (mesh->wiring->rows[pairing->peer].channel.kind == CCOMM_CHANNEL_PORT)
        return region->carried_by ? CCOMM_OK
                                  : cc_fail(CCOMM_ERR_UNSUPPORTED,
                                            "no link carries rank %d's region to rank %d: leave "
                                            "CCOMM_LINK unset, or see the warning in the log",
                                            pairing->peer, mesh->comm->rank);
    if (region->address)
        return CCOMM_OK;
    if (mesh->borrows_wiring || mesh->wiring->config.kind == CCOMM_CHANNEL_MEMORY)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "rank %d has memory channels to rank %d, but cannot map its region: take "
                       "that from ccomm_memory_alloc(), or create a mesh for it that may use ports",
                       mesh->comm->rank, pairing->peer);
    pairing->request.again = true;
    return CCOMM_OK;
}

static ccomm_status_t accept_channels(pairing_t *pairing, cc_connection_t *connection,
                                      cc_reader_t *offer)
{
    ccomm_status_t status = pairing->set->ops->accept(pairing->set, connection, offer);
    if (status == CCOMM_OK)
        pairing->mesh->wiring->rows[pairing->peer].channel =
            cc_set_channel((cc_set_t *)pairing->set);
    return status;
}

static ccomm_status_t pairing_accept(cc_request_t *request, cc_connection_t *connection,
                                     cc_reader_t *offer)
{
    pairing_t *pairing = (pairing_t *)request;
    cc_mesh_t *mesh = pairing->mesh;
    ccomm_status_t status = CCOMM_OK;
    if (!request->again) {
        mesh->unaccepted--;
        status = accept_region(pairing, connection, offer);
    }
    if (status == CCOMM_OK && pairing->set)
        status = accept_channels(pairing, connection, offer);
    if (status == CCOMM_OK)
        status = check_reach(pairing);
    /* Here, because a commit cannot fail. */
    return status == CCOMM_OK && mesh->unaccepted == 0 ? cc_mesh_publish(mesh) : status;
}

static void pairing_commit(cc_request_t *request)
{
    pairing_t *pairing = (pairing_t *)request;
    cc_mesh_t *mesh = pairing->mesh;
    cc_list_t *members = &mesh->comm->members;
    if (pairing->set) {
        pairing->set->ops->commit(pairing->set);
        cc_handle_set_held_by_mesh(mesh->wiring->wires[pairing->peer].set, true);
    }
    if (pairing->import) {
        cc_handle_set_held_by_mesh(pairing->import->handle, true);
        cc_list_append(members, &pairing->import->member.node);
        mesh->regions[pairing->peer] = pairing->import->handle;
    }
    free(pairing);
    if (--mesh->unconcluded > 0)
        return;
    if (!mesh->borrows_wiring)
        cc_list_append(members, &mesh->wiring->member.node);
    cc_list_append(members, &mesh->member.node);
    *mesh->output = mesh->handle;
}

static void drop(cc_mesh_t *mesh)
{
    if (--mesh->unconcluded == 0)
        cc_mesh_discard(mesh);
}

static void pairing_discard(cc_request_t *request, bool peer_may_use)
{
    pairing_t *pairing = (pairing_t *)request;
    if (pairing->set)
        pairing->set->ops->discard(pairing->set, peer_may_use);
    if (pairing->import)
        cc_memory_free(pairing->import, CC_IDLE);
    drop(pairing->mesh);
    free(pairing);
}

static const cc_request_ops_t pairing_ops = {CC_REQUEST_MESH, pairing_offer, pairing_accept,
                                             pairing_commit, pairing_discard};

static ccomm_status_t post_pairing(cc_mesh_t *mesh, int peer, cc_batch_t *batch)
{
    pairing_t *pairing = malloc(sizeof *pairing);
    if (!pairing)
        return cc_fail_no_memory("a set-up request");
    *pairing = (pairing_t){.request.ops = &pairing_ops, .mesh = mesh, .peer = peer};
    mesh->unconcluded++;
    ccomm_status_t status = cc_batch_add(batch, peer, &pairing->request);
    /* Only to find a bad config now, before any peer hears of the batch. */
    if (status == CCOMM_OK && !mesh->borrows_wiring && is_with_self(pairing))
        status = make_set(pairing, mesh->wiring->config.kind);
    return status;
}

ccomm_status_t cc_mesh_post(cc_mesh_t *mesh, cc_batch_t *batch)
{
    const cc_comm_t *comm = mesh->comm;
    ccomm_status_t status = CCOMM_OK;
    mesh->unaccepted = comm->size;
    mesh->unconcluded = 1;
    for (int turn = 1; turn <= comm->size && status == CCOMM_OK; turn++)
        status = post_pairing(mesh, (comm->rank + turn) % comm->size, batch);
    /* After a failure the batch discards the requests, and the last of them frees the mesh. */
    drop(mesh);
    return status;
}
