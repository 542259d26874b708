#include "one_sided.h"

#include <ccomm/collectives/arithmetic.h>
#include <ccomm/mesh.h>
#include <ccomm/transfer.h>
#include <stdlib.h>

#include "group.h"
#include "operations.h"

/* A put with its signal, a lone signal, or a wait. */
typedef struct operation {
    int peer;
    int channel;
    int signals_awaited; /* 0 unless it is a wait. */
    ccomm_memory_t *source;
    ccomm_memory_t *target;
    ccomm_page_t page;
    cudaStream_t stream;
} operation_t;

/* Creates the one-sided state unless it exists. That first call is collective. */
static ncclResult_t open_channels(cc_nccl_comm_t *comm)
{
    if (comm->one_sided)
        return ncclSuccess;
    cc_nccl_one_sided_t *opened = calloc(1, sizeof *opened);
    if (!opened)
        return cc_nccl_fail_no_memory();
    ccomm_mesh_config_t config = CCOMM_MESH_CONFIG_INIT;
    config.channels = comm->options.contexts * comm->options.signals;
    /* A proxy can then signal without calling CUDA. */
    config.port_signal_memory = CCOMM_MEMORY_HOST;
    ncclResult_t result =
        cc_nccl_check(ccomm_mesh_create(comm->core, NULL, &config, &opened->channels));
    if (result == ncclSuccess && comm->is_on_gpu)
        result = cc_nccl_gpu_retain(comm->ordinal, &opened->gpu);
    if (result == ncclSuccess)
        comm->one_sided = opened;
    else
        free(opened);
    return result;
}

ncclResult_t cc_nccl_export_window(cc_nccl_comm_t *comm, ncclWindow_t handle,
                                   ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ncclResult_t result = cc_nccl_check(ccomm_memory_info(memory, &info));
    if (result == ncclSuccess)
        result = open_channels(comm);
    if (result != ncclSuccess)
        return result;
    cc_nccl_window_t *window = malloc(sizeof *window);
    if (!window)
        return cc_nccl_fail_no_memory();
    cc_nccl_one_sided_t *one_sided = comm->one_sided;
    *window = (cc_nccl_window_t){NULL, handle, memory, info.address, info.bytes, NULL};
    /* Memory that cannot be mapped still serves the collectives, so only a use of it fails. */
    ccomm_status_t status = ccomm_mesh_share(one_sided->channels, memory, &window->mesh);
    if (status != CCOMM_OK && status != CCOMM_ERR_UNSUPPORTED) {
        free(window);
        return cc_nccl_check(status);
    }
    cc_nccl_lock();
    window->next = one_sided->windows;
    one_sided->windows = window;
    cc_nccl_unlock();
    return ncclSuccess;
}

void cc_nccl_unexport_window(cc_nccl_comm_t *comm, const ccomm_memory_t *memory)
{
    cc_nccl_one_sided_t *one_sided = comm->one_sided;
    if (!one_sided)
        return;
    cc_nccl_lock();
    cc_nccl_window_t **entry = &one_sided->windows;
    while (*entry && (*entry)->memory != memory)
        entry = &(*entry)->next;
    cc_nccl_window_t *window = *entry;
    if (window)
        *entry = window->next;
    cc_nccl_unlock();
    if (!window)
        return;
    cc_nccl_launch_order_synchronize(&one_sided->gpu, &one_sided->sends);
    ccomm_mesh_close(window->mesh);
    free(window);
}

void cc_nccl_await_one_sided(cc_nccl_comm_t *comm)
{
    cc_nccl_one_sided_t *one_sided = comm->one_sided;
    if (!one_sided)
        return;
    cc_nccl_launch_order_synchronize(&one_sided->gpu, &one_sided->sends);
    cc_nccl_launch_order_synchronize(&one_sided->gpu, &one_sided->waits);
}

/* These two need the lock, and give the newest window that fits, or null. */

static const cc_nccl_window_t *find_window(const cc_nccl_comm_t *comm, ncclWindow_t handle)
{
    const cc_nccl_window_t *window = comm->one_sided ? comm->one_sided->windows : NULL;
    while (window && window->handle != handle)
        window = window->next;
    return window;
}

static bool fits(size_t offset, size_t bytes, size_t capacity)
{
    return offset <= capacity && bytes <= capacity - offset;
}

static const cc_nccl_window_t *find_window_containing(const cc_nccl_comm_t *comm, const void *start,
                                                      size_t bytes)
{
    const cc_nccl_window_t *window = comm->one_sided ? comm->one_sided->windows : NULL;
    while (window && !fits((uintptr_t)start - (uintptr_t)window->address, bytes, window->bytes))
        window = window->next;
    return window;
}

static ncclResult_t copy_window(const cc_nccl_comm_t *comm, ncclWindow_t handle,
                                cc_nccl_window_t *copy)
{
    cc_nccl_lock();
    const cc_nccl_window_t *window = find_window(comm, handle);
    if (window)
        *copy = *window;
    cc_nccl_unlock();
    return window ? ncclSuccess
                  : cc_nccl_fail(ncclInvalidArgument, "the window is not registered with this "
                                                      "communicator, or is still in progress");
}

/* Gives a peer's part of a window, in which `bytes` at `offset` must lie. */
static ncclResult_t find_target(const cc_nccl_comm_t *comm, ncclWindow_t handle, int peer,
                                size_t offset, size_t bytes, ccomm_memory_t **target)
{
    cc_nccl_window_t window;
    ncclResult_t result = copy_window(comm, handle, &window);
    if (result == ncclSuccess)
        result = cc_nccl_check_peer(comm, peer);
    if (result != ncclSuccess)
        return result;
    if (!window.mesh)
        return cc_nccl_fail(ncclInvalidUsage, "this node's ranks cannot map each other's memory in "
                                              "this window: allocate it with ncclMemAlloc()");
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    result = cc_nccl_check(ccomm_mesh_peer_info(window.mesh, peer, &info));
    if (result == ncclSuccess && !fits(offset, bytes, info.bytes))
        return cc_nccl_fail(ncclInvalidArgument,
                            "%zu bytes at offset %zu pass the end of rank %d's window of %zu",
                            bytes, offset, peer, info.bytes);
    *target = info.memory;
    return result;
}

static ccomm_status_t issue(const cc_nccl_one_sided_t *one_sided, const operation_t *operation,
                            void *stream)
{
    ccomm_peer_info_t peer = CCOMM_PEER_INFO_INIT;
    ccomm_status_t status = ccomm_mesh_peer_info(one_sided->channels, operation->peer, &peer);
    int channel = operation->channel;
    if (operation->signals_awaited != 0) {
        for (int i = 0; i < operation->signals_awaited && status == CCOMM_OK; i++)
            status = ccomm_stream_wait(peer.channels, channel, stream);
        return status;
    }
    if (status == CCOMM_OK && operation->page.bytes != 0)
        status = ccomm_stream_put(peer.channels, channel, operation->target, operation->source,
                                  &operation->page, 1, stream);
    if (status == CCOMM_OK)
        status = ccomm_stream_signal(peer.channels, channel, stream);
    /*
     * A port is flushed, because later work on the stream may overwrite the source, and the rank
     * may exit as soon as the stream has finished.
     */
    if (status == CCOMM_OK && peer.kind == CCOMM_CHANNEL_PORT)
        status = ccomm_stream_flush(peer.channels, channel, stream);
    return status;
}

static ncclResult_t launch(cc_nccl_comm_t *comm, const operation_t *operation)
{
    cc_nccl_one_sided_t *one_sided = comm->one_sided;
    cudaStream_t stream = comm->is_on_gpu ? operation->stream : NULL;
    cc_nccl_launch_order_t *order =
        operation->signals_awaited != 0 ? &one_sided->waits : &one_sided->sends;
    bool is_ordered = comm->is_on_gpu && !cc_nccl_is_capturing(stream);
    cc_nccl_note_capture(comm, stream);

    ncclResult_t result =
        is_ordered ? cc_nccl_launch_order_wait(&one_sided->gpu, order, stream) : ncclSuccess;
    if (result == ncclSuccess)
        result = cc_nccl_check(issue(one_sided, operation, stream));
    if (result == ncclSuccess && is_ordered)
        result = cc_nccl_launch_order_record(&one_sided->gpu, order, stream);
    if (result != ncclSuccess)
        cc_nccl_poll_failure(comm);
    return result;
}

static ncclResult_t enter_and_launch(cc_nccl_comm_t *comm, const operation_t *operation)
{
    ncclResult_t result = cc_nccl_comm_enter(comm);
    if (result != ncclSuccess)
        return result;
    result = launch(comm, operation);
    cc_nccl_comm_leave(comm);
    return result;
}

typedef struct operation_job {
    cc_nccl_job_t job;
    operation_t operation;
} operation_job_t;

static ncclResult_t launch_at_start(cc_nccl_job_t *job)
{
    return enter_and_launch(job->comm, &((operation_job_t *)job)->operation);
}

static ncclResult_t do_nothing(cc_nccl_job_t *job)
{
    (void)job;
    return ncclSuccess;
}

/*
 * This job need not enter the communicator, because any teardown is a later job on the same thread.
 */
static ncclResult_t open_and_launch(cc_nccl_job_t *job)
{
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_active(job->comm);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        result = open_channels(job->comm);
    return result == ncclSuccess ? launch(job->comm, &((operation_job_t *)job)->operation) : result;
}

/*
 * Opening the channels blocks until the peers do so too, and a CPU rank's wait blocks as well. One
 * group may hold the calls of several ranks, so those run on the worker. Any other launch stays on
 * the caller's thread.
 */
static ncclResult_t submit(cc_nccl_comm_t *comm, const operation_t *operation)
{
    static const cc_nccl_job_type_t on_caller = {.start = launch_at_start, .run = do_nothing};
    static const cc_nccl_job_type_t on_worker = {.run = open_and_launch};
    bool is_open = comm->one_sided != NULL;
    if (is_open && !cc_nccl_is_in_group())
        return enter_and_launch(comm, operation);
    operation_job_t *deferred = cc_nccl_job_new(
        is_open && comm->is_on_gpu ? &on_caller : &on_worker, sizeof *deferred, comm, NULL);
    if (!deferred)
        return cc_nccl_fail_no_memory();
    deferred->operation = *operation;
    deferred->job.waits_for_signal = operation->signals_awaited != 0;
    if (deferred->job.waits_for_signal)
        cc_nccl_defer_job(&deferred->job);
    else
        cc_nccl_defer_before_waits(&deferred->job);
    return ncclSuccess;
}

/* Checks the arguments that a put, a signal and a wait have in common, and picks the channel. */
static ncclResult_t choose_channel(cc_nccl_comm_t *comm, int peer, int signal, int context,
                                   unsigned flags, operation_t *operation)
{
    comm->has_one_sided_calls = true;
    cc_nccl_poll_failure(comm);
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_active(comm);
    cc_nccl_unlock();
    if (result != ncclSuccess)
        return result;
    const cc_nccl_options_t *options = &comm->options;
    if (signal < 0 || signal >= options->signals || context < 0 || context >= options->contexts)
        return cc_nccl_fail(ncclInvalidArgument,
                            "there is no signal %d of context %d: the config's `numRmaSig` is %d, "
                            "and its `numRmaCtx` %d",
                            signal, context, options->signals, options->contexts);
    if (flags != 0)
        return cc_nccl_fail(ncclInvalidArgument, "the flags are %u: give 0", flags);
    operation->peer = peer;
    operation->channel = context * options->signals + signal;
    return cc_nccl_check_peer(comm, peer);
}

static ncclResult_t find_source(const cc_nccl_comm_t *comm, const void *source, size_t count,
                                ncclDataType_t given_type, operation_t *put)
{
    ccomm_type_t type;
    ncclResult_t result = cc_nccl_read_type(given_type, &type);
    if (result != ncclSuccess || count == 0)
        return result;
    bool overflows = __builtin_mul_overflow(count, ccoll_type_bytes(type), &put->page.bytes);
    cc_nccl_lock();
    const cc_nccl_window_t *window =
        overflows ? NULL : find_window_containing(comm, source, put->page.bytes);
    if (window) {
        put->source = window->memory;
        put->page.local_offset = (uintptr_t)source - (uintptr_t)window->address;
    }
    cc_nccl_unlock();
    return window ? ncclSuccess
                  : cc_nccl_fail(ncclInvalidArgument,
                                 "the source's %zu elements do not lie in one window of this "
                                 "communicator: register them with ncclCommWindowRegister()",
                                 count);
}

static bool is_gpu_memory(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    return memory && ccomm_memory_info(memory, &info) == CCOMM_OK &&
           info.kind == CCOMM_MEMORY_DEVICE;
}

static bool is_mapped(ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    return ccomm_memory_info(memory, &info) == CCOMM_OK && info.address;
}

/*
 * Without a mapping or RDMA, the proxy copies GPU memory through the driver. That may queue the
 * copy behind the program's own, and so behind the kernel that waits for the put, unless the proxy
 * has a process. Both ends need one, and so that all ranks get the same answer, all must have one.
 */
static ncclResult_t check_route(const cc_nccl_comm_t *comm, const operation_t *put)
{
    ccomm_peer_info_t peer = CCOMM_PEER_INFO_INIT;
    ccomm_channel_info_t channel = CCOMM_CHANNEL_INFO_INIT;
    ccomm_status_t status = ccomm_mesh_peer_info(comm->one_sided->channels, put->peer, &peer);
    if (status == CCOMM_OK && peer.kind == CCOMM_CHANNEL_PORT)
        status = ccomm_channel_set_info(peer.channels, put->channel, &channel);
    bool calls_driver = channel.link == CCOMM_LINK_TCP || channel.link == CCOMM_LINK_MODELLED ||
                        (channel.link == CCOMM_LINK_DMA && !is_mapped(put->target));
    if (status != CCOMM_OK || !calls_driver || !comm->has_gpu_proxy_thread ||
        put->page.bytes == 0 || !(is_gpu_memory(put->source) || is_gpu_memory(put->target)))
        return cc_nccl_check(status);
    return cc_nccl_fail(
        ncclInvalidUsage,
        "a put in GPU memory needs peer access or RDMA, and rank %d has neither "
        "with rank %d: set CCOMM_PROXY=process on all ranks, or use ncclSend() and ncclRecv()",
        comm->rank, put->peer);
}

ncclResult_t ncclPutSignal(const void *source, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int signal, int context,
                           unsigned flags, ncclComm_t comm, cudaStream_t stream)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result != ncclSuccess)
        return cc_nccl_end_call(__func__, result);
    operation_t put = {.page.remote_offset = offset, .stream = stream};
    result = choose_channel(found, peer, signal, context, flags, &put);
    if (result == ncclSuccess)
        result = find_source(found, source, count, type, &put);
    if (result == ncclSuccess)
        result = find_target(found, window, peer, offset, put.page.bytes, &put.target);
    if (result == ncclSuccess)
        result = check_route(found, &put);
    if (result == ncclSuccess)
        result = submit(found, &put);
    return cc_nccl_end_call(__func__, cc_nccl_comm_release(found, result));
}
CC_NCCL_PROFILING_NAME(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int signal, int context, unsigned flags, ncclComm_t comm,
                        cudaStream_t stream)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result != ncclSuccess)
        return cc_nccl_end_call(__func__, result);
    operation_t operation = {.stream = stream};
    result = choose_channel(found, peer, signal, context, flags, &operation);
    if (result == ncclSuccess)
        result = submit(found, &operation);
    return cc_nccl_end_call(__func__, cc_nccl_comm_release(found, result));
}
CC_NCCL_PROFILING_NAME(ncclSignal);

static ncclResult_t read_wait(cc_nccl_comm_t *comm, const ncclWaitSignalDesc_t *given,
                              operation_t *wait)
{
    if (given->opCnt < 1)
        return cc_nccl_fail(ncclInvalidArgument, "`opCnt` is %d: give at least 1", given->opCnt);
    wait->signals_awaited = given->opCnt;
    return choose_channel(comm, given->peer, given->sigIdx, given->ctx, 0, wait);
}

/* Every descriptor is checked first, so that a refused call consumes no signal. */
static ncclResult_t submit_waits(cc_nccl_comm_t *comm, int count,
                                 const ncclWaitSignalDesc_t *signals, cudaStream_t stream)
{
    if (count < 1 || !signals)
        return cc_nccl_fail(ncclInvalidArgument, "give at least one ncclWaitSignalDesc_t");
    operation_t wait = {.stream = stream};
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < count && result == ncclSuccess; i++)
        result = read_wait(comm, &signals[i], &wait);
    for (int i = 0; i < count && result == ncclSuccess; i++) {
        result = read_wait(comm, &signals[i], &wait);
        if (result == ncclSuccess)
            result = submit(comm, &wait);
    }
    return result;
}

ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *signals, ncclComm_t comm,
                            cudaStream_t stream)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, submit_waits(found, count, signals, stream));
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclWaitSignal);

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **address)
{
    cc_nccl_comm_t *found;
    cc_nccl_window_t copy;
    ncclResult_t result = address ? cc_nccl_comm_find(comm, &found) : cc_nccl_fail_null("address");
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    result = copy_window(found, window, &copy);
    if (result == ncclSuccess)
        *address = copy.address;
    return cc_nccl_report(__func__, cc_nccl_comm_release(found, result));
}
CC_NCCL_PROFILING_NAME(ncclWinGetUserPtr);

/* Gives a reference to a window's communicator. */
static ncclResult_t find_owner(ncclWindow_t window, void *const *address, cc_nccl_comm_t **found)
{
    if (!address)
        return cc_nccl_fail_null("address");
    cc_nccl_lock();
    cc_nccl_comm_t *comm = cc_nccl_comms();
    while (comm && !find_window(comm, window))
        comm = comm->next;
    if (comm)
        cc_nccl_comm_retain(comm);
    cc_nccl_unlock();
    if (!comm)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the window is not registered, or is still in progress");
    *found = comm;
    return ncclSuccess;
}

/* As in NCCL, a peer whose memory is not mapped here gives null, and no error. */
static ncclResult_t find_pointer(const cc_nccl_comm_t *comm, ncclWindow_t window, size_t offset,
                                 int peer, void **address)
{
    ccomm_memory_t *target = NULL;
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ncclResult_t result = find_target(comm, window, peer, offset, 1, &target);
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_memory_info(target, &info));
    if (result == ncclSuccess)
        *address = info.address ? (char *)info.address + offset : NULL;
    return result;
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = find_owner(window, address, &comm);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(comm, find_pointer(comm, window, offset, peer, address));
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclGetPeerDevicePointer);

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int member, void **address)
{
    cc_nccl_comm_t *comm;
    ncclResult_t result = find_owner(window, address, &comm);
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    int size = cc_nccl_lsa_size(comm);
    result = member >= 0 && member < size
                 ? find_pointer(comm, window, offset, comm->rank / size * size + member, address)
                 : cc_nccl_fail(ncclInvalidArgument,
                                "the LSA rank is %d, but the team's ranks are 0 to %d", member,
                                size - 1);
    return cc_nccl_report(__func__, cc_nccl_comm_release(comm, result));
}
CC_NCCL_PROFILING_NAME(ncclGetLsaDevicePointer);

/* NCCL too gives null, and no error, where there is no multicast. */
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **address)
{
    (void)offset;
    cc_nccl_comm_t *comm;
    ncclResult_t result = find_owner(window, address, &comm);
    if (result != ncclSuccess)
        return cc_nccl_report(__func__, result);
    *address = NULL;
    return cc_nccl_comm_release(comm, ncclSuccess);
}
CC_NCCL_PROFILING_NAME(ncclGetLsaMultimemDevicePointer);
