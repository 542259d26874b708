/* Streams. The calls that queue work are the proxy's hot path, and add nothing to the driver's. */
#include <stdlib.h>

#include "device/cuda/cuda_device.h"

typedef struct cuda_stream {
    cc_stream_t stream;
    CUstream handle;
} cuda_stream_t;

static CUstream handle_of(cc_stream_t *stream)
{
    return CC_CONTAINER(stream, cuda_stream_t, stream)->handle;
}

static ccomm_status_t stream_create(cc_device_t *device, cc_stream_t **stream)
{
    cuda_stream_t *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return cc_fail_no_memory("a stream");
    int saved;
    CUresult result = cc_cuda_push(&cc_cuda_device_of(device)->context, &saved);
    if (result == CUDA_SUCCESS) {
        result = cc_cuda.cuStreamCreate(&fresh->handle, CU_STREAM_NON_BLOCKING);
        cc_cuda_pop(saved);
    }
    if (result != CUDA_SUCCESS) {
        free(fresh);
        return cc_cuda_fail(result, "cannot create a stream on GPU %d", device->info.index);
    }
    fresh->stream = (cc_stream_t){.ops = &stream_ops, .device = device};
    *stream = &fresh->stream;
    return CCOMM_OK;
}

static void stream_destroy(cc_stream_t *stream)
{
    int saved;
    if (cc_cuda_push(&cc_cuda_device_of(stream->device)->context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuStreamDestroy_v2(handle_of(stream));
        cc_cuda_pop(saved);
    }
    free(CC_CONTAINER(stream, cuda_stream_t, stream));
}

/* Overlapping registrations leave host memory pinned in pieces, which no one copy may cross. */
static CUresult copy_pin_by_pin(CUstream stream, char *to, const char *from, size_t bytes)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t done = 0; done < bytes && result == CUDA_SUCCESS;) {
        size_t step = cc_bytes_within_pins(&cuda_pins, to + done, from + done, bytes - done);
        result = cc_cuda.cuMemcpyAsync((CUdeviceptr)(to + done), (CUdeviceptr)(from + done), step,
                                       stream);
        done += step;
    }
    return result;
}

static ccomm_status_t stream_copy(cc_stream_t *stream, void *to, const void *from, size_t bytes)
{
    CUresult result =
        cc_cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, handle_of(stream));
    if (result == CUDA_ERROR_INVALID_VALUE)
        result = copy_pin_by_pin(handle_of(stream), to, from, bytes);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot copy %zu bytes from %p to %p", bytes, from, to);
    return CCOMM_OK;
}

static ccomm_status_t stream_copy_rows(cc_stream_t *stream, void *to, size_t to_pitch,
                                       const void *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows)
{
    CUDA_MEMCPY2D shape = {
        .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
        .srcDevice = (CUdeviceptr)from,
        .srcPitch = from_pitch,
        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
        .dstDevice = (CUdeviceptr)to,
        .dstPitch = to_pitch,
        .WidthInBytes = row_bytes,
        .Height = rows,
    };
    CUresult result = cc_cuda.cuMemcpy2DAsync_v2(&shape, handle_of(stream));
    if (result == CUDA_SUCCESS)
        return CCOMM_OK;
    if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED)
        return cc_fail_pitches(from_pitch, to_pitch);
    return cc_cuda_fail(result, "cannot copy %zu rows from %p to %p", rows, from, to);
}

static ccomm_status_t stream_store(cc_stream_t *stream, void *word, uint64_t value)
{
    CUresult result = cc_cuda.cuStreamWriteValue64_v2(handle_of(stream), (CUdeviceptr)word, value,
                                                      CU_STREAM_WRITE_VALUE_DEFAULT);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot queue a store to %p", word);
    return CCOMM_OK;
}

static ccomm_status_t stream_test(cc_stream_t *stream)
{
    CUresult result = cc_cuda.cuStreamQuery(handle_of(stream));
    if (result == CUDA_ERROR_NOT_READY)
        return CCOMM_PENDING;
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "a stream of GPU %d failed", stream->device->info.index);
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
