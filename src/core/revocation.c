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
static ccomm_status_t add_listener(cc_memory_t *memory, cc_listener_t added)
{
    size_t kept = 0;
    for (size_t i = 0; i < memory->listener_count; i++) {
        cc_listener_t listener = memory->listeners[i];
        if (listener.comm == added.comm ? listener.peer != added.peer : is_open(listener.comm))
            memory->listeners[kept++] = listener;
    }
    memory->listener_count = kept;
    cc_listener_t *grown = realloc(memory->listeners, (kept + 1) * sizeof *grown);
    if (!grown)
        return cc_fail_no_memory("a memory region");
    memory->listeners = grown;
    memory->listeners[memory->listener_count++] = added;
    return CCOMM_OK;
}

ccomm_status_t cc_memory_add_listener(cc_memory_t *memory, const cc_comm_t *comm, int peer)
{
    pthread_mutex_lock(&memory->listener_lock);
    ccomm_status_t status = add_listener(memory, (cc_listener_t){comm->handle, peer});
    pthread_mutex_unlock(&memory->listener_lock);
    return status;
}

ccomm_status_t cc_memory_notify_members(const void *handle, const cc_comm_t *comm)
{
    cc_memory_t *memory = cc_handle_use_in("`memory`", handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_memory_add_listener(memory, comm, -1);
    cc_handle_unuse(handle);
    return status;
}

static void tell_members(cc_comm_t *comm, const cc_memory_t *memory)
{
    pthread_mutex_lock(&comm->setup_lock);
    CC_LIST_EACH (node, &comm->members) {
        cc_member_t *member = CC_CONTAINER(node, cc_member_t, node);
        if (member->on_region_closed)
            member->on_region_closed(member, memory->handle);
    }
    pthread_mutex_unlock(&comm->setup_lock);
}

/* If the notice cannot go, one of the two has left, which revokes the import as well. */
static void tell_importer(cc_comm_t *comm, int peer, const cc_memory_t *memory)
{
    cc_writer_t notice = {0};
    cc_write_u32(&notice, CC_NOTICE_REGION_CLOSED);
    cc_bootstrap_post(comm->bootstrap, peer, CC_SPACE_NOTICE, memory->region.key, &notice);
}

void cc_memory_announce_close(const cc_memory_t *memory)
{
    for (size_t i = 0; i < memory->listener_count; i++) {
        cc_listener_t listener = memory->listeners[i];
        cc_comm_t *comm = cc_handle_use(listener.comm, CC_KIND_COMM);
        if (!comm)
            continue;
        if (listener.peer < 0)
            tell_members(comm, memory);
        else
            tell_importer(comm, listener.peer, memory);
        cc_handle_unuse(listener.comm);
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
