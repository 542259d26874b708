/* The CPU as a device. It reaches host memory as it is, and has no state for a thread to enter. */
#include <stdlib.h>

#include "device/backend.h"

static ccomm_status_t count_devices(int *count)
{
    *count = 1;
    return CCOMM_OK;
}

/* Any index will do, so that a program that passes its local rank also runs without GPUs. */
static ccomm_status_t open_device(int index, cc_device_t **device)
{
    (void)index;
    cc_device_t *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return cc_fail_no_memory("a device");
    *cpu = (cc_device_t){.info.name = "CPU"};
    *device = cpu;
    return CCOMM_OK;
}

static void close_device(cc_device_t *device)
{
    free(device);
}

static ccomm_status_t bind_thread(cc_device_t *device)
{
    (void)device;
    return CCOMM_OK;
}

static ccomm_status_t enter(cc_device_t *device, int *saved)
{
    (void)device;
    *saved = 0;
    return CCOMM_OK;
}

static void leave(cc_device_t *device, int saved)
{
    (void)device;
    (void)saved;
}

static ccomm_status_t borrow(cc_device_t *device, char *address, size_t bytes,
                             cc_mapping_t **mapping)
{
    (void)device;
    /* Other processes can map ccomm's own memory, so they can map a part of it too. */
    *mapping = cc_mapping_find_host_allocation(address, bytes);
    return *mapping ? CCOMM_OK : cc_host_memory_borrow(address, bytes, mapping);
}

static ccomm_status_t attach(cc_view_t *view)
{
    (void)view;
    return CCOMM_OK;
}

static void detach(cc_view_t *view)
{
    (void)view;
}

const cc_backend_t cc_host_backend = {
    .kind = CCOMM_DEVICE_CPU,
    .count = count_devices,
    .open = open_device,
    .close = close_device,
    .bind_thread = bind_thread,
    .enter = enter,
    .leave = leave,
    .borrow = borrow,
    .attach = attach,
    .detach = detach,
};
