/* An NVIDIA GPU as a device, on its primary context. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "device/cuda/gpu_memory.h"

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
    /* The application may free its memory next, and ending the pin would not wait: see drain(). */
    cc_device_t *device = view->buffer.device;
    if (view->pinned && view->mapping->type->borrowed &&
        cc_cuda_device_of(device)->uses_host_page_tables)
        cc_device_drain(device);
    cc_unpin(&cuda_pins, view);
}

/*
 * cuCtxSynchronize() invalidates a graph capture in any thread, whatever this thread's mode. To end
 * a pin, the driver must change the GPU's page tables, and so waits for the same work but spares
 * the capture. A GPU that uses the CPU's page tables needs no pin, so there that proves nothing.
 */
static ccomm_status_t drain(cc_device_t *device)
{
    uint64_t word = 0;
    bool is_pinned = !cc_cuda_device_of(device)->uses_host_page_tables &&
                     cc_cuda.cuMemHostRegister_v2(&word, sizeof word,
                                                  CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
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
