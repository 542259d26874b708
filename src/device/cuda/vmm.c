/* Virtual memory: chunks side by side, which other processes map by one descriptor each. */
#include <unistd.h>

#include "device/cuda/gpu_memory.h"

/* Each mapping of the spare page costs the driver some time, so a long reservation gets no more. */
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

ccomm_status_t vmm_set_access(const cc_cuda_mapping_t *mapping, CUdevice gpu)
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

ccomm_status_t vmm_alloc(cc_cuda_device_t *device, size_t bytes, cc_cuda_mapping_t *mapping)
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

/* A kernel that touches an address with no page behind it loses the CUDA context. */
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

cc_reservation_t vmm_unmap_keeping_addresses(cc_cuda_device_t *device, cc_cuda_mapping_t *mapping)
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

/* The pointer attributes cannot say this: their range is the whole reservation. */
static CUresult find_chunk(CUdeviceptr address, CUdeviceptr *start, CUdeviceptr *end)
{
    size_t bytes = 0;
    CUresult result = cc_cuda.cuMemGetAddressRange_v2(start, &bytes, address);
    if (result == CUDA_SUCCESS)
        *end = *start + bytes;
    return result;
}

ccomm_status_t vmm_measure(char *address, size_t bytes, cc_cuda_mapping_t *mapping)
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

ccomm_status_t vmm_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer)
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

ccomm_status_t vmm_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping)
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
