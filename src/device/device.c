/* Chooses a back end, and passes calls on devices and streams to it. */
#include "device/backend.h"

/* CCOMM_DEVICE_AUTO takes the first that has a device. */
static const cc_backend_t *const backends[] = {&cc_cuda_backend, &cc_hip_backend, &cc_host_backend};

static ccomm_status_t choose_backend(ccomm_device_kind_t kind, const cc_backend_t **chosen)
{
    for (size_t i = 0; i < sizeof backends / sizeof *backends; i++) {
        int count = 0;
        if (kind == CCOMM_DEVICE_AUTO && !(backends[i]->is_absent && backends[i]->is_absent())) {
            /* A broken driver is reported: running on the CPU instead would hide it. */
            ccomm_status_t status = backends[i]->count(&count);
            if (status != CCOMM_OK)
                return cc_fail(status, "%s; or choose the CPU as the device", ccomm_last_error());
        }
        if (count > 0 || kind == backends[i]->kind) {
            *chosen = backends[i];
            return CCOMM_OK;
        }
    }
    return cc_fail(CCOMM_ERR_INVALID, "device kind %d is not a ccomm_device_kind_t", (int)kind);
}

ccomm_status_t ccomm_device_count(ccomm_device_kind_t kind, int *count)
{
    if (!count)
        return cc_fail_null("count");
    const cc_backend_t *backend;
    ccomm_status_t status = choose_backend(kind, &backend);
    return status == CCOMM_OK ? backend->count(count) : status;
}

ccomm_status_t cc_check_gpu_index(int index, int count, const char *visibility_variable)
{
    if (count == 0)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "%s; or choose the CPU as the device",
                       ccomm_last_error());
    if (index >= count)
        return cc_fail(CCOMM_ERR_RANGE, "there is no GPU %d: this process sees %d (check %s)",
                       index, count, visibility_variable);
    return CCOMM_OK;
}

static ccomm_status_t open_staging(cc_device_t *device)
{
    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = cc_staging_open(device);
    cc_device_leave(device, saved);
    return status;
}

ccomm_status_t cc_device_open(ccomm_device_kind_t kind, int index, const cc_logger_t *logger,
                              cc_device_t **device)
{
    if (index < 0)
        return cc_fail(CCOMM_ERR_RANGE, "device index %d is negative; the first is 0", index);
    const cc_backend_t *backend;
    ccomm_status_t status = choose_backend(kind, &backend);
    if (status != CCOMM_OK)
        return status;
    cc_device_t *opened;
    status = backend->open(index, &opened);
    if (status != CCOMM_OK)
        return status;

    opened->backend = backend;
    status = backend->gpu ? open_staging(opened) : CCOMM_OK;
    if (status != CCOMM_OK) {
        backend->close(opened);
        return status;
    }
    opened->info.kind = backend->kind;
    opened->logger = logger ? *logger : (cc_logger_t){0};
    pthread_mutex_init(&opened->retired_lock, NULL);
    cc_list_init(&opened->retired);
    opened->retired_bytes = 0;
    cc_quarantine_open(opened);
    cc_log(logger, CCOMM_LOG_INFO, "using device %d: %s", opened->info.index, opened->info.name);
    *device = opened;
    return CCOMM_OK;
}

void cc_device_close(cc_device_t *device)
{
    if (!device)
        return;
    cc_quarantine_close(device);
    cc_device_trim(device);
    pthread_mutex_destroy(&device->retired_lock);
    if (device->backend->gpu)
        cc_staging_close(device);
    device->backend->close(device);
}

const cc_device_info_t *cc_device_info(const cc_device_t *device)
{
    return &device->info;
}

ccomm_status_t cc_device_bind_thread(cc_device_t *device)
{
    return device->backend->bind_thread(device);
}

ccomm_status_t cc_device_enter(cc_device_t *device, int *saved)
{
    return device->backend->enter(device, saved);
}

void cc_device_leave(cc_device_t *device, int saved)
{
    device->backend->leave(device, saved);
}

ccomm_status_t cc_buffer_export_dmabuf(cc_buffer_t *buffer, char *address, size_t bytes, int *fd)
{
    const cc_gpu_ops_t *gpu = buffer->device->backend->gpu;
    if (!gpu || !gpu->export_dmabuf)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "ccomm has no dma-buf for this kind of device");
    int saved;
    ccomm_status_t status = cc_device_enter(buffer->device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = gpu->export_dmabuf(cc_view_of(buffer), address, bytes, fd);
    cc_device_leave(buffer->device, saved);
    return status;
}

ccomm_status_t cc_buffer_prepare_peermem(cc_buffer_t *buffer)
{
    const cc_gpu_ops_t *gpu = buffer->device->backend->gpu;
    if (!gpu || !gpu->prepare_peermem)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "ccomm has no peermem for this kind of device");
    int saved;
    ccomm_status_t status = cc_device_enter(buffer->device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = gpu->prepare_peermem(cc_view_of(buffer));
    cc_device_leave(buffer->device, saved);
    return status;
}

ccomm_status_t cc_stream_create(cc_device_t *device, cc_stream_t **stream)
{
    if (!device->backend->streams)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "the CPU has no streams; use a GPU context");
    ccomm_status_t status = device->backend->streams->create(device, stream);
    if (status == CCOMM_OK)
        cc_stall_meter_start(&(*stream)->meter);
    return status;
}

void cc_stream_destroy(cc_stream_t *stream)
{
    if (!stream)
        return;
    cc_stall_meter_stop(&stream->meter);
    stream->ops->destroy(stream);
}

ccomm_status_t cc_stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    cc_stall_enter(&stream->meter);
    return cc_stall_leave(&stream->meter, stream->ops->copy(stream, to, from, bytes));
}

ccomm_status_t cc_stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch, const void *from,
                                   size_t from_pitch, size_t row_bytes, size_t rows)
{
    cc_stall_enter(&stream->meter);
    return cc_stall_leave(&stream->meter, stream->ops->copy_rows(stream, to, to_pitch, from,
                                                                 from_pitch, row_bytes, rows));
}

ccomm_status_t cc_stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    cc_stall_enter(&stream->meter);
    return cc_stall_leave(&stream->meter, stream->ops->store(stream, word, value));
}

ccomm_status_t cc_stream_test(cc_stream_t *stream)
{
    cc_stall_enter(&stream->meter);
    return cc_stall_leave(&stream->meter, stream->ops->test(stream));
}

void *cc_stream_handle(cc_stream_t *stream)
{
    return stream->ops->handle(stream);
}

ccomm_status_t cc_kernel_load(cc_device_t *device, cc_image_t *image, const char *name,
                              cc_kernel_t **kernel)
{
    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = device->backend->gpu->load(device, image, name, kernel);
    cc_device_leave(device, saved);
    return status;
}

ccomm_status_t cc_kernel_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                unsigned threads, const void *parameter, void *stream)
{
    return device->backend->gpu->launch(device, kernel, blocks, threads, parameter, stream);
}
