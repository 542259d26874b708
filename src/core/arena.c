#include "core/arena.h"

#include <ccomm/channel.h>

#include <stdlib.h>

enum {
    ALIGNMENT = 128,
    GPU_SLAB_BYTES = 2 << 20, /* The driver allocates no less. */
    HOST_SLAB_BYTES = 256 << 10,
    LARGEST_GROWTH = 16 << 20,
    ZEROS_BYTES = 1 << 20,
    LARGEST_STATE_SLAB = GPU_SLAB_BYTES,
    /*
     * A channel leaves at most four chunks: its state, its inbox, and the two tables of a mesh of
     * one rank.
     */
    QUARANTINE_BYTES = CCOMM_QUARANTINED_CHANNELS * 4 * ALIGNMENT,
    LONGEST_QUARANTINED_RUN = 32 << 10,
};

typedef struct quarantined {
    cc_list_t node;
    cc_arena_chunk_t chunk;
} quarantined_t;

typedef struct cc_slab {
    cc_list_t node;
    cc_arena_t *arena;
    cc_buffer_t *buffer;
    cc_list_t chunks; /* The chunks in use, ordered by address. */
    size_t free_bytes;
    size_t fresh_from; /* From this offset on, the slab was never used and holds zeros. */
    cc_usage_t usage;  /* That of the freed chunks. Unless it is idle, no more are cut. */
} cc_slab_t;

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

void cc_arena_init(cc_arena_t *arena, cc_context_t *context, ccomm_memory_kind_t kind)
{
    *arena = (cc_arena_t){.context = context, .kind = kind};
    cc_list_init(&arena->slabs);
    cc_list_init(&arena->quarantine);
}

static void slab_free(cc_slab_t *slab, cc_usage_t usage)
{
    slab->arena->bytes -= slab->buffer->bytes;
    cc_list_remove(&slab->node);
    cc_context_release(slab->arena->context, slab->buffer, usage);
    free(slab);
}

void cc_arena_finish(cc_arena_t *arena)
{
    for (cc_list_t *node; (node = cc_list_take(&arena->quarantine));)
        free(CC_CONTAINER(node, quarantined_t, node));
    CC_LIST_EACH (node, &arena->slabs)
        slab_free(CC_CONTAINER(node, cc_slab_t, node), CC_KERNELS_PENDING);
}

/* Each slab is as large as all earlier ones together, up to `largest`, so an arena needs few. */
static ccomm_status_t slab_add(cc_arena_t *arena, size_t needed, size_t largest, cc_slab_t **added)
{
    bool on_gpu = arena->kind == CCOMM_MEMORY_DEVICE &&
                  cc_device_info(arena->context->device)->kind != CCOMM_DEVICE_CPU;
    size_t growth = arena->bytes < largest ? arena->bytes : largest;
    size_t bytes =
        round_up(needed > growth ? needed : growth, on_gpu ? GPU_SLAB_BYTES : HOST_SLAB_BYTES);

    cc_slab_t *slab = malloc(sizeof *slab);
    if (!slab)
        return cc_fail_no_memory("a slab");
    *slab = (cc_slab_t){.arena = arena, .free_bytes = bytes};
    ccomm_status_t status = cc_context_alloc(arena->context, bytes, arena->kind, &slab->buffer);
    if (status != CCOMM_OK) {
        free(slab);
        return status;
    }
    cc_buffer_mark_as_state(slab->buffer);
    cc_list_init(&slab->chunks);
    cc_list_append(&arena->slabs, &slab->node);
    arena->bytes += bytes;
    *added = slab;
    return CCOMM_OK;
}

/* Looks for a gap from the end backwards, so that a slab which is still filling answers at once. */
static bool cut_chunk(cc_slab_t *slab, size_t bytes, cc_arena_chunk_t *chunk)
{
    if (slab->usage != CC_IDLE || slab->free_bytes < bytes)
        return false;
    char *end = slab->buffer->address + slab->buffer->bytes;
    for (cc_list_t *after = &slab->chunks;; after = after->previous) {
        bool first = after->previous == &slab->chunks;
        cc_arena_chunk_t *before =
            first ? NULL : CC_CONTAINER(after->previous, cc_arena_chunk_t, node);
        char *start = first ? slab->buffer->address : before->address + before->bytes;
        if ((size_t)(end - start) >= bytes) {
            char *host = slab->buffer->host;
            host = host ? host + (start - slab->buffer->address) : NULL;
            *chunk = (cc_arena_chunk_t){.slab = slab, slab->buffer, start, host, bytes};
            cc_list_append(after, &chunk->node);
            slab->free_bytes -= bytes;
            return true;
        }
        if (first)
            return false;
        end = before->address;
    }
}

static ccomm_status_t write_zeros(cc_buffer_t *buffer, size_t from, size_t to, uint64_t deadline)
{
    if (from >= to)
        return CCOMM_OK;
    size_t step = to - from < ZEROS_BYTES ? to - from : ZEROS_BYTES;
    void *zeros = calloc(1, step);
    ccomm_status_t status = zeros ? CCOMM_OK : cc_fail_no_memory("clearing a buffer");
    for (size_t at = from; at < to && status == CCOMM_OK; at += step)
        status = cc_buffer_write(buffer, at, zeros, to - at < step ? to - at : step, deadline);
    free(zeros);
    return status;
}

ccomm_status_t cc_arena_write(const cc_arena_chunk_t *chunk, const void *contents, size_t bytes,
                              uint64_t deadline)
{
    size_t offset = (size_t)(chunk->address - chunk->buffer->address);
    return cc_buffer_write(chunk->buffer, offset, contents, bytes, deadline);
}

static ccomm_status_t fill(cc_arena_chunk_t *chunk, size_t bytes, const void *contents,
                           uint64_t deadline)
{
    cc_slab_t *slab = chunk->slab;
    size_t offset = (size_t)(chunk->address - slab->buffer->address);
    size_t end = offset + chunk->bytes;
    size_t used_end = end < slab->fresh_from ? end : slab->fresh_from;
    if (end > slab->fresh_from)
        slab->fresh_from = end;
    return contents ? cc_arena_write(chunk, contents, bytes, deadline)
                    : write_zeros(slab->buffer, offset, used_end, deadline);
}

static bool cut_from_any(cc_arena_t *arena, size_t bytes, bool is_state, cc_arena_chunk_t *chunk)
{
    CC_LIST_EACH (node, &arena->slabs) {
        cc_slab_t *slab = CC_CONTAINER(node, cc_slab_t, node);
        if ((!is_state || slab->buffer->bytes <= LARGEST_STATE_SLAB) &&
            cut_chunk(slab, bytes, chunk))
            return true;
    }
    return false;
}

static ccomm_status_t alloc(cc_arena_t *arena, size_t bytes, bool is_state, const void *contents,
                            uint64_t deadline, cc_arena_chunk_t *chunk)
{
    size_t padded = round_up(bytes, ALIGNMENT);
    if (!cut_from_any(arena, padded, is_state, chunk)) {
        cc_slab_t *slab;
        ccomm_status_t status =
            slab_add(arena, padded, is_state ? LARGEST_STATE_SLAB : LARGEST_GROWTH, &slab);
        if (status != CCOMM_OK)
            return status;
        cut_chunk(slab, padded, chunk);
    }
    ccomm_status_t status = fill(chunk, bytes, contents, deadline);
    /* A write that missed its deadline may still land. */
    if (status != CCOMM_OK)
        cc_arena_free(chunk, CC_TRANSFERS_PENDING);
    return status;
}

ccomm_status_t cc_arena_alloc(cc_arena_t *arena, size_t bytes, const void *contents,
                              uint64_t deadline, cc_arena_chunk_t *chunk)
{
    return alloc(arena, bytes, false, contents, deadline, chunk);
}

ccomm_status_t cc_arena_alloc_state(cc_arena_t *arena, size_t bytes, const void *contents,
                                    uint64_t deadline, cc_arena_chunk_t *chunk)
{
    return alloc(arena, bytes, true, contents, deadline, chunk);
}

static void shorten_quarantine(cc_arena_t *arena)
{
    CC_LIST_EACH (node, &arena->quarantine) {
        quarantined_t *oldest = CC_CONTAINER(node, quarantined_t, node);
        if (arena->quarantined_bytes - oldest->chunk.bytes < QUARANTINE_BYTES)
            return;
        arena->quarantined_bytes -= oldest->chunk.bytes;
        cc_list_remove(node);
        cc_arena_free(&oldest->chunk, CC_IDLE);
        free(oldest);
    }
}

/*
 * Chunks that are freed one after another mostly lie side by side, and can then share one record.
 */
static bool join_newest(cc_arena_t *arena, cc_arena_chunk_t *chunk)
{
    if (cc_list_empty(&arena->quarantine))
        return false;
    cc_arena_chunk_t *newest =
        &CC_CONTAINER(arena->quarantine.previous, quarantined_t, node)->chunk;
    if (newest->slab != chunk->slab || newest->address + newest->bytes != chunk->address ||
        newest->bytes >= LONGEST_QUARANTINED_RUN)
        return false;
    newest->bytes += chunk->bytes;
    return true;
}

static bool add_record(cc_arena_t *arena, cc_arena_chunk_t *chunk)
{
    quarantined_t *held = malloc(sizeof *held);
    if (!held)
        return false;
    held->chunk = *chunk;
    cc_list_append(&chunk->node, &held->chunk.node);
    cc_list_append(&arena->quarantine, &held->node);
    return true;
}

void cc_arena_quarantine(cc_arena_chunk_t *chunk)
{
    if (!chunk->slab)
        return;
    cc_arena_t *arena = chunk->slab->arena;
    if (!join_newest(arena, chunk) && !add_record(arena, chunk)) {
        /* With no memory for a record, the chunk's slab is set aside for good instead. */
        cc_arena_free(chunk, CC_KERNELS_PENDING);
        return;
    }
    arena->quarantined_bytes += chunk->bytes;
    cc_list_remove(&chunk->node);
    *chunk = (cc_arena_chunk_t){0};
    shorten_quarantine(arena);
}

void cc_arena_free(cc_arena_chunk_t *chunk, cc_usage_t usage)
{
    cc_slab_t *slab = chunk->slab;
    if (!slab)
        return;
    cc_list_remove(&chunk->node);
    slab->free_bytes += chunk->bytes;
    slab->usage |= usage;
    *chunk = (cc_arena_chunk_t){0};
    /*
     * The communicator's fault record and fault lock keep its first slabs alive, so opening and
     * closing a lone channel does not allocate a slab each time.
     */
    if (cc_list_empty(&slab->chunks))
        slab_free(slab, slab->usage);
}
