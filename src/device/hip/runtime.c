/* Loads the HIP runtime, turns its errors into messages, and makes GPUs current. */
#include "device/hip/runtime.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "device/symbol.h"

#define INSTALL_REMEDY "install ROCm 5.2 or later, and put its lib folder in LD_LIBRARY_PATH"

/* cc_hip_push() saves the GPU's number times this, plus the capture mode, in one int. */
#define CAPTURE_MODES 4

cc_hip_runtime_t cc_hip;

static void *library;
static char load_error[256];
static const char *missing_symbol;

static void *open_newest(int flags)
{
    static const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                        "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"};
    void *opened = NULL;
    for (size_t i = 0; i < sizeof names / sizeof *names && !opened; i++)
        opened = dlopen(names[i], RTLD_NOW | RTLD_LOCAL | flags);
    return opened;
}

bool cc_hip_is_absent(void)
{
    if (access("/dev/kfd", F_OK) == 0)
        return false;
    void *loaded = open_newest(RTLD_NOLOAD);
    if (loaded)
        dlclose(loaded);
    return !loaded;
}

/*
 * A runtime that the application has loaded comes first, because a second one would know none of
 * its memory or streams.
 */
static void load(void)
{
    library = open_newest(RTLD_NOLOAD);
    if (!library)
        library = open_newest(0);
    if (!library) {
        snprintf(load_error, sizeof load_error, "%s", dlerror());
        return;
    }
#define RESOLVE(result, symbol, ...) \
    cc_symbol_resolve(library, #symbol, (void *)&cc_hip.symbol, &missing_symbol);
    CC_HIP_CALLS(RESOLVE)
#undef RESOLVE
}

ccomm_status_t cc_hip_start(int *gpu_count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!library) {
        cc_describe("no HIP runtime was found (%s): " INSTALL_REMEDY, load_error);
        *gpu_count = 0;
        return CCOMM_OK;
    }
    if (missing_symbol)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "libamdhip64 lacks %s: " INSTALL_REMEDY,
                       missing_symbol);

    int count = 0;
    hipError_t result = cc_hip_clear_error(cc_hip.hipGetDeviceCount(&count));
    if (result != hipSuccess && result != hipErrorNoDevice)
        return cc_hip_fail(result, "cannot start the HIP runtime");
    if (count == 0)
        cc_describe("the HIP runtime sees no GPU: check `rocminfo`, HIP_VISIBLE_DEVICES, and that "
                    "this user may open /dev/kfd");
    *gpu_count = count;
    return CCOMM_OK;
}

hipError_t cc_hip_clear_error(hipError_t result)
{
    if (result != hipSuccess)
        cc_hip.hipGetLastError();
    return result;
}

static const char *usual_remedy(hipError_t result)
{
    switch (result) {
    case hipErrorOutOfMemory:
        return " (free some memory, or call ccomm_context_trim())";
    case hipErrorDeinitialized:
        return " (the process is exiting)";
    case hipErrorInsufficientDriver:
        return " (the amdgpu kernel module is older than this ROCm: update it)";
    case hipErrorIllegalAddress:
    case hipErrorLaunchFailure:
        return " (an earlier kernel faulted: find it with rocgdb)";
    default:
        return "";
    }
}

void cc_hip_describe(hipError_t result, const char *format, ...)
{
    char action[CC_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    cc_describe("%s: %s%s", action, cc_hip.hipGetErrorName(cc_hip_clear_error(result)),
                usual_remedy(result));
}

hipError_t cc_hip_push(int gpu, int *saved)
{
    int previous;
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    hipError_t result = cc_hip.hipGetDevice(&previous);
    if (result == hipSuccess)
        result = cc_hip.hipSetDevice(gpu);
    if (result != hipSuccess)
        return cc_hip_clear_error(result);
    result = cc_hip.hipThreadExchangeStreamCaptureMode(&mode);
    if (result != hipSuccess) {
        cc_hip.hipSetDevice(previous);
        return cc_hip_clear_error(result);
    }
    *saved = previous * CAPTURE_MODES + mode;
    return hipSuccess;
}

void cc_hip_pop(int saved)
{
    hipStreamCaptureMode mode = saved % CAPTURE_MODES;
    cc_hip_clear_error(cc_hip.hipThreadExchangeStreamCaptureMode(&mode));
    cc_hip_clear_error(cc_hip.hipSetDevice(saved / CAPTURE_MODES));
}

/*
 * This takes two calls: the attribute for the size has only 32 bits, and hipMemGetAddressRange()
 * gives no base for registered host memory.
 */
static hipError_t find_range(void *address, cc_hip_pointer_t *pointer)
{
    void *base;
    hipError_t result = cc_hip.hipMemGetAddressRange(&base, &pointer->bytes, address);
    if (result != hipSuccess)
        return result;
    return cc_hip.hipPointerGetAttribute((void *)&pointer->base,
                                         HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, address);
}

ccomm_status_t cc_hip_inspect(void *address, cc_hip_pointer_t *pointer)
{
    *pointer = (cc_hip_pointer_t){0};
    hipPointerAttribute_t attributes = {0};
    hipError_t result = cc_hip_clear_error(cc_hip.hipPointerGetAttributes(&attributes, address));
    /* HIP 5 refuses an address that it does not know, and later ones answer with nulls. */
    if (result == hipErrorInvalidValue || (result == hipSuccess && !attributes.devicePointer))
        return CCOMM_OK;
    if (result == hipSuccess)
        result = find_range(address, pointer);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot tell what kind of memory %p is", address);
    pointer->managed = attributes.isManaged;
    pointer->on_gpu = attributes.isManaged || !attributes.hostPointer;
    pointer->gpu = attributes.device;
    return CCOMM_OK;
}
