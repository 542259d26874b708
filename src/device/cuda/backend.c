/* The CUDA back end, but for GPU memory, which is in memory.c. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "device/cuda/memory.h"
#include "device/pin.h"

/* The driver's calls that pin host memory. */

/* A pin would end with its context, so it holds a reference. */
static ccomm_status_t pin_begin(cc_device_t *device, void *start, size_t bytes,
                                cc_pin_owner_t *owner)
{
    cc_cuda_context_t context;
    ccomm_status_t status =
        cc_cuda_context_retain(cc_cuda_device_of(device)->context.gpu, &context);
    if (status != CCOMM_OK)
        return status;
    CUresult result = cc_cuda.cuMemHostRegister_v2(
        start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_SUCCESS) {
        *owner = (cc_pin_owner_t){context.gpu, context.handle};
        return CCOMM_OK;
    }
    cc_cuda_context_release(&context);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return cc_fail_partly_pinned(start, bytes);
    return cc_cuda_fail(result, "cannot pin %zu bytes of host memory at %p", bytes, start);
}

static void pin_end(void *start, cc_pin_owner_t owner)
{
    cc_cuda_context_t context = {owner.context, owner.gpu};
    int saved;
    if (cc_cuda_push(&context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuMemHostUnregister(start);
        cc_cuda_pop(saved);
    }
    cc_cuda_context_release(&context);
}

static ccomm_status_t pin_measure(void *address, size_t *room)
{
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(address, &pointer);
    *room = pointer.memory_type == CU_MEMORYTYPE_HOST
                ? pointer.range_start + pointer.range_bytes - (uintptr_t)address
                : 0;
    return status;
}

static ccomm_status_t pin_translate(void *address, uintptr_t *mapped)
{
    CUdeviceptr pointer;
    CUresult result = cc_cuda.cuMemHostGetDevicePointer_v2(&pointer, address, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "the GPU cannot map the pinned memory at %p", address);
    *mapped = pointer;
    return CCOMM_OK;
}

static cc_pins_t cuda_pins = {
    {&cuda_pins.spans, &cuda_pins.spans}, pin_begin, pin_end, pin_measure, pin_translate};

static ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory)
{
    (void)device;
    CUresult result = cc_cuda.cuMemHostAlloc(memory, bytes, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot allocate %zu bytes of pinned memory", bytes);
    return CCOMM_OK;
}

static void free_pinned(cc_device_t *device, void *memory)
{
    int saved;
    if (cc_cuda_push(&cc_cuda_device_of(device)->context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuMemFreeHost(memory);
        cc_cuda_pop(saved);
    }
}

/* Streams. The calls that queue work are the proxy's hot path, and add nothing to the driver's. */

typedef struct cuda_stream {
    cc_stream_t stream;
    CUstream handle;
} cuda_stream_t;

static CUstream handle_of(cc_stream_t *stream)
{
    return CC_CONTAINER(stream, cuda_stream_t, stream)->handle;
}

static ccomm_status_t stream_create(cc_device_t *device, cc_stream_t **stream)
{
    cuda_stream_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a stream");
    int saved;
    CUresult result = cc_cuda_push(&cc_cuda_device_of(device)->context, &saved);
    if (result == CUDA_SUCCESS) {
        result = cc_cuda.cuStreamCreate(&fresh->handle, CU_STREAM_NON_BLOCKING);
        cc_cuda_pop(saved);
    }
    if (result != CUDA_SUCCESS) {
        free(fresh);
        return cc_cuda_fail(result, "cannot create a stream on GPU %d", device->info.index);
    }
    fresh->stream = (cc_stream_t){.ops = device->backend->streams, .device = device};
    *stream = &fresh->stream;
    return CCOMM_OK;
}

static void stream_destroy(cc_stream_t *stream)
{
    int saved;
    if (cc_cuda_push(&cc_cuda_device_of(stream->device)->context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuStreamDestroy_v2(handle_of(stream));
        cc_cuda_pop(saved);
    }
    free(CC_CONTAINER(stream, cuda_stream_t, stream));
}

/* Overlapping registrations leave host memory pinned in pieces, and one copy cannot span two. */
static CUresult copy_pin_by_pin(CUstream stream, char *to, const char *from, size_t bytes)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t done = 0; done < bytes && result == CUDA_SUCCESS;) {
        size_t step = cc_bytes_within_pins(&cuda_pins, to + done, from + done, bytes - done);
        result = cc_cuda.cuMemcpyAsync((CUdeviceptr)(to + done), (CUdeviceptr)(from + done), step,
                                       stream);
        done += step;
    }
    return result;
}

static ccomm_status_t stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    CUresult result =
        cc_cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, handle_of(stream));
    if (result == CUDA_ERROR_INVALID_VALUE)
        result = copy_pin_by_pin(handle_of(stream), to, from, bytes);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot copy %zu bytes from %p to %p", bytes, from, to);
    return CCOMM_OK;
}

static ccomm_status_t stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                       const void *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    CUDA_MEMCPY2D shape = {
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
        .srcDevice = (CUdeviceptr)from,
        .srcPitch = from_pitch,
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = (CUdeviceptr)to,
        .dstPitch = to_pitch,
        .WidthInBytes = row_bytes,
        .Height = rows,
    };
    CUresult result = cc_cuda.cuMemcpy2DAsync_v2(&shape, handle_of(stream));
    if (result == CUDA_SUCCESS)
        return CCOMM_OK;
    if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED)
        return cc_fail_pitches(from_pitch, to_pitch);
    return cc_cuda_fail(result, "cannot copy %zu rows from %p to %p", rows, from, to);
}

static ccomm_status_t stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    CUresult result = cc_cuda.cuStreamWriteValue64_v2(handle_of(stream), (CUdeviceptr)word, value,
                                                      CU_STREAM_WRITE_VALUE_DEFAULT);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot queue a store to %p", word);
    return CCOMM_OK;
}

static ccomm_status_t stream_test(cc_stream_t *stream)
{
    CUresult result = cc_cuda.cuStreamQuery(handle_of(stream));
    if (result == CUDA_ERROR_NOT_READY)
        return CCOMM_PENDING;
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "a stream of GPU %d failed", stream->device->info.index);
    return CCOMM_OK;
}

static void *stream_handle(cc_stream_t *stream)
{
    return handle_of(stream);
}

static const cc_stream_ops_t stream_ops = {
    .create = stream_create,
    .destroy = stream_destroy,
    .copy = stream_copy,
    .copy_rows = stream_copy_rows,
    .store = stream_store,
    .test = stream_test,
    .handle = stream_handle,
};

/*
 * Kernels. An image becomes a library of the driver's, which belongs to no context. The driver
 * loads it once into each, and frees that copy with the context, so nothing is ever unloaded here.
 */

static CUresult open_library(cc_image_t *image, CUlibrary *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&lock);
    *library = image->loaded;
    if (!*library)
        result = cc_cuda.cuLibraryLoadData(library, image->bytes, NULL, NULL, 0, NULL, NULL, 0);
    if (result == CUDA_SUCCESS)
        image->loaded = *library;
    pthread_mutex_unlock(&lock);
    return result;
}

static ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                                  cc_kernel_t **loaded)
{
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    CUresult result = open_library(image, &library);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuLibraryGetKernel(&kernel, library, name);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuKernelGetFunction(&function, kernel);
    /* Otherwise the first launch would load it, and wait for the kernels that run then. */
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuFuncLoad(function);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail_unsupported(
            result,
            "cannot load the kernel %s on %s (build ccomm with this GPU in "
            "CMAKE_CUDA_ARCHITECTURES, by a toolkit that the driver supports)",
            name, device->info.name);
    *loaded = (cc_kernel_t *)function;
    return CCOMM_OK;
}

static ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                    unsigned threads, const void *parameter, void *stream)
{
    void *parameters[] = {(void *)parameter};
    CUresult result = cc_cuda.cuLaunchKernel((CUfunction)kernel, blocks, 1, 1, threads, 1, 1, 0,
                                             stream, parameters, NULL);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot launch a kernel on stream %p, which must be GPU %d's",
                            stream, device->info.index);
    return CCOMM_OK;
}

/* The device itself, which uses the GPU's primary context. */

static bool supports(CUdevice gpu, CUdevice_attribute attribute)
{
    int value;
    return cc_cuda.cuDeviceGetAttribute(&value, attribute, gpu) == CUDA_SUCCESS && value;
}

static CUresult identify(CUdevice gpu, cc_device_info_t *info)
{
    CUuuid uuid;
    CUresult result = cc_cuda.cuDeviceGetUuid_v2(&uuid, gpu);
    if (result != CUDA_SUCCESS)
        return result;
    memcpy(info->uuid, &uuid, sizeof info->uuid);
    result = cc_cuda.cuDeviceGetName(info->name, sizeof info->name - 1, gpu);
    if (result != CUDA_SUCCESS)
        return result;
    result = cc_cuda.cuDeviceGetPCIBusId(info->pci_address, sizeof info->pci_address - 1, gpu);
    for (char *letter = info->pci_address; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return result;
}

static ccomm_status_t describe_gpu(int index, cc_cuda_device_t *device, CUdevice *gpu)
{
    device->device.info.index = index;
    CUresult result = cc_cuda.cuDeviceGet(gpu, index);
    if (result == CUDA_SUCCESS)
        result = identify(*gpu, &device->device.info);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot identify GPU %d", index);
    if (!supports(*gpu, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING))
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "GPU %d lacks unified addressing; choose another",
                       index);
    device->shares_by_descriptor =
        supports(*gpu, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) &&
        supports(*gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    device->rdma_capable =
        supports(*gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    device->exports_dmabuf = supports(*gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    device->supports_peermem = supports(*gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
    device->uses_host_page_tables =
        supports(*gpu, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
    /* Every level above 0 orders them at least for the GPU that owns the memory. */
    device->device.info.orders_rdma_writes =
        supports(*gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
    device->device.info.time_sliced = !supports(*gpu, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
    return CCOMM_OK;
}

static ccomm_status_t enter(cc_device_t *device, int *saved)
{
    CUresult result = cc_cuda_push(&cc_cuda_device_of(device)->context, saved);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot make GPU %d current", device->info.index);
    return CCOMM_OK;
}

static void leave(cc_device_t *device, int saved)
{
    (void)device;
    cc_cuda_pop(saved);
}

static ccomm_status_t bind_thread(cc_device_t *device)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUresult result = cc_cuda.cuCtxSetCurrent(cc_cuda_device_of(device)->context.handle);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot make GPU %d current", device->info.index);
    return CCOMM_OK;
}

static ccomm_status_t start_on_gpu(int index, cc_cuda_device_t *device)
{
    CUdevice gpu;
    ccomm_status_t status = describe_gpu(index, device, &gpu);
    return status == CCOMM_OK ? cc_cuda_context_retain(gpu, &device->context) : status;
}

static ccomm_status_t open_device(int index, cc_device_t **device)
{
    int count;
    ccomm_status_t status = cc_cuda_start(&count);
    if (status == CCOMM_OK)
        status = cc_check_gpu_index(index, count, "CUDA_VISIBLE_DEVICES");
    if (status != CCOMM_OK)
        return status;
    cc_cuda_device_t *cuda = calloc(1, sizeof *cuda);
    if (!cuda)
        return cc_fail_no_memory("a device");
    status = start_on_gpu(index, cuda);
    if (status != CCOMM_OK) {
        free(cuda);
        return status;
    }
    *device = &cuda->device;
    return CCOMM_OK;
}

static void close_device(cc_device_t *device)
{
    cc_cuda_device_t *cuda = cc_cuda_device_of(device);
    cc_cuda_free_spare_pages(cuda);
    cc_cuda_context_release(&cuda->context);
    free(cuda);
}

static ccomm_status_t attach(cc_view_t *view)
{
    if (view->mapping->type->on_gpu)
        return cc_cuda_enable_access(view->buffer.device, view->mapping);
    return cc_pin(&cuda_pins, view);
}

static void detach(cc_view_t *view)
{
    /*
     * The application may free its memory next. On this kind of GPU, ending the pin does not wait
     * for kernels (see drain()), so wait for them here.
     */
    cc_device_t *device = view->buffer.device;
    if (view->pinned && view->mapping->type->borrowed &&
        cc_cuda_device_of(device)->uses_host_page_tables)
        cc_device_drain(device);
    cc_unpin(&cuda_pins, view);
}

/*
 * Waits for the GPU's queued work. cuCtxSynchronize() would invalidate a graph capture in any
 * thread, whatever this thread's mode. To spare that, this pins and unpins a word: to unpin, the
 * driver must change the GPU's page tables, for which it waits for the same work but spares the
 * capture. A GPU that uses the CPU's page tables needs no such change, and has to use
 * cuCtxSynchronize().
 */
static ccomm_status_t drain(cc_device_t *device, ccomm_spare_t spare)
{
    uint64_t word = 0;
    bool is_pinned =
        spare == CCOMM_SPARE_CAPTURES && !cc_cuda_device_of(device)->uses_host_page_tables &&
        cc_cuda.cuMemHostRegister_v2(&word, sizeof word, CU_MEMHOSTREGISTER_DEVICEMAP) ==
            CUDA_SUCCESS;
    CUresult result = is_pinned ? cc_cuda.cuMemHostUnregister(&word) : cc_cuda.cuCtxSynchronize();
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot wait for GPU %d", device->info.index);
    return CCOMM_OK;
}

static const cc_gpu_ops_t gpu_ops = {
    .alloc = cc_cuda_alloc,
    .import = cc_cuda_import,
    .alloc_pinned = alloc_pinned,
    .free_pinned = free_pinned,
    .stall_remedy = "set CUDA_MODULE_LOADING=EAGER, keep CUDA_DEVICE_MAX_CONNECTIONS above 1, and "
                    "do not call cudaFree() while a kernel waits",
    .load = load_kernel,
    .launch = launch_kernel,
    .drain = drain,
    .has_peer_atomics = cc_cuda_has_peer_atomics,
    .export_dmabuf = cc_cuda_export_dmabuf,
    .prepare_peermem = cc_cuda_prepare_peermem,
};

const cc_backend_t cc_cuda_backend = {
    .kind = CCOMM_DEVICE_CUDA,
    .count = cc_cuda_start,
    .open = open_device,
    .close = close_device,
    .bind_thread = bind_thread,
    .enter = enter,
    .leave = leave,
    .borrow = cc_cuda_borrow,
    .attach = attach,
    .detach = detach,
    .gpu = &gpu_ops,
    .streams = &stream_ops,
};
