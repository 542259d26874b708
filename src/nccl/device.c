#include "device.h"

#include <pthread.h>
#include <stdlib.h>

#include "../base/atfork.h"
#include "log.h"
#include "options.h"
#include "settings.h"

enum {
    MOST_RETIRED = 3
};

typedef struct cc_nccl_retired {
    struct cc_nccl_retired *next;
    ccomm_coll_t *coll;
} retired_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static cc_nccl_device_t *devices;

CC_IN_FORKED_CHILD(disown_devices)
{
    cc_fork_reset_lock(&lock);
    devices = NULL;
}

static cc_nccl_device_t **find(int ordinal)
{
    cc_nccl_device_t **place = &devices;
    while (*place && (*place)->ordinal != ordinal)
        place = &(*place)->next;
    return place;
}

static void destroy_retired(const cc_nccl_device_t *device, retired_t *next)
{
    if (next)
        cc_nccl_device_drain(device);
    while (next) {
        retired_t *retired = next;
        next = retired->next;
        ccomm_coll_destroy(retired->coll);
        free(retired);
    }
}

/* Without memory for the note, the scratch stays until the context closes. */
void cc_nccl_device_retire(cc_nccl_device_t *device, ccomm_coll_t *coll)
{
    retired_t *retired = malloc(sizeof *retired);
    if (!retired)
        return;
    pthread_mutex_lock(&lock);
    *retired = (retired_t){device->retired, coll};
    device->retired = retired;
    device->retired_count++;
    pthread_mutex_unlock(&lock);
}

void cc_nccl_device_trim(cc_nccl_device_t *device)
{
    retired_t *taken = NULL;
    pthread_mutex_lock(&lock);
    if (device->retired_count > MOST_RETIRED) {
        taken = device->retired;
        device->retired = NULL;
        device->retired_count = 0;
    }
    pthread_mutex_unlock(&lock);
    destroy_retired(device, taken);
}

static void close_device(cc_nccl_device_t *device)
{
    destroy_retired(device, device->retired);
    ccomm_context_destroy(device->context);
    cc_nccl_gpu_close(&device->gpu);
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
    cc_nccl_keep(&refusal, result);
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
        result = cc_nccl_gpu_open(ordinal, &device->gpu);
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
    pthread_mutex_lock(&lock);
    cc_nccl_device_t **place = find(ordinal);
    result = *place ? ncclSuccess : open_device(ordinal, place);
    if (*place) {
        (*place)->users++;
        *acquired = *place;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

void cc_nccl_device_release(cc_nccl_device_t *device, bool may_wait)
{
    pthread_mutex_lock(&lock);
    bool closes = --device->users == 0 && may_wait;
    if (closes)
        *find(device->ordinal) = device->next;
    pthread_mutex_unlock(&lock);
    if (closes)
        close_device(device);
}

void cc_nccl_device_drain(const cc_nccl_device_t *device)
{
    ccomm_context_synchronize(device->context);
}
