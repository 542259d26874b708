/* Tells the families of GPU memory apart, and does what is common to their blocks. */
#include "device/cuda/gpu_memory.h"

#include <stdlib.h>
#include <string.h>

#include "device/host/host_memory.h"

static cc_cuda_block_t *cuda_block_of(cc_block_t *block)
{
    return CC_CONTAINER(block, cc_cuda_block_t, block);
}

static ccomm_status_t share_by_family(const cc_cuda_block_t *block, cc_writer_t *writer)
{
    if (block->family == CC_CUDA_VIRTUAL)
        return cc_cuda_vmm_share(block, writer);
    if (block->family == CC_CUDA_CLASSIC)
        return cc_cuda_ipc_share(block, writer);
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "another process cannot map memory from %s; use ccomm_memory_alloc() or "
                   "cudaMalloc()",
                   block->family == CC_CUDA_MANAGED ? "cudaMallocManaged()" : "cudaMallocAsync()");
}

static ccomm_status_t share(cc_block_t *generic, cc_writer_t *writer)
{
    cc_cuda_block_t *block = cuda_block_of(generic);
    cc_write_u32(writer, block->family);
    cc_write_bytes(writer, &block->home, sizeof block->home);

    int saved;
    CUresult result = cc_cuda_push(&block->context, &saved);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot make GPU %d current", block->context.gpu);
    ccomm_status_t status = share_by_family(block, writer);
    cc_cuda_pop(saved);
    return status;
}

static void destroy(cc_block_t *generic)
{
    cc_cuda_block_t *block = cuda_block_of(generic);
    int saved;
    if (block->unmap && cc_cuda_push(&block->context, &saved) == CUDA_SUCCESS) {
        block->unmap(block);
        cc_cuda_pop(saved);
    }
    cc_cuda_context_release(&block->context);
    free(block);
}

static cc_reservation_t vacate(cc_block_t *generic, cc_device_t *device)
{
    cc_cuda_block_t *block = cuda_block_of(generic);
    cc_reservation_t kept = {0};
    int saved;
    if (cc_cuda_push(&block->context, &saved) == CUDA_SUCCESS) {
        kept = cc_cuda_vmm_vacate(cc_cuda_device_of(device), block);
        block->unmap = NULL;
        cc_cuda_pop(saved);
    }
    destroy(generic);
    return kept;
}

/* An address proves nothing, because the next cudaMalloc() usually gets the same one. */
static ccomm_status_t check_alive(cc_block_t *generic)
{
    const cc_cuda_block_t *block = cuda_block_of(generic);
    if (block->family != CC_CUDA_CLASSIC)
        return CCOMM_OK;
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(generic->base, &pointer);
    if (status != CCOMM_OK || pointer.buffer_id == block->buffer_id)
        return status;
    return cc_fail(CCOMM_ERR_INVALID,
                   "the allocation at %p was freed after it was registered: close a region before "
                   "cudaFree(), and register the new allocation",
                   (void *)generic->base);
}

static const cc_block_type_t own_type = {
    .on_gpu = true, .share = share, .destroy = destroy, .vacate = vacate};

static const cc_block_type_t borrowed_type = {.on_gpu = true,
                                              .borrowed = true,
                                              .share = share,
                                              .destroy = destroy,
                                              .check_alive = check_alive};

static ccomm_status_t block_begin(cc_device_t *device, const cc_block_type_t *type,
                                  cc_cuda_block_t **block)
{
    cc_cuda_block_t *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a mapping");
    ccomm_status_t status =
        cc_cuda_context_retain(cc_cuda_device_of(device)->context.gpu, &fresh->context);
    if (status != CCOMM_OK) {
        free(fresh);
        return status;
    }
    fresh->block.type = type;
    memcpy(&fresh->home, device->info.uuid, sizeof fresh->home);
    *block = fresh;
    return CCOMM_OK;
}

/* Publishes the block if `status` says that it was filled in, and otherwise destroys it. */
static ccomm_status_t block_finish(cc_cuda_block_t *fresh, ccomm_status_t status, cc_block_id_t id,
                                   cc_block_t **block)
{
    if (status != CCOMM_OK) {
        destroy(&fresh->block);
        return status;
    }
    fresh->block.ends_at_once = fresh->family == CC_CUDA_VIRTUAL;
    cc_block_publish(&fresh->block, id);
    *block = &fresh->block;
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_alloc(cc_device_t *device, size_t bytes, cc_block_t **block)
{
    cc_cuda_block_t *fresh;
    ccomm_status_t status = block_begin(device, &own_type, &fresh);
    if (status != CCOMM_OK)
        return status;

    cc_cuda_device_t *cuda = cc_cuda_device_of(device);
    fresh->family = CC_CUDA_VIRTUAL;
    status =
        cuda->shares_by_descriptor ? cc_cuda_vmm_alloc(cuda, bytes, fresh) : CCOMM_ERR_UNSUPPORTED;
    if (status == CCOMM_ERR_UNSUPPORTED && !fresh->unmap) {
        cc_log(&device->logger, CCOMM_LOG_INFO,
               "GPU %d cannot share memory by descriptor, so it uses CUDA IPC, whose imports do "
               "not outlive their exporter",
               device->info.index);
        fresh->family = CC_CUDA_CLASSIC;
        status = cc_cuda_ipc_alloc(bytes, fresh);
    }
    return block_finish(fresh, status, cc_block_new_id(), block);
}

static cc_cuda_family_t family_of(char *address, const cc_cuda_pointer_t *pointer)
{
    if (pointer->managed)
        return CC_CUDA_MANAGED;
    if (pointer->pool)
        return CC_CUDA_POOLED;
    CUmemGenericAllocationHandle handle;
    if (pointer->ipc_capable ||
        cc_cuda.cuMemRetainAllocationHandle(&handle, address) != CUDA_SUCCESS)
        return CC_CUDA_CLASSIC;
    cc_cuda.cuMemRelease(handle);
    return CC_CUDA_VIRTUAL;
}

static ccomm_status_t measure(char *address, size_t bytes, const cc_cuda_pointer_t *pointer,
                              cc_cuda_block_t *block)
{
    block->family = family_of(address, pointer);
    if (block->family == CC_CUDA_VIRTUAL)
        return cc_cuda_vmm_measure(address, bytes, block);

    size_t room = pointer->range_start + pointer->range_bytes - (CUdeviceptr)address;
    if (bytes > room)
        return cc_fail_past_allocation(address, bytes, room);
    block->block.base = (char *)pointer->range_start;
    block->block.bytes = pointer->range_bytes;
    block->buffer_id = pointer->buffer_id;
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_borrow(cc_device_t *device, char *address, size_t bytes, cc_block_t **block)
{
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(address, &pointer);
    if (status != CCOMM_OK)
        return status;
    if (pointer.memory_type != CU_MEMORYTYPE_DEVICE && !pointer.managed)
        return cc_host_memory_borrow(address, bytes, block);
    if (pointer.ordinal != device->info.index && !pointer.managed)
        return cc_fail_other_gpu(address, pointer.ordinal, device->info.index);

    cc_cuda_block_t *fresh;
    status = block_begin(device, &borrowed_type, &fresh);
    if (status != CCOMM_OK)
        return status;
    status = measure(address, bytes, &pointer, fresh);
    return block_finish(fresh, status, cc_block_new_id(), block);
}

/* Ordinals differ between processes, so a peer names its GPU by UUID. */
static bool find_gpu(const CUuuid *uuid, CUdevice *gpu)
{
    int count = 0;
    cc_cuda.cuDeviceGetCount(&count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUuuid candidate;
        if (cc_cuda.cuDeviceGet(gpu, ordinal) == CUDA_SUCCESS &&
            cc_cuda.cuDeviceGetUuid_v2(&candidate, *gpu) == CUDA_SUCCESS &&
            memcmp(&candidate, uuid, sizeof candidate) == 0)
            return true;
    }
    return false;
}

/* A GPU that CUDA_VISIBLE_DEVICES hides may still be reachable: only mapping it will tell. */
static ccomm_status_t check_peer_access(CUdevice gpu, const CUuuid *home)
{
    CUdevice peer;
    if (!find_gpu(home, &peer) || peer == gpu)
        return CCOMM_OK;
    int possible;
    CUresult result = cc_cuda.cuDeviceCanAccessPeer(&possible, gpu, peer);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot tell whether GPU %d can reach GPU %d", gpu, peer);
    if (!possible)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "GPU %d has no peer access to GPU %d (see `nvidia-smi topo -p2p r`); share "
                       "CCOMM_MEMORY_HOST instead",
                       gpu, peer);
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_import(cc_device_t *device, cc_block_id_t id, size_t bytes,
                              cc_reader_t *reader, cc_block_t **block)
{
    CUdevice gpu = cc_cuda_device_of(device)->context.gpu;
    uint32_t family = cc_read_u32(reader);
    CUuuid home;
    cc_read_bytes(reader, &home, sizeof home);
    if (family == CC_CUDA_CLASSIC)
        id = cc_cuda_ipc_read_id(reader, id.process, gpu);
    if (reader->failed || (family != CC_CUDA_VIRTUAL && family != CC_CUDA_CLASSIC))
        return cc_fail_malformed_offer();
    if (family == CC_CUDA_CLASSIC) {
        *block = cc_block_find(id);
        if (*block)
            return CCOMM_OK;
    }

    ccomm_status_t status = check_peer_access(gpu, &home);
    if (status != CCOMM_OK)
        return status;
    cc_cuda_block_t *fresh;
    status = block_begin(device, &own_type, &fresh);
    if (status != CCOMM_OK)
        return status;
    fresh->family = family;
    fresh->home = home;
    fresh->block.bytes = bytes;
    status = family == CC_CUDA_VIRTUAL ? cc_cuda_vmm_import(reader, fresh)
                                       : cc_cuda_ipc_import(reader, fresh);
    return block_finish(fresh, status, id, block);
}

/* Never disabled again, because the application may have come to rely on it too. */
static ccomm_status_t enable_peer_access(CUdevice gpu, const cc_cuda_context_t *peer)
{
    CUresult result = cc_cuda.cuCtxEnablePeerAccess(peer->handle, 0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return cc_cuda_refuse(result, "cannot give GPU %d peer access to GPU %d", gpu, peer->gpu);
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_reach(cc_device_t *device, cc_block_t *block)
{
    cc_cuda_block_t *memory = cuda_block_of(block);
    CUdevice gpu = cc_cuda_device_of(device)->context.gpu;
    if (gpu == memory->context.gpu)
        return CCOMM_OK;
    if (memory->family == CC_CUDA_POOLED)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "another GPU cannot map memory from "
                                              "cudaMallocAsync(); use ccomm_memory_alloc()");
    ccomm_status_t status = check_peer_access(gpu, &memory->home);
    if (status != CCOMM_OK)
        return status;
    if (memory->family == CC_CUDA_VIRTUAL)
        return cc_cuda_vmm_grant(memory, gpu);
    return enable_peer_access(gpu, &memory->context);
}
