/* Memory from cudaMalloc(), which other processes map by CUDA IPC. */
#include "device/cuda/gpu_memory.h"

static void free_allocation(cc_cuda_mapping_t *mapping)
{
    cc_cuda.cuMemFree_v2((CUdeviceptr)mapping->mapping.base);
}

ccomm_status_t ipc_alloc(size_t bytes, cc_cuda_mapping_t *mapping)
{
    /* The driver packs smaller allocations together, unaligned, and would share their neighbours.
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

ccomm_status_t ipc_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer)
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
cc_mapping_id_t ipc_read_id(cc_reader_t *reader, uint64_t process, CUdevice importer)
{
    return (cc_mapping_id_t){process, cc_read_u64(reader), (uint64_t)importer + 1};
}

static void close_mapping(cc_cuda_mapping_t *mapping)
{
    cc_cuda.cuIpcCloseMemHandle((CUdeviceptr)mapping->mapping.base);
}

ccomm_status_t ipc_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping)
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
