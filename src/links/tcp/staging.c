#include "links/tcp/staging.h"

#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"

enum {
    COPIER_BATCH = 256
};

#define STREAM_CHECK_INTERVAL (10 * CC_MILLISECOND)
#define FINISH_TIMEOUT (500 * CC_MILLISECOND)

ccomm_status_t cc_copier_open(cc_copier_t *copier, cc_device_t *device)
{
    if (copier->stream)
        return CCOMM_OK;
    copier->batch = malloc(COPIER_BATCH * sizeof *copier->batch);
    if (!copier->batch)
        return cc_fail_no_memory("the tcp link");
    ccomm_status_t status =
        cc_buffer_alloc(device, sizeof(uint64_t), CCOMM_MEMORY_HOST, &copier->marker);
    if (status == CCOMM_OK)
        status = cc_stream_create_for_proxy(device, &copier->stream);
    if (status != CCOMM_OK)
        cc_copier_close(copier, CC_IDLE);
    return status;
}

void cc_copier_close(cc_copier_t *copier, cc_usage_t usage)
{
    cc_stream_destroy(copier->stream);
    cc_buffer_end(copier->marker, usage);
    free(copier->batch);
    *copier = (cc_copier_t){0};
}

static bool is_healthy(const cc_copier_t *copier)
{
    return copier->failure.status == CCOMM_OK;
}

void cc_copier_submit(cc_copier_t *copier)
{
    size_t merged = cc_merge_copies(copier->batch, copier->batched);
    copier->batched = 0;
    for (size_t i = 0; i < merged && is_healthy(copier); i++)
        cc_failure_keep(&copier->failure, cc_queue_copy(copier->stream, &copier->batch[i]));
}

static void store(cc_copier_t *copier, void *word, uint64_t value)
{
    cc_copier_submit(copier);
    if (is_healthy(copier))
        cc_failure_keep(&copier->failure, cc_stream_store(copier->stream, word, value));
}

static uint64_t issue_ticket(const cc_copier_t *copier, cc_region_t *region)
{
    region->link_data[CCOMM_LINK_TCP] = (void *)(uintptr_t)(copier->marked + 1);
    return copier->marked + 1;
}

uint64_t cc_copier_copy(cc_copier_t *copier, cc_region_t *region, uint32_t chunk_id, void *to,
                        const void *from, size_t bytes)
{
    if (copier->batched == COPIER_BATCH)
        cc_copier_submit(copier);
    copier->batch[copier->batched++] = (cc_copy_t){
        .to = to, .from = from, .bytes = bytes, .regions = (uint64_t)chunk_id << 32 | region->key};
    return issue_ticket(copier, region);
}

uint64_t cc_copier_store(cc_copier_t *copier, cc_region_t *region, void *word, uint64_t value)
{
    store(copier, word, value);
    return issue_ticket(copier, region);
}

bool cc_copier_peek(cc_copier_t *copier, uint64_t ticket)
{
    if (ticket > copier->reached && ticket <= copier->marked)
        copier->reached =
            __atomic_load_n((uint64_t *)(void *)copier->marker->host, __ATOMIC_ACQUIRE);
    return ticket <= copier->reached;
}

bool cc_copier_await(cc_copier_t *copier, uint64_t ticket)
{
    if (ticket > copier->marked) {
        store(copier, copier->marker->address, ++copier->marked);
        copier->next_check = cc_now() + STREAM_CHECK_INTERVAL;
    }
    return cc_copier_peek(copier, ticket);
}

bool cc_copier_finish(cc_copier_t *copier, uint64_t ticket)
{
    uint64_t deadline = cc_deadline_after(FINISH_TIMEOUT);
    while (!cc_copier_await(copier, ticket)) {
        if (!cc_copier_peek(copier, copier->given_up_on))
            return false;
        if (cc_now() >= deadline)
            copier->given_up_on = ticket;
        sched_yield();
    }
    return true;
}

bool cc_copier_busy(cc_copier_t *copier, uint64_t now)
{
    if (cc_copier_peek(copier, copier->marked) || !is_healthy(copier))
        return false;
    /* A stream that has failed would never store the ticket, so ask the driver now and then. */
    if (now >= copier->next_check) {
        copier->next_check = now + STREAM_CHECK_INTERVAL;
        ccomm_status_t status = cc_stream_test(copier->stream);
        cc_failure_keep(&copier->failure, status == CCOMM_PENDING ? CCOMM_OK : status);
    }
    return true;
}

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
        /* Adding the chunk size keeps the ids of the two pools distinct. */
        slab->chunks[i] = (cc_chunk_t){.pool = pool,
                                       .data = slab->buffer->host + i * bytes,
                                       .device_data = slab->buffer->address + i * bytes,
                                       .id = pool->chunk_bytes + pool->chunk_count++,
                                       .bytes = pool->chunk_bytes};
        cc_list_append(&pool->idle, &slab->chunks[i].node);
    }
    return CCOMM_OK;
}

/* The search starts at the chunk that came back last, which is the likeliest to be in a cache. */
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
