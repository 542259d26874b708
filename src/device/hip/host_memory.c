/* The runtime's calls that pin host memory. Its flags leave all of it fine-grained. */
#include "device/hip/hip_device.h"

static ccomm_status_t begin(cc_device_t *device, void *start, size_t bytes, cc_pinner_t *pinner)
{
    hipError_t result = cc_hip_quietly(
        cc_hip.hipHostRegister(start, bytes, hipHostRegisterPortable | hipHostRegisterMapped));
    if (result == hipErrorHostMemoryAlreadyRegistered)
        return cc_fail_partly_pinned(start, bytes);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot pin %zu bytes of host memory at %p", bytes, start);
    pinner->gpu = device->info.index;
    return CCOMM_OK;
}

static void end(void *start, cc_pinner_t pinner)
{
    cc_hip_release(pinner.gpu, cc_hip.hipHostUnregister, start);
}

static ccomm_status_t measure(void *address, size_t *room)
{
    cc_hip_pointer_t pointer;
    ccomm_status_t status = cc_hip_inspect(address, &pointer);
    *room = pointer.base ? (uintptr_t)pointer.base + pointer.bytes - (uintptr_t)address : 0;
    return status;
}

static ccomm_status_t translate(void *address, uintptr_t *mapped)
{
    void *pointer;
    hipError_t result = cc_hip.hipHostGetDevicePointer(&pointer, address, 0);
    if (result != hipSuccess)
        return cc_hip_fail(result, "the GPU cannot map the pinned memory at %p", address);
    *mapped = (uintptr_t)pointer;
    return CCOMM_OK;
}

cc_pins_t cc_hip_pins = {{&cc_hip_pins.spans, &cc_hip_pins.spans}, begin, end, measure, translate};

ccomm_status_t cc_hip_alloc_pinned(cc_device_t *device, size_t bytes, void **memory)
{
    (void)device;
    hipError_t result = cc_hip.hipHostMalloc(memory, bytes, hipHostMallocMapped);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot allocate %zu bytes of pinned memory", bytes);
    return CCOMM_OK;
}

void cc_hip_free_pinned(cc_device_t *device, void *memory)
{
    cc_hip_release(device->info.index, cc_hip.hipHostFree, memory);
}
