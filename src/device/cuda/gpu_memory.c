/* Tells the families of GPU memory apart, and does what is common to their blocks. */
#include "device/cuda/gpu_memory.h"

#include <stdlib.h>
#include <string.h>

#include "device/host/host_memory.h"

static cc_cuda_mapping_t *cuda_mapping_of(cc_mapping_t *mapping)
{
    return CC_CONTAINER(mapping, cc_cuda_mapping_t, mapping);
}

static ccomm_status_t share_by_family(const cc_cuda_mapping_t *mapping, cc_writer_t *writer)
{
    if (mapping->family == CC_CUDA_VMM)
        return vmm_share(mapping, writer);
    if (mapping->family == CC_CUDA_MALLOC)
        return ipc_share(mapping, writer);
    return cc_fail(CCOMM_ERR_UNSUPPORTED,
                   "another process cannot map memory from %s; use ccomm_memory_alloc() or "
                   "cudaMalloc()",
                   mapping->family == CC_CUDA_MANAGED ? "cudaMallocManaged()"
                                                      : "cudaMallocAsync()");
}

static ccomm_status_t share(cc_mapping_t *generic, cc_writer_t *writer)
{
    cc_cuda_mapping_t *mapping = cuda_mapping_of(generic);
    cc_write_u32(writer, mapping->family);
    cc_write_bytes(writer, &mapping->owner_gpu, sizeof mapping->owner_gpu);

    int saved;
    CUresult result = cc_cuda_push(&mapping->context, &saved);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot make GPU %d current", mapping->context.gpu);
    ccomm_status_t status = share_by_family(mapping, writer);
    cc_cuda_pop(saved);
    return status;
}

static void destroy(cc_mapping_t *generic)
{
    cc_cuda_mapping_t *mapping = cuda_mapping_of(generic);
    int saved;
    if (mapping->unmap && cc_cuda_push(&mapping->context, &saved) == CUDA_SUCCESS) {
        mapping->unmap(mapping);
        cc_cuda_pop(saved);
    }
    cc_cuda_context_release(&mapping->context);
    free(mapping);
}

static cc_reservation_t destroy_keeping_addresses(cc_mapping_t *generic, cc_device_t *device)
{
    cc_cuda_mapping_t *mapping = cuda_mapping_of(generic);
    cc_reservation_t kept = {0};
    int saved;
    if (cc_cuda_push(&mapping->context, &saved) == CUDA_SUCCESS) {
        kept = vmm_unmap_keeping_addresses(cc_cuda_device_of(device), mapping);
        mapping->unmap = NULL;
        cc_cuda_pop(saved);
    }
    destroy(generic);
    return kept;
}

/* An address proves nothing, because the next cudaMalloc() usually gets the same one. */
static ccomm_status_t check_alive(cc_mapping_t *generic)
{
    const cc_cuda_mapping_t *mapping = cuda_mapping_of(generic);
    if (mapping->family != CC_CUDA_MALLOC)
        return CCOMM_OK;
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(generic->base, &pointer);
    if (status != CCOMM_OK || pointer.buffer_id == mapping->buffer_id)
        return status;
    return cc_fail(CCOMM_ERR_INVALID,
                   "the allocation at %p was freed after it was registered: close a region before "
                   "cudaFree(), and register the new allocation",
                   (void *)generic->base);
}

static const cc_mapping_type_t own_type = {.on_gpu = true,
                                           .share = share,
                                           .destroy = destroy,
                                           .destroy_keeping_addresses = destroy_keeping_addresses};

static const cc_mapping_type_t borrowed_type = {.on_gpu = true,
                                                .borrowed = true,
                                                .share = share,
                                                .destroy = destroy,
                                                .check_alive = check_alive};

static ccomm_status_t mapping_begin(cc_device_t *device, const cc_mapping_type_t *type,
                                    cc_cuda_mapping_t **mapping)
{
    cc_cuda_mapping_t *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a mapping");
    ccomm_status_t status =
        cc_cuda_context_retain(cc_cuda_device_of(device)->context.gpu, &fresh->context);
    if (status != CCOMM_OK) {
        free(fresh);
        return status;
    }
    fresh->mapping.type = type;
    memcpy(&fresh->owner_gpu, device->info.uuid, sizeof fresh->owner_gpu);
    *mapping = fresh;
    return CCOMM_OK;
}

/* Publishes the block if `status` says that it was filled in, and otherwise destroys it. */
static ccomm_status_t mapping_finish(cc_cuda_mapping_t *fresh, ccomm_status_t status,
                                     cc_mapping_id_t id, cc_mapping_t **mapping)
{
    if (status != CCOMM_OK) {
        destroy(&fresh->mapping);
        return status;
    }
    fresh->mapping.ends_at_once = fresh->family == CC_CUDA_VMM;
    cc_mapping_publish(&fresh->mapping, id);
    *mapping = &fresh->mapping;
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_alloc(cc_device_t *device, size_t bytes, cc_mapping_t **mapping)
{
    cc_cuda_mapping_t *fresh;
    ccomm_status_t status = mapping_begin(device, &own_type, &fresh);
    if (status != CCOMM_OK)
        return status;

    cc_cuda_device_t *cuda = cc_cuda_device_of(device);
    fresh->family = CC_CUDA_VMM;
    status = cuda->shares_by_descriptor ? vmm_alloc(cuda, bytes, fresh) : CCOMM_ERR_UNSUPPORTED;
    if (status == CCOMM_ERR_UNSUPPORTED && !fresh->unmap) {
        cc_log(&device->logger, CCOMM_LOG_INFO,
               "GPU %d cannot share memory by descriptor, so it uses CUDA IPC, whose imports do "
               "not outlive their exporter",
               device->info.index);
        fresh->family = CC_CUDA_MALLOC;
        status = ipc_alloc(bytes, fresh);
    }
    return mapping_finish(fresh, status, cc_mapping_new_id(), mapping);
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
        return CC_CUDA_MALLOC;
    cc_cuda.cuMemRelease(handle);
    return CC_CUDA_VMM;
}

static ccomm_status_t measure(char *address, size_t bytes, const cc_cuda_pointer_t *pointer,
                              cc_cuda_mapping_t *mapping)
{
    mapping->family = family_of(address, pointer);
    if (mapping->family == CC_CUDA_VMM)
        return vmm_measure(address, bytes, mapping);

    size_t room = pointer->range_start + pointer->range_bytes - (CUdeviceptr)address;
    if (bytes > room)
        return cc_fail_past_allocation(address, bytes, room);
    mapping->mapping.base = (char *)pointer->range_start;
    mapping->mapping.bytes = pointer->range_bytes;
    mapping->buffer_id = pointer->buffer_id;
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_borrow(cc_device_t *device, char *address, size_t bytes,
                              cc_mapping_t **mapping)
{
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(address, &pointer);
    if (status != CCOMM_OK)
        return status;
    if (pointer.memory_type != CU_MEMORYTYPE_DEVICE && !pointer.managed)
        return cc_host_memory_borrow(address, bytes, mapping);
    if (pointer.ordinal != device->info.index && !pointer.managed)
        return cc_fail_other_gpu(address, pointer.ordinal, device->info.index);

    cc_cuda_mapping_t *fresh;
    status = mapping_begin(device, &borrowed_type, &fresh);
    if (status != CCOMM_OK)
        return status;
    status = measure(address, bytes, &pointer, fresh);
    return mapping_finish(fresh, status, cc_mapping_new_id(), mapping);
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
static ccomm_status_t check_peer_access(CUdevice gpu, const CUuuid *owner_gpu)
{
    CUdevice peer;
    if (!find_gpu(owner_gpu, &peer) || peer == gpu)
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

ccomm_status_t cc_cuda_import(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                              cc_reader_t *reader, cc_mapping_t **mapping)
{
    CUdevice gpu = cc_cuda_device_of(device)->context.gpu;
    uint32_t family = cc_read_u32(reader);
    CUuuid owner_gpu;
    cc_read_bytes(reader, &owner_gpu, sizeof owner_gpu);
    if (family == CC_CUDA_MALLOC)
        id = ipc_read_id(reader, id.process, gpu);
    if (reader->failed || (family != CC_CUDA_VMM && family != CC_CUDA_MALLOC))
        return cc_fail_malformed_export();
    if (family == CC_CUDA_MALLOC) {
        *mapping = cc_mapping_find(id);
        if (*mapping)
            return CCOMM_OK;
    }

    ccomm_status_t status = check_peer_access(gpu, &owner_gpu);
    if (status != CCOMM_OK)
        return status;
    cc_cuda_mapping_t *fresh;
    status = mapping_begin(device, &own_type, &fresh);
    if (status != CCOMM_OK)
        return status;
    fresh->family = family;
    fresh->owner_gpu = owner_gpu;
    fresh->mapping.bytes = bytes;
    status = family == CC_CUDA_VMM ? vmm_import(reader, fresh) : ipc_import(reader, fresh);
    return mapping_finish(fresh, status, id, mapping);
}

/* Never disabled again, because the application may have come to rely on it too. */
static ccomm_status_t enable_peer_access(CUdevice gpu, const cc_cuda_context_t *peer)
{
    CUresult result = cc_cuda.cuCtxEnablePeerAccess(peer->handle, 0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return cc_cuda_fail_unsupported(result, "cannot give GPU %d peer access to GPU %d", gpu,
                                        peer->gpu);
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_enable_access(cc_device_t *device, cc_mapping_t *mapping)
{
    cc_cuda_mapping_t *memory = cuda_mapping_of(mapping);
    CUdevice gpu = cc_cuda_device_of(device)->context.gpu;
    if (gpu == memory->context.gpu)
        return CCOMM_OK;
    if (memory->family == CC_CUDA_POOLED)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "another GPU cannot map memory from "
                                              "cudaMallocAsync(); use ccomm_memory_alloc()");
    ccomm_status_t status = check_peer_access(gpu, &memory->owner_gpu);
    if (status != CCOMM_OK)
        return status;
    if (memory->family == CC_CUDA_VMM)
        return vmm_set_access(memory, gpu);
    return enable_peer_access(gpu, &memory->context);
}
