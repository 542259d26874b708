/* What the files of the HIP back end share. Unless noted, functions need the device entered. */
#ifndef CC_DEVICE_HIP_HIP_DEVICE_H
#define CC_DEVICE_HIP_HIP_DEVICE_H

#include "device/backend.h"
#include "device/hip/runtime.h"
#include "device/pin.h"

/* hip_backend.c: a name for the GPU that is the same in every process. Needs no device entered. */
hipError_t cc_hip_uuid(int gpu, hipUUID *uuid);

/* gpu_memory.c */
ccomm_status_t cc_hip_alloc(cc_device_t *device, size_t bytes, cc_block_t **block);
ccomm_status_t cc_hip_borrow(cc_device_t *device, char *address, size_t bytes, cc_block_t **block);
ccomm_status_t cc_hip_import(cc_device_t *device, cc_block_id_t id, size_t bytes,
                             cc_reader_t *reader, cc_block_t **block);

/* Lets the device reach a block that another GPU of this process may have mapped. */
ccomm_status_t cc_hip_reach(cc_device_t *device, cc_block_t *block);

/* host_memory.c */
extern cc_pins_t cc_hip_pins;
ccomm_status_t cc_hip_alloc_pinned(cc_device_t *device, size_t bytes, void **memory);
void cc_hip_free_pinned(cc_device_t *device, void *memory);

/* kernel.c */
ccomm_status_t cc_hip_load(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded);
ccomm_status_t cc_hip_launch(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream);

/* stream.c */
extern const cc_stream_ops_t cc_hip_stream_ops;

/* Calls hipFree() or its like on a GPU that need not be entered, unless the runtime is gone. */
static inline void cc_hip_release(int gpu, hipError_t (*release)(void *), void *address)
{
    int saved;
    if (cc_hip_push(gpu, &saved) == hipSuccess) {
        cc_hip_quietly(release(address));
        cc_hip_pop(saved);
    }
}

#endif
