/* The fake driver's map of addresses, its classic allocations, CUDA IPC and pinned memory. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device/fake_cuda/internal.h"

#define GPU_BYTES ((size_t)16 << 30)

typedef struct ipc_handle {
    pid_t pid;
    int fd;
    int board;
    size_t bytes;
} ipc_handle_t;

static cc_list_t regions = {&regions, &regions};

region_t *region_add(region_kind_t kind, CUdeviceptr base, size_t bytes, int board)
{
    static unsigned long long last_buffer_id;
    region_t *region = new_object(sizeof *region);
    *region = (region_t){.kind = kind,
                         .base = base,
                         .bytes = bytes,
                         .buffer_id = ++last_buffer_id,
                         .board = board,
                         .fd = -1};
    cc_list_append(&regions, &region->node);
    return region;
}

static region_t *region_within(CUdeviceptr base, size_t bytes)
{
    CC_LIST_EACH (node, &regions) {
        region_t *region = CC_CONTAINER(node, region_t, node);
        if (base < region->base + region->bytes && region->base < base + bytes)
            return region;
    }
    return NULL;
}

region_t *region_at(CUdeviceptr address)
{
    return region_within(address, 1);
}

void region_remove(region_t *region)
{
    cc_list_remove(&region->node);
    free_object(region);
}

int create_gpu_memory(int board, size_t bytes)
{
    char name[32];
    snprintf(name, sizeof name, "fake-gpu-%d", board);
    int fd = bytes <= GPU_BYTES ? memfd_create(name, MFD_CLOEXEC) : -1;
    if (fd >= 0 && ftruncate(fd, (off_t)bytes) != 0)
        abort();
    return fd;
}

static CUresult map_region(region_kind_t kind, int fd, size_t bytes, int board, CUdeviceptr *base)
{
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    char *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (address == MAP_FAILED)
        abort();
    if (kind != IPC_MAPPING)
        address[0] = address[bytes - 1] = 'x'; /* The driver does not promise zeros. */
    region_t *region = region_add(kind, (CUdeviceptr)address, bytes, board);
    region->fd = fd;
    region->access = kind == MANAGED ? ~0U : 1U << current_gpu();
    *base = region->base;
    return CUDA_SUCCESS;
}

static CUresult allocate(region_kind_t kind, CUdeviceptr *base, size_t bytes)
{
    CALL(NEEDS_CONTEXT | UNSAFE);
    int board = board_of(current_gpu());
    return map_region(kind, create_gpu_memory(board, bytes), bytes, board, base);
}

/* Ending what was never begun is a bug that a caller's unchecked cleanup would hide. */
static CUresult end_region(CUdeviceptr base, region_kind_t first, region_kind_t last)
{
    bool waits = first != HOST_PIN || !controls.host_page_tables;
    CALL(CLEANUP | NEEDS_CONTEXT | UNSAFE | (waits ? BLOCKS : PLAIN));
    region_t *region = region_at(base);
    if (!region || region->base != base || region->kind < first || region->kind > last)
        abort();
    if (region->fd >= 0) {
        munmap((void *)base, region->bytes);
        close(region->fd);
    }
    region_remove(region);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *base, size_t bytes)
{
    return allocate(CLASSIC, base, bytes);
}

CUresult cuMemAllocManaged(CUdeviceptr *base, size_t bytes, unsigned flags)
{
    (void)flags;
    return allocate(MANAGED, base, bytes);
}

CUresult cuMemAllocAsync(CUdeviceptr *base, size_t bytes, CUstream stream)
{
    (void)stream;
    return allocate(POOLED, base, bytes);
}

CUresult cuMemFree_v2(CUdeviceptr base)
{
    return end_region(base, CLASSIC, POOLED);
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags)
{
    (void)flags;
    CUdeviceptr base = 0;
    CUresult result = allocate(HOST_ALLOCATION, &base, bytes);
    *address = (void *)base;
    return result;
}

CUresult cuMemFreeHost(void *address)
{
    return end_region((CUdeviceptr)address, HOST_ALLOCATION, HOST_ALLOCATION);
}

CUresult cuMemHostRegister_v2(void *address, size_t bytes, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE);
    if (region_within((CUdeviceptr)address, bytes))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    region_add(HOST_PIN, (CUdeviceptr)address, bytes, board_of(current_gpu()));
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address)
{
    return end_region((CUdeviceptr)address, HOST_PIN, HOST_PIN);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *mapped, void *address, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT);
    const region_t *region = region_at((CUdeviceptr)address);
    *mapped = (CUdeviceptr)address | (region && region->kind == HOST_PIN ? FAKE_CUDA_PIN_BIT : 0);
    return region && is_on_host(region) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base)
{
    CALL(NEEDS_CONTEXT);
    const region_t *region = region_at(base);
    if (!region || region->kind != CLASSIC)
        return CUDA_ERROR_INVALID_VALUE;
    ipc_handle_t contents = {getpid(), region->fd, region->board, region->bytes};
    memcpy(handle, &contents, sizeof contents);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags)
{
    CALL(NEEDS_CONTEXT | UNSAFE);
    ipc_handle_t contents;
    memcpy(&contents, &handle, sizeof contents);
    if (contents.pid == getpid() || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return CUDA_ERROR_INVALID_VALUE;
    if (!can_reach(current_gpu(), contents.board))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)contents.pid, contents.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return CUDA_ERROR_INVALID_VALUE;
    return map_region(IPC_MAPPING, fd, contents.bytes, contents.board, base);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base)
{
    return end_region(base, IPC_MAPPING, IPC_MAPPING);
}

static void get_attribute(region_t *region, CUpointer_attribute name, void *value)
{
    switch (name) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = is_on_host(region) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)value = region->kind == MANAGED;
        break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        *(unsigned *)value = region->kind == CLASSIC;
        break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = gpu_of(region->board);
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(unsigned long long *)value = region->buffer_id;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        *(void **)value = region->kind == POOLED ? region : NULL;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)value = region->base;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = region->bytes;
        break;
    default:
        abort();
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr address)
{
    CALL(PLAIN);
    region_t *region = region_at(address);
    for (unsigned i = 0; region && i < count; i++)
        get_attribute(region, names[i], values[i]);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address)
{
    CALL(NEEDS_CONTEXT);
    const region_t *region = region_at(address);
    if (!region || name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_INVALID_VALUE;
    if (region->kind == CHUNK)
        return CUDA_ERROR_NOT_SUPPORTED;
    controls.sync_memops += *(const unsigned *)value != 0;
    return CUDA_SUCCESS;
}

/* The descriptor's file holds the range's address and size, for a fake NIC to read. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    CALL(NEEDS_CONTEXT);
    const region_t *region = region_at(address);
    if (controls.no_dmabuf)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!region || (region->kind != CLASSIC && region->kind != CHUNK) || flags != 0 ||
        type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || (address | bytes) % (size_t)getpagesize())
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t range[2] = {address, bytes};
    int fd = memfd_create("fake-dmabuf", MFD_CLOEXEC);
    if (fd < 0 || write(fd, range, sizeof range) != sizeof range)
        abort();
    *(int *)handle = fd;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    CALL(NEEDS_CONTEXT);
    const region_t *region = region_at(address);
    if (!region)
        return CUDA_ERROR_INVALID_VALUE;
    *base = region->base;
    *bytes = region->bytes;
    return CUDA_SUCCESS;
}
