/* Blocks of GPU memory: allocated, borrowed, or mapped from another process by HIP's IPC. */
#include <stdlib.h>
#include <string.h>

#include "device/hip/hip_device.h"
#include "device/host/host_memory.h"

/* The runtime packs smaller allocations together, and would share their neighbours. */
#define WHOLE_PAGE_BYTES ((size_t)2 << 20)

typedef struct hip_block {
    cc_block_t block;
    int gpu; /* The one that has the memory, or that mapped it. */
    bool managed;
    hipError_t (*release)(void *base); /* Null for the application's memory. */
} hip_block_t;

static hip_block_t *hip_block_of(cc_block_t *block)
{
    return CC_CONTAINER(block, hip_block_t, block);
}

static hipError_t write_handle(const hip_block_t *block, cc_writer_t *writer)
{
    hipUUID home;
    uint64_t buffer_id = 0; /* Most versions write only its low half. */
    hipIpcMemHandle_t handle = {0};
    hipError_t result = cc_hip_uuid(block->gpu, &home);
    if (result == hipSuccess)
        result = cc_hip.hipPointerGetAttribute(&buffer_id, HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                                               block->block.base);
    if (result == hipSuccess)
        result = cc_hip.hipIpcGetMemHandle(&handle, block->block.base);
    cc_write_bytes(writer, &home, sizeof home);
    cc_write_u64(writer, buffer_id);
    cc_write_bytes(writer, &handle, sizeof handle);
    return cc_hip_quietly(result);
}

static ccomm_status_t share(cc_block_t *generic, cc_writer_t *writer)
{
    const hip_block_t *block = hip_block_of(generic);
    if (block->managed)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "another process cannot map memory from "
                                              "hipMallocManaged(); use ccomm_memory_alloc()");
    int saved;
    hipError_t result = cc_hip_push(block->gpu, &saved);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot make GPU %d current", block->gpu);
    result = write_handle(block, writer);
    cc_hip_pop(saved);
    if (result != hipSuccess)
        return cc_hip_refuse(result,
                             "HIP's IPC cannot share the allocation at %p; allocate it with "
                             "ccomm_memory_alloc(), and check HSA_ENABLE_IPC_MODE_LEGACY",
                             (void *)generic->base);
    return CCOMM_OK;
}

static void release(const hip_block_t *block)
{
    if (block->release)
        cc_hip_release(block->gpu, block->release, block->block.base);
}

static void destroy(cc_block_t *generic)
{
    release(hip_block_of(generic));
    free(hip_block_of(generic));
}

static const cc_block_type_t own_type = {.on_gpu = true, .share = share, .destroy = destroy};

static const cc_block_type_t borrowed_type = {
    .on_gpu = true, .borrowed = true, .share = share, .destroy = destroy};

/* Takes over the memory, also when it fails. */
static ccomm_status_t publish(hip_block_t filled, cc_block_id_t id, cc_block_t **block)
{
    hip_block_t *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        release(&filled);
        return cc_fail_no_memory("a mapping");
    }
    *fresh = filled;
    cc_block_publish(&fresh->block, id);
    *block = &fresh->block;
    return CCOMM_OK;
}

/* Fine-grained, because HIP keeps other memory coherent only between kernels. */
ccomm_status_t cc_hip_alloc(cc_device_t *device, size_t bytes, cc_block_t **block)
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
    hip_block_t filled = {
        {.type = &own_type, .base = base, .bytes = bytes}, gpu, .release = cc_hip.hipFree};
    return publish(filled, cc_block_new_id(), block);
}

ccomm_status_t cc_hip_borrow(cc_device_t *device, char *address, size_t bytes, cc_block_t **block)
{
    int gpu = device->info.index;
    cc_hip_pointer_t pointer;
    ccomm_status_t status = cc_hip_inspect(address, &pointer);
    if (status != CCOMM_OK)
        return status;
    if (!pointer.on_gpu)
        return cc_host_memory_borrow(address, bytes, block);
    if (pointer.gpu != gpu && !pointer.managed)
        return cc_fail_other_gpu(address, pointer.gpu, gpu);
    size_t room = (size_t)(pointer.base + pointer.bytes - address);
    if (bytes > room)
        return cc_fail_past_allocation(address, bytes, room);
    hip_block_t filled = {{.type = &borrowed_type, .base = pointer.base, .bytes = pointer.bytes},
                          gpu,
                          .managed = pointer.managed};
    return publish(filled, cc_block_new_id(), block);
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
    result = cc_hip_quietly(cc_hip.hipDeviceEnablePeerAccess(peer, 0));
    if (result != hipSuccess && result != hipErrorPeerAccessAlreadyEnabled)
        return cc_hip_refuse(result, "cannot give GPU %d peer access to GPU %d", gpu, peer);
    return CCOMM_OK;
}

ccomm_status_t cc_hip_reach(cc_device_t *device, cc_block_t *block)
{
    return enable_peer_access(device->info.index, hip_block_of(block)->gpu);
}

/* Ordinals differ between processes. A hidden GPU may still be reachable: only mapping will tell.
 */
static ccomm_status_t reach_home(int gpu, const hipUUID *home)
{
    int count = 0;
    cc_hip_quietly(cc_hip.hipGetDeviceCount(&count));
    for (int peer = 0; peer < count; peer++) {
        hipUUID uuid;
        if (cc_hip_quietly(cc_hip_uuid(peer, &uuid)) == hipSuccess &&
            memcmp(&uuid, home, sizeof uuid) == 0)
            return enable_peer_access(gpu, peer);
    }
    return CCOMM_OK;
}

/* The one flag that it takes, hipIpcMemLazyEnablePeerAccess, was 0 in HIP 5. */
static hipError_t open_handle(hipIpcMemHandle_t handle, void **base)
{
    hipError_t result = cc_hip_quietly(cc_hip.hipIpcOpenMemHandle(base, handle, 1));
    return result == hipErrorInvalidValue ? cc_hip.hipIpcOpenMemHandle(base, handle, 0) : result;
}

ccomm_status_t cc_hip_import(cc_device_t *device, cc_block_id_t id, size_t bytes,
                             cc_reader_t *reader, cc_block_t **block)
{
    int gpu = device->info.index;
    hipUUID home;
    hipIpcMemHandle_t handle;
    cc_read_bytes(reader, &home, sizeof home);
    /* All registrations within an allocation share its id, and each GPU opens it for itself. */
    id.serial = cc_read_u64(reader);
    id.scope = (uint64_t)CCOMM_DEVICE_HIP << 32 | (uint64_t)gpu;
    cc_read_bytes(reader, &handle, sizeof handle);
    if (reader->failed)
        return cc_fail_malformed_offer();
    *block = cc_block_find(id);
    if (*block)
        return CCOMM_OK;

    ccomm_status_t status = reach_home(gpu, &home);
    if (status != CCOMM_OK)
        return status;
    void *base;
    hipError_t result = open_handle(handle, &base);
    if (result != hipSuccess)
        return cc_hip_refuse(result,
                             "GPU %d cannot map the peer's memory by HIP's IPC, which needs peer "
                             "access and a live allocation",
                             gpu);
    hip_block_t filled = {{.type = &own_type, .base = base, .bytes = bytes},
                          gpu,
                          .release = cc_hip.hipIpcCloseMemHandle};
    return publish(filled, id, block);
}
