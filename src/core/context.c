#include "core/context.h"

#include <ccomm/device/impl/layout.h>
#include <ccomm/trace.h>

#include <string.h>

#include "base/handle.h"
#include "base/sized.h"

uint32_t cc_new_owner(void)
{
    static atomic_uint_least32_t last;
    uint32_t number = atomic_fetch_add(&last, 1) % (1U << CCOMM_IMPL_VERSION_SHIFT);
    return (uint32_t)CCOMM_LAYOUT_VERSION << CCOMM_IMPL_VERSION_SHIFT | number;
}

ccomm_status_t ccomm_context_info(ccomm_context_t *handle, ccomm_context_info_t *info)
{
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    const cc_device_info_t *device = cc_device_info(context->device);
    ccomm_context_info_t full = {
        .device_kind = device->kind,
        .device_index = device->index,
        .retired_bytes = cc_device_retired_bytes(context->device),
        .quarantined_regions = cc_device_quarantined_regions(context->device),
        .proxy = device->proxy_pid ? CCOMM_PROXY_PROCESS : CCOMM_PROXY_THREAD,
        .proxy_pid = device->proxy_pid,
    };
    memcpy(full.device_name, device->name, sizeof full.device_name);
    cc_handle_unuse(handle);
    return cc_sized_write("ccomm_context_info_t", &full, sizeof full, info);
}

ccomm_status_t ccomm_trace_handle_versioned(ccomm_context_t *handle, int layout_version,
                                            ccomm_trace_t *trace)
{
    if (!trace)
        return cc_fail_null("trace");
    ccomm_status_t status = cc_check_layout_version(layout_version);
    if (status != CCOMM_OK)
        return status;
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    if (context->trace)
        status = cc_trace_take_marks(context->trace, trace);
    else
        *trace = (ccomm_trace_t){NULL, NULL};
    cc_handle_unuse(handle);
    return status;
}

/* A trim waits for everything that is queued on the GPU, so afterwards no copy is pending. */
static void trim(cc_context_t *context)
{
    if (cc_device_retired_bytes(context->device) == 0)
        return;
    atomic_fetch_add(&context->trims, 1);
    atomic_store(&context->usage, CC_IDLE);
    cc_device_trim(context->device);
    atomic_fetch_sub(&context->trims, 1);
}

ccomm_status_t ccomm_context_trim(ccomm_context_t *handle)
{
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    cc_progress_trim(&context->progress);
    trim(context);
    cc_handle_unuse(handle);
    return CCOMM_OK;
}

ccomm_status_t ccomm_context_synchronize(ccomm_context_t *handle, ccomm_spare_t spare)
{
    if (spare != CCOMM_SPARE_PROXY && spare != CCOMM_SPARE_CAPTURES)
        return cc_fail(CCOMM_ERR_INVALID,
                       "%d is no ccomm_spare_t: give CCOMM_SPARE_PROXY or CCOMM_SPARE_CAPTURES",
                       (int)spare);
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_device_synchronize(context->device, spare);
    cc_handle_unuse(handle);
    return status;
}

void cc_context_trim_excess(cc_context_t *context)
{
    if (cc_device_retired_bytes(context->device) > context->settings.retired_limit)
        trim(context);
}

ccomm_status_t cc_context_alloc(cc_context_t *context, size_t bytes, ccomm_memory_kind_t kind,
                                cc_buffer_t **buffer)
{
    ccomm_status_t status = cc_buffer_alloc(context->device, bytes, kind, buffer);
    if (status != CCOMM_ERR_NO_MEMORY || cc_device_retired_bytes(context->device) == 0)
        return status;
    trim(context);
    return cc_buffer_alloc(context->device, bytes, kind, buffer);
}

void cc_context_release(cc_context_t *context, cc_buffer_t *buffer, cc_usage_t usage)
{
    /* In this order, because a trim is counted before it clears the context's usage. */
    usage |= atomic_load(&context->usage);
    if (atomic_load(&context->trims) > 0)
        usage |= CC_TRANSFERS_PENDING;
    cc_buffer_end(buffer, usage);
}
