/* The runtime's calls that pin host memory. Its flags leave all of it fine-grained. */
#include "device/hip/hip_device.h"

static ccomm_status_t pin_begin(cc_device_t *device, void *start, size_t bytes,
                                cc_pin_owner_t *owner)
{
    hipError_t result = cc_hip_clear_error(
        cc_hip.hipHostRegister(start, bytes, hipHostRegisterPortable | hipHostRegisterMapped));
    if (result == hipErrorHostMemoryAlreadyRegistered)
        return cc_fail_partly_pinned(start, bytes);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot pin %zu bytes of host memory at %p", bytes, start);
    owner->gpu = device->info.index;
    return CCOMM_OK;
}

static void pin_end(void *start, cc_pin_owner_t owner)
{
    release_on_gpu(owner.gpu, cc_hip.hipHostUnregister, start);
}

static ccomm_status_t pin_measure(void *address, size_t *room)
{
    cc_hip_pointer_t pointer;
    ccomm_status_t status = cc_hip_inspect(address, &pointer);
    *room = pointer.base ? (uintptr_t)pointer.base + pointer.bytes - (uintptr_t)address : 0;
    return status;
}

static ccomm_status_t pin_translate(void *address, uintptr_t *mapped)
{
    void *pointer;
    hipError_t result = cc_hip.hipHostGetDevicePointer(&pointer, address, 0);
    if (result != hipSuccess)
        return cc_hip_fail(result, "the GPU cannot map the pinned memory at %p", address);
    *mapped = (uintptr_t)pointer;
    return CCOMM_OK;
}

cc_pins_t hip_pins = {
    {&hip_pins.spans, &hip_pins.spans}, pin_begin, pin_end, pin_measure, pin_translate};

ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory)
{
    (void)device;
    hipError_t result = cc_hip.hipHostMalloc(memory, bytes, hipHostMallocMapped);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot allocate %zu bytes of pinned memory", bytes);
    return CCOMM_OK;
}

void free_pinned(cc_device_t *device, void *memory)
{
    release_on_gpu(device->info.index, cc_hip.hipHostFree, memory);
}
