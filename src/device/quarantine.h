/*
 * The addresses of ended blocks, which are kept from other uses for a while. A put on a memory
 * channel cannot afford to ask whether its ref is still open, so a stale ref must lead nowhere. The
 * memory itself is returned: only spare pages lie behind these addresses.
 */
#ifndef CC_DEVICE_QUARANTINE_H
#define CC_DEVICE_QUARANTINE_H

#include <pthread.h>

#include "device/block.h"
#include "device/device.h"

typedef struct cc_quarantine {
    bool is_open;
    pthread_mutex_t lock;
    cc_reservation_t ring[CCOMM_QUARANTINED_REGIONS];
    size_t oldest;
    size_t count;
    size_t bytes;
} cc_quarantine_t;

void cc_quarantine_open(cc_device_t *device);

/* Gives all the addresses back. Blocks that end afterwards keep none. */
void cc_quarantine_close(cc_device_t *device);

/* Ends a block that has no references, and keeps its addresses if its type can. */
void cc_quarantine_add(cc_device_t *device, cc_mapping_t *mapping);

#endif
