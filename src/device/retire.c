/*
 * The end of a buffer's life: when its memory can be released, and what becomes of its addresses.
 */
#include <stdlib.h>
#include <sys/resource.h>

#include "device/backend.h"
#include "device/process/owner.h"

/*
 * The quarantine keeps the addresses of ended mappings from reuse for a while. A put on a memory
 * channel cannot afford to check that its ref is still open, so a stale ref must not lead into a
 * later allocation. The memory itself is freed, and only spare pages lie behind these addresses.
 */

enum {
    /* If the address space is limited, the quarantine takes at most this fraction of it. */
    ADDRESS_SPACE_DIVISOR = 16
};

void cc_quarantine_open(cc_device_t *device)
{
    cc_quarantine_t *quarantine = &device->quarantine;
    quarantine->is_open = true;
    pthread_mutex_init(&quarantine->lock, NULL);
    quarantine->oldest = quarantine->count = quarantine->bytes = 0;
}

static void end_oldest(cc_device_t *device)
{
    cc_quarantine_t *quarantine = &device->quarantine;
    const cc_reservation_t *oldest = &quarantine->ring[quarantine->oldest];
    oldest->end(device, oldest);
    quarantine->bytes -= oldest->bytes;
    quarantine->oldest = (quarantine->oldest + 1) % CCOMM_QUARANTINED_REGIONS;
    quarantine->count--;
}

static size_t byte_limit(void)
{
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 &&
        space.rlim_cur / ADDRESS_SPACE_DIVISOR < CCOMM_QUARANTINED_BYTES)
        return space.rlim_cur / ADDRESS_SPACE_DIVISOR;
    return CCOMM_QUARANTINED_BYTES;
}

/* Ends a mapping that has no references, and keeps its addresses if its type can. */
static void quarantine_add(cc_device_t *device, cc_mapping_t *mapping)
{
    size_t limit = byte_limit();
    if (!mapping->type->destroy_keeping_addresses || !device->quarantine.is_open ||
        mapping->bytes > limit) {
        mapping->type->destroy(mapping);
        return;
    }
    cc_quarantine_t *quarantine = &device->quarantine;
    pthread_mutex_lock(&quarantine->lock);
    cc_reservation_t kept = mapping->type->destroy_keeping_addresses(mapping, device);
    if (kept.end) {
        while (quarantine->count == CCOMM_QUARANTINED_REGIONS ||
               (quarantine->count > 0 && quarantine->bytes + kept.bytes > limit))
            end_oldest(device);
        size_t place = (quarantine->oldest + quarantine->count++) % CCOMM_QUARANTINED_REGIONS;
        quarantine->ring[place] = kept;
        quarantine->bytes += kept.bytes;
    }
    pthread_mutex_unlock(&quarantine->lock);
}

size_t cc_device_quarantined_regions(cc_device_t *device)
{
    pthread_mutex_lock(&device->quarantine.lock);
    size_t count = device->quarantine.count;
    pthread_mutex_unlock(&device->quarantine.lock);
    return count;
}

void cc_quarantine_close(cc_device_t *device)
{
    while (device->quarantine.count > 0)
        end_oldest(device);
    device->quarantine.is_open = false;
    pthread_mutex_destroy(&device->quarantine.lock);
}

/* Ends buffers: at once where that cannot wait for a GPU's kernels, and otherwise at a trim. */

static void view_destroy(cc_view_t *view)
{
    if (view->is_in_process)
        cc_process_unmap(view);
    free(view->why_not_in_process);
    view->buffer.device->backend->detach(view);
    if (cc_mapping_unref(view->mapping))
        quarantine_add(view->buffer.device, view->mapping);
    free(view);
}

static bool mapping_is_retired(cc_device_t *device, const cc_mapping_t *mapping)
{
    CC_LIST_EACH (node, &device->retired) {
        if (CC_CONTAINER(node, cc_view_t, retired_node)->mapping == mapping)
            return true;
    }
    return false;
}

void cc_buffer_retire(cc_buffer_t *buffer)
{
    if (!buffer)
        return;
    cc_view_t *view = cc_view_of(buffer);
    cc_device_t *device = buffer->device;

    /*
     * The application's memory is never retired. A pin that outlived it would be mistaken for a pin
     * of the next allocation at that address.
     */
    if (!device->backend->gpu || view->mapping->type->borrowed) {
        view_destroy(view);
        return;
    }
    pthread_mutex_lock(&device->retired_lock);
    if (mapping_is_retired(device, view->mapping)) {
        /* The view that is already retired keeps the mapping and its pin, so this cannot block. */
        view_destroy(view);
    } else {
        cc_list_append(&device->retired, &view->retired_node);
        device->retired_bytes += view->mapping->bytes;
    }
    pthread_mutex_unlock(&device->retired_lock);
}

void cc_buffer_release(cc_buffer_t *buffer)
{
    if (!buffer)
        return;
    cc_view_t *view = cc_view_of(buffer);
    if (view->mapping->ends_at_once && view->usage == CC_IDLE)
        view_destroy(view);
    else
        cc_buffer_retire(buffer);
}

void cc_buffer_end(cc_buffer_t *buffer, cc_usage_t usage)
{
    if (usage == CC_IDLE)
        cc_buffer_release(buffer);
    else
        cc_buffer_retire(buffer);
}

size_t cc_device_retired_bytes(cc_device_t *device)
{
    pthread_mutex_lock(&device->retired_lock);
    size_t bytes = device->retired_bytes;
    pthread_mutex_unlock(&device->retired_lock);
    return bytes;
}

ccomm_status_t cc_device_synchronize(cc_device_t *device, ccomm_spare_t spare)
{
    if (!device->backend->gpu)
        return CCOMM_OK;
    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = device->backend->gpu->drain(device, spare);
    cc_device_leave(device, saved);
    if (device->process)
        cc_process_drain(device);
    return status;
}

ccomm_status_t cc_device_drain(cc_device_t *device)
{
    return cc_device_synchronize(device, CCOMM_SPARE_CAPTURES);
}

static void take_retired(cc_device_t *device, cc_list_t *taken)
{
    cc_list_init(taken);
    pthread_mutex_lock(&device->retired_lock);
    for (cc_list_t *node; (node = cc_list_take(&device->retired));)
        cc_list_append(taken, node);
    device->retired_bytes = 0;
    pthread_mutex_unlock(&device->retired_lock);
}

void cc_device_trim(cc_device_t *device)
{
    cc_list_t taken;
    take_retired(device, &taken);
    if (cc_list_empty(&taken))
        return;

    /* Draining fails once the GPU has faulted or its driver has shut down. No kernel runs then. */
    if (cc_device_drain(device) != CCOMM_OK)
        cc_log(&device->logger, CCOMM_LOG_DEBUG, "trimming anyway: %s", ccomm_last_error());
    for (cc_list_t *node; (node = cc_list_take(&taken));)
        view_destroy(CC_CONTAINER(node, cc_view_t, retired_node));
}
