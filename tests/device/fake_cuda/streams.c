/* The fake driver's streams, which do their work within the call. */
#include <string.h>
#include <unistd.h>

#include "device/fake_cuda/internal.h"

struct CUstream_st {
    cc_list_t node;
    CUdevice gpu;
};

/* Those that outlive the driver's shutdown are its own, and no leak. */
static cc_list_t streams = {&streams, &streams};

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    /* A blocking stream would wait for the application's default stream. */
    if (flags != CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_INVALID_VALUE;
    *stream = new_object(sizeof **stream);
    (*stream)->gpu = current_gpu();
    cc_list_append(&streams, &(*stream)->node);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    CALL(CLEANUP | NEEDS_CONTEXT);
    cc_list_remove(&stream->node);
    free_object(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    CALL(NEEDS_CONTEXT | UNSAFE);
    if (stream->gpu != current_gpu())
        return CUDA_ERROR_INVALID_CONTEXT;
    return controls.stall ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    (void)stream;
    CALL(PLAIN);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

/* Since streams finish their work at once, an event need only know its GPU. */
struct CUevent_st {
    CUdevice gpu;
};

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    (void)flags;
    CALL(NEEDS_CONTEXT);
    *event = new_object(sizeof **event);
    (*event)->gpu = current_gpu();
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    CALL(CLEANUP);
    free_object(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL(NEEDS_CONTEXT);
    CUdevice gpu = stream ? stream->gpu : current_gpu();
    return event->gpu == gpu ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuEventSynchronize(CUevent event)
{
    CALL(UNSAFE);
    return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    (void)stream;
    CALL(NEEDS_CONTEXT);
    return event && flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static bool is_mapped_for(const region_t *region, CUdevice gpu)
{
    return is_on_host(region) || (region->access >> gpu & 1) ||
           (region->kind == CLASSIC && peer_access_enabled(gpu, gpu_of(region->board)));
}

/* Stricter than the real driver, which would stage pageable memory and block while it did. */
static CUresult check_range(CUstream stream, CUdeviceptr address, size_t bytes)
{
    CUdeviceptr base = address & ~FAKE_CUDA_PIN_BIT;
    if (stream->gpu != current_gpu())
        return CUDA_ERROR_INVALID_CONTEXT;
    for (CUdeviceptr at = base; at < base + bytes;) {
        const region_t *region = region_at(at);
        if (!region || (at != base && region->kind != CHUNK))
            return CUDA_ERROR_INVALID_VALUE;
        if (!is_mapped_for(region, stream->gpu) || (region->kind == HOST_PIN) != (address != base))
            return CUDA_ERROR_ILLEGAL_ADDRESS;
        at = region->base + region->bytes;
    }
    return CUDA_SUCCESS;
}

static CUresult check_copy(CUstream stream, CUdeviceptr to, size_t to_bytes, CUdeviceptr from,
                           size_t from_bytes)
{
    CUresult result = check_range(stream, to, to_bytes);
    return result == CUDA_SUCCESS ? check_range(stream, from, from_bytes) : result;
}

static bool write_vanishes(CUstream stream, CUdeviceptr to)
{
    const region_t *region = region_at(to);
    return controls.lose_peer_writes && region && !is_on_host(region) &&
           region->board != board_of(stream->gpu);
}

/* A copy engine never tears an aligned word, so a receiver may poll what is being copied. */
static void move(CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    to &= ~FAKE_CUDA_PIN_BIT;
    from &= ~FAKE_CUDA_PIN_BIT;
    if ((to | from | bytes) % sizeof(uint64_t) != 0) {
        memmove((void *)to, (const void *)from, bytes);
        return;
    }
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        __atomic_store_n((uint64_t *)to + i,
                         __atomic_load_n((uint64_t *)from + i, __ATOMIC_RELAXED), __ATOMIC_RELAXED);
}

static void block_while_asked(void)
{
    controls.blocked_copies++;
    while (controls.block_copies)
        usleep(1000);
    controls.blocked_copies--;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    block_while_asked();
    CALL(NEEDS_CONTEXT);
    CUresult result = check_copy(stream, to, bytes, from, bytes);
    if (result != CUDA_SUCCESS)
        return result;
    controls.copies++;
    if (!write_vanishes(stream, to))
        move(to, from, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *shape, CUstream stream)
{
    CALL(NEEDS_CONTEXT);
    size_t width = shape->WidthInBytes;
    if (controls.refuse_pitches || shape->Height == 0 || shape->srcPitch < width ||
        shape->dstPitch < width)
        return CUDA_ERROR_INVALID_VALUE;
    size_t last = shape->Height - 1;
    CUresult result = check_copy(stream, shape->dstDevice, last * shape->dstPitch + width,
                                 shape->srcDevice, last * shape->srcPitch + width);
    if (result != CUDA_SUCCESS)
        return result;
    controls.row_copies++;
    for (size_t row = 0; row <= last && !write_vanishes(stream, shape->dstDevice); row++)
        move(shape->dstDevice + row * shape->dstPitch, shape->srcDevice + row * shape->srcPitch,
             width);
    return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue64_v2(CUstream stream, CUdeviceptr word, cuuint64_t value,
                                 unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    if (word % sizeof value != 0 || flags != CU_STREAM_WRITE_VALUE_DEFAULT)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = check_range(stream, word, sizeof value);
    if (result != CUDA_SUCCESS)
        return result;
    controls.stores++;
    if (!write_vanishes(stream, word))
        __atomic_store_n((uint64_t *)(word & ~FAKE_CUDA_PIN_BIT), value, __ATOMIC_RELEASE);
    return CUDA_SUCCESS;
}
