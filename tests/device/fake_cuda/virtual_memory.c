/* The fake driver's virtual memory management. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/fake_cuda/internal.h"

#define GRANULARITY ((size_t)2 << 20)

typedef struct handle {
    int fd;
    int board;
    int references;
    CUmemAllocationHandleType handle_types;
    unsigned char rdma_capable;
} handle_t;

static CUmemGenericAllocationHandle handle_create(int fd, int board,
                                                  CUmemAllocationHandleType handle_types)
{
    handle_t *handle = new_object(sizeof *handle);
    *handle = (handle_t){fd, board, 1, handle_types, 0};
    return (CUmemGenericAllocationHandle)handle;
}

static void handle_drop(handle_t *handle)
{
    if (--handle->references > 0)
        return;
    close(handle->fd);
    free_object(handle);
}

static void *reserve(CUdeviceptr base, size_t bytes, int flags)
{
    return mmap((void *)base, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags,
                -1, 0);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags)
{
    (void)properties;
    (void)flags;
    CALL(PLAIN);
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    CALL(UNSAFE);
    if (controls.no_vmm)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (bytes % GRANULARITY != 0 || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    int board = board_of(properties->location.id);
    int fd = create_gpu_memory(board, bytes);
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    /* The driver does not promise zeros. */
    for (size_t offset = 0; offset < bytes; offset += GRANULARITY) {
        if (pwrite(fd, "dirty", 5, (off_t)offset) != 5)
            abort();
    }
    controls.rdma_capable_chunks += properties->allocFlags.gpuDirectRDMACapable;
    *handle = handle_create(fd, board, properties->requestedHandleTypes);
    ((handle_t *)*handle)->rdma_capable = properties->allocFlags.gpuDirectRDMACapable;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    CALL(CLEANUP | UNSAFE);
    handle_drop((handle_t *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CALL(PLAIN);
    const region_t *region = region_at((CUdeviceptr)address);
    if (!region || region->kind != CHUNK)
        return CUDA_ERROR_INVALID_VALUE;
    region->handle->references++;
    *handle = (CUmemGenericAllocationHandle)region->handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle)
{
    CALL(PLAIN);
    const handle_t *chunk = (handle_t *)handle;
    *properties = (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = chunk->handle_types,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu_of(chunk->board)},
        .allocFlags.gpuDirectRDMACapable = chunk->rdma_capable,
    };
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    CALL(PLAIN);
    const handle_t *chunk = (handle_t *)handle;
    if (!(chunk->handle_types & type) || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    *(int *)fd = fcntl(chunk->fd, F_DUPFD_CLOEXEC, 0);
    return *(int *)fd >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type)
{
    CALL(UNSAFE);
    static const char prefix[] = "/memfd:fake-gpu-";
    char path[64];
    char name[64] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", (int)(intptr_t)fd);
    if (readlink(path, name, sizeof name - 1) < 0 || strncmp(name, prefix, strlen(prefix)) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    int duplicate = fcntl((int)(intptr_t)fd, F_DUPFD_CLOEXEC, 0);
    if (duplicate < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = handle_create(duplicate, (int)strtol(name + strlen(prefix), NULL, 10), type);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    (void)alignment;
    CALL(PLAIN);
    if (bytes % GRANULARITY != 0 || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    void *address = reserve(hint, bytes, 0);
    if (address == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    controls.live_objects++;
    *base = (CUdeviceptr)address;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t bytes)
{
    CALL(CLEANUP);
    if (region_at(base))
        abort();
    munmap((void *)base, bytes);
    controls.live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr base, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    CALL(UNSAFE);
    handle_t *chunk = (handle_t *)handle;
    if (offset != 0 || flags != 0 || region_at(base) ||
        mmap((void *)base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, chunk->fd, 0) ==
            MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    region_add(CHUNK, base, bytes, chunk->board)->handle = chunk;
    chunk->references++;
    return CUDA_SUCCESS;
}

static bool is_whole_chunks(CUdeviceptr base, size_t bytes)
{
    CUdeviceptr at = base;
    while (at < base + bytes) {
        const region_t *region = region_at(at);
        if (!region || region->kind != CHUNK || region->base != at)
            return false;
        at += region->bytes;
    }
    return at == base + bytes;
}

CUresult cuMemUnmap(CUdeviceptr base, size_t bytes)
{
    CALL(CLEANUP | UNSAFE);
    if (!is_whole_chunks(base, bytes) || reserve(base, bytes, MAP_FIXED) == MAP_FAILED)
        abort();
    for (CUdeviceptr at = base; at < base + bytes;) {
        region_t *region = region_at(at);
        at += region->bytes;
        handle_drop(region->handle);
        region_remove(region);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t bytes, const CUmemAccessDesc *access, size_t count)
{
    CALL(UNSAFE);
    if (count != 1 || !is_whole_chunks(base, bytes))
        return CUDA_ERROR_INVALID_VALUE;
    for (CUdeviceptr at = base; at < base + bytes;) {
        region_t *region = region_at(at);
        if (!can_reach(access->location.id, region->board))
            return CUDA_ERROR_INVALID_DEVICE;
        region->access |= 1U << access->location.id;
        at += region->bytes;
    }
    return CUDA_SUCCESS;
}
