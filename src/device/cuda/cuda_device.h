/* What the files of the CUDA back end share. Unless noted, functions need the device entered. */
#ifndef CC_DEVICE_CUDA_CUDA_DEVICE_H
#define CC_DEVICE_CUDA_CUDA_DEVICE_H

#include "device/backend.h"
#include "device/cuda/driver.h"

/* Pinned memory and a stream, for blocking copies. One thread uses them at a time. */
typedef struct cc_cuda_staging {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    bool busy;
    CUstream stream;
    void *bounce;
} cc_cuda_staging_t;

typedef struct cc_cuda_device {
    cc_device_t device;
    cc_cuda_context_t context;
    bool shares_by_descriptor;
    bool rdma_capable;
    bool exports_dmabuf;
    bool supports_peermem;
    cc_cuda_staging_t staging;
} cc_cuda_device_t;

static inline cc_cuda_device_t *cc_cuda_device_of(cc_device_t *device)
{
    return CC_CONTAINER(device, cc_cuda_device_t, device);
}

/* staging.c */
ccomm_status_t cc_cuda_staging_open(cc_cuda_staging_t *staging);
void cc_cuda_staging_close(cc_cuda_staging_t *staging);
ccomm_status_t cc_cuda_zero(cc_device_t *device, char *address, size_t bytes);
ccomm_status_t cc_cuda_write(cc_device_t *device, char *address, const void *data, size_t bytes,
                             uint64_t deadline);
ccomm_status_t cc_cuda_read(cc_device_t *device, const char *address, void *data, size_t bytes,
                            uint64_t deadline);

/* rdma.c */
ccomm_status_t cc_cuda_export_dmabuf(cc_view_t *view, char *address, size_t bytes, int *fd);
ccomm_status_t cc_cuda_prepare_peermem(cc_view_t *view);

/* kernel.c */
ccomm_status_t cc_cuda_load(cc_device_t *device, cc_image_t *image, const char *name,
                            cc_kernel_t **loaded);
ccomm_status_t cc_cuda_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                              unsigned threads, const void *parameter, void *stream);

/* stream.c */
extern const cc_stream_ops_t cc_cuda_stream_ops;

/* pin.c: pins the view's host memory unless the application has, and sets its address. */
ccomm_status_t cc_cuda_pin(cc_view_t *view);

/* Needs no device entered. Ending a pin waits for the GPU's queued kernels. */
void cc_cuda_unpin(cc_view_t *view);

/* Cuts `bytes` short where the library's pin that contains `address` ends, if one does. */
size_t cc_cuda_bytes_within_pin(const void *address, size_t bytes);

#endif
