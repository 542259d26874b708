#include "device/application.h"

#include <dlfcn.h>

#define assert_cuda(call) assert_int_equal(call, CUDA_SUCCESS)

enum {
    ATTACH_GLOBAL = 1
};

/* Finds the driver's calls that the library itself does not load. */
static void look_up(const char *symbol, void *function)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *found = driver ? dlsym(driver, symbol) : NULL;
    if (!found)
        abort();
    memcpy(function, &found, sizeof found);
    dlclose(driver);
}

static CUdeviceptr map_chunks(int gpu, size_t bytes, CUmemAllocationHandleType handle_type)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = handle_type,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr base;
    assert_cuda(cc_cuda.cuMemAddressReserve(&base, bytes + CHUNK_BYTES, 0, 0, 0));
    for (size_t offset = 0; offset < bytes; offset += CHUNK_BYTES) {
        CUmemGenericAllocationHandle handle;
        assert_cuda(cc_cuda.cuMemCreate(&handle, CHUNK_BYTES, &properties, 0));
        assert_cuda(cc_cuda.cuMemMap(base + offset, CHUNK_BYTES, 0, handle, 0));
        assert_cuda(cc_cuda.cuMemRelease(handle));
    }
    assert_cuda(cc_cuda.cuMemSetAccess(base, bytes, &access, 1));
    return base;
}

static CUdeviceptr allocate(int gpu, origin_t origin, size_t bytes)
{
    CUresult (*alloc_managed)(CUdeviceptr *, size_t, unsigned);
    CUresult (*alloc_async)(CUdeviceptr *, size_t, CUstream);
    CUdeviceptr base = 0;
    void *host;
    switch (origin) {
    case FROM_MALLOC:
        assert_cuda(cc_cuda.cuMemAlloc_v2(&base, bytes));
        break;
    case FROM_CHUNKS:
        return map_chunks(gpu, bytes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    case FROM_PRIVATE_CHUNKS:
        return map_chunks(gpu, bytes, 0);
    case FROM_MANAGED:
        look_up("cuMemAllocManaged", (void *)&alloc_managed);
        assert_cuda(alloc_managed(&base, bytes, ATTACH_GLOBAL));
        break;
    case FROM_POOL:
        look_up("cuMemAllocAsync", (void *)&alloc_async);
        assert_cuda(alloc_async(&base, bytes, NULL));
        assert_cuda(cc_cuda.cuCtxSynchronize());
        break;
    case FROM_HOST_ALLOC:
        assert_cuda(cc_cuda.cuMemHostAlloc(&host, bytes, 0));
        return (CUdeviceptr)host;
    }
    return base;
}

allocation_t application_alloc(cc_device_t *device, origin_t origin, size_t bytes)
{
    int saved;
    assert_ok(cc_device_enter(device, &saved));
    CUdeviceptr base = allocate(cc_device_info(device)->index, origin, bytes);
    cc_device_leave(device, saved);
    return (allocation_t){device, origin, (char *)base, bytes};
}

void application_free(const allocation_t *allocation)
{
    CUdeviceptr base = (CUdeviceptr)allocation->base;
    int saved;
    assert_ok(cc_device_enter(allocation->device, &saved));
    if (allocation->origin == FROM_CHUNKS || allocation->origin == FROM_PRIVATE_CHUNKS) {
        assert_cuda(cc_cuda.cuMemUnmap(base, allocation->bytes));
        assert_cuda(cc_cuda.cuMemAddressFree(base, allocation->bytes + CHUNK_BYTES));
    } else if (allocation->origin == FROM_HOST_ALLOC) {
        assert_cuda(cc_cuda.cuMemFreeHost(allocation->base));
    } else {
        assert_cuda(cc_cuda.cuMemFree_v2(base));
    }
    cc_device_leave(allocation->device, saved);
}

CUcontext current_context(void)
{
    CUresult (*get_current)(CUcontext *);
    CUcontext context;
    look_up("cuCtxGetCurrent", (void *)&get_current);
    assert_cuda(get_current(&context));
    return context;
}

CUstreamCaptureMode current_capture_mode(void)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    assert_cuda(cc_cuda.cuThreadExchangeStreamCaptureMode(&mode));
    CUstreamCaptureMode found = mode;
    assert_cuda(cc_cuda.cuThreadExchangeStreamCaptureMode(&mode));
    return found;
}
