/* What the files of the HIP back end share. Unless noted, functions need the device entered. */
#ifndef CC_DEVICE_HIP_HIP_DEVICE_H
#define CC_DEVICE_HIP_HIP_DEVICE_H

#include "device/backend.h"
#include "device/hip/runtime.h"
#include "device/pin.h"

/* hip_backend.c: a name for the GPU that is the same in every process. Needs no device entered. */
hipError_t gpu_uuid(int gpu, hipUUID *uuid);

/* gpu_memory.c */
ccomm_status_t alloc_memory(cc_device_t *device, size_t bytes, cc_mapping_t **mapping);
ccomm_status_t borrow_memory(cc_device_t *device, char *address, size_t bytes,
                             cc_mapping_t **mapping);
ccomm_status_t import_memory(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                             cc_reader_t *reader, cc_mapping_t **mapping);

/* Lets the device reach a block that another GPU of this process may have mapped. */
ccomm_status_t enable_access(cc_device_t *device, cc_mapping_t *mapping);

/* host_memory.c */
extern cc_pins_t hip_pins;
ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory);
void free_pinned(cc_device_t *device, void *memory);

/* kernel.c */
ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                           cc_kernel_t **loaded);
ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                             unsigned threads, const void *parameter, void *stream);

/* stream.c */
extern const cc_stream_ops_t stream_ops;

/* Calls hipFree() or its like on a GPU that need not be entered, unless the runtime is gone. */
static inline void release_on_gpu(int gpu, hipError_t (*release)(void *), void *address)
{
    int saved;
    if (cc_hip_push(gpu, &saved) == hipSuccess) {
        cc_hip_clear_error(release(address));
        cc_hip_pop(saved);
    }
}

#endif
