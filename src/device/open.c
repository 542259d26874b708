/* Chooses a back end, and opens and closes a device on it. */
#include "device/backend.h"
#include "device/numa.h"
#include "device/process/owner.h"

/* CCOMM_DEVICE_AUTO takes the first that has a device. */
static const cc_backend_t *const backends[] = {&cc_cuda_backend, &cc_hip_backend, &cc_host_backend};

static ccomm_status_t choose_backend(ccomm_device_kind_t kind, const cc_backend_t **chosen)
{
    for (size_t i = 0; i < sizeof backends / sizeof *backends; i++) {
        int count = 0;
        if (kind == CCOMM_DEVICE_AUTO && !(backends[i]->is_absent && backends[i]->is_absent())) {
            /* A broken driver is reported: running on the CPU instead would hide it. */
            ccomm_status_t status = backends[i]->count(&count);
            if (status != CCOMM_OK)
                return cc_fail(status, "%s; or choose the CPU as the device", ccomm_last_error());
        }
        if (count > 0 || kind == backends[i]->kind) {
            *chosen = backends[i];
            return CCOMM_OK;
        }
    }
    return cc_fail(CCOMM_ERR_INVALID, "device kind %d is not a ccomm_device_kind_t", (int)kind);
}

ccomm_status_t ccomm_device_count(ccomm_device_kind_t kind, int *count)
{
    if (!count)
        return cc_fail_null("count");
    const cc_backend_t *backend;
    ccomm_status_t status = choose_backend(kind, &backend);
    return status == CCOMM_OK ? backend->count(count) : status;
}

static ccomm_status_t open_staging(cc_device_t *device)
{
    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = cc_staging_open(device);
    cc_device_leave(device, saved);
    return status;
}

ccomm_status_t cc_device_open(ccomm_device_kind_t kind, int index, const cc_logger_t *logger,
                              cc_device_t **device)
{
    if (index < 0)
        return cc_fail(CCOMM_ERR_RANGE, "device index %d is negative; the first is 0", index);
    const cc_backend_t *backend;
    ccomm_status_t status = choose_backend(kind, &backend);
    if (status != CCOMM_OK)
        return status;
    cc_device_t *opened;
    status = backend->open(index, &opened);
    if (status != CCOMM_OK)
        return status;

    opened->backend = backend;
    status = backend->gpu ? open_staging(opened) : CCOMM_OK;
    if (status != CCOMM_OK) {
        backend->close(opened);
        return status;
    }
    opened->info.kind = backend->kind;
    opened->numa_node = -1;
    opened->logger = logger ? *logger : (cc_logger_t){0};
    pthread_mutex_init(&opened->retired_lock, NULL);
    cc_list_init(&opened->retired);
    opened->retired_bytes = 0;
    cc_quarantine_open(opened);
    cc_log(logger, CCOMM_LOG_INFO, "using device %d: %s", opened->info.index, opened->info.name);
    *device = opened;
    return CCOMM_OK;
}

void cc_device_use_numa_node(cc_device_t *device)
{
    device->numa_node = cc_numa_node_of(device->info.pci_address);
}

void cc_device_move_thread_near(const cc_device_t *device)
{
    if (cc_numa_bind_thread(device->numa_node))
        cc_log(&device->logger, CCOMM_LOG_INFO, "the proxy runs on NUMA node %d",
               device->numa_node);
}

void cc_device_close(cc_device_t *device)
{
    if (!device)
        return;
    cc_quarantine_close(device);
    cc_device_trim(device);
    if (device->process)
        cc_process_stop(device);
    pthread_mutex_destroy(&device->retired_lock);
    if (device->backend->gpu)
        cc_staging_close(device);
    device->backend->close(device);
}
