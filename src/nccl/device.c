#include "device.h"

#include <pthread.h>
#include <stdlib.h>

#include "../base/atfork.h"
#include "log.h"
#include "options.h"
#include "settings.h"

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

/* Without memory for the note, the scratch stays until the context closes. */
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
 * ccomm refuses a list of NICs of which the host has none. One nccl.conf often serves hosts that
 * differ, and NCCL then uses sockets, so this does too if the list is all that is wrong.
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
    ccomm_context_synchronize(device->context);
}
