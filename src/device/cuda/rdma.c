/* GPUDirect RDMA: the two ways by which a NIC's driver gets at GPU memory. */
#include "device/cuda/gpu_memory.h"

static const cc_cuda_mapping_t *mapping_of_view(const cc_view_t *view)
{
    return CC_CONTAINER(view->mapping, cc_cuda_mapping_t, mapping);
}

/* Otherwise cudaMemcpy() may return while its bytes are where only CUDA would see them. */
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
