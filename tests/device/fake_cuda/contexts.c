/* The fake driver's start, GPUs, contexts and per-thread state. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "device/fake_cuda/internal.h"

enum {
    STACK_DEPTH = 16
};

struct CUctx_st {
    int references;
    unsigned peers;
};

fake_cuda_t fake_cuda_controls;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[FAKE_CUDA_MAX_GPUS];
static _Thread_local CUcontext stack[STACK_DEPTH]; /* The first stays null. */
static _Thread_local int top;
static _Thread_local CUstreamCaptureMode capture_mode;

static int setting(const char *name, int usual)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : usual;
}

__attribute__((constructor)) static void read_settings(void)
{
    controls.gpus = setting("FAKE_CUDA_GPUS", 2);
    controls.first_gpu = setting("FAKE_CUDA_FIRST_GPU", 0);
    controls.version = setting("FAKE_CUDA_VERSION", 12040);
    controls.no_peer_access = setting("FAKE_CUDA_NO_PEER_ACCESS", 0);
    controls.peer_atomics = setting("FAKE_CUDA_PEER_ATOMICS", 0);
    controls.lose_peer_writes = setting("FAKE_CUDA_LOSE_PEER_WRITES", 0);
    controls.refuse_pitches = setting("FAKE_CUDA_REFUSE_PITCHES", 0);
    controls.no_vmm = setting("FAKE_CUDA_NO_VMM", 0);
    controls.no_dmabuf = setting("FAKE_CUDA_NO_DMABUF", 0);
    controls.mps = setting("FAKE_CUDA_MPS", 0);
    controls.host_page_tables = setting("FAKE_CUDA_HOST_PAGE_TABLES", 0);
    controls.unordered_rdma = setting("FAKE_CUDA_UNORDERED_RDMA", 0);
    controls.foreign_kernels = setting("FAKE_CUDA_FOREIGN_KERNELS", 0);
    controls.block_copies = setting("FAKE_CUDA_BLOCK_COPIES", 0);
    controls.stall = setting("FAKE_CUDA_STALL", 0);
    controls.shut_down = setting("FAKE_CUDA_SHUT_DOWN", 0);
    controls.fail_after = setting("FAKE_CUDA_FAIL_AFTER", 0);
    if (controls.gpus > FAKE_CUDA_MAX_GPUS)
        abort();
}

CUresult begin_call(unsigned traits)
{
    while (controls.frozen)
        usleep(1000);
    pthread_mutex_lock(&lock);
    if (controls.shut_down)
        return CUDA_ERROR_DEINITIALIZED;
    if ((traits & NEEDS_CONTEXT) && !stack[top])
        return CUDA_ERROR_INVALID_CONTEXT;
    if ((traits & NEEDS_CONTEXT) && stack[top]->references == 0)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    if (!(traits & CLEANUP) && controls.fail_after > 0) {
        if (--controls.fail_after == 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if ((traits & UNSAFE) && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        controls.capture_breakers++;
    if (traits & BLOCKS)
        controls.blocking_calls++;
    return CUDA_SUCCESS;
}

void end_call(const CUresult *verdict)
{
    (void)verdict;
    pthread_mutex_unlock(&lock);
}

void *new_object(size_t bytes)
{
    void *object = calloc(1, bytes);
    if (!object)
        abort();
    controls.live_objects++;
    return object;
}

void free_object(void *object)
{
    controls.live_objects--;
    free(object);
}

CUdevice current_gpu(void)
{
    return stack[top] ? (CUdevice)(stack[top] - contexts) : -1;
}

int board_of(CUdevice gpu)
{
    return (gpu + controls.first_gpu) % controls.gpus;
}

CUdevice gpu_of(int board)
{
    return (board + controls.gpus - controls.first_gpu) % controls.gpus;
}

bool can_reach(CUdevice gpu, int board)
{
    return board_of(gpu) == board || !controls.no_peer_access;
}

bool peer_access_enabled(CUdevice gpu, CUdevice peer)
{
    return gpu >= 0 && (contexts[gpu].peers >> peer & 1);
}

CUresult cuInit(unsigned flags)
{
    CALL(PLAIN);
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return controls.gpus > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = controls.version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char **name)
{
#define ENTRY(constant, value) {#constant, value},
    static const struct {
        const char *name;
        int value;
    } constants[] = {CC_CUDA_CONSTANTS(ENTRY)};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
        if (constants[i].value == result && strncmp(constants[i].name, "CUDA_", 5) == 0) {
            *name = constants[i].name;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count)
{
    CALL(PLAIN);
    *count = controls.gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *gpu, int ordinal)
{
    CALL(PLAIN);
    *gpu = ordinal;
    return ordinal >= 0 && ordinal < controls.gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice gpu)
{
    CALL(PLAIN);
    snprintf(name, (size_t)capacity, "Fake GPU %d", board_of(gpu));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice gpu)
{
    CALL(PLAIN);
    memset(uuid, 1 + board_of(gpu), sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *text, int capacity, CUdevice gpu)
{
    CALL(PLAIN);
    snprintf(text, (size_t)capacity, "0000:%02X:00.0", 0xA0 + board_of(gpu));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu)
{
    (void)gpu;
    CALL(PLAIN);
    *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING || controls.no_vmm != 1;
    if (attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
        *value = !controls.no_dmabuf;
    if (attribute == CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)
        *value = controls.host_page_tables;
    if (attribute == CU_DEVICE_ATTRIBUTE_MPS_ENABLED)
        *value = controls.mps;
    if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
        *value = controls.unordered_rdma ? 0 : 100;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice gpu,
                                 CUdevice peer)
{
    CALL(PLAIN);
    if (gpu == peer)
        return CUDA_ERROR_INVALID_DEVICE;
    *value = attribute == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED && controls.peer_atomics;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *possible, CUdevice gpu, CUdevice peer)
{
    CALL(PLAIN);
    *possible = gpu != peer && !controls.no_peer_access;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice gpu)
{
    CALL(UNSAFE);
    if (contexts[gpu].references++ == 0) {
        contexts[gpu].peers = 0;
        controls.contexts_created[gpu]++;
    }
    controls.live_objects++;
    *context = &contexts[gpu];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice gpu)
{
    CALL(CLEANUP | UNSAFE);
    if (contexts[gpu].references-- == 0)
        abort();
    controls.live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    CALL(CLEANUP);
    *context = stack[top];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *gpu)
{
    CALL(NEEDS_CONTEXT);
    *gpu = current_gpu();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    CALL(PLAIN);
    if (top == 0)
        top = 1;
    stack[top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    CALL(CLEANUP);
    if (top + 1 == STACK_DEPTH)
        abort();
    stack[++top] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    CALL(CLEANUP);
    if (top == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *context = stack[top--];
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    CALL(CLEANUP | NEEDS_CONTEXT | BLOCKS);
    controls.capture_breakers++;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT | UNSAFE);
    CUdevice other = (CUdevice)(peer - contexts);
    if (other == current_gpu() || controls.no_peer_access)
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (peer_access_enabled(current_gpu(), other))
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    stack[top]->peers |= 1U << other;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CALL(CLEANUP);
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
