/* A GPU's streams: the meter of their stalls, the calls that queue work, and blocking copies. */
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/fork.h"
#include "device/backend.h"
#include "device/process/owner.h"

/*
 * The stall meter notices when the driver holds up a stream, by blocking a call or by not running
 * what was queued, so that a timeout's message can name that cause. The cause lies in this process,
 * such as a cudaFree() behind a waiting kernel. The rank whose wait times out need not be the one
 * that owns the stream, so all meters of the process are in one list.
 */

/* This is longer than a tick of the coarse clock. */
#define SHORTEST_STALL (20 * CC_MILLISECOND)
/* Links test overdue work more often than this, so tests that are closer belong to one stall. */
#define LONGEST_GAP (100 * CC_MILLISECOND)
#define FORGET_AFTER CC_SECOND

static pthread_mutex_t meters_lock = PTHREAD_MUTEX_INITIALIZER;
static cc_list_t meters = {&meters, &meters};

CC_IN_FORKED_CHILD(disown_meters)
{
    cc_fork_reset_lock(&meters_lock);
    cc_list_init(&meters);
}

/* The coarse clock takes a few nanoseconds to read, which the proxy can spare on each call. */
static uint64_t coarse_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * CC_SECOND + (uint64_t)now.tv_nsec;
}

static void stall_meter_start(cc_stall_meter_t *meter)
{
    *meter = (cc_stall_meter_t){0};
    pthread_mutex_lock(&meters_lock);
    cc_list_append(&meters, &meter->node);
    pthread_mutex_unlock(&meters_lock);
}

static void stall_meter_stop(cc_stall_meter_t *meter)
{
    pthread_mutex_lock(&meters_lock);
    cc_list_remove(&meter->node);
    pthread_mutex_unlock(&meters_lock);
}

/*
 * These two enclose a driver call. The second passes the call's status on, in which CCOMM_PENDING
 * means that the stream's work is overdue.
 */
static void stall_enter(cc_stall_meter_t *meter)
{
    atomic_store_explicit(&meter->entered, coarse_now(), memory_order_relaxed);
}

static ccomm_status_t stall_leave(cc_stall_meter_t *meter, ccomm_status_t status)
{
    uint64_t entered = atomic_load_explicit(&meter->entered, memory_order_relaxed);
    uint64_t now = coarse_now();
    if (status == CCOMM_PENDING || now - entered >= SHORTEST_STALL) {
        if (entered - meter->until > LONGEST_GAP)
            meter->from = entered;
        meter->until = now;
        if (now - meter->from >= meter->worst_length || now - meter->worst_until > FORGET_AFTER) {
            meter->worst_length = now - meter->from;
            meter->worst_until = now;
        }
    }
    /* Release: whoever sees the call ended also sees how long it took. */
    atomic_store_explicit(&meter->entered, 0, memory_order_release);
    return status;
}

uint64_t cc_longest_stall(uint64_t since)
{
    uint64_t longest = 0;
    pthread_mutex_lock(&meters_lock);
    CC_LIST_EACH (node, &meters) {
        cc_stall_meter_t *meter = CC_CONTAINER(node, cc_stall_meter_t, node);
        uint64_t entered = meter->entered;
        uint64_t running = entered ? coarse_now() - entered : 0;
        uint64_t ended = meter->worst_until >= since ? meter->worst_length : 0;
        longest = running > longest ? running : longest;
        longest = ended > longest ? ended : longest;
    }
    pthread_mutex_unlock(&meters_lock);
    return longest < SHORTEST_STALL ? 0 : longest;
}

/* The calls on streams. */

ccomm_status_t cc_stream_create(cc_device_t *device, cc_stream_t **stream)
{
    if (!device->backend->streams)
        return cc_fail(CCOMM_ERR_UNSUPPORTED, "the CPU has no streams; use a GPU context");
    ccomm_status_t status = device->backend->streams->create(device, stream);
    if (status == CCOMM_OK)
        stall_meter_start(&(*stream)->meter);
    return status;
}

ccomm_status_t cc_stream_create_for_proxy(cc_device_t *device, cc_stream_t **stream)
{
    if (!device->process)
        return cc_stream_create(device, stream);
    ccomm_status_t status = cc_process_create_stream(device, stream);
    if (status == CCOMM_OK)
        stall_meter_start(&(*stream)->meter);
    return status;
}

void cc_stream_destroy(cc_stream_t *stream)
{
    if (!stream)
        return;
    stall_meter_stop(&stream->meter);
    stream->ops->destroy(stream);
}

ccomm_status_t cc_stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    stall_enter(&stream->meter);
    return stall_leave(&stream->meter, stream->ops->copy(stream, to, from, bytes));
}

ccomm_status_t cc_stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch, const void *from,
                                   size_t from_pitch, size_t row_bytes, size_t rows)
{
    stall_enter(&stream->meter);
    return stall_leave(&stream->meter, stream->ops->copy_rows(stream, to, to_pitch, from,
                                                              from_pitch, row_bytes, rows));
}

ccomm_status_t cc_stream_copy_any_rows(cc_stream_t *stream, char *to, size_t to_pitch,
                                       const char *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    ccomm_status_t status =
        rows > 1 ? cc_stream_copy_rows(stream, to, to_pitch, from, from_pitch, row_bytes, rows)
                 : CCOMM_ERR_UNSUPPORTED;
    if (status != CCOMM_ERR_UNSUPPORTED)
        return status;
    status = CCOMM_OK;
    for (size_t row = 0; row < rows && status == CCOMM_OK; row++)
        status = cc_stream_copy(stream, to + row * to_pitch, from + row * from_pitch, row_bytes);
    return status;
}

ccomm_status_t cc_stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    stall_enter(&stream->meter);
    return stall_leave(&stream->meter, stream->ops->store(stream, word, value));
}

ccomm_status_t cc_stream_test(cc_stream_t *stream)
{
    stall_enter(&stream->meter);
    return stall_leave(&stream->meter, stream->ops->test(stream));
}

void *cc_stream_handle(cc_stream_t *stream)
{
    return stream->ops->handle(stream);
}

/*
 * Blocking copies to and from GPU memory. They go through pinned memory, because a copy of
 * pageable memory blocks inside the driver, where no deadline can end it.
 */

#define BOUNCE_BYTES ((size_t)1 << 20)
#define SPIN_TIME (200 * CC_MICROSECOND)
#define SLEEP_TIME (50 * CC_MICROSECOND)

/* The timeout applies to each batch, which takes milliseconds unless the stream is stuck. */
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

/*
 * This uses copies, because a memset is a kernel, which waits while the application fills every SM.
 */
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
