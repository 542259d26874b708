#include "device.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "../base/atfork.h"
#include "../device/cuda/loader.h"
#include "settings.h"

static ncclResult_t check_cuda(int error, const char *action)
{
    if (error == 0)
        return ncclSuccess;
    const char *name = NULL;
    cc_cuda.cuGetErrorName(error, &name);
    return cc_nccl_fail(ncclUnhandledCudaError, "cannot %s: %s", action,
                        name ? name : "an unknown CUDA error");
}

int cc_nccl_current_gpu(void)
{
    int device;
    return cc_cuda_load() == NULL && cc_cuda.cuCtxGetDevice(&device) == 0 ? device : 0;
}

void cc_nccl_relax_capture_mode(void)
{
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (cc_cuda_load() == NULL)
        cc_cuda.cuThreadExchangeStreamCaptureMode(&mode);
}

ncclResult_t cc_nccl_gpu_retain(int ordinal, cc_nccl_gpu_t *gpu)
{
    const char *missing = cc_cuda_load();
    if (missing)
        return cc_nccl_fail(ncclUnhandledCudaError, "cannot load %s: update the CUDA driver",
                            missing);
    int error = cc_cuda.cuDeviceGet(&gpu->device, ordinal);
    if (error == 0)
        error = cc_cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device);
    return check_cuda(error, "open the GPU");
}

void cc_nccl_gpu_release(cc_nccl_gpu_t *gpu)
{
    if (gpu->context)
        cc_cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
}

static int pop_context(int error)
{
    CUcontext popped;
    cc_cuda.cuCtxPopCurrent_v2(&popped);
    return error;
}

static int order_streams(cudaStream_t earlier, cudaStream_t later)
{
    CUevent event;
    int error = cc_cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (error != 0)
        return error;
    error = cc_cuda.cuEventRecord(event, earlier);
    if (error == 0)
        error = cc_cuda.cuStreamWaitEvent(later, event, 0);
    cc_cuda.cuEventDestroy_v2(event);
    return error;
}

ncclResult_t cc_nccl_order_streams(const cc_nccl_gpu_t *gpu, cudaStream_t earlier,
                                   cudaStream_t later)
{
    int error = cc_cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(order_streams(earlier, later));
    return check_cuda(error,
                      "join the group's streams, which must be the communicator's GPU's, and "
                      "all in one capture or none");
}

ncclResult_t cc_nccl_record_event(const cc_nccl_gpu_t *gpu, cudaEvent_t event, cudaStream_t stream)
{
    int error = cc_cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(cc_cuda.cuEventRecord(event, stream));
    return check_cuda(error,
                      "record the event, which like the stream must be the communicator's GPU's");
}

ncclResult_t cc_nccl_launch_order_wait(const cc_nccl_gpu_t *gpu,
                                       const cc_nccl_launch_order_t *order, cudaStream_t stream)
{
    if (!order->end)
        return ncclSuccess;
    int error = cc_cuda.cuCtxPushCurrent_v2(gpu->context);
    if (error == 0)
        error = pop_context(cc_cuda.cuStreamWaitEvent(stream, order->end, 0));
    return check_cuda(error, "order the stream, which must be the communicator's GPU's");
}

ncclResult_t cc_nccl_launch_order_record(const cc_nccl_gpu_t *gpu, cc_nccl_launch_order_t *order,
                                         cudaStream_t stream)
{
    if (!order->end) {
        cudaEvent_t event = NULL;
        int error = cc_cuda.cuCtxPushCurrent_v2(gpu->context);
        if (error == 0)
            error = pop_context(cc_cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
        if (error != 0)
            return check_cuda(error, "create an event");
        order->end = event;
    }
    return cc_nccl_record_event(gpu, order->end, stream);
}

void cc_nccl_launch_order_synchronize(const cc_nccl_gpu_t *gpu, const cc_nccl_launch_order_t *order)
{
    if (order->end && cc_cuda.cuCtxPushCurrent_v2(gpu->context) == 0)
        pop_context(cc_cuda.cuEventSynchronize(order->end));
}

void cc_nccl_launch_order_destroy(cc_nccl_launch_order_t *order)
{
    if (order->end)
        cc_cuda.cuEventDestroy_v2(order->end);
}

bool cc_nccl_is_capturing(cudaStream_t stream)
{
    int status = CU_STREAM_CAPTURE_STATUS_NONE;
    return cc_cuda.cuStreamIsCapturing(stream, &status) == 0 &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool cc_nccl_is_shareable(const void *address, bool takes_legacy_memory)
{
    unsigned memory_type = 0;
    unsigned is_managed = 0;
    unsigned is_legacy = 0;
    void *pool = NULL;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
    void *values[] = {&memory_type, &is_managed, &is_legacy, (void *)&pool};
    return cc_cuda.cuPointerGetAttributes(sizeof names / sizeof *names, names, values,
                                          (CUdeviceptr)address) == CUDA_SUCCESS &&
           memory_type == CU_MEMORYTYPE_DEVICE && !is_managed && !pool &&
           (!is_legacy || takes_legacy_memory);
}

/* Programs make dozens of groups, and each holds sockets to its peers. NCCL does this too. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

ncclResult_t cc_nccl_prepare_process(void)
{
    cc_nccl_log_version();
    raise_descriptor_limit();
    return cc_nccl_check(cc_nccl_check_settings());
}

enum {
    MOST_DEFERRED = 3
};

typedef struct cc_nccl_deferred_coll {
    struct cc_nccl_deferred_coll *next;
    ccomm_coll_t *coll;
} deferred_coll_t;

static pthread_mutex_t devices_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_nccl_device_t *devices;

CC_IN_FORKED_CHILD(disown_devices)
{
    cc_fork_reset_lock(&devices_lock);
    devices = NULL;
}

static cc_nccl_device_t **find_entry(int ordinal)
{
    cc_nccl_device_t **entry = &devices;
    while (*entry && (*entry)->ordinal != ordinal)
        entry = &(*entry)->next;
    return entry;
}

static void destroy_deferred(const cc_nccl_device_t *device, deferred_coll_t *next)
{
    if (next)
        cc_nccl_device_synchronize(device);
    while (next) {
        deferred_coll_t *deferred = next;
        next = deferred->next;
        ccomm_coll_destroy(deferred->coll);
        free(deferred);
    }
}

/* If there is no memory for the list's entry, the scratch stays until the context closes. */
void cc_nccl_device_defer_destroy(cc_nccl_device_t *device, ccomm_coll_t *coll)
{
    deferred_coll_t *deferred = malloc(sizeof *deferred);
    if (!deferred)
        return;
    pthread_mutex_lock(&devices_lock);
    *deferred = (deferred_coll_t){device->deferred, coll};
    device->deferred = deferred;
    device->deferred_count++;
    pthread_mutex_unlock(&devices_lock);
}

void cc_nccl_device_trim(cc_nccl_device_t *device)
{
    deferred_coll_t *taken = NULL;
    pthread_mutex_lock(&devices_lock);
    if (device->deferred_count > MOST_DEFERRED) {
        taken = device->deferred;
        device->deferred = NULL;
        device->deferred_count = 0;
    }
    pthread_mutex_unlock(&devices_lock);
    destroy_deferred(device, taken);
}

static void close_device(cc_nccl_device_t *device)
{
    destroy_deferred(device, device->deferred);
    ccomm_context_destroy(device->context);
    cc_nccl_gpu_release(&device->gpu);
    free(device);
}

/*
 * ccomm refuses a list of NICs if the host has none of them. But one nccl.conf often serves hosts
 * that differ, and NCCL then falls back to sockets. So does this, if the list is all that is wrong.
 */
static ncclResult_t create_context(cc_nccl_device_t *device)
{
    static atomic_bool has_warned;
    ccomm_context_config_t config = CCOMM_CONTEXT_CONFIG_INIT;
    config.device_index = device->ordinal;
    config.log = cc_nccl_log_callback();
    ncclResult_t result = cc_nccl_check(ccomm_context_create(&config, &device->context));
    if (result != ncclInvalidArgument || !cc_nccl_lists_nics())
        return result;

    cc_nccl_failure_t refusal = {0};
    cc_nccl_failure_keep(&refusal, result);
    cc_nccl_ignore_listed_nics(true);
    result = cc_nccl_check(ccomm_context_create(&config, &device->context));
    cc_nccl_ignore_listed_nics(false);
    if (result == ncclSuccess && !atomic_exchange(&has_warned, true))
        cc_nccl_warn("nodes will talk by tcp, since %s", refusal.text);
    return result;
}

static ncclResult_t open_device(int ordinal, cc_nccl_device_t **opened)
{
    cc_nccl_device_t *device = calloc(1, sizeof *device);
    if (!device)
        return cc_nccl_fail_no_memory();
    device->ordinal = ordinal;
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    ncclResult_t result = create_context(device);
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_context_info(device->context, &info));
    if (result == ncclSuccess && info.device_kind != CCOMM_DEVICE_CPU)
        result = cc_nccl_gpu_retain(ordinal, &device->gpu);
    if (result == ncclSuccess)
        *opened = device;
    else
        close_device(device);
    return result;
}

ncclResult_t cc_nccl_device_acquire(int ordinal, cc_nccl_device_t **acquired)
{
    ncclResult_t result = cc_nccl_prepare_process();
    if (result != ncclSuccess)
        return result;
    pthread_mutex_lock(&devices_lock);
    cc_nccl_device_t **entry = find_entry(ordinal);
    result = *entry ? ncclSuccess : open_device(ordinal, entry);
    if (*entry) {
        (*entry)->users++;
        *acquired = *entry;
    }
    pthread_mutex_unlock(&devices_lock);
    return result;
}

void cc_nccl_device_release(cc_nccl_device_t *device, bool may_wait)
{
    pthread_mutex_lock(&devices_lock);
    bool closes = --device->users == 0 && may_wait;
    if (closes)
        *find_entry(device->ordinal) = device->next;
    pthread_mutex_unlock(&devices_lock);
    if (closes)
        close_device(device);
}

void cc_nccl_device_synchronize(const cc_nccl_device_t *device)
{
    ccomm_context_synchronize(device->context, CCOMM_SPARE_CAPTURES);
}
