/* Streams. The calls that queue work are the proxy's hot path, and add nothing to the runtime's. */
#include <stdlib.h>

#include "device/hip/hip_device.h"

typedef struct hip_stream {
    cc_stream_t stream;
    hipStream_t handle;
} hip_stream_t;

static hipStream_t handle_of(cc_stream_t *stream)
{
    return CC_CONTAINER(stream, hip_stream_t, stream)->handle;
}

/*
 * Streams of one priority share a few hardware queues. At the usual one, a copy could be queued
 * behind the very kernel that waits for it.
 */
static hipError_t create_high_priority(hipStream_t *handle)
{
    int least;
    int greatest;
    hipError_t result = cc_hip.hipDeviceGetStreamPriorityRange(&least, &greatest);
    if (result == hipSuccess)
        result = cc_hip.hipStreamCreateWithPriority(handle, hipStreamNonBlocking, greatest);
    return cc_hip_clear_error(result);
}

static ccomm_status_t stream_create(cc_device_t *device, cc_stream_t **stream)
{
    hip_stream_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a stream");
    int saved;
    hipError_t result = cc_hip_push(device->info.index, &saved);
    if (result == hipSuccess) {
        result = create_high_priority(&fresh->handle);
        cc_hip_pop(saved);
    }
    if (result != hipSuccess) {
        free(fresh);
        return cc_hip_fail(result, "cannot create a stream on GPU %d", device->info.index);
    }
    fresh->stream = (cc_stream_t){.ops = &stream_ops, .device = device};
    *stream = &fresh->stream;
    return CCOMM_OK;
}

static hipError_t destroy_handle(void *handle)
{
    return cc_hip.hipStreamDestroy(handle);
}

static void stream_destroy(cc_stream_t *stream)
{
    release_on_gpu(stream->device->info.index, destroy_handle, handle_of(stream));
    free(CC_CONTAINER(stream, hip_stream_t, stream));
}

/* Overlapping registrations leave host memory pinned in pieces, which no one copy may cross. */
static hipError_t copy_pin_by_pin(hipStream_t stream, char *to, const char *from, size_t bytes)
{
    hipError_t result = hipSuccess;
    for (size_t done = 0; done < bytes && result == hipSuccess;) {
        size_t step = cc_bytes_within_pins(&hip_pins, to + done, from + done, bytes - done);
        result = cc_hip.hipMemcpyAsync(to + done, from + done, step, hipMemcpyDefault, stream);
        done += step;
    }
    return result;
}

static ccomm_status_t stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    hipError_t result = cc_hip.hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, handle_of(stream));
    if (cc_hip_clear_error(result) == hipErrorInvalidValue)
        result = copy_pin_by_pin(handle_of(stream), to, from, bytes);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot copy %zu bytes from %p to %p", bytes, from, to);
    return CCOMM_OK;
}

static ccomm_status_t stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                       const void *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipMemcpy2DAsync(
        to, to_pitch, from, from_pitch, row_bytes, rows, hipMemcpyDefault, handle_of(stream)));
    if (result == hipSuccess)
        return CCOMM_OK;
    if (result == hipErrorInvalidValue || result == hipErrorInvalidPitchValue ||
        result == hipErrorNotSupported)
        return cc_fail_pitches(from_pitch, to_pitch);
    return cc_hip_fail(result, "cannot copy %zu rows from %p to %p", rows, from, to);
}

static ccomm_status_t stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    hipError_t result = cc_hip.hipStreamWriteValue64(handle_of(stream), word, value, 0);
    if (result != hipSuccess)
        return cc_hip_fail(result, "cannot queue a store to %p", word);
    return CCOMM_OK;
}

static ccomm_status_t stream_test(cc_stream_t *stream)
{
    hipError_t result = cc_hip_clear_error(cc_hip.hipStreamQuery(handle_of(stream)));
    if (result == hipErrorNotReady)
        return CCOMM_PENDING;
    if (result != hipSuccess)
        return cc_hip_fail(result, "a stream of GPU %d failed", stream->device->info.index);
    return CCOMM_OK;
}

static void *stream_handle(cc_stream_t *stream)
{
    return handle_of(stream);
}

const cc_stream_ops_t stream_ops = {
    .create = stream_create,
    .destroy = stream_destroy,
    .copy = stream_copy,
    .copy_rows = stream_copy_rows,
    .store = stream_store,
    .test = stream_test,
    .handle = stream_handle,
};
