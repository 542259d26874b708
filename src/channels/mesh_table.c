/* A mesh's memory, on the host and in the tables that kernels read. */
#include <stdlib.h>

#include "channels/mesh.h"
#include "core/errors.h"
#include "core/handle.h"

static size_t row_count(const cc_mesh_channels_t *channels)
{
    const ccomm_peers_t *peers = &channels->peers;
    return (size_t)peers->size + (peers->node_count > 1 ? peers->local_size : 0);
}

/* A counting sort by node, which leaves each node's ranks in order. */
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

void cc_mesh_free(cc_mesh_t *mesh, cc_usage_t usage)
{
    cc_arena_free(&mesh->table, usage);
    free(mesh->refs);
    free(mesh);
}

static void destroy_mesh(cc_resource_t *resource)
{
    cc_mesh_t *mesh = CC_CONTAINER(resource, cc_mesh_t, resource);
    cc_handle_close(mesh->handle);
    cc_mesh_free(mesh, CC_KERNELS_PENDING);
}

/* Kernels then find an empty region, so transfers are refused and stores land in the sink. */
static void clear_own_region(cc_resource_t *resource, const void *memory)
{
    cc_mesh_t *mesh = CC_CONTAINER(resource, cc_mesh_t, resource);
    const ccomm_peers_t *peers = &mesh->channels->peers;
    if (mesh->regions[peers->rank] != memory)
        return;
    mesh->regions[peers->rank] = NULL;
    mesh->refs[peers->rank].bytes = 0;
    mesh->refs[peers->size + peers->local_rank].bytes = 0;
    /* A write that gives up is still queued, and lands before any later one. */
    cc_arena_write(&mesh->table, mesh->refs, row_count(mesh->channels) * sizeof *mesh->refs,
                   cc_deadline_after(CC_CLOSE_GRACE));
}

void cc_mesh_channels_close(cc_mesh_channels_t *channels)
{
    cc_list_remove(&channels->resource.node);
    cc_arena_quarantine(&channels->table);
    channels_free(channels, CC_IDLE);
}

void cc_mesh_discard(cc_mesh_t *mesh)
{
    /* A borrowed wiring that this leaves without users stays until the communicator goes. */
    if (mesh->borrows_channels)
        mesh->channels->users--;
    else if (mesh->channels)
        channels_free(mesh->channels, CC_IDLE);
    cc_handle_close(mesh->handle);
    cc_mesh_free(mesh, CC_IDLE);
}

ccomm_status_t cc_mesh_new(cc_comm_t *comm, cc_mesh_channels_t *channels, cc_mesh_t **made)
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
        cc_mesh_discard(mesh);
    return status;
}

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

ccomm_status_t cc_mesh_publish(cc_mesh_t *mesh)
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

void cc_mesh_quarantine_refs(cc_mesh_t *mesh)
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
