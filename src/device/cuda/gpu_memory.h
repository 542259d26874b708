/* Blocks of GPU memory. Functions that take a device need it entered. */
#ifndef CC_DEVICE_CUDA_GPU_MEMORY_H
#define CC_DEVICE_CUDA_GPU_MEMORY_H

#include "device/cuda/cuda_device.h"

#define CC_CUDA_PAGE_BYTES ((size_t)2 << 20)

/* Decides how memory reaches another GPU or process. The first two are wire constants. */
typedef enum cc_cuda_family {
    CC_CUDA_VIRTUAL = 1, /* cuMemCreate() */
    CC_CUDA_CLASSIC = 2, /* cudaMalloc() */
    CC_CUDA_MANAGED,
    CC_CUDA_POOLED,
} cc_cuda_family_t;

typedef struct cc_cuda_block cc_cuda_block_t;

struct cc_cuda_block {
    cc_block_t block;
    cc_cuda_family_t family;
    cc_cuda_context_t context; /* Of the GPU that made the mapping. */
    CUuuid home;               /* The GPU that has the memory. */

    /* Set for the library's own virtual allocation alone. */
    CUmemGenericAllocationHandle handle;

    /* The driver's number for a registered cudaMalloc() allocation, which no later one has. */
    unsigned long long buffer_id;

    /* Undoes the mapping, with `context` current. Null for the application's memory. */
    void (*unmap)(cc_cuda_block_t *block);
};

/* gpu_memory.c */
ccomm_status_t cc_cuda_alloc(cc_device_t *device, size_t bytes, cc_block_t **block);
ccomm_status_t cc_cuda_borrow(cc_device_t *device, char *address, size_t bytes, cc_block_t **block);
ccomm_status_t cc_cuda_import(cc_device_t *device, cc_block_id_t id, size_t bytes,
                              cc_reader_t *reader, cc_block_t **block);

/* Lets the device reach a block that another GPU of this process may have mapped. */
ccomm_status_t cc_cuda_reach(cc_device_t *device, cc_block_t *block);

/*
 * vmm.c and ipc.c, one for each family that can leave the process. Those that allocate, import or
 * measure fill in the block's base and what goes with it; an import expects its size there already.
 */
ccomm_status_t cc_cuda_vmm_alloc(cc_cuda_device_t *device, size_t bytes, cc_cuda_block_t *block);
ccomm_status_t cc_cuda_vmm_measure(char *address, size_t bytes, cc_cuda_block_t *block);
ccomm_status_t cc_cuda_vmm_share(const cc_cuda_block_t *block, cc_writer_t *writer);
ccomm_status_t cc_cuda_vmm_import(cc_reader_t *reader, cc_cuda_block_t *block);
ccomm_status_t cc_cuda_vmm_grant(const cc_cuda_block_t *block, CUdevice gpu);

/* Undoes the mapping of a block of either family, and keeps its addresses if the driver allows. */
cc_reservation_t cc_cuda_vmm_vacate(cc_cuda_device_t *device, cc_cuda_block_t *block);

/* It needs no device entered. */
void cc_cuda_vmm_free_spare_pages(cc_cuda_device_t *device);

ccomm_status_t cc_cuda_ipc_alloc(size_t bytes, cc_cuda_block_t *block);
ccomm_status_t cc_cuda_ipc_share(const cc_cuda_block_t *block, cc_writer_t *writer);
ccomm_status_t cc_cuda_ipc_import(cc_reader_t *reader, cc_cuda_block_t *block);

/* Reads the name of the allocation, which comes before what cc_cuda_ipc_import() reads. */
cc_block_id_t cc_cuda_ipc_read_id(cc_reader_t *reader, uint64_t process, CUdevice importer);

#endif
