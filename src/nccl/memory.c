/* ncclMemAlloc() gives ccomm's own memory, which peers can map on every system. */
#include <ccomm/memory.h>
#include <pthread.h>
#include <stdlib.h>

#include "buffers.h"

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
        /* Peers would go on writing to the old pages, for a later buffer at the same address. */
        close_windows_in(address, allocation->bytes);
    }
    free_allocation(allocation);
    return ncclSuccess;
}
CC_NCCL_PROFILING_NAME(ncclMemFree);
