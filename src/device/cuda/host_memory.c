/* The driver's calls that pin host memory. */
#include "device/cuda/cuda_device.h"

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

cc_pins_t cuda_pins = {
    {&cuda_pins.spans, &cuda_pins.spans}, pin_begin, pin_end, pin_measure, pin_translate};

ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory)
{
    (void)device;
    CUresult result = cc_cuda.cuMemHostAlloc(memory, bytes, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot allocate %zu bytes of pinned memory", bytes);
    return CCOMM_OK;
}

void free_pinned(cc_device_t *device, void *memory)
{
    int saved;
    if (cc_cuda_push(&cc_cuda_device_of(device)->context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuMemFreeHost(memory);
        cc_cuda_pop(saved);
    }
}
