/*
 * Pins host memory for every GPU of a back end. The driver refuses to pin a byte twice, so the
 * process keeps a list of disjoint pinned spans. A new range takes a reference to each span that it
 * overlaps, and pins the gaps between them as new spans.
 */
#include "device/pin.h"

#include <stdlib.h>

/*
 * Spans are aligned to words, so that no word lies in two. Aligning them to pages would pin the
 * application's neighbouring data too, and the driver refuses a copy that starts in pinned memory
 * and ends outside it.
 */
#define SPAN_ALIGNMENT 8

typedef struct range {
    uintptr_t start;
    uintptr_t end;
} range_t;

typedef struct span {
    cc_list_t node;
    range_t range;
    uintptr_t mapped; /* The device's address of its start. */
    size_t holders;   /* 0 while it is being unpinned. */
    cc_pin_owner_t owner;
    struct span *next_to_end;
} span_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t span_ended = PTHREAD_COND_INITIALIZER;

static range_t range_of(const cc_view_t *view)
{
    uintptr_t start = (uintptr_t)view->mapping->base;
    return (range_t){start - start % SPAN_ALIGNMENT,
                     cc_round_up(start + view->mapping->bytes, SPAN_ALIGNMENT)};
}

static bool overlap(range_t a, range_t b)
{
    return a.start < b.end && b.start < a.end;
}

static span_t *lowest_span_in(cc_pins_t *pins, range_t range)
{
    span_t *lowest = NULL;
    CC_LIST_EACH (node, &pins->spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (overlap(span->range, range) && (!lowest || span->range.start < lowest->range.start))
            lowest = span;
    }
    return lowest;
}

static bool is_being_unpinned(cc_pins_t *pins, range_t range)
{
    CC_LIST_EACH (node, &pins->spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (span->holders == 0 && overlap(span->range, range))
            return true;
    }
    return false;
}

static ccomm_status_t span_create(cc_pins_t *pins, cc_device_t *device, range_t range)
{
    span_t *span = malloc(sizeof *span);
    if (!span)
        return cc_fail_no_memory("a pin");
    *span = (span_t){.range = range, .holders = 1};
    ccomm_status_t status =
        pins->begin(device, (void *)range.start, range.end - range.start, &span->owner);
    if (status == CCOMM_OK) {
        status = pins->translate((void *)range.start, &span->mapped);
        if (status != CCOMM_OK)
            pins->end((void *)range.start, span->owner);
    }
    if (status != CCOMM_OK) {
        free(span);
        return status;
    }
    cc_list_append(&pins->spans, &span->node);
    return CCOMM_OK;
}

/* Called without the lock, so that waiting for kernels does not keep others from pinning. */
static void span_end(cc_pins_t *pins, span_t *span)
{
    pins->end((void *)span->range.start, span->owner);
    pthread_mutex_lock(&lock);
    cc_list_remove(&span->node);
    pthread_cond_broadcast(&span_ended);
    pthread_mutex_unlock(&lock);
    free(span);
}

static void drop_spans(cc_pins_t *pins, range_t range)
{
    span_t *ending = NULL;
    pthread_mutex_lock(&lock);
    CC_LIST_EACH (node, &pins->spans) {
        span_t *span = CC_CONTAINER(node, span_t, node);
        if (overlap(span->range, range) && --span->holders == 0) {
            span->next_to_end = ending;
            ending = span;
        }
    }
    pthread_mutex_unlock(&lock);
    while (ending) {
        span_t *next = ending->next_to_end;
        span_end(pins, ending);
        ending = next;
    }
}

/*
 * Takes references to the spans from `*reached` to `end`. It advances `*reached` over those that it
 * has taken, even if it then fails.
 */
static ccomm_status_t hold_spans(cc_pins_t *pins, cc_device_t *device, uintptr_t *reached,
                                 uintptr_t end)
{
    while (*reached < end) {
        span_t *next = lowest_span_in(pins, (range_t){*reached, end});
        if (next && next->range.start <= *reached) {
            next->holders++;
            *reached = next->range.end;
            continue;
        }
        range_t gap = {*reached, next ? next->range.start : end};
        ccomm_status_t status = span_create(pins, device, gap);
        if (status != CCOMM_OK)
            return status;
        *reached = gap.end;
    }
    return CCOMM_OK;
}

static ccomm_status_t check_pinned_by_application(cc_pins_t *pins, const cc_mapping_t *mapping,
                                                  bool *pinned)
{
    uintptr_t start = (uintptr_t)mapping->base;
    *pinned = false;
    if (!mapping->type->borrowed || lowest_span_in(pins, (range_t){start, start + 1}))
        return CCOMM_OK;
    size_t room;
    ccomm_status_t status = pins->measure(mapping->base, &room);
    if (status != CCOMM_OK || room == 0)
        return status;
    if (mapping->bytes > room)
        return cc_fail(CCOMM_ERR_RANGE,
                       "%zu bytes at %p pass the end of their pinned allocation, after %zu",
                       mapping->bytes, (void *)mapping->base, room);
    *pinned = true;
    return CCOMM_OK;
}

static ccomm_status_t find_device_address(cc_pins_t *pins, cc_buffer_t *buffer)
{
    uintptr_t first;
    uintptr_t last;
    ccomm_status_t status = pins->translate(buffer->host, &first);
    if (status == CCOMM_OK)
        status = pins->translate(buffer->host + buffer->bytes - 1, &last);
    if (status != CCOMM_OK)
        return status;
    if (last - first != buffer->bytes - 1)
        return cc_fail(CCOMM_ERR_UNSUPPORTED,
                       "this GPU cannot map partly overlapping host registrations; register the "
                       "whole range first");
    buffer->address = (char *)first;
    return CCOMM_OK;
}

ccomm_status_t cc_pin(cc_pins_t *pins, cc_view_t *view)
{
    range_t range = range_of(view);
    uintptr_t reached = range.start;
    bool by_application;

    pthread_mutex_lock(&lock);
    while (is_being_unpinned(pins, range))
        pthread_cond_wait(&span_ended, &lock);
    ccomm_status_t status = check_pinned_by_application(pins, view->mapping, &by_application);
    if (status == CCOMM_OK && !by_application)
        status = hold_spans(pins, view->buffer.device, &reached, range.end);
    pthread_mutex_unlock(&lock);

    if (status == CCOMM_OK)
        status = find_device_address(pins, &view->buffer);
    if (status == CCOMM_OK)
        view->pinned = !by_application;
    else if (reached > range.start)
        drop_spans(pins, (range_t){range.start, reached});
    return status;
}

void cc_unpin(cc_pins_t *pins, cc_view_t *view)
{
    if (view->pinned)
        drop_spans(pins, range_of(view));
}

static size_t bytes_within_span(cc_pins_t *pins, const void *address, size_t bytes)
{
    CC_LIST_EACH (node, &pins->spans) {
        const span_t *span = CC_CONTAINER(node, span_t, node);
        size_t length = span->range.end - span->range.start;
        size_t offset = (uintptr_t)address - span->mapped;
        if (offset < length)
            return length - offset < bytes ? length - offset : bytes;
    }
    return bytes;
}

size_t cc_bytes_within_pins(cc_pins_t *pins, const void *to, const void *from, size_t bytes)
{
    pthread_mutex_lock(&lock);
    bytes = bytes_within_span(pins, to, bytes_within_span(pins, from, bytes));
    pthread_mutex_unlock(&lock);
    return bytes;
}
