/* The calls of device.h that only pass on to the device's back end. */
#include "device/backend.h"

#include <string.h>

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

bool cc_device_has_atomics(cc_device_t *device, const unsigned char *uuid)
{
    const cc_gpu_ops_t *gpu = device->backend->gpu;
    return memcmp(device->info.uuid, uuid, sizeof device->info.uuid) == 0 ||
           (gpu && gpu->has_peer_atomics && gpu->has_peer_atomics(device, uuid));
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
