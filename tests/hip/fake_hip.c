/* The fake runtime's calls. The two APIs number their errors alike. */
#include "hip/fake_hip.h"

#include <string.h>

#include "device/fake_cuda/internal.h"
#include "device/hip/runtime_types.h"

#define DECLARE_HIP(result, symbol, ...) result(symbol)(__VA_ARGS__);
CC_HIP_CALLS(DECLARE_HIP)

enum {
    HIGH_PRIORITY = -1,
    NOT_FOUND = 500,
};

fake_hip_t fake_hip_controls = {.gpus = &controls};

static bool is_hip_5;
static CUcontext contexts[FAKE_CUDA_MAX_GPUS];
static char modules[FAKE_CUDA_MAX_GPUS];
static _Thread_local int current;
static _Thread_local hipError_t last_error;

/* HIP's contexts last as long as the process, and so are no leak. */
__attribute__((constructor)) static void start(void)
{
    const char *version = getenv("FAKE_HIP_VERSION");
    is_hip_5 = version && strcmp(version, "5") == 0;
    for (int gpu = 0; gpu < FAKE_CUDA_MAX_GPUS; gpu++)
        cuDevicePrimaryCtxRetain(&contexts[gpu], gpu);
    controls.live_objects = 0;
    controls.capture_breakers = 0;
}

/* Every thread has a current GPU, from its first call on. */
static void use_current(void)
{
    CUcontext old;
    cuCtxPopCurrent_v2(&old);
    cuCtxPushCurrent_v2(contexts[current]);
}

/* A failure stays until the thread asks for it. */
static hipError_t record(hipError_t result)
{
    if (result != hipSuccess)
        last_error = result;
    return result;
}

#define ANSWER(result) (use_current(), record(result))

hipError_t hipGetLastError(void)
{
    hipError_t result = last_error;
    last_error = hipSuccess;
    return result;
}

const char *hipGetErrorName(hipError_t result)
{
#define NAME(constant, value) {#constant, value},
    static const struct {
        const char *name;
        int value;
    } constants[] = {CC_HIP_CONSTANTS(NAME)};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++)
        if (constants[i].value == result && strncmp(constants[i].name, "hipError", 8) == 0)
            return constants[i].name;
    return "hipErrorUnknown";
}

hipError_t hipGetDeviceCount(int *count)
{
    return ANSWER(controls.gpus > 0 ? cuDeviceGetCount(count) : hipErrorNoDevice);
}

hipError_t hipGetDevice(int *gpu)
{
    *gpu = current;
    return ANSWER(controls.shut_down ? hipErrorDeinitialized : hipSuccess);
}

hipError_t hipSetDevice(int gpu)
{
    if (gpu < 0 || gpu >= controls.gpus)
        return record(CUDA_ERROR_INVALID_DEVICE);
    current = gpu;
    return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int capacity, hipDevice_t gpu)
{
    return ANSWER(cuDeviceGetName(name, capacity, gpu));
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t gpu)
{
    CUuuid serial = {"XX"};
    hipError_t result =
        fake_hip_controls.no_serial_numbers ? hipSuccess : ANSWER(cuDeviceGetUuid_v2(&serial, gpu));
    memcpy(uuid, &serial, sizeof *uuid);
    return result;
}

hipError_t hipDeviceGetPCIBusId(char *text, int capacity, int gpu)
{
    return ANSWER(cuDeviceGetPCIBusId(text, capacity, gpu));
}

hipError_t hipDeviceCanAccessPeer(int *possible, int gpu, int peer)
{
    return ANSWER(cuDeviceCanAccessPeer(possible, gpu, peer));
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags)
{
    return ANSWER(cuCtxEnablePeerAccess(contexts[peer], flags));
}

hipError_t hipDeviceSynchronize(void)
{
    return ANSWER(cuCtxSynchronize());
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode)
{
    return ANSWER(cuThreadExchangeStreamCaptureMode(mode));
}

/* Copies the region that contains the address. */
static hipError_t look_up(const void *address, region_t *copy, hipError_t unknown)
{
    CALL(PLAIN);
    const region_t *region = region_at((CUdeviceptr)address);
    if (!region)
        return unknown;
    *copy = *region;
    return hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *address)
{
    region_t region = {0};
    hipError_t result = look_up(address, &region, is_hip_5 ? hipErrorInvalidValue : hipSuccess);
    *attributes = (hipPointerAttribute_t){0};
    if (region.base) {
        attributes->device = gpu_of(region.board);
        attributes->devicePointer = (void *)address;
        attributes->isManaged = region.kind == MANAGED;
        if (is_on_host(&region) || region.kind == MANAGED)
            attributes->hostPointer = (void *)address;
    }
    return record(result);
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute name, void *address)
{
    region_t region = {0};
    hipError_t result = look_up(address, &region, hipErrorInvalidValue);
    if (name == HIP_POINTER_ATTRIBUTE_BUFFER_ID)
        memcpy(value, &(uint32_t){(uint32_t)region.buffer_id}, sizeof(uint32_t));
    else
        *(void **)value = (void *)region.base;
    return record(result);
}

hipError_t hipMemGetAddressRange(void **base, size_t *bytes, void *address)
{
    region_t region = {0};
    hipError_t result = look_up(address, &region, NOT_FOUND);
    *base = region.kind == HOST_PIN ? NULL : (void *)region.base;
    *bytes = region.bytes;
    return record(result);
}

hipError_t hipExtMallocWithFlags(void **address, size_t bytes, unsigned flags)
{
    CUdeviceptr base = 0;
    fake_hip_controls.coarse_allocations += flags == FAKE_HIP_COARSE;
    hipError_t result = ANSWER(flags == FAKE_HIP_MANAGED ? cuMemAllocManaged(&base, bytes, 0)
                                                         : cuMemAlloc_v2(&base, bytes));
    *address = (void *)base;
    return result;
}

hipError_t hipFree(void *address)
{
    return ANSWER(cuMemFree_v2((CUdeviceptr)address));
}

hipError_t hipHostMalloc(void **address, size_t bytes, unsigned flags)
{
    return ANSWER(cuMemHostAlloc(address, bytes, flags));
}

hipError_t hipHostFree(void *address)
{
    return ANSWER(cuMemFreeHost(address));
}

hipError_t hipHostRegister(void *address, size_t bytes, unsigned flags)
{
    return ANSWER(cuMemHostRegister_v2(address, bytes, flags));
}

hipError_t hipHostUnregister(void *address)
{
    return ANSWER(cuMemHostUnregister(address));
}

hipError_t hipHostGetDevicePointer(void **mapped, void *address, unsigned flags)
{
    CUdeviceptr pointer = 0;
    hipError_t result = ANSWER(cuMemHostGetDevicePointer_v2(&pointer, address, flags));
    *mapped = (void *)pointer;
    return result;
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *base)
{
    CUipcMemHandle inner = {0};
    hipError_t result = ANSWER(cuIpcGetMemHandle(&inner, (CUdeviceptr)base));
    memcpy(handle, &inner, sizeof *handle);
    return result;
}

hipError_t hipIpcOpenMemHandle(void **address, hipIpcMemHandle_t handle, unsigned flags)
{
    if (flags != (is_hip_5 ? 0 : 1))
        return record(hipErrorInvalidValue);
    CUipcMemHandle inner;
    CUdeviceptr base = 0;
    memcpy(&inner, &handle, sizeof inner);
    hipError_t result =
        ANSWER(cuIpcOpenMemHandle_v2(&base, inner, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    *address = (void *)base;
    return result;
}

hipError_t hipIpcCloseMemHandle(void *base)
{
    return ANSWER(cuIpcCloseMemHandle((CUdeviceptr)base));
}

/* A module and its functions serve only the GPU that loaded it. Kernels never run. */
hipError_t hipModuleLoadData(hipModule_t *module, const void *image)
{
    if (controls.foreign_kernels || !image)
        return record(CUDA_ERROR_NO_BINARY_FOR_GPU);
    controls.libraries++;
    *module = (hipModule_t)&modules[current];
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name)
{
    *function = (hipFunction_t)module;
    return record(name ? hipSuccess : hipErrorInvalidValue);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void **parameters, void **extra)
{
    (void)shared_bytes;
    (void)stream;
    if ((char *)function != &modules[current] || grid_x * grid_y * grid_z == 0 ||
        block_x * block_y * block_z == 0 || !parameters || extra)
        return record(hipErrorInvalidValue);
    controls.launches++;
    return hipSuccess;
}

hipError_t hipDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = -HIGH_PRIORITY;
    *greatest = HIGH_PRIORITY;
    return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority)
{
    CUstream inner = NULL;
    fake_hip_controls.usual_priority_streams += priority != HIGH_PRIORITY;
    hipError_t result = ANSWER(cuStreamCreate(&inner, flags));
    *stream = (hipStream_t)inner;
    return result;
}

hipError_t hipStreamDestroy(hipStream_t stream)
{
    return ANSWER(cuStreamDestroy_v2((CUstream)stream));
}

hipError_t hipStreamQuery(hipStream_t stream)
{
    return ANSWER(cuStreamQuery((CUstream)stream));
}

hipError_t hipStreamWriteValue64(hipStream_t stream, void *word, uint64_t value, unsigned flags)
{
    return ANSWER(cuStreamWriteValue64_v2((CUstream)stream, (CUdeviceptr)word, value, flags));
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream)
{
    if (kind != hipMemcpyDefault)
        return record(hipErrorInvalidValue);
    return ANSWER(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, (CUstream)stream));
}

hipError_t hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                            size_t row_bytes, size_t rows, hipMemcpyKind kind, hipStream_t stream)
{
    if (kind != hipMemcpyDefault || to_pitch < row_bytes || from_pitch < row_bytes)
        return record(hipErrorInvalidPitchValue);
    CUDA_MEMCPY2D shape = {.srcDevice = (CUdeviceptr)from,
                           .srcPitch = from_pitch,
                           .dstDevice = (CUdeviceptr)to,
                           .dstPitch = to_pitch,
                           .WidthInBytes = row_bytes,
                           .Height = rows};
    return ANSWER(cuMemcpy2DAsync_v2(&shape, (CUstream)stream));
}
