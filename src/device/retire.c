/* Ends buffers: at once where that cannot wait for a GPU's kernels, and otherwise at a trim. */
#include <stdlib.h>

#include "device/backend.h"

static void view_destroy(cc_view_t *view)
{
    view->buffer.device->backend->detach(view);
    if (cc_mapping_unref(view->mapping))
        cc_quarantine_add(view->buffer.device, view->mapping);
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

    /* A pin that outlived the application's memory would be mistaken for that of its successor. */
    if (!device->backend->gpu || view->mapping->type->borrowed) {
        view_destroy(view);
        return;
    }
    pthread_mutex_lock(&device->retired_lock);
    if (mapping_is_retired(device, view->mapping)) {
        /* The earlier view keeps both mapping and pin, so this frees nothing that could block. */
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
    if (view->mapping->ends_at_once && !view->copy_abandoned)
        view_destroy(view);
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

static void take_retired(cc_device_t *device, cc_list_t *taken)
{
    cc_list_init(taken);
    pthread_mutex_lock(&device->retired_lock);
    for (cc_list_t *node; (node = cc_list_take(&device->retired));)
        cc_list_append(taken, node);
    device->retired_bytes = 0;
    pthread_mutex_unlock(&device->retired_lock);
}

ccomm_status_t cc_device_drain(cc_device_t *device)
{
    if (!device->backend->gpu)
        return CCOMM_OK;
    int saved;
    ccomm_status_t status = cc_device_enter(device, &saved);
    if (status != CCOMM_OK)
        return status;
    status = device->backend->gpu->drain(device);
    cc_device_leave(device, saved);
    return status;
}

void cc_device_trim(cc_device_t *device)
{
    cc_list_t taken;
    take_retired(device, &taken);
    if (cc_list_empty(&taken))
        return;

    /* Draining fails once the GPU has faulted or its driver is gone, and then nothing runs. */
    if (cc_device_drain(device) != CCOMM_OK)
        cc_log(&device->logger, CCOMM_LOG_DEBUG, "trimming anyway: %s", ccomm_last_error());
    for (cc_list_t *node; (node = cc_list_take(&taken));)
        view_destroy(CC_CONTAINER(node, cc_view_t, retired_node));
}
