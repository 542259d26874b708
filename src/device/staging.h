/* A GPU's blocking copies. All but closing need the device entered. */
#ifndef CC_DEVICE_STAGING_H
#define CC_DEVICE_STAGING_H

#include <pthread.h>

#include "device/device.h"

/* Pinned memory and a stream. One thread uses them at a time. */
typedef struct cc_staging {
    pthread_mutex_t lock;
    pthread_cond_t freed;
    bool busy;
    cc_stream_t *stream;
    void *bounce;
} cc_staging_t;

ccomm_status_t cc_staging_open(cc_device_t *device);
void cc_staging_close(cc_device_t *device);

ccomm_status_t cc_staging_zero(cc_device_t *device, char *address, size_t bytes);
ccomm_status_t cc_staging_write(cc_device_t *device, char *address, const void *data, size_t bytes,
                                uint64_t deadline);
ccomm_status_t cc_staging_read(cc_device_t *device, const char *address, void *data, size_t bytes,
                               uint64_t deadline);

#endif
