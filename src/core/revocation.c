/*
 * Telling the users of a region that it is closed. The owner of registered memory may free it next,
 * and a peer's mapping would then reach whatever takes its place. The tcp and verbs links refuse
 * such a transfer at the owner's end. A mapping has no such end, so the owner sends a notice to
 * each importer, which then refuses its own transfers.
 */
#include <stdlib.h>

#include "core/handle.h"
#include "core/memory.h"

static bool is_open(const void *comm)
{
    if (!cc_handle_use(comm, CC_KIND_COMM))
        return false;
    cc_handle_unuse(comm);
    return true;
}

/* Destroyed communicators give up their entries, because a region can outlive any number of them.
 */
static ccomm_status_t add_subscriber(cc_memory_t *memory, cc_subscriber_t added)
{
    size_t kept = 0;
    for (size_t i = 0; i < memory->subscriber_count; i++) {
        cc_subscriber_t subscriber = memory->subscribers[i];
        if (subscriber.comm == added.comm ? subscriber.peer != added.peer
                                          : is_open(subscriber.comm))
            memory->subscribers[kept++] = subscriber;
    }
    memory->subscriber_count = kept;
    cc_subscriber_t *grown = realloc(memory->subscribers, (kept + 1) * sizeof *grown);
    if (!grown)
        return cc_fail_no_memory("a memory region");
    memory->subscribers = grown;
    memory->subscribers[memory->subscriber_count++] = added;
    return CCOMM_OK;
}

ccomm_status_t cc_memory_subscribe(cc_memory_t *memory, const cc_comm_t *comm, int peer)
{
    pthread_mutex_lock(&memory->subscriber_lock);
    ccomm_status_t status = add_subscriber(memory, (cc_subscriber_t){comm->handle, peer});
    pthread_mutex_unlock(&memory->subscriber_lock);
    return status;
}

ccomm_status_t cc_memory_subscribe_resources(const void *handle, const cc_comm_t *comm)
{
    cc_memory_t *memory = cc_handle_use_in("`memory`", handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_memory_subscribe(memory, comm, -1);
    cc_handle_unuse(handle);
    return status;
}

static void notify_resources(cc_comm_t *comm, const cc_memory_t *memory)
{
    pthread_mutex_lock(&comm->setup_lock);
    CC_LIST_EACH (node, &comm->resources) {
        cc_resource_t *resource = CC_CONTAINER(node, cc_resource_t, node);
        if (resource->on_region_closed)
            resource->on_region_closed(resource, memory->handle);
    }
    pthread_mutex_unlock(&comm->setup_lock);
}

/* If the notice cannot go, one of the two has left, which revokes the import as well. */
static void notify_importer(cc_comm_t *comm, int peer, const cc_memory_t *memory)
{
    cc_writer_t notice = {0};
    cc_write_u32(&notice, CC_NOTICE_REGION_CLOSED);
    cc_bootstrap_post(comm->bootstrap, peer, CC_SPACE_NOTICE, memory->region.key, &notice);
}

void cc_memory_announce_close(const cc_memory_t *memory)
{
    for (size_t i = 0; i < memory->subscriber_count; i++) {
        cc_subscriber_t subscriber = memory->subscribers[i];
        cc_comm_t *comm = cc_handle_use(subscriber.comm, CC_KIND_COMM);
        if (!comm)
            continue;
        if (subscriber.peer < 0)
            notify_resources(comm, memory);
        else
            notify_importer(comm, subscriber.peer, memory);
        cc_handle_unuse(subscriber.comm);
    }
}

/* A key of 0, which no region has, stands for all of the peer's. */
static void revoke_imports(cc_comm_t *comm, int peer, uint32_t key, ccomm_status_t status)
{
    pthread_mutex_lock(&comm->lock);
    CC_LIST_EACH (node, &comm->borrowed_imports) {
        cc_memory_t *import = CC_CONTAINER(node, cc_memory_t, borrowed_node);
        if (import->peer != peer || (key != 0 && import->region.remote_key != key))
            continue;
        __atomic_store_n(&import->region.revoked, (uint8_t)status, __ATOMIC_RELAXED);
        cc_list_remove(node);
    }
    pthread_mutex_unlock(&comm->lock);
}

void cc_memory_note_closed(cc_comm_t *comm, int peer, uint32_t key)
{
    revoke_imports(comm, peer, key, CCOMM_ERR_INVALID);
}

void cc_memory_note_departure(cc_comm_t *comm, int peer)
{
    revoke_imports(comm, peer, 0, CCOMM_ERR_PEER_LOST);
}
