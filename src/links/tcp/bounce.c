#include "links/tcp/bounce.h"

#include <stdlib.h>

enum {
    SLAB_CHUNKS = 16
};

typedef struct slab {
    cc_list_t node;
    cc_buffer_t *buffer;
    cc_chunk_t chunks[SLAB_CHUNKS];
} slab_t;

void cc_chunk_pool_init(cc_chunk_pool_t *pool, uint32_t chunk_bytes)
{
    *pool = (cc_chunk_pool_t){.chunk_bytes = chunk_bytes};
    cc_list_init(&pool->idle);
    cc_list_init(&pool->slabs);
}

void cc_chunk_pool_empty(cc_chunk_pool_t *pool, cc_usage_t usage)
{
    for (cc_list_t *node; (node = cc_list_take(&pool->slabs));) {
        slab_t *slab = CC_CONTAINER(node, slab_t, node);
        cc_buffer_end(slab->buffer, usage);
        free(slab);
    }
    cc_chunk_pool_init(pool, pool->chunk_bytes);
}

ccomm_status_t cc_chunk_pool_grow(cc_chunk_pool_t *pool, cc_device_t *device)
{
    slab_t *slab = malloc(sizeof *slab);
    if (!slab)
        return cc_fail_no_memory("the tcp link's buffers");
    size_t bytes = pool->chunk_bytes;
    ccomm_status_t status =
        cc_buffer_alloc(device, SLAB_CHUNKS * bytes, CCOMM_MEMORY_HOST, &slab->buffer);
    if (status != CCOMM_OK) {
        free(slab);
        return status;
    }
    cc_list_append(&pool->slabs, &slab->node);
    for (size_t i = 0; i < SLAB_CHUNKS; i++) {
        /* Adding the size keeps the ids of two pools apart. */
        slab->chunks[i] = (cc_chunk_t){.pool = pool,
                                       .data = slab->buffer->host + i * bytes,
                                       .device_data = slab->buffer->address + i * bytes,
                                       .id = pool->chunk_bytes + pool->chunk_count++,
                                       .bytes = pool->chunk_bytes};
        cc_list_append(&pool->idle, &slab->chunks[i].node);
    }
    return CCOMM_OK;
}

/* The one given back last is the likeliest to be in a cache. */
cc_chunk_t *cc_chunk_pool_get(cc_chunk_pool_t *pool, cc_copier_t *copier)
{
    for (cc_list_t *node = pool->idle.previous; node != &pool->idle; node = node->previous) {
        cc_chunk_t *chunk = CC_CONTAINER(node, cc_chunk_t, node);
        if (cc_copier_peek(copier, chunk->ticket)) {
            cc_list_remove(node);
            chunk->used = chunk->frames = 0;
            return chunk;
        }
    }
    return NULL;
}

void cc_chunk_pool_put(cc_chunk_t *chunk, cc_copier_t *copier)
{
    if (!chunk)
        return;
    cc_copier_await(copier, chunk->ticket);
    cc_list_append(&chunk->pool->idle, &chunk->node);
}
