/*
 * GPU memory under CUDA: allocating, registering, exporting and importing it, and handing it to a
 * NIC. How that is done depends on the memory's family, which is the call that allocated it. The
 * library's own memory is virtual memory (VMM) where the GPU can share that.
 */
#include "device/cuda/memory.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CC_CUDA_PAGE_BYTES ((size_t)2 << 20)

/*
 * The family decides how memory reaches another GPU or process. The first two values are sent to
 * peers, so they must not change.
 */
typedef enum cc_cuda_family {
    CC_CUDA_VMM = 1,    /* cuMemCreate() */
    CC_CUDA_MALLOC = 2, /* cudaMalloc() */
    CC_CUDA_MANAGED,
    CC_CUDA_POOLED,
} cc_cuda_family_t;

typedef struct cc_cuda_mapping cc_cuda_mapping_t;

struct cc_cuda_mapping {
    cc_mapping_t mapping;
    cc_cuda_family_t family;
    cc_cuda_context_t context; /* That of the GPU that made the mapping. */
    CUuuid owner_gpu;          /* The GPU that has the memory. */

    /* It is set only for virtual memory that the library allocated. */
    CUmemGenericAllocationHandle handle;

    /* The driver's number for a registered cudaMalloc() allocation, which no later one has. */
    unsigned long long buffer_id;

    /* Undoes the mapping, with `context` current. Null for the application's memory. */
    void (*unmap)(cc_cuda_mapping_t *mapping);
};

/* Virtual memory (VMM) is a run of chunks. Other processes map each chunk by a descriptor. */

/* Mapping the spare page takes the driver some time, so only this much of a reservation gets it. */
#define MAX_SPARE_BYTES ((size_t)32 << 20)

static CUdeviceptr base_of(const cc_cuda_mapping_t *mapping)
{
    return (CUdeviceptr)mapping->mapping.base;
}

static void unmap(cc_cuda_mapping_t *mapping)
{
    cc_cuda.cuMemUnmap(base_of(mapping), mapping->mapping.bytes);
    cc_cuda.cuMemAddressFree(base_of(mapping), mapping->mapping.bytes);
}

static void unmap_and_release(cc_cuda_mapping_t *mapping)
{
    unmap(mapping);
    cc_cuda.cuMemRelease(mapping->handle);
}

static CUresult set_access(CUdeviceptr base, size_t bytes, CUdevice gpu)
{
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cc_cuda.cuMemSetAccess(base, bytes, &access, 1);
}

static ccomm_status_t vmm_set_access(const cc_cuda_mapping_t *mapping, CUdevice gpu)
{
    CUresult result = set_access(base_of(mapping), mapping->mapping.bytes, gpu);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(result,
                                        "cannot give GPU %d access to the memory, which takes peer "
                                        "access if it is another GPU's",
                                        gpu);
    return CCOMM_OK;
}

static CUresult create_chunk(const cc_cuda_device_t *device, size_t bytes,
                             CUmemGenericAllocationHandle *handle, size_t *chunk_bytes)
{
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->context.gpu},
        .allocFlags.gpuDirectRDMACapable = device->rdma_capable,
    };
    size_t granularity;
    CUresult result = cc_cuda.cuMemGetAllocationGranularity(&granularity, &properties,
                                                            CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (result != CUDA_SUCCESS)
        return result;
    result = cc_cuda.cuMemCreate(handle, cc_round_up(bytes, granularity), &properties, 0);
    if (result == CUDA_SUCCESS)
        *chunk_bytes = cc_round_up(bytes, granularity);
    return result;
}

static CUresult map_own_chunk(cc_cuda_mapping_t *mapping)
{
    CUdeviceptr base;
    CUresult result = cc_cuda.cuMemAddressReserve(&base, mapping->mapping.bytes, 0, 0, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = cc_cuda.cuMemMap(base, mapping->mapping.bytes, 0, mapping->handle, 0);
    if (result != CUDA_SUCCESS)
        cc_cuda.cuMemAddressFree(base, mapping->mapping.bytes);
    else
        mapping->mapping.base = (char *)base;
    return result;
}

static ccomm_status_t vmm_alloc(cc_cuda_device_t *device, size_t bytes, cc_cuda_mapping_t *mapping)
{
    CUdevice gpu = device->context.gpu;
    CUresult result = create_chunk(device, bytes, &mapping->handle, &mapping->mapping.bytes);
    /* Some virtual machines advertise descriptors and then refuse them. */
    if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED)
        return cc_cuda_fail_unsupported(result, "GPU %d cannot allocate memory with a descriptor",
                                        gpu);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot allocate %zu bytes on GPU %d", bytes, gpu);
    result = map_own_chunk(mapping);
    if (result != CUDA_SUCCESS) {
        cc_cuda.cuMemRelease(mapping->handle);
        return cc_cuda_fail(result, "cannot map %zu bytes on GPU %d", bytes, gpu);
    }
    mapping->unmap = unmap_and_release;
    return vmm_set_access(mapping, gpu);
}

static void end_reservation(cc_device_t *device, const cc_reservation_t *reservation)
{
    int saved;
    if (cc_cuda_push(&cc_cuda_device_of(device)->context, &saved) != CUDA_SUCCESS)
        return;
    if (reservation->mapped_bytes > 0)
        cc_cuda.cuMemUnmap((CUdeviceptr)reservation->base, reservation->mapped_bytes);
    cc_cuda.cuMemAddressFree((CUdeviceptr)reservation->base, reservation->bytes);
    cc_cuda_pop(saved);
}

/*
 * Maps the spare page repeatedly behind a range, and gives how many bytes that covered. A kernel
 * that touches an address with no page behind it loses the CUDA context.
 */
static size_t map_spare_page(cc_cuda_device_t *device, cc_spare_page_t *spare, CUdeviceptr base,
                             size_t bytes)
{
    bool is_new = spare->bytes == 0;
    if (is_new && create_chunk(device, 1, &spare->handle, &spare->bytes) != CUDA_SUCCESS)
        return 0;
    size_t page = spare->bytes;
    size_t mapped = 0;
    while (mapped + page <= bytes && mapped < MAX_SPARE_BYTES &&
           cc_cuda.cuMemMap(base + mapped, page, 0, spare->handle, 0) == CUDA_SUCCESS)
        mapped += page;
    /* A channel's state must read as zeros there, and not as what the page last held. */
    int saved;
    if (mapped > 0 && set_access(base, mapped, device->context.gpu) == CUDA_SUCCESS && is_new &&
        cc_cuda_push(&device->context, &saved) == CUDA_SUCCESS) {
        cc_staging_zero(&device->device, (char *)base, page);
        cc_cuda_pop(saved);
    }
    return mapped;
}

/* The driver takes an address as a hint, and may give another. */
static bool reserve_at(CUdeviceptr wanted, size_t bytes)
{
    CUdeviceptr base;
    if (cc_cuda.cuMemAddressReserve(&base, bytes, 0, wanted, 0) != CUDA_SUCCESS)
        return false;
    if (base != wanted)
        cc_cuda.cuMemAddressFree(base, bytes);
    return base == wanted;
}

/* Undoes a mapping of either family, and keeps its addresses reserved if the driver allows. */
static cc_reservation_t vmm_unmap_keeping_addresses(cc_cuda_device_t *device,
                                                    cc_cuda_mapping_t *mapping)
{
    CUdeviceptr base = base_of(mapping);
    size_t bytes = mapping->mapping.bytes;
    if (mapping->family == CC_CUDA_VMM) {
        cc_cuda.cuMemUnmap(base, bytes);
        if (mapping->unmap == unmap_and_release)
            cc_cuda.cuMemRelease(mapping->handle);
    } else {
        mapping->unmap(mapping);
        bytes = cc_round_up(base % CC_CUDA_PAGE_BYTES + bytes, CC_CUDA_PAGE_BYTES);
        base -= base % CC_CUDA_PAGE_BYTES;
        if (!reserve_at(base, bytes))
            return (cc_reservation_t){0};
    }
    cc_spare_page_t *spare = &device->spare_pages[mapping->mapping.holds_state];
    return (cc_reservation_t){(char *)base, bytes, map_spare_page(device, spare, base, bytes),
                              end_reservation};
}

void cc_cuda_free_spare_pages(cc_cuda_device_t *device)
{
    int saved;
    if (cc_cuda_push(&device->context, &saved) != CUDA_SUCCESS)
        return;
    for (size_t i = 0; i < sizeof device->spare_pages / sizeof *device->spare_pages; i++)
        if (device->spare_pages[i].bytes > 0)
            cc_cuda.cuMemRelease(device->spare_pages[i].handle);
    cc_cuda_pop(saved);
}

/* Finds the chunk around an address. The pointer's attributes give only the whole reservation. */
static CUresult find_chunk(CUdeviceptr address, CUdeviceptr *start, CUdeviceptr *end)
{
    size_t bytes = 0;
    CUresult result = cc_cuda.cuMemGetAddressRange_v2(start, &bytes, address);
    if (result == CUDA_SUCCESS)
        *end = *start + bytes;
    return result;
}

static ccomm_status_t vmm_measure(char *address, size_t bytes, cc_cuda_mapping_t *mapping)
{
    CUdeviceptr first = (CUdeviceptr)address;
    cc_cuda_pointer_t head;
    ccomm_status_t status = cc_cuda_inspect(address, &head);
    if (status != CCOMM_OK)
        return status;

    for (CUdeviceptr start, reached = first; reached - first < bytes;) {
        cc_cuda_pointer_t chunk;
        status = cc_cuda_inspect((char *)reached, &chunk);
        if (status != CCOMM_OK)
            return status;
        if (chunk.memory_type != CU_MEMORYTYPE_DEVICE || chunk.ipc_capable ||
            find_chunk(reached, &start, &reached) != CUDA_SUCCESS)
            return cc_fail(CCOMM_ERR_RANGE,
                           "%zu bytes at %p pass the end of their mapped chunks, after %llu", bytes,
                           (void *)address, reached - first);
        if (chunk.ordinal != head.ordinal)
            return cc_fail(CCOMM_ERR_INVALID,
                           "the range at %p includes memory of GPU %d; register each GPU's part "
                           "with a context on that GPU",
                           (void *)address, chunk.ordinal);
        if (!mapping->mapping.base)
            mapping->mapping.base = (char *)start;
        mapping->mapping.bytes = reached - base_of(mapping);
    }
    return CCOMM_OK;
}

static ccomm_status_t write_descriptor(CUmemGenericAllocationHandle handle, cc_writer_t *writer)
{
    CUmemAllocationProp properties = {0};
    CUresult result = cc_cuda.cuMemGetAllocationPropertiesFromHandle(&properties, handle);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot inspect a chunk of virtual memory");
    if (!(properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "another process cannot map this virtual memory; create it with "
                       "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or use ccomm_memory_alloc()");
    int fd;
    result = cc_cuda.cuMemExportToShareableHandle(&fd, handle,
                                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(result,
                                        "cannot get a descriptor for a chunk of virtual memory");
    cc_write_fd(writer, fd);
    close(fd);
    return CCOMM_OK;
}

static ccomm_status_t vmm_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer)
{
    CUdeviceptr limit = base_of(mapping) + mapping->mapping.bytes;
    for (CUdeviceptr start, end = base_of(mapping); end < limit;) {
        CUmemGenericAllocationHandle handle;
        CUresult result = find_chunk(end, &start, &end);
        if (result == CUDA_SUCCESS)
            result = cc_cuda.cuMemRetainAllocationHandle(&handle, (void *)start);
        if (result != CUDA_SUCCESS)
            return cc_cuda_fail(result, "the memory at %p must stay mapped while it is registered",
                                (void *)mapping->mapping.base);
        cc_write_u64(writer, end - start);
        ccomm_status_t status = write_descriptor(handle, writer);
        cc_cuda.cuMemRelease(handle);
        if (status != CCOMM_OK)
            return status;
    }
    return CCOMM_OK;
}

static ccomm_status_t import_chunk(cc_reader_t *reader, cc_cuda_mapping_t *mapping, size_t *mapped)
{
    uint64_t bytes = cc_read_u64(reader);
    int fd = cc_read_fd(reader);
    if (reader->failed || bytes == 0 || bytes > mapping->mapping.bytes - *mapped)
        return cc_fail_malformed_export();

    CUmemGenericAllocationHandle handle;
    CUresult result = cc_cuda.cuMemImportFromShareableHandle(
        &handle, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result == CUDA_SUCCESS) {
        result = cc_cuda.cuMemMap(base_of(mapping) + *mapped, bytes, 0, handle, 0);
        cc_cuda.cuMemRelease(handle); /* The mapping keeps the memory alive. */
    }
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(
            result,
            "GPU %d cannot map the peer's memory, whose GPU must be visible to "
            "this process",
            mapping->context.gpu);
    *mapped += bytes;
    return CCOMM_OK;
}

static ccomm_status_t vmm_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping)
{
    CUdeviceptr base;
    CUresult result = cc_cuda.cuMemAddressReserve(&base, mapping->mapping.bytes, 0, 0, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(result, "cannot reserve %zu bytes of GPU addresses",
                                        mapping->mapping.bytes);
    mapping->mapping.base = (char *)base;

    for (size_t mapped = 0; mapped < mapping->mapping.bytes;) {
        ccomm_status_t status = import_chunk(reader, mapping, &mapped);
        if (status != CCOMM_OK) {
            if (mapped > 0)
                cc_cuda.cuMemUnmap(base, mapped);
            cc_cuda.cuMemAddressFree(base, mapping->mapping.bytes);
            return status;
        }
    }
    mapping->unmap = unmap;
    return vmm_set_access(mapping, mapping->context.gpu);
}

/* Memory from cudaMalloc(), which other processes map by CUDA IPC. */

static void free_allocation(cc_cuda_mapping_t *mapping)
{
    cc_cuda.cuMemFree_v2((CUdeviceptr)mapping->mapping.base);
}

static ccomm_status_t ipc_alloc(size_t bytes, cc_cuda_mapping_t *mapping)
{
    /*
     * The driver packs smaller allocations together, unaligned, and sharing one would share its
     * neighbours too.
     */
    bytes = cc_round_up(bytes, CC_CUDA_PAGE_BYTES);
    CUdeviceptr base;
    CUresult result = cc_cuda.cuMemAlloc_v2(&base, bytes);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot allocate %zu bytes on GPU %d", bytes,
                            mapping->context.gpu);
    mapping->mapping.base = (char *)base;
    mapping->mapping.bytes = bytes;
    mapping->unmap = free_allocation;
    return CCOMM_OK;
}

static ccomm_status_t ipc_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer)
{
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(mapping->mapping.base, &pointer);
    if (status != CCOMM_OK)
        return status;
    CUipcMemHandle handle = {0};
    CUresult result = cc_cuda.cuIpcGetMemHandle(&handle, (CUdeviceptr)mapping->mapping.base);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(
            result,
            "CUDA IPC cannot share the allocation at %p; allocate it with "
            "ccomm_memory_alloc()",
            (void *)mapping->mapping.base);
    cc_write_u64(writer, pointer.buffer_id);
    cc_write_bytes(writer, &handle, sizeof handle);
    return CCOMM_OK;
}

/*
 * The driver's buffer id is the same for all registrations within one allocation, and differs for
 * its successor at the same address. An IPC mapping serves only the GPU that opened it.
 */
static cc_mapping_id_t ipc_read_id(cc_reader_t *reader, uint64_t process, CUdevice importer)
{
    return (cc_mapping_id_t){process, cc_read_u64(reader), (uint64_t)importer + 1};
}

static void close_mapping(cc_cuda_mapping_t *mapping)
{
    cc_cuda.cuIpcCloseMemHandle((CUdeviceptr)mapping->mapping.base);
}

static ccomm_status_t ipc_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping)
{
    CUipcMemHandle handle;
    cc_read_bytes(reader, &handle, sizeof handle);
    if (reader->failed)
        return cc_fail_malformed_export();
    CUdeviceptr base;
    CUresult result =
        cc_cuda.cuIpcOpenMemHandle_v2(&base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(
            result,
            "GPU %d cannot map the peer's memory by CUDA IPC, which needs peer "
            "access, a live allocation and a shared /dev/shm",
            mapping->context.gpu);
    mapping->mapping.base = (char *)base;
    mapping->unmap = close_mapping;
    return CCOMM_OK;
}

/* What is common to all families. */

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

/* This compares the buffer id, because the next cudaMalloc() usually gets the same address. */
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

/* Publishes the mapping if `status` says that it was filled in, and otherwise destroys it. */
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

/* Peer access does not imply these. NVLink has them, and PCIe usually does not. */
bool cc_cuda_has_peer_atomics(cc_device_t *device, const unsigned char *uuid)
{
    CUuuid owner_gpu;
    memcpy(&owner_gpu, uuid, sizeof owner_gpu);
    CUdevice peer;
    int is_native = 0;
    return find_gpu(&owner_gpu, &peer) &&
           cc_cuda.cuDeviceGetP2PAttribute(
               &is_native, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
               cc_cuda_device_of(device)->context.gpu, peer) == CUDA_SUCCESS &&
           is_native == 1;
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

/* Peer access is never disabled again, because the application may have come to rely on it too. */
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

/* GPUDirect RDMA: the two ways by which a NIC's driver gets at GPU memory. */

static const cc_cuda_mapping_t *mapping_of_view(const cc_view_t *view)
{
    return CC_CONTAINER(view->mapping, cc_cuda_mapping_t, mapping);
}

/* Without this attribute, cudaMemcpy() may return while CUDA can see its bytes but a NIC cannot. */
static CUresult synchronise_copies(const cc_view_t *view)
{
    unsigned on = 1;
    return cc_cuda.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                         (CUdeviceptr)view->buffer.address);
}

ccomm_status_t cc_cuda_export_dmabuf(cc_view_t *view, char *address, size_t bytes, int *fd)
{
    if (!cc_cuda_device_of(view->buffer.device)->exports_dmabuf)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "it needs NVIDIA's open kernel modules and a data-centre GPU");
    CUresult result = cc_cuda.cuMemGetHandleForAddressRange(fd, (CUdeviceptr)address, bytes,
                                                            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(result, "CUDA cannot export it");
    if (mapping_of_view(view)->family == CC_CUDA_MALLOC)
        synchronise_copies(view);
    return CCOMM_OK;
}

static ccomm_status_t check_marked_for_rdma(char *address)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {0};
    CUresult result = cc_cuda.cuMemRetainAllocationHandle(&handle, address);
    if (result == CUDA_SUCCESS) {
        result = cc_cuda.cuMemGetAllocationPropertiesFromHandle(&properties, handle);
        cc_cuda.cuMemRelease(handle);
    }
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(result, "cannot inspect a chunk of virtual memory");
    if (!properties.allocFlags.gpuDirectRDMACapable)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "virtual memory must be created with allocFlags.gpuDirectRDMACapable");
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_prepare_peermem(cc_view_t *view)
{
    cc_cuda_family_t family = mapping_of_view(view)->family;
    if (!cc_cuda_device_of(view->buffer.device)->supports_peermem)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "the GPU lacks GPUDirect RDMA");
    if (family == CC_CUDA_MANAGED || family == CC_CUDA_POOLED)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "it takes memory from ccomm_memory_alloc() or cudaMalloc(), not from %s",
                       family == CC_CUDA_MANAGED ? "cudaMallocManaged()" : "cudaMallocAsync()");
    /* Virtual memory does not take the attribute. */
    if (family == CC_CUDA_VMM)
        return check_marked_for_rdma(view->buffer.address);
    CUresult result = synchronise_copies(view);
    return result == CUDA_SUCCESS ? CCOMM_OK
                                  : cc_cuda_fail_unsupported(result, "cannot set SYNC_MEMOPS");
}
