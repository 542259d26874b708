#include "core/context.h"

#include <ccomm/trace.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ccomm/device/impl/layout.h>

#include "base/sized.h"
#include "core/comm.h"
#include "core/handle.h"
#include "core/memory.h"

uint32_t cc_new_owner(void)
{
    static atomic_uint_least32_t last;
    uint32_t number = atomic_fetch_add(&last, 1) % (1U << CCOMM_IMPL_VERSION_SHIFT);
    return (uint32_t)CCOMM_LAYOUT_VERSION << CCOMM_IMPL_VERSION_SHIFT | number;
}

static ccomm_status_t choose_logger(const ccomm_context_config_t *config, cc_context_t *context)
{
    ccomm_log_level_t level = config->log_level;
    if ((unsigned)level > CCOMM_LOG_DEBUG)
        return cc_fail(CCOMM_ERR_INVALID, "log_level %d is not a ccomm_log_level_t", (int)level);
    if (level == CCOMM_LOG_DEFAULT)
        level = (ccomm_log_level_t)context->settings.log;
    context->logger = (cc_logger_t){
        .level = level == CCOMM_LOG_DEFAULT ? CCOMM_LOG_WARN : level,
        .write = config->log,
        .data = config->log_data,
        .omits_errors = level == CCOMM_LOG_DEFAULT && !config->log,
        /* All contexts share standard error, where each warning is therefore printed once. */
        .fallbacks_logged = config->log ? &context->fallbacks_logged : NULL,
    };
    return CCOMM_OK;
}

/* Warns if CCOMM_DEVICE_AUTO took the CPU on a machine with a GPU that nobody meant to hide. */
static void warn_of_unused_gpu(const cc_context_t *context)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if ((visible && cc_spells(visible, "|-1|none")) || access("/dev/nvidiactl", F_OK) != 0)
        return;
    /* Counting none leaves the reason as the error text. */
    ccomm_device_count(CCOMM_DEVICE_CUDA, &(int){0});
    cc_warn_once(&context->logger, CC_FALLBACK_NO_GPU,
                 "this machine has an NVIDIA device, but the context uses the CPU: %s; if that is "
                 "meant, ask for CCOMM_DEVICE_CPU",
                 ccomm_last_error());
}

static void context_free(cc_context_t *context)
{
    if (context->service)
        context->service->close(context->service);
    cc_stream_destroy(context->stream);
    cc_progress_finish(&context->progress);
    cc_trace_close(context->trace);
    cc_device_close(context->device);
    pthread_mutex_destroy(&context->service_lock);
    pthread_mutex_destroy(&context->lock);
    cc_handle_close(context->handle);
    free(context);
}

ccomm_status_t ccomm_context_create(const ccomm_context_config_t *given, ccomm_context_t **created)
{
    if (!created)
        return cc_fail_null("context");
    ccomm_context_config_t config;
    ccomm_status_t status = cc_sized_read("ccomm_context_config_t", given, &config, sizeof config);
    if (status == CCOMM_OK)
        status = cc_check_reserved("ccomm_context_config_t", config.reserved);
    if (status != CCOMM_OK)
        return status;
    cc_context_t *context = calloc(1, sizeof *context);
    if (!context)
        return cc_fail_no_memory("a context");

    status = cc_settings_read(&context->settings);
    if (status == CCOMM_OK)
        status = choose_logger(&config, context);
    if (status == CCOMM_OK)
        status = cc_progress_check_settings(&context->settings, &context->logger);
    if (status == CCOMM_OK)
        status = cc_device_open(config.device_kind, config.device_index, &context->logger,
                                &context->device);
    if (status != CCOMM_OK) {
        free(context);
        return status;
    }

    context->owner = cc_new_owner();
    cc_progress_init(&context->progress, context->device, &context->settings, &context->logger);
    pthread_mutex_init(&context->service_lock, NULL);
    pthread_mutex_init(&context->lock, NULL);
    cc_list_init(&context->comms);
    cc_list_init(&context->memories);
    if (cc_device_info(context->device)->kind != CCOMM_DEVICE_CPU)
        status = cc_stream_create(context->device, &context->stream);
    else if (config.device_kind == CCOMM_DEVICE_AUTO)
        warn_of_unused_gpu(context);
    if (status == CCOMM_OK)
        status =
            cc_trace_open(&context->settings, &context->logger, context->device, &context->trace);
    if (status == CCOMM_OK)
        status = cc_handle_open(CC_KIND_CONTEXT, NULL, context, &context->handle);
    if (status == CCOMM_OK)
        *created = context->handle;
    else
        context_free(context);
    return status;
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

/* A trim waits for all that is queued on the GPU, so afterwards no copy is astray. */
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

ccomm_status_t ccomm_context_synchronize(ccomm_context_t *handle)
{
    cc_context_t *context = cc_handle_use(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;
    ccomm_status_t status = cc_device_drain(context->device);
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

ccomm_status_t ccomm_context_destroy(ccomm_context_t *handle)
{
    if (cc_handle_needs_no_close(handle, CC_KIND_CONTEXT))
        return CCOMM_OK;
    cc_context_t *context = cc_handle_take(handle, CC_KIND_CONTEXT);
    if (!context)
        return CCOMM_ERR_INVALID;

    pthread_mutex_lock(&context->lock);
    context->closing = true;
    CC_LIST_EACH (node, &context->comms)
        cc_comm_shutdown(CC_CONTAINER(node, cc_comm_t, node));
    pthread_mutex_unlock(&context->lock);
    cc_handle_await_sole(handle);

    cc_failure_t failure = {0};
    CC_LIST_EACH (node, &context->comms)
        cc_failure_keep(&failure, cc_comm_free(CC_CONTAINER(node, cc_comm_t, node)));
    CC_LIST_EACH (node, &context->memories)
        cc_memory_free(CC_CONTAINER(node, cc_memory_t, resource.node), CC_KERNELS_PENDING);
    context_free(context);
    return cc_failure_raise(&failure);
}
