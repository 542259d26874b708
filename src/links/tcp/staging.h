/* Copies to and from GPU memory, and the host buffers that they pass through. */
#ifndef CC_LINKS_TCP_STAGING_H
#define CC_LINKS_TCP_STAGING_H

#include "base/list.h"
#include "links/link.h"
#include "links/merge.h"

/* It starts zeroed, and on the CPU stays so. */
typedef struct cc_copier {
    cc_stream_t *stream;
    cc_buffer_t *marker;
    uint64_t marked;
    uint64_t reached;
    uint64_t next_check;
    uint64_t given_up_on;
    cc_copy_t *batch;
    size_t batched;
    cc_failure_t failure;
} cc_copier_t;

/* Does nothing if it is open. */
ccomm_status_t cc_copier_open(cc_copier_t *copier, cc_device_t *device);
void cc_copier_close(cc_copier_t *copier, cc_usage_t usage);

/* Both return a ticket. Copies gather, to be merged, until any other call but a peek. */
uint64_t cc_copier_copy(cc_copier_t *copier, cc_region_t *region, uint32_t chunk_id, void *to,
                        const void *from, size_t bytes);
uint64_t cc_copier_store(cc_copier_t *copier, cc_region_t *region, void *word, uint64_t value);
void cc_copier_submit(cc_copier_t *copier);

/* Both tell whether the ticket was reached. Without a call of the second it may never be. */
bool cc_copier_peek(cc_copier_t *copier, uint64_t ticket);
bool cc_copier_await(cc_copier_t *copier, uint64_t ticket);

/* Blocks briefly for the ticket. A stream that stays stuck is waited for only once. */
bool cc_copier_finish(cc_copier_t *copier, uint64_t ticket);

/* Tells whether an awaited ticket is outstanding, and now and then looks for a failure. */
bool cc_copier_busy(cc_copier_t *copier, uint64_t now);

/* That of the last work on the region. */
static inline uint64_t cc_copier_ticket_of(const cc_region_t *region)
{
    return (uintptr_t)region->link_data[CCOMM_LINK_TCP];
}

typedef struct cc_chunk {
    cc_list_t node;
    struct cc_chunk_pool *pool;
    char *data;
    char *device_data; /* The same bytes, as the GPU's copies reach them. */
    uint32_t id;
    uint32_t bytes;
    uint32_t used;   /* By the outbox, as is the next. */
    uint32_t frames; /* Unsent ones whose payload is here. */
    uint64_t ticket; /* Of the last copy from or to it. */
} cc_chunk_t;

typedef struct cc_chunk_pool {
    uint32_t chunk_bytes;
    uint32_t chunk_count;
    cc_list_t idle;
    cc_list_t slabs;
} cc_chunk_pool_t;

void cc_chunk_pool_init(cc_chunk_pool_t *pool, uint32_t chunk_bytes);

/* Every chunk must be idle. The pool can grow again. */
void cc_chunk_pool_empty(cc_chunk_pool_t *pool, cc_usage_t usage);
ccomm_status_t cc_chunk_pool_grow(cc_chunk_pool_t *pool, cc_device_t *device);

/* Null if no chunk is idle, and finished with by the device. */
cc_chunk_t *cc_chunk_pool_get(cc_chunk_pool_t *pool, cc_copier_t *copier);

/* Ignores null. */
void cc_chunk_pool_put(cc_chunk_t *chunk, cc_copier_t *copier);

#endif
