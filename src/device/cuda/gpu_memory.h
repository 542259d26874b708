/* Blocks of GPU memory. Functions that take a device need it entered. */
#ifndef CC_DEVICE_CUDA_GPU_MEMORY_H
#define CC_DEVICE_CUDA_GPU_MEMORY_H

#include "device/cuda/cuda_device.h"

#define CC_CUDA_PAGE_BYTES ((size_t)2 << 20)

/* Decides how memory reaches another GPU or process. The first two are wire constants. */
typedef enum cc_cuda_family {
    CC_CUDA_VMM = 1,    /* cuMemCreate() */
    CC_CUDA_MALLOC = 2, /* cudaMalloc() */
    CC_CUDA_MANAGED,
    CC_CUDA_POOLED,
} cc_cuda_family_t;

typedef struct cc_cuda_mapping cc_cuda_mapping_t;

struct cc_cuda_mapping {
    cc_mapping_t mapping;
    cc_cuda_family_t family;
    cc_cuda_context_t context; /* Of the GPU that made the mapping. */
    CUuuid owner_gpu;          /* The GPU that has the memory. */

    /* Set for the library's own virtual allocation alone. */
    CUmemGenericAllocationHandle handle;

    /* The driver's number for a registered cudaMalloc() allocation, which no later one has. */
    unsigned long long buffer_id;

    /* Undoes the mapping, with `context` current. Null for the application's memory. */
    void (*unmap)(cc_cuda_mapping_t *mapping);
};

/* gpu_memory.c */
ccomm_status_t cc_cuda_alloc(cc_device_t *device, size_t bytes, cc_mapping_t **mapping);
ccomm_status_t cc_cuda_borrow(cc_device_t *device, char *address, size_t bytes,
                              cc_mapping_t **mapping);
ccomm_status_t cc_cuda_import(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                              cc_reader_t *reader, cc_mapping_t **mapping);

/* Lets the device reach a block that another GPU of this process may have mapped. */
ccomm_status_t cc_cuda_enable_access(cc_device_t *device, cc_mapping_t *mapping);

/*
 * vmm.c and ipc.c, one for each family that can leave the process. Those that allocate, import or
 * measure fill in the block's base and what goes with it; an import expects its size there already.
 */
ccomm_status_t vmm_alloc(cc_cuda_device_t *device, size_t bytes, cc_cuda_mapping_t *mapping);
ccomm_status_t vmm_measure(char *address, size_t bytes, cc_cuda_mapping_t *mapping);
ccomm_status_t vmm_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer);
ccomm_status_t vmm_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping);
ccomm_status_t vmm_set_access(const cc_cuda_mapping_t *mapping, CUdevice gpu);

/* Undoes the mapping of a block of either family, and keeps its addresses if the driver allows. */
cc_reservation_t vmm_unmap_keeping_addresses(cc_cuda_device_t *device, cc_cuda_mapping_t *mapping);

/* It needs no device entered. */
void cc_cuda_free_spare_pages(cc_cuda_device_t *device);

ccomm_status_t ipc_alloc(size_t bytes, cc_cuda_mapping_t *mapping);
ccomm_status_t ipc_share(const cc_cuda_mapping_t *mapping, cc_writer_t *writer);
ccomm_status_t ipc_import(cc_reader_t *reader, cc_cuda_mapping_t *mapping);

/* Reads the name of the allocation, which comes before what ipc_import() reads. */
cc_mapping_id_t ipc_read_id(cc_reader_t *reader, uint64_t process, CUdevice importer);

#endif
