/*
 * All ranks register a window together, so it becomes a registered region of the collectives, which
 * peers read and write directly. Each rank calls ncclCommRegister() alone, so its buffer becomes a
 * local region, which the peers map in the background. If it cannot, it is merely recorded.
 */
#include "buffers.h"

#include <ccomm/memory.h>
#include <pthread.h>
#include <stdlib.h>

#include "../collectives/nccl_support.h"
#include "group.h"
#include "one_sided.h"
#include "settings.h"

typedef struct cc_nccl_buffer {
    struct cc_nccl_buffer *next;
    void *handle;
    /* Null if it is merely recorded. ncclMemFree() closes it early if it frees the memory. */
    ccomm_memory_t *memory;
    bool is_window;
} buffer_t;

typedef struct window_job {
    cc_nccl_job_t job;
    ccomm_memory_t *memory;
    ncclWindow_t *user_handle; /* Where the caller stores the handle. */
    void *handle;
} window_job_t;

static uintptr_t latest_handle;

static ncclResult_t add_buffer(cc_nccl_comm_t *comm, ccomm_memory_t *memory, bool is_window,
                               void **handle)
{
    buffer_t *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return cc_nccl_fail_no_memory();
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_active(comm);
    if (result == ncclSuccess) {
        *handle = (void *)++latest_handle;
        *buffer = (buffer_t){comm->buffers, *handle, memory, is_window};
        comm->buffers = buffer;
    } else {
        free(buffer);
    }
    cc_nccl_unlock();
    return result;
}

static ncclResult_t remove_buffer(cc_nccl_comm_t *comm, const void *handle, bool is_window,
                                  ccomm_memory_t **memory)
{
    cc_nccl_lock();
    buffer_t **entry = &comm->buffers;
    while (*entry && ((*entry)->handle != handle || (*entry)->is_window != is_window))
        entry = &(*entry)->next;
    buffer_t *buffer = *entry;
    if (buffer)
        *entry = buffer->next;
    cc_nccl_unlock();
    if (!buffer)
        return cc_nccl_fail(ncclInvalidArgument, "the %s is not registered with this communicator",
                            is_window ? "window" : "buffer");
    *memory = buffer->memory;
    free(buffer);
    return ncclSuccess;
}

void cc_nccl_free_buffers(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    buffer_t *next = comm->buffers;
    comm->buffers = NULL;
    cc_nccl_unlock();
    while (next) {
        buffer_t *buffer = next;
        next = buffer->next;
        ccomm_memory_close(buffer->memory);
        free(buffer);
    }
}

static bool overlaps(ccomm_memory_t *memory, uintptr_t address, size_t bytes)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    return memory && ccomm_memory_info(memory, &info) == CCOMM_OK &&
           (uintptr_t)info.address < address + bytes &&
           address < (uintptr_t)info.address + info.bytes;
}

/* ccomm refuses stale handles, so the caller can use `coll` and the result without the lock. */
static ccomm_memory_t *find_region_in(uintptr_t address, size_t bytes, ccomm_coll_t **coll)
{
    ccomm_memory_t *found = NULL;
    cc_nccl_lock();
    for (const cc_nccl_comm_t *comm = cc_nccl_comms(); comm && !found; comm = comm->next) {
        *coll = comm->coll;
        for (const buffer_t *buffer = comm->buffers; buffer && !found; buffer = buffer->next)
            found = overlaps(buffer->memory, address, bytes) ? buffer->memory : NULL;
    }
    cc_nccl_unlock();
    return found;
}

/* Closes the regions in memory that is about to be freed. The user's handles stay valid. */
static void close_regions_in(const void *address, size_t bytes)
{
    ccomm_coll_t *coll;
    for (ccomm_memory_t *memory; (memory = find_region_in((uintptr_t)address, bytes, &coll));) {
        ccomm_coll_deregister(coll, memory);
        ccomm_memory_close(memory);
    }
}

static ncclResult_t check_range(const void *buffer, size_t bytes, const void *handle)
{
    if (!handle)
        return cc_nccl_fail(ncclInvalidArgument, "the pointer for the handle is null");
    return buffer || bytes == 0 ? ncclSuccess : cc_nccl_fail_null("buffer");
}

/* Gives the buffer's local region, or null if it would gain nothing or cannot have one. */
static ccomm_memory_t *open_local_region(const cc_nccl_comm_t *comm, void *buffer, size_t bytes,
                                         const cc_nccl_registration_t *settings)
{
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_memory_t *memory;
    if (!settings->is_on || bytes == 0 || comm->size == 1 ||
        ccomm_comm_rank_info(comm->core, comm->rank, &info) != CCOMM_OK || info.node_count > 1 ||
        (comm->is_on_gpu && !cc_nccl_is_shareable(buffer, settings->takes_legacy_memory)) ||
        ccomm_memory_register(comm->context, buffer, bytes, &memory) != CCOMM_OK)
        return NULL;
    if (ccomm_coll_register_local(comm->coll, memory) == CCOMM_OK)
        return memory;
    ccomm_memory_close(memory);
    return NULL;
}

static void close_local_region(const cc_nccl_comm_t *comm, ccomm_memory_t *memory)
{
    cc_coll_deregister_local(comm->coll, memory);
    ccomm_memory_close(memory);
}

/* Whoever asks to wait for the peers wants to know if the buffer gains nothing after all. */
static void await_peers(const cc_nccl_comm_t *comm, const void *buffer, ccomm_memory_t *memory,
                        uint64_t timeout_ns)
{
    if (!memory)
        cc_nccl_warn("the buffer at %p goes through scratch: register at most %d buffers from "
                     "ncclMemAlloc(), among ranks of one node",
                     buffer, CCOMM_COLL_MAX_LOCAL_REGIONS);
    else if (ccomm_coll_await_mapped(comm->coll, memory, timeout_ns) != CCOMM_OK)
        cc_nccl_warn("the buffer at %p is not mapped: %s", buffer, ccomm_last_error());
}

static ncclResult_t register_buffer(cc_nccl_comm_t *comm, void *buffer, size_t bytes, void **handle)
{
    cc_nccl_registration_t settings;
    cc_nccl_lock();
    ncclResult_t result = cc_nccl_comm_check_active(comm);
    cc_nccl_unlock();
    if (result == ncclSuccess)
        result = cc_nccl_check(cc_nccl_read_registration(&settings));
    if (result != ncclSuccess)
        return result;
    ccomm_memory_t *memory = open_local_region(comm, buffer, bytes, &settings);
    result = add_buffer(comm, memory, false, handle);
    if (result != ncclSuccess)
        close_local_region(comm, memory);
    else if (settings.wait_ns != 0 && settings.is_on && bytes != 0 && comm->size > 1)
        await_peers(comm, buffer, memory, settings.wait_ns);
    return result;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **registration)
{
    cc_nccl_comm_t *found;
    ncclResult_t result = check_range(buffer, bytes, (const void *)registration);
    if (result == ncclSuccess)
        result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, register_buffer(found, buffer, bytes, registration));
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommRegister);

typedef struct deregistration {
    cc_nccl_job_t job;
    ccomm_memory_t *memory;
} deregistration_t;

static ncclResult_t run_deregister(cc_nccl_job_t *job)
{
    close_local_region(job->comm, ((deregistration_t *)job)->memory);
    return ncclSuccess;
}

/*
 * Later calls avoid the region at once. The rest waits for a running kernel, which may be stuck, so
 * it is a job. The caller waits for that briefly, since an abort that finds a job fails the peers.
 */
static ncclResult_t deregister_buffer(cc_nccl_comm_t *comm, const void *handle)
{
    static const cc_nccl_job_type_t type = {.run = run_deregister};
    deregistration_t *deregistration = cc_nccl_job_new(&type, sizeof *deregistration, comm, NULL);
    if (!deregistration)
        return cc_nccl_fail_no_memory();
    ncclResult_t result = remove_buffer(comm, handle, false, &deregistration->memory);
    if (result == ncclSuccess && deregistration->memory) {
        cc_coll_hide_local(comm->coll, deregistration->memory);
        cc_nccl_lock();
        bool is_behind_another = comm->jobs != NULL;
        cc_nccl_unlock();
        struct timespec deadline = cc_nccl_deadline_after(CC_NCCL_BRIEF_WAIT_MS);
        if (cc_nccl_job_submit(&deregistration->job) != ncclSuccess)
            run_deregister(&deregistration->job);
        else if (!is_behind_another)
            cc_nccl_job_await(&deregistration->job, &deadline);
    }
    cc_nccl_job_release(&deregistration->job);
    return result;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *registration)
{
    if (cc_nccl_is_inherited(comm))
        return ncclSuccess;
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, registration ? deregister_buffer(found, registration)
                                                          : ncclSuccess);
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommDeregister);

static ncclResult_t run_window_deregister(cc_nccl_job_t *job)
{
    ccomm_memory_t *memory = ((window_job_t *)job)->memory;
    cc_nccl_unexport_window(job->comm, memory);
    ccomm_coll_deregister(job->comm->coll, memory);
    ccomm_memory_close(memory);
    cc_nccl_lock();
    job->comm->closing_windows--;
    cc_nccl_unlock();
    return ncclSuccess;
}

/*
 * Deregistering waits for queued kernels, so it runs as a job, for which the caller waits only
 * briefly. PyTorch deregisters its windows before it aborts, and a stuck kernel must not keep it
 * from getting that far.
 */
static ncclResult_t remove_window(cc_nccl_comm_t *comm, const void *handle)
{
    static const cc_nccl_job_type_t type = {.run = run_window_deregister};
    window_job_t *deregistration = cc_nccl_job_new(&type, sizeof *deregistration, comm, NULL);
    if (!deregistration)
        return cc_nccl_fail_no_memory();
    ncclResult_t result = remove_buffer(comm, handle, true, &deregistration->memory);
    if (result == ncclSuccess) {
        cc_nccl_lock();
        bool is_behind_another = comm->closing_windows++ != 0;
        cc_nccl_unlock();
        struct timespec deadline = cc_nccl_deadline_after(CC_NCCL_BRIEF_WAIT_MS);
        if (cc_nccl_job_submit(&deregistration->job) != ncclSuccess)
            run_window_deregister(&deregistration->job);
        else if (!is_behind_another)
            cc_nccl_job_await(&deregistration->job, &deadline);
    }
    cc_nccl_job_release(&deregistration->job);
    return result;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    if (cc_nccl_is_inherited(comm))
        return ncclSuccess;
    cc_nccl_comm_t *found;
    ncclResult_t result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, window ? remove_window(found, window) : ncclSuccess);
    return cc_nccl_report(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommWindowDeregister);

/*
 * The collectives take only so many regions, and all ranks reach that limit together. A further
 * window still works, because its data then goes through the scratch.
 */
static ncclResult_t run_window_register(cc_nccl_job_t *job)
{
    const window_job_t *window = (window_job_t *)job;
    ccomm_status_t status = ccomm_coll_register(job->comm->coll, window->memory);
    return status == CCOMM_OK || status == CCOMM_ERR_LIMIT
               ? cc_nccl_export_window(job->comm, window->handle, window->memory)
               : cc_nccl_check(status);
}

static void undo_window_register(cc_nccl_job_t *job)
{
    window_job_t *window = (window_job_t *)job;
    *window->user_handle = NULL;
    remove_window(job->comm, window->handle);
}

static ncclResult_t add_window(cc_nccl_comm_t *comm, void *buffer, size_t bytes,
                               ncclWindow_t *user_handle)
{
    static const cc_nccl_job_type_t type = {.run = run_window_register,
                                            .undo = undo_window_register};
    window_job_t *window = cc_nccl_job_new(&type, sizeof *window, comm, NULL);
    if (!window)
        return cc_nccl_fail_no_memory();
    ncclResult_t result =
        cc_nccl_check(ccomm_memory_register(comm->context, buffer, bytes, &window->memory));
    if (result == ncclSuccess)
        result = add_buffer(comm, window->memory, true, &window->handle);
    if (result != ncclSuccess) {
        ccomm_memory_close(window->memory);
        cc_nccl_job_release(&window->job);
        cc_nccl_abort_soon_if_failed(comm);
        return result;
    }
    window->job.is_in_progress = !comm->options.is_blocking;
    window->user_handle = user_handle;
    *user_handle = window->handle;
    cc_nccl_defer_job(&window->job);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, int flags)
{
    if (window)
        *window = NULL;
    cc_nccl_comm_t *found;
    ncclResult_t result = check_range(buffer, bytes, (const void *)window);
    if (result == ncclSuccess && (flags & ~CC_NCCL_WINDOW_FLAGS))
        result =
            cc_nccl_fail(ncclInvalidArgument,
                         "the flags are %d: give NCCL_WIN_DEFAULT or other NCCL_WIN_ flags", flags);
    if (result == ncclSuccess)
        result = cc_nccl_comm_find(comm, &found);
    if (result == ncclSuccess)
        result = cc_nccl_comm_release(found, bytes != 0 ? add_window(found, buffer, bytes, window)
                                                        : ncclSuccess);
    return cc_nccl_end_call(__func__, result);
}
CC_NCCL_PROFILING_NAME(ncclCommWindowRegister);

/* ncclMemAlloc() gives ccomm's own memory, because peers can map that on every system. */
typedef struct allocation {
    struct allocation *next;
    void *address;
    size_t bytes;
    ccomm_memory_t *memory;
    cc_nccl_device_t *device;
} allocation_t;

static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static allocation_t *allocations;

static void lock_allocations(void)
{
    pthread_mutex_lock(&allocations_lock);
}

static void unlock_allocations(void)
{
    pthread_mutex_unlock(&allocations_lock);
}

/* A forked child keeps the list, so that it can free an inherited address without an error. */
static void disown_allocations(void)
{
    for (allocation_t *allocation = allocations; allocation; allocation = allocation->next)
        allocation->device = NULL;
    unlock_allocations();
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(lock_allocations, unlock_allocations, disown_allocations);
}

static void free_allocation(allocation_t *allocation)
{
    ccomm_memory_close(allocation->memory);
    if (allocation->device)
        cc_nccl_device_release(allocation->device, true);
    free(allocation);
}

static ncclResult_t allocate(void **address, size_t bytes)
{
    if (!address)
        return cc_nccl_fail_null("address");
    *address = NULL;
    if (bytes == 0)
        return ncclSuccess;
    allocation_t *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return cc_nccl_fail_no_memory();
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ncclResult_t result = cc_nccl_device_acquire(cc_nccl_current_gpu(), &allocation->device);
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_memory_alloc(allocation->device->context, bytes,
                                                  CCOMM_MEMORY_DEVICE, &allocation->memory));
    if (result == ncclSuccess)
        result = cc_nccl_check(ccomm_memory_info(allocation->memory, &info));
    if (result != ncclSuccess) {
        free_allocation(allocation);
        return result;
    }
    *address = allocation->address = info.address;
    allocation->bytes = bytes;
    pthread_mutex_lock(&allocations_lock);
    allocation->next = allocations;
    allocations = allocation;
    pthread_mutex_unlock(&allocations_lock);
    return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void **address, size_t bytes)
{
    return cc_nccl_report(__func__, allocate(address, bytes));
}
CC_NCCL_PROFILING_NAME(ncclMemAlloc);

static allocation_t *remove_allocation(const void *address)
{
    pthread_mutex_lock(&allocations_lock);
    allocation_t **entry = &allocations;
    while (*entry && (*entry)->address != address)
        entry = &(*entry)->next;
    allocation_t *allocation = *entry;
    if (allocation)
        *entry = allocation->next;
    pthread_mutex_unlock(&allocations_lock);
    return allocation;
}

ncclResult_t ncclMemFree(void *address)
{
    if (!address)
        return ncclSuccess;
    allocation_t *allocation = remove_allocation(address);
    if (!allocation)
        return cc_nccl_report(
            __func__, cc_nccl_fail(ncclInvalidArgument,
                                   "%p is not from ncclMemAlloc(), or is already free", address));
    /* As with cudaFree(), callers count on queued kernels to finish first. */
    if (allocation->device) {
        cc_nccl_device_synchronize(allocation->device);
        /*
         * Otherwise peers would use the old pages when a later buffer gets the same address.
         */
        close_regions_in(address, allocation->bytes);
    }
    free_allocation(allocation);
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclMemFree);
