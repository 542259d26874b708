/*
 * What cuda/memory.c gives the rest of the CUDA back end. Unless noted, functions need the device
 * entered.
 */
#ifndef CC_DEVICE_CUDA_MEMORY_H
#define CC_DEVICE_CUDA_MEMORY_H

#include "device/backend.h"
#include "device/cuda/driver.h"

/* A page of GPU memory that is mapped behind quarantined addresses, so that they do not fault. */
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

    /*
     * One page is for the mappings that held channels' state, and the other for the rest. The
     * quarantine's lock guards them.
     */
    cc_spare_page_t spare_pages[2];
} cc_cuda_device_t;

static inline cc_cuda_device_t *cc_cuda_device_of(cc_device_t *device)
{
    return CC_CONTAINER(device, cc_cuda_device_t, device);
}

ccomm_status_t cc_cuda_alloc(cc_device_t *device, size_t bytes, cc_mapping_t **mapping);
ccomm_status_t cc_cuda_borrow(cc_device_t *device, char *address, size_t bytes,
                              cc_mapping_t **mapping);
ccomm_status_t cc_cuda_import(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                              cc_reader_t *reader, cc_mapping_t **mapping);

/* Lets the device reach a mapping that another GPU of this process may have mapped. */
ccomm_status_t cc_cuda_enable_access(cc_device_t *device, cc_mapping_t *mapping);

/* These need no device entered. */
bool cc_cuda_has_peer_atomics(cc_device_t *device, const unsigned char *uuid);
void cc_cuda_free_spare_pages(cc_cuda_device_t *device);

/* The two ways to a NIC, as in cc_gpu_ops_t. */
ccomm_status_t cc_cuda_export_dmabuf(cc_view_t *view, char *address, size_t bytes, int *fd);
ccomm_status_t cc_cuda_prepare_peermem(cc_view_t *view);

#endif
