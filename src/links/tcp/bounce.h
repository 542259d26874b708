/*
 * Pools of host memory that the device can copy. An endpoint owns a few small chunks, which are
 * enough for any transfer, and borrows large ones for speed. So no peer waits for another's.
 */
#ifndef CC_LINKS_TCP_BOUNCE_H
#define CC_LINKS_TCP_BOUNCE_H

#include "base/list.h"
#include "links/tcp/copier.h"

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
