#include "core/memory.h"

#include <stdlib.h>

#include "base/sized.h"
#include "core/handle.h"

cc_usage_t cc_memory_free(cc_memory_t *memory, cc_usage_t usage)
{
    cc_context_t *context = memory->context;
    cc_buffer_t *own = memory->comm ? NULL : memory->region.buffer;
    if (memory->comm && memory->is_borrowed) {
        pthread_mutex_lock(&memory->comm->lock);
        cc_list_remove(&memory->borrowed_node);
        pthread_mutex_unlock(&memory->comm->lock);
    }
    /* When its owner is destroyed, the ports have had their time already. */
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
    /* A peer may close its region while this rank still prepares a kernel that will not touch it.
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
    cc_memory_announce_close(memory);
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
