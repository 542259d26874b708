/*
 * Arrays of counters. An array is a region of slots on each rank, a mesh over those regions that
 * borrows the user's channels, and the totals of what this rank has added.
 * <ccomm/device/impl/counter.h> says how kernels use them.
 */
#include <ccomm/counters.h>

#include <stdlib.h>

#include "base/handle.h"
#include "base/sized.h"
#include "channels/mesh.h"
#include "core/memory.h"

enum region {
    SLOTS,
    TOTALS,       /* For memory channels, unless they have atomics. */
    PROXY_TOTALS, /* For ports. */
    REGIONS,
};

typedef struct array {
    cc_resource_t resource;
    void *handle;
    cc_comm_t *comm;
    ccomm_mesh_t *mesh;
    ccomm_memory_t *regions[REGIONS];
    ccomm_counters_t counters;
} array_t;

/* What each rank tells all others, so that they agree on the slots, or fail together. */
typedef struct proposal {
    uint32_t status;
    int32_t count;
    uint32_t memory;
    uint32_t needs_slots;
} proposal_t;

static ccomm_status_t read_config(const ccomm_counter_config_t *given,
                                  ccomm_counter_config_t *config)
{
    ccomm_status_t status = cc_sized_read("ccomm_counter_config_t", given, config, sizeof *config);
    if (status == CCOMM_OK)
        status = cc_check_reserved("ccomm_counter_config_t", config->reserved);
    if (status != CCOMM_OK)
        return status;
    if (config->count < 0 || config->count > CCOMM_MAX_COUNTERS)
        return cc_fail(config->count < 0 ? CCOMM_ERR_INVALID : CCOMM_ERR_LIMIT,
                       "count is %d: give 1 to %d, and create more arrays for more", config->count,
                       CCOMM_MAX_COUNTERS);
    if ((unsigned)config->memory > CCOMM_MEMORY_HOST)
        return cc_fail(CCOMM_ERR_INVALID, "memory is not a ccomm_memory_kind_t");
    config->count = config->count ? config->count : 1;
    return CCOMM_OK;
}

/*
 * Whether this rank's atomics work on the counters of a rank whose memory it maps, together with
 * those of any other such rank. A GPU's never do in host memory, since few hosts support them.
 */
static bool has_atomics(const cc_comm_t *comm, int rank, ccomm_memory_kind_t memory)
{
    cc_device_t *device = comm->context->device;
    cc_peer_info_t owner = cc_comm_peer_info(comm, rank);
    if (owner.device_kind != cc_device_info(device)->kind)
        return false;
    return owner.device_kind == CCOMM_DEVICE_CPU ||
           (memory == CCOMM_MEMORY_DEVICE && cc_device_has_atomics(device, owner.device_uuid));
}

static ccomm_status_t allocate(array_t *array, enum region region, size_t words,
                               ccomm_memory_kind_t kind, ccomm_ref_t *ref)
{
    size_t bytes = words * array->counters.count * sizeof(uint64_t);
    ccomm_status_t status =
        ccomm_memory_alloc(array->comm->context->handle, bytes, kind, &array->regions[region]);
    return status == CCOMM_OK ? ccomm_memory_ref(array->regions[region], ref) : status;
}

/* Does all that needs no other rank. */
static ccomm_status_t prepare(array_t *array, ccomm_mesh_t *mesh,
                              const ccomm_counter_config_t *given, proposal_t *proposal)
{
    ccomm_counter_config_t config;
    ccomm_peers_t peers;
    ccomm_status_t status = read_config(given, &config);
    if (status == CCOMM_OK)
        status = ccomm_mesh_handle(mesh, &peers);
    if (status != CCOMM_OK)
        return status;

    bool has_ports = false;
    bool needs_totals = config.use_slots != 0;
    for (int rank = 0; rank < array->comm->size; rank++) {
        ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
        status = ccomm_mesh_peer_info(mesh, rank, &info);
        if (status != CCOMM_OK)
            return status;
        if (info.kind == CCOMM_CHANNEL_PORT)
            has_ports = true;
        else if (!needs_totals)
            needs_totals = !has_atomics(array->comm, rank, config.memory);
    }
    *proposal = (proposal_t){CCOMM_OK, config.count, config.memory, has_ports || needs_totals};

    ccomm_ref_t slots;
    ccomm_ref_t totals = {0};
    ccomm_ref_t proxy_totals = {0};
    array->counters.count = (uint32_t)config.count;
    status = allocate(array, SLOTS, CCOMM_IMPL_COUNTER_WORDS(peers.size), config.memory, &slots);
    if (status == CCOMM_OK && needs_totals)
        status = allocate(array, TOTALS, (size_t)peers.local_size * CCOMM_IMPL_TOTAL_WORDS,
                          CCOMM_MEMORY_DEVICE, &totals);
    if (status == CCOMM_OK && has_ports)
        status = allocate(array, PROXY_TOTALS, peers.size, CCOMM_MEMORY_HOST, &proxy_totals);
    array->counters.totals = totals.address;
    array->counters.proxy_totals_key = proxy_totals.key;
    return status;
}

static ccomm_status_t compare_proposals(array_t *array, const proposal_t *all)
{
    const cc_comm_t *comm = array->comm;
    const proposal_t *own = &all[comm->rank];
    array->counters.slots = 1;
    for (int rank = 0; rank < comm->size; rank++) {
        if (all[rank].status != CCOMM_OK)
            return cc_fail(CCOMM_ERR_PEER_LOST,
                           "rank %d could not create its counters (%s): see the error there", rank,
                           ccomm_status_name((ccomm_status_t)all[rank].status));
        if (all[rank].count != own->count || all[rank].memory != own->memory)
            return cc_fail(CCOMM_ERR_MISMATCH,
                           "ranks %d and %d ask for different counters: give all ranks the same "
                           "`count` and `memory`",
                           comm->rank, rank);
        if (all[rank].needs_slots)
            array->counters.slots = (uint32_t)comm->size;
    }
    return CCOMM_OK;
}

static ccomm_status_t agree(array_t *array, ccomm_mesh_t *mesh,
                            const ccomm_counter_config_t *config)
{
    proposal_t *all = calloc((size_t)array->comm->size, sizeof *all);
    if (!all)
        return cc_fail_no_memory("counters");
    proposal_t own = {0};
    cc_failure_t failure = {0};
    ccomm_status_t status = prepare(array, mesh, config, &own);
    own.status = status;
    cc_failure_keep(&failure, status);
    cc_failure_keep(&failure, ccomm_comm_all_gather(array->comm->handle, &own, all, sizeof own));
    if (failure.status == CCOMM_OK)
        cc_failure_keep(&failure, compare_proposals(array, all));
    free(all);
    return cc_failure_raise(&failure);
}

/* The communicator destroys the mesh by itself, but the regions belong to the context. */
static void destroy(cc_resource_t *resource)
{
    array_t *array = CC_CONTAINER(resource, array_t, resource);
    for (int i = 0; i < REGIONS; i++)
        cc_memory_retire(array->regions[i]);
    cc_handle_close(array->handle);
    free(array);
}

/* It keeps the first failure, unless there has been one. */
static void close_array(array_t *array, cc_failure_t *failure)
{
    cc_failure_keep(failure, ccomm_mesh_close(array->mesh));
    for (int i = 0; i < REGIONS; i++)
        cc_failure_keep(failure, ccomm_memory_close(array->regions[i]));
    cc_handle_close(array->handle);
    free(array);
}

static ccomm_status_t open_array(cc_comm_t *comm, ccomm_mesh_t *mesh,
                                 const ccomm_counter_config_t *config,
                                 ccomm_counter_array_t **opened)
{
    array_t *array = malloc(sizeof *array);
    if (!array)
        return cc_fail_no_memory("counters");
    *array = (array_t){.resource.destroy = destroy, .comm = comm};
    ccomm_status_t status = agree(array, mesh, config);
    if (status == CCOMM_OK)
        status = ccomm_mesh_share(mesh, array->regions[SLOTS], &array->mesh);
    if (status == CCOMM_OK)
        status = ccomm_mesh_handle(array->mesh, &array->counters.peers);
    if (status == CCOMM_OK)
        status = cc_handle_open(CC_KIND_COUNTER_ARRAY, comm->handle, array, &array->handle);
    if (status != CCOMM_OK) {
        cc_failure_t failure = {0};
        cc_failure_keep(&failure, status);
        close_array(array, &failure);
        return cc_failure_raise(&failure);
    }
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_append(&comm->resources, &array->resource.node);
    pthread_mutex_unlock(&comm->setup_lock);
    *opened = array->handle;
    return CCOMM_OK;
}

ccomm_status_t ccomm_counter_array_create(ccomm_mesh_t *mesh, const ccomm_counter_config_t *config,
                                          ccomm_counter_array_t **array)
{
    if (!array)
        return cc_fail_null("array");
    cc_comm_t *comm;
    ccomm_status_t status = cc_mesh_use_comm(__func__, mesh, &comm);
    if (status != CCOMM_OK)
        return status;
    status = open_array(comm, mesh, config, array);
    cc_handle_unuse(comm->handle);
    return status;
}

ccomm_status_t ccomm_counter_array_handle_versioned(ccomm_counter_array_t *handle,
                                                    int layout_version, ccomm_counters_t *counters)
{
    if (!counters)
        return cc_fail(CCOMM_ERR_INVALID, "ccomm_counter_array_handle: `counters` is null");
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    array_t *array = cc_handle_use_in("ccomm_counter_array_handle", handle, CC_KIND_COUNTER_ARRAY);
    if (!array)
        return CCOMM_ERR_INVALID;
    *counters = array->counters;
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_counter_array_close(ccomm_counter_array_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_COUNTER_ARRAY))
        return CCOMM_OK;
    array_t *array = cc_handle_take(handle, CC_KIND_COUNTER_ARRAY);
    if (!array)
        return CCOMM_ERR_INVALID;
    cc_handle_await_sole(handle);
    pthread_mutex_lock(&array->comm->setup_lock);
    cc_list_remove(&array->resource.node);
    pthread_mutex_unlock(&array->comm->setup_lock);
    cc_failure_t failure = {0};
    close_array(array, &failure);
    return cc_failure_raise(&failure);
}
