/* Memory as an application makes it, straight from the driver, real or fake. */
#ifndef TESTS_DEVICE_APPLICATION_H
#define TESTS_DEVICE_APPLICATION_H

#include "device/cuda/driver.h"
#include "device/fixture.h"

#define CHUNK_BYTES (2 * MIB)

typedef enum origin {
    FROM_MALLOC,
    FROM_CHUNKS,
    FROM_PRIVATE_CHUNKS, /* Created without a handle type, so no process can import them. */
    FROM_MANAGED,
    FROM_POOL,
    FROM_HOST_ALLOC,
} origin_t;

typedef struct allocation {
    cc_device_t *device;
    origin_t origin;
    char *base;
    size_t bytes;
} allocation_t;

/* Chunks come in a reservation that is one chunk longer, as an expandable segment's do. */
allocation_t application_alloc(cc_device_t *device, origin_t origin, size_t bytes);
void application_free(const allocation_t *allocation);

CUcontext current_context(void);
CUstreamCaptureMode current_capture_mode(void);

#endif
