#include "device/quarantine.h"

#include <sys/resource.h>

#include "device/backend.h"

enum {
    /* The part of a limited address space that the quarantine may take. */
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

void cc_quarantine_add(cc_device_t *device, cc_mapping_t *mapping)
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
