/*
 * The public functions of memory regions, and the set-up requests that share and import them.
 *
 * The owner of registered memory may free it as soon as the region is closed, and a peer's mapping
 * would then reach whatever takes its place. The tcp and verbs links refuse such a transfer at the
 * owner's end. A mapping involves the owner in nothing, so the owner sends each importer a notice,
 * and the importer then refuses its own transfers.
 */
#include "core/memory.h"

#include <ccomm/setup.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/handle.h"
#include "base/sized.h"
#include "core/connection.h"
#include "core/setup.h"

static bool is_open(const void *comm)
{
    if (!cc_handle_use(comm, CC_KIND_COMM))
        return false;
    cc_handle_unuse(comm);
    return true;
}

/*
 * This also drops the entries of destroyed communicators, because a region can outlive any number
 * of them.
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

static ccomm_status_t subscribe(cc_memory_t *memory, const cc_comm_t *comm, int peer)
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
    ccomm_status_t status = subscribe(memory, comm, -1);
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

/* A failure to send is ignored: one of the two ranks has left, which revokes the import as well. */
static void notify_importer(cc_comm_t *comm, int peer, const cc_memory_t *memory)
{
    cc_writer_t notice = {0};
    cc_write_u32(&notice, CC_NOTICE_REGION_CLOSED);
    cc_bootstrap_post(comm->bootstrap, peer, CC_SPACE_NOTICE, memory->region.key, &notice);
}

/* Tells every subscriber. The caller is the region's only user, so no lock is needed. */
static void announce_close(const cc_memory_t *memory)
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

/* A key of 0, which no region has, stands for all of the peer's regions. */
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

cc_usage_t cc_memory_free(cc_memory_t *memory, cc_usage_t usage)
{
    cc_context_t *context = memory->context;
    cc_buffer_t *own = memory->comm ? NULL : memory->region.buffer;
    if (memory->comm && memory->is_borrowed) {
        pthread_mutex_lock(&memory->comm->lock);
        cc_list_remove(&memory->borrowed_node);
        pthread_mutex_unlock(&memory->comm->lock);
    }
    /* If its communicator or context is being destroyed, the ports have had their time already. */
    uint64_t deadline =
        cc_deadline_after(usage != CC_IDLE ? CC_CLOSE_GRACE : context->settings.setup_timeout);
    usage =
        cc_region_close(context, &memory->region, deadline, usage | atomic_load(&memory->usage));
    cc_context_release(context, own, usage);
    cc_handle_close(memory->handle);
    if (!memory->comm)
        pthread_mutex_destroy(&memory->subscriber_lock);
    free(memory->subscribers);
    free(memory);
    return usage;
}

/* Takes over the buffer, also when it fails. */
static ccomm_status_t memory_open(cc_context_t *context, cc_buffer_t *buffer, bool is_borrowed,
                                  ccomm_memory_t **opened)
{
    cc_memory_t *memory = calloc(1, sizeof *memory);
    if (!memory) {
        cc_buffer_release(buffer);
        return cc_fail_no_memory("a memory region");
    }
    memory->context = context;
    memory->peer = -1;
    memory->is_borrowed = is_borrowed;
    pthread_mutex_init(&memory->subscriber_lock, NULL);
    ccomm_status_t status =
        cc_region_open(context, buffer, buffer->address, buffer->bytes, &memory->region);
    if (status == CCOMM_OK)
        status = cc_handle_open(CC_KIND_MEMORY, context->handle, memory, &memory->handle);
    if (status != CCOMM_OK) {
        cc_memory_free(memory, CC_IDLE);
        return status;
    }
    pthread_mutex_lock(&context->lock);
    cc_list_append(&context->memories, &memory->resource.node);
    pthread_mutex_unlock(&context->lock);
    *opened = memory->handle;
    return CCOMM_OK;
}

ccomm_status_t ccomm_memory_alloc(ccomm_context_t *handle, size_t bytes, ccomm_memory_kind_t kind,
                                  ccomm_memory_t **memory)
{
    if (!memory)
        return cc_fail_null("memory");
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    cc_context_trim_excess(context);
    cc_buffer_t *buffer;
    ccomm_status_t status = cc_context_alloc(context, bytes, kind, &buffer);
    if (status == CCOMM_OK)
        status = memory_open(context, buffer, false, memory);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_memory_register(ccomm_context_t *handle, void *address, size_t bytes,
                                     ccomm_memory_t **memory)
{
    if (!memory)
        return cc_fail_null("memory");
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    cc_buffer_t *buffer;
    ccomm_status_t status = cc_buffer_register(context->device, address, bytes, &buffer);
    if (status == CCOMM_OK)
        status = memory_open(context, buffer, true, memory);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_memory_info(ccomm_memory_t *handle, ccomm_memory_info_t *info)
{
    cc_memory_t *memory = cc_handle_use(handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    const cc_region_t *region = &memory->region;
    ccomm_memory_info_t full = {
        .address = region->address,
        .host_address = region->host,
        .bytes = region->bytes,
        .kind = region->on_gpu ? CCOMM_MEMORY_DEVICE : CCOMM_MEMORY_HOST,
        .peer = memory->peer,
    };
    cc_handle_unuse(handle);
    return cc_sized_write("ccomm_memory_info_t", &full, sizeof full, info);
}

ccomm_status_t cc_memory_check_alive(const cc_memory_t *memory)
{
    return memory->comm ? cc_region_check_revoked(&memory->region, memory->peer)
                        : cc_buffer_check_alive(memory->region.buffer);
}

ccomm_ref_t cc_memory_ref(const cc_memory_t *memory)
{
    const cc_region_t *region = &memory->region;
    return (ccomm_ref_t){region->address, region->bytes, 0, region->key, region->owner};
}

ccomm_status_t ccomm_memory_ref_versioned(ccomm_memory_t *handle, int layout_version,
                                          ccomm_ref_t *ref)
{
    if (!ref)
        return cc_fail(CCOMM_ERR_INVALID, "ccomm_memory_ref: `ref` is null");
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    cc_memory_t *memory = cc_handle_use_in("ccomm_memory_ref", handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    /*
     * An import is not checked, because a peer may close its region while this rank still prepares
     * a kernel that will not touch it.
     */
    status = memory->comm ? CCOMM_OK : cc_memory_check_alive(memory);
    if (status == CCOMM_OK)
        *ref = cc_memory_ref(memory);
    cc_handle_unuse(handle);
    return status;
}

/* One of `source` and `target` is the caller's data, and the other is null. */
static ccomm_status_t copy(const char *function, ccomm_memory_t *handle, size_t offset,
                           const void *source, void *target, size_t bytes)
{
    if (!source && !target && bytes != 0)
        return cc_fail(CCOMM_ERR_INVALID, "%s: `data` is null", function);
    cc_memory_t *memory = cc_handle_use_in(function, handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    cc_buffer_t *buffer = memory->region.buffer;
    uint64_t deadline = cc_deadline_after(memory->context->settings.setup_timeout);
    ccomm_status_t status =
        buffer ? cc_memory_check_alive(memory)
               : cc_fail(CCOMM_ERR_UNSUPPORTED, "%s: rank %d's region is not mapped: use a port",
                         function, memory->peer);
    if (status == CCOMM_OK)
        status = source ? cc_buffer_write(buffer, offset, source, bytes, deadline)
                        : cc_buffer_read(buffer, offset, target, bytes, deadline);
    cc_handle_unuse(handle);
    return status;
}

ccomm_status_t ccomm_memory_write(ccomm_memory_t *memory, size_t offset, const void *data,
                                  size_t bytes)
{
    return copy(__func__, memory, offset, data, NULL, bytes);
}

ccomm_status_t ccomm_memory_read(ccomm_memory_t *memory, size_t offset, void *data, size_t bytes)
{
    return copy(__func__, memory, offset, NULL, data, bytes);
}

ccomm_status_t ccomm_memory_close(ccomm_memory_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_MEMORY))
        return CCOMM_OK;
    cc_memory_t *memory = cc_handle_take(handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    cc_handle_await_sole(handle);
    announce_close(memory);
    pthread_mutex_t *lock = memory->comm ? &memory->comm->setup_lock : &memory->context->lock;
    pthread_mutex_lock(lock);
    cc_list_remove(&memory->resource.node);
    pthread_mutex_unlock(lock);
    if (cc_memory_free(memory, CC_IDLE) & CC_TRANSFERS_PENDING)
        return cc_fail(CCOMM_ERR_TIMEOUT,
                       "the region is closed, but a transfer on it has not finished: synchronise "
                       "the GPU before you free or reuse the memory");
    return CCOMM_OK;
}

void cc_memory_retire(const void *handle)
{
    cc_memory_t *memory = cc_handle_try_use(handle, CC_KIND_MEMORY);
    if (!memory)
        return;
    cc_handle_claim(handle);
    pthread_mutex_lock(&memory->context->lock);
    cc_list_remove(&memory->resource.node);
    pthread_mutex_unlock(&memory->context->lock);
    cc_memory_free(memory, CC_KERNELS_PENDING);
}

/* A share keeps only the region's handle, so that closing the region never waits for a batch. */
typedef struct share {
    cc_request_t request;
    const void *handle;
} share_t;

typedef struct import {
    cc_request_t request;
    cc_memory_t *memory;
    ccomm_memory_t **output;
} import_t;

ccomm_status_t cc_memory_offer(const char *function, const void *handle,
                               cc_connection_t *connection, cc_writer_t *offer)
{
    cc_memory_t *memory = cc_handle_use_in(function, handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_memory_check_alive(memory);
    if (status == CCOMM_OK && memory->is_borrowed)
        status = subscribe(memory, connection->comm, connection->peer);
    cc_write_u32(offer, memory->is_borrowed);
    if (status == CCOMM_OK)
        status = cc_region_export(connection, &memory->region, offer);
    cc_handle_unuse(handle);
    return status;
}

static ccomm_status_t share_offer(cc_request_t *request, cc_connection_t *connection,
                                  cc_writer_t *offer)
{
    return cc_memory_offer("ccomm_setup_share", ((share_t *)request)->handle, connection, offer);
}

static const cc_request_kind_t region_kind = {"regions", "shares", "imports", .order = 10};

static const cc_request_ops_t share_ops = {&region_kind, share_offer, NULL, cc_request_free,
                                           cc_request_discard};

ccomm_status_t cc_memory_check_shareable(const cc_comm_t *comm, const void *handle,
                                         ccomm_ref_t *ref)
{
    cc_memory_t *memory = cc_handle_use_in("`memory`", handle, CC_KIND_MEMORY);
    if (!memory)
        return CCOMM_ERR_INVALID;
    bool imported = memory->comm != NULL;
    bool foreign = memory->context != comm->context;
    *ref = cc_memory_ref(memory);
    cc_handle_unuse(handle);
    if (imported)
        return cc_fail(CCOMM_ERR_INVALID, "the region is an import: only its owner can share it");
    if (foreign)
        return cc_fail(CCOMM_ERR_INVALID, "the region belongs to another context: register the "
                                          "memory with the communicator's context");
    return CCOMM_OK;
}

static ccomm_status_t make_share(cc_comm_t *comm, const void *handle, cc_request_t **request)
{
    ccomm_ref_t ref;
    ccomm_status_t status = cc_memory_check_shareable(comm, handle, &ref);
    if (status != CCOMM_OK)
        return status;
    share_t *share = malloc(sizeof *share);
    if (!share)
        return cc_fail_no_memory("a set-up request");
    *share = (share_t){.request.ops = &share_ops, .handle = handle};
    *request = &share->request;
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_share(ccomm_setup_t *setup, int peer, ccomm_memory_t *memory)
{
    return cc_setup_post(__func__, setup, peer, make_share, memory);
}

static void destroy_import(cc_resource_t *resource)
{
    cc_memory_free(CC_CONTAINER(resource, cc_memory_t, resource), CC_KERNELS_PENDING);
}

ccomm_status_t cc_memory_import(cc_connection_t *connection, cc_reader_t *offer, bool must_map,
                                cc_memory_t **imported)
{
    cc_comm_t *comm = connection->comm;
    cc_memory_t *memory = malloc(sizeof *memory);
    if (!memory)
        return cc_fail_no_memory("a memory region");
    *memory = (cc_memory_t){.resource.destroy = destroy_import,
                            .context = comm->context,
                            .comm = comm,
                            .peer = connection->peer};
    *imported = memory;
    bool is_borrowed = cc_read_u32(offer) != 0;
    ccomm_status_t status = cc_region_import(connection, offer, must_map, &memory->region);
    if (status != CCOMM_OK)
        return status;
    memory->is_borrowed = is_borrowed;
    pthread_mutex_lock(&comm->lock);
    if (is_borrowed)
        cc_list_append(&comm->borrowed_imports, &memory->borrowed_node);
    pthread_mutex_unlock(&comm->lock);
    return cc_handle_open(CC_KIND_MEMORY, comm->handle, memory, &memory->handle);
}

static ccomm_status_t import_accept(cc_request_t *request, cc_connection_t *connection,
                                    cc_reader_t *offer)
{
    return cc_memory_import(connection, offer, false, &((import_t *)request)->memory);
}

static void import_commit(cc_request_t *request)
{
    import_t *import = (import_t *)request;
    cc_list_append(&import->memory->comm->resources, &import->memory->resource.node);
    *import->output = import->memory->handle;
    free(import);
}

static void import_discard(cc_request_t *request, bool peer_may_use)
{
    (void)peer_may_use;
    import_t *import = (import_t *)request;
    if (import->memory)
        cc_memory_free(import->memory, CC_IDLE);
    free(import);
}

static const cc_request_ops_t import_ops = {&region_kind, NULL, import_accept, import_commit,
                                            import_discard};

static ccomm_status_t make_import(cc_comm_t *comm, const void *arguments, cc_request_t **request)
{
    (void)comm;
    ccomm_memory_t **output = *(ccomm_memory_t * *const *)arguments;
    if (!output)
        return cc_fail(CCOMM_ERR_INVALID, "`memory` is null");
    import_t *import = malloc(sizeof *import);
    if (!import)
        return cc_fail_no_memory("a set-up request");
    *import = (import_t){.request.ops = &import_ops, .output = output};
    *request = &import->request;
    return CCOMM_OK;
}

ccomm_status_t ccomm_setup_import(ccomm_setup_t *setup, int peer, ccomm_memory_t **memory)
{
    return cc_setup_post(__func__, setup, peer, make_import, &memory);
}
