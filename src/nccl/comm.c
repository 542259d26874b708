#include "comm.h"

#include <pthread.h>
#include <stdlib.h>

#include "one_sided.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static cc_nccl_comm_t *comms;

/* Handles are never reused, and no address has their top bits. */
#define HANDLE_TAG ((uintptr_t)0xcc << 56)
static uintptr_t first_handle;
static uintptr_t latest_handle;
static uintptr_t latest_inherited_handle;

/*
 * A process may load this library under both of its names. Each copy counts from its own address,
 * so neither takes the other's handles for its own.
 */
__attribute__((constructor)) static void choose_first_handle(void)
{
    uintptr_t page = (uintptr_t)&first_handle >> 12;
    first_handle = latest_handle = HANDLE_TAG | (page & 0xffffff) << 32;
}

CC_IN_FORKED_CHILD(disown_comms)
{
    cc_fork_reset_lock(&lock);
    pthread_cond_init(&changed, NULL);
    comms = NULL;
    latest_inherited_handle = latest_handle;
}

void cc_nccl_lock(void)
{
    pthread_mutex_lock(&lock);
}

void cc_nccl_unlock(void)
{
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

bool cc_nccl_await_change(const struct timespec *deadline)
{
    return (deadline ? pthread_cond_timedwait(&changed, &lock, deadline)
                     : pthread_cond_wait(&changed, &lock)) == 0;
}

struct timespec cc_nccl_deadline_after(long milliseconds)
{
    const long second = 1000000000;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long nanoseconds = now.tv_nsec + milliseconds * 1000000;
    return (struct timespec){now.tv_sec + nanoseconds / second, nanoseconds % second};
}

bool cc_nccl_is_inherited(ncclComm_t handle)
{
    return (uintptr_t)handle > first_handle && (uintptr_t)handle <= latest_inherited_handle;
}

ncclResult_t cc_nccl_comm_open(int ordinal, cc_nccl_options_t options, cc_nccl_comm_t **opened)
{
    cc_nccl_comm_t *comm = calloc(1, sizeof *comm);
    if (!comm)
        return cc_nccl_fail_no_memory();
    ncclResult_t result = cc_nccl_device_acquire(ordinal, &comm->device);
    if (result != ncclSuccess) {
        free(comm);
        return result;
    }
    comm->context = comm->device->context;
    comm->options = options;
    comm->ordinal = ordinal;
    comm->is_on_gpu = cc_nccl_is_gpu(comm->device);
    comm->references = 2;
    cc_nccl_lock();
    comm->handle = (ncclComm_t)++latest_handle;
    comm->next = comms;
    comms = comm;
    cc_nccl_unlock();
    *opened = comm;
    return ncclSuccess;
}

cc_nccl_comm_t *cc_nccl_comms(void)
{
    return comms;
}

static cc_nccl_comm_t **find_entry(ncclComm_t handle)
{
    cc_nccl_comm_t **entry = &comms;
    while (*entry && (*entry)->handle != handle)
        entry = &(*entry)->next;
    return entry;
}

ncclResult_t cc_nccl_comm_find(ncclComm_t handle, cc_nccl_comm_t **found)
{
    if (cc_nccl_is_inherited(handle))
        return cc_nccl_fail(ncclInvalidArgument,
                            "the communicator belongs to the process that forked this one: use it "
                            "there, or create a new one in this process");
    pthread_mutex_lock(&lock);
    cc_nccl_comm_t *comm = *find_entry(handle);
    if (comm)
        comm->references++;
    pthread_mutex_unlock(&lock);
    if (!comm)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator %s",
                            handle ? "was destroyed or aborted, or is not from this library"
                                   : "is null");
    *found = comm;
    return ncclSuccess;
}

ncclResult_t cc_nccl_comm_release(cc_nccl_comm_t *comm, ncclResult_t result)
{
    pthread_mutex_lock(&lock);
    bool was_last = --comm->references == 0;
    pthread_mutex_unlock(&lock);
    if (was_last) {
        cc_nccl_free_one_sided(comm);
        free(comm);
    }
    return result;
}

void cc_nccl_comm_close_handle(cc_nccl_comm_t *comm)
{
    *find_entry(comm->handle) = comm->next;
    comm->phase = CC_NCCL_CLOSED;
    comm->references--;
}

ncclResult_t cc_nccl_comm_check_formed(const cc_nccl_comm_t *comm)
{
    if (comm->phase == CC_NCCL_CLOSED)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator was destroyed or aborted");
    if (comm->in_progress != 0)
        return cc_nccl_fail(ncclInvalidArgument,
                            "an earlier call on the communicator is in progress: poll "
                            "ncclCommGetAsyncError() until it gives ncclSuccess");
    if (comm->phase == CC_NCCL_FORMING && comm->failure.result != ncclSuccess)
        return cc_nccl_failure_raise(&comm->failure);
    if (comm->phase == CC_NCCL_FORMING)
        return cc_nccl_fail(ncclInvalidArgument,
                            "the communicator has not formed yet: end the group that creates it");
    if (comm->phase == CC_NCCL_FINALIZED)
        return cc_nccl_fail(ncclInvalidArgument, "the communicator is finalized: destroy it");
    return ncclSuccess;
}

ncclResult_t cc_nccl_comm_check_ready(const cc_nccl_comm_t *comm)
{
    ncclResult_t result = cc_nccl_comm_check_formed(comm);
    if (result != ncclSuccess)
        return result;
    if (comm->phase == CC_NCCL_REVOKED)
        return cc_nccl_fail(ncclInvalidUsage,
                            "the communicator is revoked: split, shrink or destroy it");
    return cc_nccl_failure_raise(&comm->failure);
}

ncclResult_t cc_nccl_comm_check_active(const cc_nccl_comm_t *comm)
{
    ncclResult_t result = cc_nccl_comm_check_ready(comm);
    if (result == ncclSuccess && comm->is_suspended)
        return cc_nccl_fail(ncclInvalidUsage,
                            "the communicator is suspended: call ncclCommResume() first");
    return result;
}

ncclResult_t cc_nccl_comm_enter(cc_nccl_comm_t *comm)
{
    pthread_mutex_lock(&lock);
    /* Another buffer may lie where a window was, and peers must not write to the old one. */
    while (comm->closing_windows != 0 && comm->phase == CC_NCCL_READY)
        cc_nccl_await_change(NULL);
    ncclResult_t result = cc_nccl_comm_check_active(comm);
    comm->calls += result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    return result;
}

void cc_nccl_comm_leave(cc_nccl_comm_t *comm)
{
    cc_nccl_lock();
    comm->calls--;
    cc_nccl_unlock();
}
