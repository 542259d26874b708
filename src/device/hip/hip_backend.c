/* An AMD GPU as a device. HIP has no contexts, so a device is little more than its ordinal. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "device/hip/hip_device.h"

hipError_t gpu_uuid(int gpu, hipUUID *uuid)
{
    *uuid = (hipUUID){0};
    hipError_t result = cc_hip.hipDeviceGetUuid(uuid, gpu);
    /* All GPUs without a serial number are named XX. */
    if (result != hipSuccess || memcmp(uuid->bytes, "XX", 2) != 0)
        return result;
    *uuid = (hipUUID){0};
    return cc_hip.hipDeviceGetPCIBusId(uuid->bytes, sizeof uuid->bytes, gpu);
}

static hipError_t identify(int gpu, cc_device_info_t *info)
{
    hipUUID uuid;
    hipError_t result = gpu_uuid(gpu, &uuid);
    memcpy(info->uuid, &uuid, sizeof info->uuid);
    if (result == hipSuccess)
        result = cc_hip.hipDeviceGetName(info->name, sizeof info->name - 1, gpu);
    if (result == hipSuccess)
        result = cc_hip.hipDeviceGetPCIBusId(info->pci_address, sizeof info->pci_address - 1, gpu);
    for (char *letter = info->pci_address; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return result;
}

static ccomm_status_t open_device(int index, cc_device_t **device)
{
    int count;
    ccomm_status_t status = cc_hip_start(&count);
    if (status == CCOMM_OK)
        status = cc_check_gpu_index(index, count, "HIP_VISIBLE_DEVICES");
    if (status != CCOMM_OK)
        return status;
    cc_device_info_t info = {.index = index};
    hipError_t result = identify(index, &info);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot identify GPU %d", index);
    cc_device_t *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return cc_fail_no_memory("a device");
    *gpu = (cc_device_t){.info = info};
    *device = gpu;
    return CCOMM_OK;
}

static void close_device(cc_device_t *device)
{
    free(device);
}

static ccomm_status_t enter(cc_device_t *device, int *saved)
{
    hipError_t result = cc_hip_push(device->info.index, saved);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot make GPU %d current", device->info.index);
    return CCOMM_OK;
}

static void leave(cc_device_t *device, int saved)
{
    (void)device;
    cc_hip_pop(saved);
}

static ccomm_status_t bind_thread(cc_device_t *device)
{
    int never_restored;
    return enter(device, &never_restored);
}

static ccomm_status_t attach(cc_view_t *view)
{
    if (view->mapping->type->on_gpu)
        return enable_access(view->buffer.device, view->mapping);
    return cc_pin(&hip_pins, view);
}

static void detach(cc_view_t *view)
{
    cc_unpin(&hip_pins, view);
}

/* Ending a pin waits for all the GPU's streams, and unlike synchronising spares graph captures. */
static ccomm_status_t drain(cc_device_t *device)
{
    uint64_t word = 0;
    hipError_t result =
        cc_hip_clear_error(cc_hip.hipHostRegister(&word, sizeof word, hipHostRegisterMapped));
    result = result == hipSuccess ? cc_hip.hipHostUnregister(&word) : cc_hip.hipDeviceSynchronize();
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot wait for GPU %d", device->info.index);
    return CCOMM_OK;
}

static const cc_gpu_ops_t gpu_ops = {
    .alloc = alloc_memory,
    .import = import_memory,
    .alloc_pinned = alloc_pinned,
    .free_pinned = free_pinned,
    .stall_remedy = "set HIP_ENABLE_DEFERRED_LOADING=0, raise GPU_MAX_HW_QUEUES, and do not call "
                    "hipFree() while a kernel waits",
    .load = load_kernel,
    .launch = launch_kernel,
    .drain = drain,
};

const cc_backend_t cc_hip_backend = {
    .kind = CCOMM_DEVICE_HIP,
    .count = cc_hip_start,
    .is_absent = cc_hip_is_absent,
    .open = open_device,
    .close = close_device,
    .bind_thread = bind_thread,
    .enter = enter,
    .leave = leave,
    .borrow = borrow_memory,
    .attach = attach,
    .detach = detach,
    .gpu = &gpu_ops,
    .streams = &stream_ops,
};
