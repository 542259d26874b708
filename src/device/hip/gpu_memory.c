/* Blocks of GPU memory: allocated, borrowed, or mapped from another process by HIP's IPC. */
#include <stdlib.h>
#include <string.h>

#include "device/hip/hip_device.h"
#include "device/host/host_memory.h"

/* The runtime packs smaller allocations together, and would share their neighbours. */
#define WHOLE_PAGE_BYTES ((size_t)2 << 20)

typedef struct hip_mapping {
    cc_mapping_t mapping;
    int gpu; /* The one that has the memory, or that mapped it. */
    bool managed;
    hipError_t (*release)(void *base); /* Null for the application's memory. */
} hip_mapping_t;

static hip_mapping_t *hip_mapping_of(cc_mapping_t *mapping)
{
    return CC_CONTAINER(mapping, hip_mapping_t, mapping);
}

static hipError_t write_handle(const hip_mapping_t *mapping, cc_writer_t *writer)
{
    hipUUID owner_gpu;
    uint64_t buffer_id = 0; /* Most versions write only its low half. */
    hipIpcMemHandle_t handle = {0};
    hipError_t result = gpu_uuid(mapping->gpu, &owner_gpu);
    if (result == hipSuccess)
        result = cc_hip.hipPointerGetAttribute(&buffer_id, HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                                               mapping->mapping.base);
    if (result == hipSuccess)
        result = cc_hip.hipIpcGetMemHandle(&handle, mapping->mapping.base);
    cc_write_bytes(writer, &owner_gpu, sizeof owner_gpu);
    cc_write_u64(writer, buffer_id);
    cc_write_bytes(writer, &handle, sizeof handle);
    return cc_hip_clear_error(result);
}

static ccomm_status_t share(cc_mapping_t *generic, cc_writer_t *writer)
{
    const hip_mapping_t *mapping = hip_mapping_of(generic);
    if (mapping->managed)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "another process cannot map memory from "
                                              "hipMallocManaged(); use ccomm_memory_alloc()");
    int saved;
    hipError_t result = cc_hip_push(mapping->gpu, &saved);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot make GPU %d current", mapping->gpu);
    result = write_handle(mapping, writer);
    cc_hip_pop(saved);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "HIP's IPC cannot share the allocation at %p; allocate it with "
            "ccomm_memory_alloc(), and check HSA_ENABLE_IPC_MODE_LEGACY",
            (void *)generic->base);
    return CCOMM_OK;
}

static void release(const hip_mapping_t *mapping)
{
    if (mapping->release)
        release_on_gpu(mapping->gpu, mapping->release, mapping->mapping.base);
}

static void destroy(cc_mapping_t *generic)
{
    release(hip_mapping_of(generic));
    free(hip_mapping_of(generic));
}

static const cc_mapping_type_t own_type = {.on_gpu = true, .share = share, .destroy = destroy};

static const cc_mapping_type_t borrowed_type = {
    .on_gpu = true, .borrowed = true, .share = share, .destroy = destroy};

/* Takes over the memory, also when it fails. */
static ccomm_status_t publish(hip_mapping_t filled, cc_mapping_id_t id, cc_mapping_t **mapping)
{
    hip_mapping_t *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        release(&filled);
        return cc_fail_no_memory("a mapping");
    }
    *fresh = filled;
    cc_mapping_publish(&fresh->mapping, id);
    *mapping = &fresh->mapping;
    return CCOMM_OK;
}

/* Fine-grained, because HIP keeps other memory coherent only between kernels. */
ccomm_status_t alloc_memory(cc_device_t *device, size_t bytes, cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    bytes = cc_round_up(bytes, WHOLE_PAGE_BYTES);
    void *base;
    hipError_t result = cc_hip.hipExtMallocWithFlags(&base, bytes, hipDeviceMallocFinegrained);
    if (result != hipSuccess)
        return cc_hip_fail(result,
                           "cannot allocate %zu bytes of fine-grained memory on GPU %d, which "
                           "without xGMI needs HSA_FORCE_FINE_GRAIN_PCIE=1",
                           bytes, gpu);
    hip_mapping_t filled = {
        {.type = &own_type, .base = base, .bytes = bytes}, gpu, .release = cc_hip.hipFree};
    return publish(filled, cc_mapping_new_id(), mapping);
}

ccomm_status_t borrow_memory(cc_device_t *device, char *address, size_t bytes,
                             cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    cc_hip_pointer_t pointer;
    ccomm_status_t status = cc_hip_inspect(address, &pointer);
    if (status != CCOMM_OK)
        return status;
    if (!pointer.on_gpu)
        return cc_host_memory_borrow(address, bytes, mapping);
    if (pointer.gpu != gpu && !pointer.managed)
        return cc_fail_other_gpu(address, pointer.gpu, gpu);
    size_t room = (size_t)(pointer.base + pointer.bytes - address);
    if (bytes > room)
        return cc_fail_past_allocation(address, bytes, room);
    hip_mapping_t filled = {{.type = &borrowed_type, .base = pointer.base, .bytes = pointer.bytes},
                            gpu,
                            .managed = pointer.managed};
    return publish(filled, cc_mapping_new_id(), mapping);
}

/* Never disabled again, because the application may have come to rely on it too. */
static ccomm_status_t enable_peer_access(int gpu, int peer)
{
    if (gpu == peer)
        return CCOMM_OK;
    int possible;
    hipError_t result = cc_hip.hipDeviceCanAccessPeer(&possible, gpu, peer);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot tell whether GPU %d can reach GPU %d", gpu, peer);
    if (!possible)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "GPU %d has no peer access to GPU %d (see `rocm-smi --showtopo`); share "
                       "CCOMM_MEMORY_HOST instead",
                       gpu, peer);
    result = cc_hip_clear_error(cc_hip.hipDeviceEnablePeerAccess(peer, 0));
    if (result != hipSuccess && result != hipErrorPeerAccessAlreadyEnabled)
        return cc_hip_fail_unsupported(result, "cannot give GPU %d peer access to GPU %d", gpu,
                                       peer);
    return CCOMM_OK;
}

ccomm_status_t enable_access(cc_device_t *device, cc_mapping_t *mapping)
{
    return enable_peer_access(device->info.index, hip_mapping_of(mapping)->gpu);
}

/* Ordinals differ between processes. A hidden GPU may still be reachable: only mapping will tell.
 */
static ccomm_status_t enable_access_to_owner(int gpu, const hipUUID *owner_gpu)
{
    int count = 0;
    cc_hip_clear_error(cc_hip.hipGetDeviceCount(&count));
    for (int peer = 0; peer < count; peer++) {
        hipUUID uuid;
        if (cc_hip_clear_error(gpu_uuid(peer, &uuid)) == hipSuccess &&
            memcmp(&uuid, owner_gpu, sizeof uuid) == 0)
            return enable_peer_access(gpu, peer);
    }
    return CCOMM_OK;
}

/* The one flag that it takes, hipIpcMemLazyEnablePeerAccess, was 0 in HIP 5. */
static hipError_t open_handle(hipIpcMemHandle_t handle, void **base)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipIpcOpenMemHandle(base, handle, 1));
    return result == hipErrorInvalidValue ? cc_hip.hipIpcOpenMemHandle(base, handle, 0) : result;
}

ccomm_status_t import_memory(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                             cc_reader_t *reader, cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    hipUUID owner_gpu;
    hipIpcMemHandle_t handle;
    cc_read_bytes(reader, &owner_gpu, sizeof owner_gpu);
    /* All registrations within an allocation share its id, and each GPU opens it for itself. */
    id.serial = cc_read_u64(reader);
    id.scope = (uint64_t)CCOMM_DEVICE_HIP << 32 | (uint64_t)gpu;
    cc_read_bytes(reader, &handle, sizeof handle);
    if (reader->failed)
        return cc_fail_malformed_export();
    *mapping = cc_mapping_find(id);
    if (*mapping)
        return CCOMM_OK;

    ccomm_status_t status = enable_access_to_owner(gpu, &owner_gpu);
    if (status != CCOMM_OK)
        return status;
    void *base;
    hipError_t result = open_handle(handle, &base);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "GPU %d cannot map the peer's memory by HIP's IPC, which needs peer "
            "access and a live allocation",
            gpu);
    hip_mapping_t filled = {{.type = &own_type, .base = base, .bytes = bytes},
                            gpu,
                            .release = cc_hip.hipIpcCloseMemHandle};
    return publish(filled, id, mapping);
}
