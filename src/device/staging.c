/*
 * Blocking copies to and from GPU memory. They go through pinned memory, because a copy of
 * pageable memory blocks inside the driver, where no deadline can end it.
 */
#include "device/staging.h"

#include <string.h>

#include "base/clock.h"
#include "device/backend.h"

#define BOUNCE_BYTES ((size_t)1 << 20)
#define SPIN_TIME (200 * CC_MICROSECOND)
#define SLEEP_TIME (50 * CC_MICROSECOND)

/* Each allowance covers one batch, which takes milliseconds unless the stream is stuck. */
#define ZERO_BATCH_BYTES (64 * BOUNCE_BYTES)
#define ZERO_TIMEOUT (60 * CC_SECOND)

ccomm_status_t cc_staging_open(cc_device_t *device)
{
    cc_staging_t *staging = &device->staging;
    ccomm_status_t status = device->backend->streams->create(device, &staging->stream);
    if (status != CCOMM_OK)
        return status;
    status = device->backend->gpu->alloc_pinned(device, BOUNCE_BYTES, &staging->bounce);
    if (status != CCOMM_OK) {
        staging->stream->ops->destroy(staging->stream);
        return status;
    }
    staging->busy = false;
    pthread_mutex_init(&staging->lock, NULL);
    cc_cond_init(&staging->freed);
    return CCOMM_OK;
}

void cc_staging_close(cc_device_t *device)
{
    cc_staging_t *staging = &device->staging;
    device->backend->gpu->free_pinned(device, staging->bounce);
    staging->stream->ops->destroy(staging->stream);
    pthread_cond_destroy(&staging->freed);
    pthread_mutex_destroy(&staging->lock);
}

static ccomm_status_t fail_stalled(const cc_staging_t *staging)
{
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "a copy to or from the GPU is stuck behind a running kernel; %s",
                   staging->stream->device->backend->gpu->stall_remedy);
}

static ccomm_status_t wait_for_stream(cc_staging_t *staging, uint64_t deadline)
{
    uint64_t spin_until = cc_deadline_after(SPIN_TIME);
    ccomm_status_t status;
    while ((status = staging->stream->ops->test(staging->stream)) == CCOMM_PENDING) {
        uint64_t now = cc_now();
        if (now >= deadline)
            return fail_stalled(staging);
        if (now >= spin_until)
            cc_sleep(SLEEP_TIME);
    }
    return status;
}

static void staging_release(cc_staging_t *staging)
{
    pthread_mutex_lock(&staging->lock);
    staging->busy = false;
    pthread_cond_broadcast(&staging->freed);
    pthread_mutex_unlock(&staging->lock);
}

static ccomm_status_t staging_acquire(cc_staging_t *staging, uint64_t deadline)
{
    pthread_mutex_lock(&staging->lock);
    while (staging->busy && cc_cond_wait_until(&staging->freed, &staging->lock, deadline))
        continue;
    bool taken = !staging->busy;
    staging->busy = true;
    pthread_mutex_unlock(&staging->lock);
    if (!taken)
        return fail_stalled(staging);

    /* A copy that missed its deadline may still be using the bounce buffer. */
    ccomm_status_t status = wait_for_stream(staging, deadline);
    if (status != CCOMM_OK)
        staging_release(staging);
    return status;
}

static ccomm_status_t queue_copy(cc_staging_t *staging, void *to, const void *from, size_t bytes)
{
    return staging->stream->ops->copy(staging->stream, to, from, bytes);
}

static size_t next_step(size_t done, size_t bytes)
{
    return bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
}

/* By copies, because a memset is a kernel, which waits while the application fills every SM. */
ccomm_status_t cc_staging_zero(cc_device_t *device, char *address, size_t bytes)
{
    cc_staging_t *staging = &device->staging;
    ccomm_status_t status = staging_acquire(staging, cc_deadline_after(ZERO_TIMEOUT));
    if (status != CCOMM_OK)
        return status;
    memset(staging->bounce, 0, next_step(0, bytes));
    for (size_t done = 0; done < bytes && status == CCOMM_OK;) {
        size_t step = next_step(done, bytes);
        status = queue_copy(staging, address + done, staging->bounce, step);
        done += step;
        if (status == CCOMM_OK && (done == bytes || done % ZERO_BATCH_BYTES == 0))
            status = wait_for_stream(staging, cc_deadline_after(ZERO_TIMEOUT));
    }
    staging_release(staging);
    return status;
}

ccomm_status_t cc_staging_write(cc_device_t *device, char *address, const void *data, size_t bytes,
                                uint64_t deadline)
{
    cc_staging_t *staging = &device->staging;
    ccomm_status_t status = staging_acquire(staging, deadline);
    if (status != CCOMM_OK)
        return status;
    for (size_t done = 0; done < bytes && status == CCOMM_OK; done += BOUNCE_BYTES) {
        size_t step = next_step(done, bytes);
        memcpy(staging->bounce, (const char *)data + done, step);
        status = queue_copy(staging, address + done, staging->bounce, step);
        if (status == CCOMM_OK)
            status = wait_for_stream(staging, deadline);
    }
    staging_release(staging);
    return status;
}

ccomm_status_t cc_staging_read(cc_device_t *device, const char *address, void *data, size_t bytes,
                               uint64_t deadline)
{
    cc_staging_t *staging = &device->staging;
    ccomm_status_t status = staging_acquire(staging, deadline);
    if (status != CCOMM_OK)
        return status;
    for (size_t done = 0; done < bytes && status == CCOMM_OK; done += BOUNCE_BYTES) {
        size_t step = next_step(done, bytes);
        status = queue_copy(staging, staging->bounce, address + done, step);
        if (status == CCOMM_OK)
            status = wait_for_stream(staging, deadline);
        if (status == CCOMM_OK)
            memcpy((char *)data + done, staging->bounce, step);
    }
    staging_release(staging);
    return status;
}
