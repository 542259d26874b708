/*
 * An arena hands out small chunks of memory that peers can map. It cuts them from large slabs,
 * because the GPU's driver allocates by the megabyte and takes milliseconds to do so. An arena is
 * not thread-safe: a communicator's set-up lock guards its two.
 */
#ifndef CC_CORE_ARENA_H
#define CC_CORE_ARENA_H

#include "core/context.h"

typedef struct cc_arena {
    cc_context_t *context;
    ccomm_memory_kind_t kind;
    cc_list_t slabs;
    size_t bytes;
    cc_list_t quarantine; /* Freed chunks that may not be reused yet, oldest first. */
    size_t quarantined_bytes;
} cc_arena_t;

/* A chunk starts zeroed. It must not move, since its slab keeps it in a list. */
typedef struct cc_arena_chunk {
    cc_list_t node;
    struct cc_slab *slab;
    cc_buffer_t *buffer; /* The slab's buffer. */
    char *address;       /* The address that kernels use. */
    char *host;          /* The address that the CPU uses, or null in GPU memory. */
    size_t bytes;
} cc_arena_chunk_t;

void cc_arena_init(cc_arena_t *arena, cc_context_t *context, ccomm_memory_kind_t kind);

/* Retires the slabs, since queued kernels may still use them. Chunks need not be freed first. */
void cc_arena_finish(cc_arena_t *arena);

/* The chunk is aligned to 128 bytes. It holds `contents`, or zeros if that is null. */
ccomm_status_t cc_arena_alloc(cc_arena_t *arena, size_t bytes, const void *contents,
                              uint64_t deadline, cc_arena_chunk_t *chunk);

/*
 * Like cc_arena_alloc(), for memory that a kernel's handle points to. Such a chunk can end in
 * quarantine, so it comes from a small slab, which costs little to keep.
 */
ccomm_status_t cc_arena_alloc_state(cc_arena_t *arena, size_t bytes, const void *contents,
                                    uint64_t deadline, cc_arena_chunk_t *chunk);

/* Overwrites the start of a chunk, as cc_buffer_write() does. */
ccomm_status_t cc_arena_write(const cc_arena_chunk_t *chunk, const void *contents, size_t bytes,
                              uint64_t deadline);

/*
 * Frees a chunk from cc_arena_alloc_state(), but leaves its contents alone until
 * CCOMM_QUARANTINED_CHANNELS more channels have been closed. A kernel with a stale handle thus
 * finds its own closed channel, and not a new one.
 */
void cc_arena_quarantine(cc_arena_chunk_t *chunk);

/* Ignores a chunk that was never allocated. Unless `usage` is idle, its slab is never cut again. */
void cc_arena_free(cc_arena_chunk_t *chunk, cc_usage_t usage);

#endif
