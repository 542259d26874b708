/* The HIP back end, for AMD's GPUs: memory, pinning, streams, kernels and the device itself. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "device/backend.h"
#include "device/hip/runtime.h"
#include "device/pin.h"

/* Gives a name for the GPU that is the same in every process. It needs no device entered. */
static hipError_t gpu_uuid(int gpu, hipUUID *uuid)
{
    *uuid = (hipUUID){0};
    hipError_t result = cc_hip.hipDeviceGetUuid(uuid, gpu);
    /* All GPUs without a serial number get the UUID "XX", so the PCI address stands in. */
    if (result != hipSuccess || memcmp(uuid->bytes, "XX", 2) != 0)
        return result;
    *uuid = (hipUUID){0};
    return cc_hip.hipDeviceGetPCIBusId(uuid->bytes, sizeof uuid->bytes, gpu);
}

/* Calls hipFree() or its like on a GPU that need not be entered, unless the runtime is gone. */
static void release_on_gpu(int gpu, hipError_t (*release)(void *), void *address)
{
    int saved;
    if (cc_hip_push(gpu, &saved) == hipSuccess) {
        cc_hip_clear_error(release(address));
        cc_hip_pop(saved);
    }
}

/* Mappings of GPU memory: allocated, borrowed, or mapped from another process by HIP's IPC. */

/*
 * The runtime packs smaller allocations together, and sharing one would share its neighbours too.
 */
#define WHOLE_PAGE_BYTES ((size_t)2 << 20)

typedef struct hip_mapping {
    cc_mapping_t mapping;
    int gpu; /* The one that has the memory, or that mapped it. */
    bool managed;
    hipError_t (*release)(void *base); /* Null for the application's memory. */
} hip_mapping_t;

static hip_mapping_t *hip_mapping_of(cc_mapping_t *mapping)
{
    return CC_CONTAINER(mapping, hip_mapping_t, mapping);
}

static hipError_t write_handle(const hip_mapping_t *mapping, cc_writer_t *writer)
{
    hipUUID owner_gpu;
    uint64_t buffer_id = 0; /* Most versions write only its low half. */
    hipIpcMemHandle_t handle = {0};
    hipError_t result = gpu_uuid(mapping->gpu, &owner_gpu);
    if (result == hipSuccess)
        result = cc_hip.hipPointerGetAttribute(&buffer_id, HIP_POINTER_ATTRIBUTE_BUFFER_ID,
                                               mapping->mapping.base);
    if (result == hipSuccess)
        result = cc_hip.hipIpcGetMemHandle(&handle, mapping->mapping.base);
    cc_write_bytes(writer, &owner_gpu, sizeof owner_gpu);
    cc_write_u64(writer, buffer_id);
    cc_write_bytes(writer, &handle, sizeof handle);
    return cc_hip_clear_error(result);
}

static ccomm_status_t share(cc_mapping_t *generic, cc_writer_t *writer)
{
    const hip_mapping_t *mapping = hip_mapping_of(generic);
    if (mapping->managed)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "another process cannot map memory from "
                                              "hipMallocManaged(); use ccomm_memory_alloc()");
    int saved;
    hipError_t result = cc_hip_push(mapping->gpu, &saved);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot make GPU %d current", mapping->gpu);
    result = write_handle(mapping, writer);
    cc_hip_pop(saved);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "HIP's IPC cannot share the allocation at %p; allocate it with "
            "ccomm_memory_alloc(), and check HSA_ENABLE_IPC_MODE_LEGACY",
            (void *)generic->base);
    return CCOMM_OK;
}

static void release(const hip_mapping_t *mapping)
{
    if (mapping->release)
        release_on_gpu(mapping->gpu, mapping->release, mapping->mapping.base);
}

static void destroy(cc_mapping_t *generic)
{
    release(hip_mapping_of(generic));
    free(hip_mapping_of(generic));
}

static const cc_mapping_type_t own_type = {.on_gpu = true, .share = share, .destroy = destroy};

static const cc_mapping_type_t borrowed_type = {
    .on_gpu = true, .borrowed = true, .share = share, .destroy = destroy};

/* Takes over the memory, also when it fails. */
static ccomm_status_t publish(hip_mapping_t filled, cc_mapping_id_t id, cc_mapping_t **mapping)
{
    hip_mapping_t *fresh = malloc(sizeof *fresh);
    if (!fresh) {
        release(&filled);
        return cc_fail_no_memory("a mapping");
    }
    *fresh = filled;
    cc_mapping_publish(&fresh->mapping, id);
    *mapping = &fresh->mapping;
    return CCOMM_OK;
}

/* The memory is fine-grained, because HIP keeps other memory coherent only between kernels. */
static ccomm_status_t alloc_memory(cc_device_t *device, size_t bytes, cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    bytes = cc_round_up(bytes, WHOLE_PAGE_BYTES);
    void *base;
    hipError_t result = cc_hip.hipExtMallocWithFlags(&base, bytes, hipDeviceMallocFinegrained);
    if (result != hipSuccess)
        return cc_hip_fail(result,
                           "cannot allocate %zu bytes of fine-grained memory on GPU %d, which "
                           "without xGMI needs HSA_FORCE_FINE_GRAIN_PCIE=1",
                           bytes, gpu);
    hip_mapping_t filled = {
        {.type = &own_type, .base = base, .bytes = bytes}, gpu, .release = cc_hip.hipFree};
    return publish(filled, cc_mapping_new_id(), mapping);
}

static ccomm_status_t borrow_memory(cc_device_t *device, char *address, size_t bytes,
                                    cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    cc_hip_pointer_t pointer;
    ccomm_status_t status = cc_hip_inspect(address, &pointer);
    if (status != CCOMM_OK)
        return status;
    if (!pointer.on_gpu)
        return cc_host_memory_borrow(address, bytes, mapping);
    if (pointer.gpu != gpu && !pointer.managed)
        return cc_fail_other_gpu(address, pointer.gpu, gpu);
    size_t room = (size_t)(pointer.base + pointer.bytes - address);
    if (bytes > room)
        return cc_fail_past_allocation(address, bytes, room);
    hip_mapping_t filled = {{.type = &borrowed_type, .base = pointer.base, .bytes = pointer.bytes},
                            gpu,
                            .managed = pointer.managed};
    return publish(filled, cc_mapping_new_id(), mapping);
}

/* Peer access is never disabled again, because the application may have come to rely on it too. */
static ccomm_status_t enable_peer_access(int gpu, int peer)
{
    if (gpu == peer)
        return CCOMM_OK;
    int possible;
    hipError_t result = cc_hip.hipDeviceCanAccessPeer(&possible, gpu, peer);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot tell whether GPU %d can reach GPU %d", gpu, peer);
    if (!possible)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "GPU %d has no peer access to GPU %d (see `rocm-smi --showtopo`); share "
                       "CCOMM_MEMORY_HOST instead",
                       gpu, peer);
    result = cc_hip_clear_error(cc_hip.hipDeviceEnablePeerAccess(peer, 0));
    if (result != hipSuccess && result != hipErrorPeerAccessAlreadyEnabled)
        return cc_hip_fail_unsupported(result, "cannot give GPU %d peer access to GPU %d", gpu,
                                       peer);
    return CCOMM_OK;
}

static ccomm_status_t enable_access(cc_device_t *device, cc_mapping_t *mapping)
{
    return enable_peer_access(device->info.index, hip_mapping_of(mapping)->gpu);
}

/*
 * Ordinals differ between processes, so a peer names its GPU by UUID. A GPU that is hidden from
 * this process may still be reachable, which only mapping its memory will tell.
 */
static ccomm_status_t enable_access_to_owner(int gpu, const hipUUID *owner_gpu)
{
    int count = 0;
    cc_hip_clear_error(cc_hip.hipGetDeviceCount(&count));
    for (int peer = 0; peer < count; peer++) {
        hipUUID uuid;
        if (cc_hip_clear_error(gpu_uuid(peer, &uuid)) == hipSuccess &&
            memcmp(&uuid, owner_gpu, sizeof uuid) == 0)
            return enable_peer_access(gpu, peer);
    }
    return CCOMM_OK;
}

/*
 * The call's only flag, hipIpcMemLazyEnablePeerAccess, is 1 but was 0 in HIP 5, so both are tried.
 */
static hipError_t open_handle(hipIpcMemHandle_t handle, void **base)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipIpcOpenMemHandle(base, handle, 1));
    return result == hipErrorInvalidValue ? cc_hip.hipIpcOpenMemHandle(base, handle, 0) : result;
}

static ccomm_status_t import_memory(cc_device_t *device, cc_mapping_id_t id, size_t bytes,
                                    cc_reader_t *reader, cc_mapping_t **mapping)
{
    int gpu = device->info.index;
    hipUUID owner_gpu;
    hipIpcMemHandle_t handle;
    cc_read_bytes(reader, &owner_gpu, sizeof owner_gpu);
    /* All registrations within an allocation share its id, and each GPU opens it for itself. */
    id.serial = cc_read_u64(reader);
    id.scope = (uint64_t)CCOMM_DEVICE_HIP << 32 | (uint64_t)gpu;
    cc_read_bytes(reader, &handle, sizeof handle);
    if (reader->failed)
        return cc_fail_malformed_export();
    *mapping = cc_mapping_find(id);
    if (*mapping)
        return CCOMM_OK;

    ccomm_status_t status = enable_access_to_owner(gpu, &owner_gpu);
    if (status != CCOMM_OK)
        return status;
    void *base;
    hipError_t result = open_handle(handle, &base);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "GPU %d cannot map the peer's memory by HIP's IPC, which needs peer "
            "access and a live allocation",
            gpu);
    hip_mapping_t filled = {{.type = &own_type, .base = base, .bytes = bytes},
                            gpu,
                            .release = cc_hip.hipIpcCloseMemHandle};
    return publish(filled, id, mapping);
}

/* The runtime's calls that pin host memory. Its flags leave all of it fine-grained. */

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

static cc_pins_t hip_pins = {
    {&hip_pins.spans, &hip_pins.spans}, pin_begin, pin_end, pin_measure, pin_translate};

static ccomm_status_t alloc_pinned(cc_device_t *device, size_t bytes, void **memory)
{
    (void)device;
    hipError_t result = cc_hip.hipHostMalloc(memory, bytes, hipHostMallocMapped);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot allocate %zu bytes of pinned memory", bytes);
    return CCOMM_OK;
}

static void free_pinned(cc_device_t *device, void *memory)
{
    release_on_gpu(device->info.index, cc_hip.hipHostFree, memory);
}

/* Streams. The calls that queue work are the proxy's hot path, and add nothing to the runtime's. */

typedef struct hip_stream {
    cc_stream_t stream;
    hipStream_t handle;
} hip_stream_t;

static hipStream_t handle_of(cc_stream_t *stream)
{
    return CC_CONTAINER(stream, hip_stream_t, stream)->handle;
}

/*
 * Streams of one priority share a few hardware queues. At the default priority, a copy could be
 * queued behind the very kernel that waits for it.
 */
static hipError_t create_high_priority(hipStream_t *handle)
{
    int least;
    int greatest;
    hipError_t result = cc_hip.hipDeviceGetStreamPriorityRange(&least, &greatest);
    if (result == hipSuccess)
        result = cc_hip.hipStreamCreateWithPriority(handle, hipStreamNonBlocking, greatest);
    return cc_hip_clear_error(result);
}

static ccomm_status_t stream_create(cc_device_t *device, cc_stream_t **stream)
{
    hip_stream_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a stream");
    int saved;
    hipError_t result = cc_hip_push(device->info.index, &saved);
    if (result == hipSuccess) {
        result = create_high_priority(&fresh->handle);
        cc_hip_pop(saved);
    }
    if (result != hipSuccess) {
        free(fresh);
        return cc_hip_fail(result, "cannot create a stream on GPU %d", device->info.index);
    }
    fresh->stream = (cc_stream_t){.ops = device->backend->streams, .device = device};
    *stream = &fresh->stream;
    return CCOMM_OK;
}

static hipError_t destroy_handle(void *handle)
{
    return cc_hip.hipStreamDestroy(handle);
}

static void stream_destroy(cc_stream_t *stream)
{
    release_on_gpu(stream->device->info.index, destroy_handle, handle_of(stream));
    free(CC_CONTAINER(stream, hip_stream_t, stream));
}

/* Overlapping registrations leave host memory pinned in pieces, and one copy cannot span two. */
static hipError_t copy_pin_by_pin(hipStream_t stream, char *to, const char *from, size_t bytes)
{
    hipError_t result = hipSuccess;
    for (size_t done = 0; done < bytes && result == hipSuccess;) {
        size_t step = cc_bytes_within_pins(&hip_pins, to + done, from + done, bytes - done);
        result = cc_hip.hipMemcpyAsync(to + done, from + done, step, hipMemcpyDefault, stream);
        done += step;
    }
    return result;
}

static ccomm_status_t stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    hipError_t result = cc_hip.hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, handle_of(stream));
    if (cc_hip_clear_error(result) == hipErrorInvalidValue)
        result = copy_pin_by_pin(handle_of(stream), to, from, bytes);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot copy %zu bytes from %p to %p", bytes, from, to);
    return CCOMM_OK;
}

static ccomm_status_t stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                       const void *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipMemcpy2DAsync(
        to, to_pitch, from, from_pitch, row_bytes, rows, hipMemcpyDefault, handle_of(stream)));
    if (result == hipSuccess)
        return CCOMM_OK;
    if (result == hipErrorInvalidValue || result == hipErrorInvalidPitchValue ||
        result == hipErrorNotSupported)
        return cc_fail_pitches(from_pitch, to_pitch);
    return cc_hip_fail(result, "cannot copy %zu rows from %p to %p", rows, from, to);
}

static ccomm_status_t stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    hipError_t result = cc_hip.hipStreamWriteValue64(handle_of(stream), word, value, 0);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot queue a store to %p", word);
    return CCOMM_OK;
}

static ccomm_status_t stream_test(cc_stream_t *stream)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipStreamQuery(handle_of(stream)));
    if (result == hipErrorNotReady)
        return CCOMM_PENDING;
    if (result != hipSuccess)
        return cc_hip_fail(result, "a stream of GPU %d failed", stream->device->info.index);
    return CCOMM_OK;
}

static void *stream_handle(cc_stream_t *stream)
{
    return handle_of(stream);
}

static const cc_stream_ops_t stream_ops = {
    .create = stream_create,
    .destroy = stream_destroy,
    .copy = stream_copy,
    .copy_rows = stream_copy_rows,
    .store = stream_store,
    .test = stream_test,
    .handle = stream_handle,
};

/* Kernels. An image becomes one module on each GPU, which lasts as long as the process. */

/* An image's `loaded` is a list of these. */
typedef struct module {
    struct module *next;
    int gpu;
    hipModule_t handle;
} module_t;

static hipError_t find_or_load(cc_image_t *image, int gpu, hipModule_t *handle)
{
    module_t *module = image->loaded;
    while (module && module->gpu != gpu)
        module = module->next;
    if (module) {
        *handle = module->handle;
        return hipSuccess;
    }
    module = malloc(sizeof *module);
    hipError_t result =
        module ? cc_hip.hipModuleLoadData(handle, image->bytes) : hipErrorOutOfMemory;
    if (result != hipSuccess) {
        free(module);
        return result;
    }
    *module = (module_t){image->loaded, gpu, *handle};
    image->loaded = module;
    return hipSuccess;
}

static ccomm_status_t load_kernel(cc_device_t *device, cc_image_t *image, const char *name,
                                  cc_kernel_t **loaded)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    hipModule_t module;
    hipFunction_t function;
    pthread_mutex_lock(&lock);
    hipError_t result = find_or_load(image, device->info.index, &module);
    pthread_mutex_unlock(&lock);
    if (result == hipSuccess)
        result = cc_hip.hipModuleGetFunction(&function, module, name);
    if (result != hipSuccess)
        return cc_hip_fail_unsupported(
            result,
            "cannot load the kernel %s on %s (build ccomm with this GPU in "
            "CCOMM_HIP_ARCHITECTURES)",
            name, device->info.name);
    *loaded = (cc_kernel_t *)function;
    return CCOMM_OK;
}

static ccomm_status_t launch_kernel(cc_device_t *device, cc_kernel_t *kernel, unsigned blocks,
                                    unsigned threads, const void *parameter, void *stream)
{
    void *parameters[] = {(void *)parameter};
    hipError_t result = cc_hip.hipModuleLaunchKernel((hipFunction_t)kernel, blocks, 1, 1, threads,
                                                     1, 1, 0, stream, parameters, NULL);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot launch a kernel on stream %p, which must be GPU %d's",
                           stream, device->info.index);
    return CCOMM_OK;
}

/* An AMD GPU as a device. HIP has no contexts, so a device is little more than its ordinal. */

static hipError_t identify(int gpu, cc_device_info_t *info)
{
    hipUUID uuid;
    hipError_t result = gpu_uuid(gpu, &uuid);
    memcpy(info->uuid, &uuid, sizeof info->uuid);
    if (result == hipSuccess)
        result = cc_hip.hipDeviceGetName(info->name, sizeof info->name - 1, gpu);
    if (result == hipSuccess)
        result = cc_hip.hipDeviceGetPCIBusId(info->pci_address, sizeof info->pci_address - 1, gpu);
    for (char *letter = info->pci_address; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return result;
}

static ccomm_status_t open_device(int index, cc_device_t **device)
{
    int count;
    ccomm_status_t status = cc_hip_start(&count);
    if (status == CCOMM_OK)
        status = cc_check_gpu_index(index, count, "HIP_VISIBLE_DEVICES");
    if (status != CCOMM_OK)
        return status;
    cc_device_info_t info = {.index = index};
    hipError_t result = identify(index, &info);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot identify GPU %d", index);
    cc_device_t *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return cc_fail_no_memory("a device");
    *gpu = (cc_device_t){.info = info};
    *device = gpu;
    return CCOMM_OK;
}

static void close_device(cc_device_t *device)
{
    free(device);
}

static ccomm_status_t enter(cc_device_t *device, int *saved)
{
    hipError_t result = cc_hip_push(device->info.index, saved);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot make GPU %d current", device->info.index);
    return CCOMM_OK;
}

static void leave(cc_device_t *device, int saved)
{
    (void)device;
    cc_hip_pop(saved);
}

static ccomm_status_t bind_thread(cc_device_t *device)
{
    int never_restored;
    return enter(device, &never_restored);
}

static ccomm_status_t attach(cc_view_t *view)
{
    if (view->mapping->type->on_gpu)
        return enable_access(view->buffer.device, view->mapping);
    return cc_pin(&hip_pins, view);
}

static void detach(cc_view_t *view)
{
    cc_unpin(&hip_pins, view);
}

/*
 * To spare captures, this pins and unpins a word. Unpinning waits for all the GPU's streams, and
 * unlike hipDeviceSynchronize() does not invalidate graph captures.
 */
static ccomm_status_t drain(cc_device_t *device, ccomm_spare_t spare)
{
    uint64_t word = 0;
    bool is_pinned =
        spare == CCOMM_SPARE_CAPTURES &&
        cc_hip_clear_error(cc_hip.hipHostRegister(&word, sizeof word, hipHostRegisterMapped)) ==
            hipSuccess;
    hipError_t result = is_pinned ? cc_hip.hipHostUnregister(&word) : cc_hip.hipDeviceSynchronize();
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot wait for GPU %d", device->info.index);
    return CCOMM_OK;
}

static const cc_gpu_ops_t gpu_ops = {
    .alloc = alloc_memory,
    .import = import_memory,
    .alloc_pinned = alloc_pinned,
    .free_pinned = free_pinned,
    .stall_remedy = "set HIP_ENABLE_DEFERRED_LOADING=0, raise GPU_MAX_HW_QUEUES, and do not call "
                    "hipFree() while a kernel waits",
    .load = load_kernel,
    .launch = launch_kernel,
    .drain = drain,
};

const cc_backend_t cc_hip_backend = {
    .kind = CCOMM_DEVICE_HIP,
    .count = cc_hip_start,
    .is_absent = cc_hip_is_absent,
    .open = open_device,
    .close = close_device,
    .bind_thread = bind_thread,
    .enter = enter,
    .leave = leave,
    .borrow = borrow_memory,
    .attach = attach,
    .detach = detach,
    .gpu = &gpu_ops,
    .streams = &stream_ops,
};
