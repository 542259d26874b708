/*
 * Pins host memory for every GPU. The driver refuses to pin a byte twice, so the process keeps
 * disjoint spans: a range holds the spans that it meets, and fills the gaps with new ones.
 */
#include <stdlib.h>

#include "device/cuda/cuda_device.h"

/*
 * No word straddles two spans. Whole pages would take in the application's neighbouring data, and
 * the driver refuses a copy that starts in pinned memory and ends outside it.
 */
#define SPAN_ALIGNMENT 8

typedef struct range {
    uintptr_t start;
    uintptr_t end;
} range_t;

typedef struct span {
    cc_list_t node;
    range_t range;
    size_t holders;            /* 0 while it is being unpinned. */
    cc_cuda_context_t context; /* The pin would end with it. */
    struct span *next_to_end;
} span_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t span_ended = PTHREAD_COND_INITIALIZER;
static cc_list_t spans = {&spans, &spans};

static range_t range_of(const cc_view_t *view)
{
    uintptr_t start = (uintptr_t)view->block->base;
    return (range_t){start - start % SPAN_ALIGNMENT,
                     cc_round_up(start + view->block->bytes, SPAN_ALIGNMENT)};
}

static bool overlap(range_t a, range_t b)
{
    return a.start < b.end && b.start < a.end;
}

static span_t *lowest_span_in(range_t range)
{
    span_t *lowest = NULL;
    CC_LIST_EACH (node, &spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (overlap(span->range, range) && (!lowest || span->range.start < lowest->range.start))
            lowest = span;
    }
    return lowest;
}

static bool is_being_unpinned(range_t range)
{
    CC_LIST_EACH (node, &spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (span->holders == 0 && overlap(span->range, range))
            return true;
    }
    return false;
}

static ccomm_status_t register_range(range_t range)
{
    void *start = (void *)range.start;
    size_t bytes = range.end - range.start;
    CUresult result = cc_cuda.cuMemHostRegister_v2(
        start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return cc_fail(CCOMM_ERR_INVALID,
                       "part of the %zu bytes at %p is already pinned; pin all of them or none",
                       bytes, start);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "cannot pin %zu bytes of host memory at %p", bytes, start);
    return CCOMM_OK;
}

static ccomm_status_t span_create(CUdevice gpu, range_t range)
{
    span_t *span = malloc(sizeof *span);
    if (!span)
        return cc_fail_no_memory("a pin");
    *span = (span_t){.range = range, .holders = 1};
    ccomm_status_t status = cc_cuda_context_retain(gpu, &span->context);
    if (status != CCOMM_OK)
        goto free_span;
    status = register_range(range);
    if (status != CCOMM_OK)
        goto release_context;
    cc_list_append(&spans, &span->node);
    return CCOMM_OK;

release_context:
    cc_cuda_context_release(&span->context);
free_span:
    free(span);
    return status;
}

/* Called without the lock, so that waiting for kernels does not keep others from pinning. */
static void span_end(span_t *span)
{
    int saved;
    if (cc_cuda_push(&span->context, &saved) == CUDA_SUCCESS) {
        cc_cuda.cuMemHostUnregister((void *)span->range.start);
        cc_cuda_pop(saved);
    }
    pthread_mutex_lock(&lock);
    cc_list_remove(&span->node);
    pthread_cond_broadcast(&span_ended);
    pthread_mutex_unlock(&lock);
    cc_cuda_context_release(&span->context);
    free(span);
}

static void drop_spans(range_t range)
{
    span_t *ending = NULL;
    pthread_mutex_lock(&lock);
    CC_LIST_EACH (node, &spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (overlap(span->range, range) && --span->holders == 0) {
            span->next_to_end = ending;
            ending = span;
        }
    }
    pthread_mutex_unlock(&lock);
    while (ending) {
        span_t *next = ending->next_to_end;
        span_end(ending);
        ending = next;
    }
}

/* Advances `*reached` over what it has come to hold, also when it then fails. */
static ccomm_status_t hold_spans(CUdevice gpu, uintptr_t *reached, uintptr_t end)
{
    while (*reached < end) {
        span_t *next = lowest_span_in((range_t){*reached, end});
        if (next && next->range.start <= *reached) {
            next->holders++;
            *reached = next->range.end;
            continue;
        }
        range_t gap = {*reached, next ? next->range.start : end};
        ccomm_status_t status = span_create(gpu, gap);
        if (status != CCOMM_OK)
            return status;
        *reached = gap.end;
    }
    return CCOMM_OK;
}

static ccomm_status_t check_pinned_by_application(const cc_block_t *block, bool *pinned)
{
    uintptr_t start = (uintptr_t)block->base;
    *pinned = false;
    if (!block->type->borrowed || lowest_span_in((range_t){start, start + 1}))
        return CCOMM_OK;
    cc_cuda_pointer_t pointer;
    ccomm_status_t status = cc_cuda_inspect(block->base, &pointer);
    if (status != CCOMM_OK || pointer.memory_type != CU_MEMORYTYPE_HOST)
        return status;
    size_t room = pointer.range_start + pointer.range_bytes - start;
    if (block->bytes > room)
        return cc_fail(CCOMM_ERR_RANGE,
                       "%zu bytes at %p pass the end of their pinned allocation, after %zu",
                       block->bytes, (void *)block->base, room);
    *pinned = true;
    return CCOMM_OK;
}

static ccomm_status_t find_device_address(cc_buffer_t *buffer)
{
    CUdeviceptr first;
    CUdeviceptr last;
    CUresult result = cc_cuda.cuMemHostGetDevicePointer_v2(&first, buffer->host, 0);
    if (result == CUDA_SUCCESS)
        result = cc_cuda.cuMemHostGetDevicePointer_v2(&last, buffer->host + buffer->bytes - 1, 0);
    if (result != CUDA_SUCCESS)
        return cc_cuda_fail(result, "the GPU cannot map the pinned memory at %p",
                            (void *)buffer->host);
    if (last - first != buffer->bytes - 1)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "this GPU cannot map partly overlapping host registrations; register the "
                       "whole range first");
    buffer->address = (char *)first;
    return CCOMM_OK;
}

ccomm_status_t cc_cuda_pin(cc_view_t *view)
{
    range_t range = range_of(view);
    uintptr_t reached = range.start;
    bool by_application;

    pthread_mutex_lock(&lock);
    while (is_being_unpinned(range))
        pthread_cond_wait(&span_ended, &lock);
    ccomm_status_t status = check_pinned_by_application(view->block, &by_application);
    if (status == CCOMM_OK && !by_application)
        status =
            hold_spans(cc_cuda_device_of(view->buffer.device)->context.gpu, &reached, range.end);
    pthread_mutex_unlock(&lock);

    if (status == CCOMM_OK)
        status = find_device_address(&view->buffer);
    if (status == CCOMM_OK)
        view->pinned = !by_application;
    else if (reached > range.start)
        drop_spans((range_t){range.start, reached});
    return status;
}

void cc_cuda_unpin(cc_view_t *view)
{
    if (view->pinned)
        drop_spans(range_of(view));
}

size_t cc_cuda_bytes_within_pin(const void *address, size_t bytes)
{
    uintptr_t start = (uintptr_t)address;
    pthread_mutex_lock(&lock);
    const span_t *span = lowest_span_in((range_t){start, start + 1});
    if (span && span->range.end - start < bytes)
        bytes = span->range.end - start;
    pthread_mutex_unlock(&lock);
    return bytes;
}
