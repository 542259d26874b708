/* What the files of the CUDA back end share. Unless noted, functions need the device entered. */
#ifndef CC_DEVICE_CUDA_CUDA_DEVICE_H
#define CC_DEVICE_CUDA_CUDA_DEVICE_H

#include "device/backend.h"
#include "device/cuda/driver.h"
#include "device/pin.h"

/* What lies behind quarantined addresses. */
typedef struct cc_spare_page {
    CUmemGenericAllocationHandle handle;
    size_t bytes; /* 0 until it is needed. */
} cc_spare_page_t;

typedef struct cc_cuda_device {
    cc_device_t device;
    cc_cuda_context_t context;
    bool shares_by_descriptor;
    bool rdma_capable;
    bool exports_dmabuf;
    bool supports_peermem;
    bool uses_host_page_tables;

    /* One for the blocks that held state, and one for the rest. The quarantine's lock guards them.
     */
    cc_spare_page_t spare_pages[2];
} cc_cuda_device_t;

static inline cc_cuda_device_t *cc_cuda_device_of(cc_device_t *device)
{
    return CC_CONTAINER(device, cc_cuda_device_t, device);
}

/* rdma.c */
ccomm_status_t cc_cuda_export_dmabuf(cc_view_t *view, char *address, size_t bytes, int *fd);
ccomm_status_t cc_cuda_prepare_peermem(cc_view_t *view);

/* kernel.c */
ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded);
ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream);

/* stream.c */
extern const cc_stream_ops_t stream_ops;

/* host_memory.c */
extern cc_pins_t cuda_pins;
ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory);
void free_pinned(cc_device_t *device, void *memory);

#endif
