/* The public functions of meshes. */
#include "channels/mesh.h"

#include "base/sized.h"
#include "core/handle.h"
#include "core/memory.h"

enum {
    FULL_DEPTH_CHANNELS = 8,
    LEAST_SHRUNK_DEPTH = 64,
};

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
        status = cc_mesh_new(comm, channels, &mesh);
    if (status != CCOMM_OK)
        return status;
    if (config)
        mesh->channels->config = *config;
    mesh->regions[comm->rank] = arguments->memory;
    mesh->refs[comm->rank] = own;
    mesh->output = arguments->output;
    return cc_mesh_post(mesh, batch);
}

/* Rings are most of a mesh's pinned memory and set-up time, and more channels share the traffic. */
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

/* Any other failure means that another thread destroys the communicator, which closes the part. */
static void keep_timeout(cc_failure_t *failure, ccomm_status_t status)
{
    if (status == CCOMM_ERR_TIMEOUT)
        cc_failure_keep(failure, status);
}

/* Channels first, so that ports drain while the regions that they name are still open. */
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
    cc_mesh_quarantine_refs(mesh);
    bool last = --mesh->channels->users == 0;
    pthread_mutex_unlock(&comm->setup_lock);

    cc_failure_t failure = {0};
    close_parts(mesh, last, &failure);

    pthread_mutex_lock(&comm->setup_lock);
    if (last)
        cc_mesh_channels_close(mesh->channels);
    cc_mesh_free(mesh, CC_IDLE);
    pthread_mutex_unlock(&comm->setup_lock);
    /* Last, since its use of the communicator is what keeps that from being freed. */
    cc_handle_close(handle);
    return cc_failure_raise(&failure);
}
