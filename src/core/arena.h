/*
 * Small pieces of shareable memory, cut from slabs, because the driver allocates by megabytes and
 * takes milliseconds to. Not thread-safe.
 */
#ifndef CC_CORE_ARENA_H
#define CC_CORE_ARENA_H

#include "core/context.h"

typedef struct cc_arena {
    cc_context_t *context;
    ccomm_memory_kind_t kind;
    cc_list_t slabs;
    size_t bytes;
    cc_list_t quarantine; /* Closed pieces that are not reused yet, oldest first. */
    size_t quarantined_bytes;
} cc_arena_t;

/* Starts zeroed, and must not move. */
typedef struct cc_arena_chunk {
    cc_list_t node;
    struct cc_slab *slab;
    cc_buffer_t *buffer; /* The slab's. */
    char *address;       /* For the device. */
    char *host;          /* For the CPU, or null in GPU memory. */
    size_t bytes;
} cc_arena_chunk_t;

void cc_arena_init(cc_arena_t *arena, cc_context_t *context, ccomm_memory_kind_t kind);

/* Retires the slabs, since queued kernels may use them. The pieces need not have been freed. */
void cc_arena_finish(cc_arena_t *arena);

/* The piece is aligned to 128 bytes, and holds `contents`, or zeros if that is null. */
ccomm_status_t cc_arena_alloc(cc_arena_t *arena, size_t bytes, const void *contents,
                              uint64_t deadline, cc_arena_chunk_t *chunk);

/*
 * The same for what a kernel's handle leads to. Such a piece can end in quarantine, so it comes
 * from a small slab, which costs little to keep.
 */
ccomm_status_t cc_arena_alloc_state(cc_arena_t *arena, size_t bytes, const void *contents,
                                    uint64_t deadline, cc_arena_chunk_t *chunk);

/* Overwrites the start of a piece, as cc_buffer_write() does. */
ccomm_status_t cc_arena_write(const cc_arena_chunk_t *chunk, const void *contents, size_t bytes,
                              uint64_t deadline);

/*
 * Frees such a piece, but leaves its contents alone until CCOMM_QUARANTINED_CHANNELS more channels
 * have been closed. A stale handle thus finds its own closed channel, and not a new one.
 */
void cc_arena_quarantine(cc_arena_chunk_t *chunk);

/* Ignores a piece that was never allocated. If it is `usage`, its slab is never used again. */
void cc_arena_free(cc_arena_chunk_t *chunk, cc_usage_t usage);

#endif
