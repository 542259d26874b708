/*
 * The public functions of block barriers. On the host, a barrier is one channel state with no peer,
 * which gives its waits a timeout and lets an abort end them.
 */
#include <ccomm/channel.h>

#include <stdlib.h>

#include "base/handle.h"
#include "base/sized.h"
#include "core/channel_states.h"

typedef struct barrier {
    cc_resource_t resource;
    void *handle;
    uint32_t count;
    cc_channel_states_t states;
} barrier_t;

static void destroy(cc_resource_t *resource)
{
    barrier_t *barrier = CC_CONTAINER(resource, barrier_t, resource);
    cc_states_close(&barrier->states, CC_KERNELS_PENDING);
    cc_handle_close(barrier->handle);
    free(barrier);
}

static ccomm_status_t barrier_open(cc_comm_t *comm, int count, ccomm_block_barrier_t **opened)
{
    barrier_t *barrier = malloc(sizeof *barrier);
    if (!barrier)
        return cc_fail_no_memory("a block barrier");
    *barrier = (barrier_t){.resource.destroy = destroy, .count = (uint32_t)count};
    ccomm_status_t status =
        cc_handle_open(CC_KIND_BLOCK_BARRIER, comm->handle, barrier, &barrier->handle);
    if (status == CCOMM_OK)
        status =
            cc_states_open(comm, (cc_identity_t){.type = CC_TYPE_BARRIER}, 1, 0, &barrier->states);
    if (status != CCOMM_OK) {
        destroy(&barrier->resource);
        return status;
    }
    cc_list_append(&comm->resources, &barrier->resource.node);
    *opened = barrier->handle;
    return CCOMM_OK;
}

ccomm_status_t ccomm_block_barrier_create(ccomm_comm_t *handle, int count,
                                          ccomm_block_barrier_t **barrier)
{
    if (!barrier)
        return cc_fail_null("barrier");
    if (count < 1)
        return cc_fail(CCOMM_ERR_INVALID, "count is %d: a barrier needs at least 1 block", count);
    cc_comm_t *comm;
    ccomm_status_t status = cc_comm_use(handle, &comm);
    if (status != CCOMM_OK)
        return status;
    pthread_mutex_lock(&comm->setup_lock);
    status = barrier_open(comm, count, barrier);
    pthread_mutex_unlock(&comm->setup_lock);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_block_barrier_handle_versioned(ccomm_block_barrier_t *handle,
                                                    int layout_version, ccomm_blocks_t *blocks)
{
    if (!blocks)
        return cc_fail(CCOMM_ERR_INVALID, "ccomm_block_barrier_handle: `blocks` is null");
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    barrier_t *barrier =
        cc_handle_use_in("ccomm_block_barrier_handle", handle, CC_KIND_BLOCK_BARRIER);
    if (!barrier)
        return CCOMM_ERR_INVALID;
    *blocks = (ccomm_blocks_t){barrier->states.device, barrier->count, CCOMM_LAYOUT_VERSION};
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_block_barrier_close(ccomm_block_barrier_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_BLOCK_BARRIER))
        return CCOMM_OK;
    barrier_t *barrier = cc_handle_take(handle, CC_KIND_BLOCK_BARRIER);
    if (!barrier)
        return CCOMM_ERR_INVALID;
    cc_handle_await_sole(handle);
    cc_comm_t *comm = barrier->states.comm;
    pthread_mutex_lock(&comm->setup_lock);
    cc_list_remove(&barrier->resource.node);
    cc_states_mark_closed(&barrier->states, CC_IDLE);
    cc_states_close(&barrier->states, CC_IDLE);
    pthread_mutex_unlock(&comm->setup_lock);
    cc_handle_close(handle);
    free(barrier);
    return CCOMM_OK;
}
