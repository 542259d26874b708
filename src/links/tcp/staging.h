/*
 * How the tcp link moves bytes between a socket and GPU memory: through chunks of pinned host
 * memory.
 *
 * The copier queues the copies and stores, in order, on one stream. Each returns a ticket, which is
 * a sequence number. When somebody awaits a ticket, the copier has the stream store it in pinned
 * memory, where the CPU can poll it without calling the driver. Ticket 0 is always reached. After a
 * failure nothing more is queued, so that no signal can follow a copy that was lost.
 *
 * Chunks come from two pools. An endpoint keeps a few small chunks, which are enough for any
 * transfer, and borrows large ones for speed. So a stalled peer cannot hold up another.
 */
#ifndef CC_LINKS_TCP_STAGING_H
#define CC_LINKS_TCP_STAGING_H

#include "base/list.h"
#include "links/link.h"
#include "links/merge.h"

/* A zeroed copier is closed. On the CPU it is never opened. */
typedef struct cc_copier {
    cc_stream_t *stream;
    /*
     * The stream stores tickets in `marker`. `marked` is the last whose store was queued, and
     * `reached` is the last that was seen there.
     */
    cc_buffer_t *marker;
    uint64_t marked;
    uint64_t reached;
    uint64_t next_check;
    uint64_t given_up_on;
    cc_copy_t *batch;
    size_t batched;
    cc_failure_t failure;
} cc_copier_t;

/* Does nothing if the copier is already open. */
ccomm_status_t cc_copier_open(cc_copier_t *copier, cc_device_t *device);
void cc_copier_close(cc_copier_t *copier, cc_usage_t usage);

/*
 * The first two return a ticket. Copies are collected so that adjacent ones can be merged. They
 * reach the stream at the next store or submit, or when their ticket is awaited.
 */
uint64_t cc_copier_copy(cc_copier_t *copier, cc_region_t *region, uint32_t chunk_id, void *to,
                        const void *from, size_t bytes);
uint64_t cc_copier_store(cc_copier_t *copier, cc_region_t *region, void *word, uint64_t value);
void cc_copier_submit(cc_copier_t *copier);

/*
 * Both return whether the ticket has been reached, without blocking. Only the second asks the
 * stream to store it, so a ticket that is only peeked at may never be reached.
 */
bool cc_copier_peek(cc_copier_t *copier, uint64_t ticket);
bool cc_copier_await(cc_copier_t *copier, uint64_t ticket);

/*
 * Blocks for a short time until the ticket is reached, and returns whether it was. A stream that
 * stays stuck is waited for only once.
 */
bool cc_copier_finish(cc_copier_t *copier, uint64_t ticket);

/* Returns whether an awaited ticket is outstanding. It also checks the stream for a failure. */
bool cc_copier_busy(cc_copier_t *copier, uint64_t now);

/* Returns the ticket of the last copy or store that touched the region. */
static inline uint64_t cc_copier_ticket_of(const cc_region_t *region)
{
    return (uintptr_t)region->link_data[CCOMM_LINK_TCP];
}

typedef struct cc_chunk {
    cc_list_t node;
    struct cc_chunk_pool *pool;
    char *data;
    char *device_data; /* The same bytes, at the address that the GPU uses. */
    uint32_t id;
    uint32_t bytes;
    uint32_t used;   /* When sending, how many bytes have been filled. */
    uint32_t frames; /* When sending, how many unsent frames have their payload here. */
    uint64_t ticket; /* The ticket of the last copy from or to this chunk. */
} cc_chunk_t;

typedef struct cc_chunk_pool {
    uint32_t chunk_bytes;
    uint32_t chunk_count;
    cc_list_t idle;
    cc_list_t slabs;
} cc_chunk_pool_t;

void cc_chunk_pool_init(cc_chunk_pool_t *pool, uint32_t chunk_bytes);

/* Frees the pool's memory. Every chunk must have been put back. The pool can grow again. */
void cc_chunk_pool_empty(cc_chunk_pool_t *pool, cc_usage_t usage);
ccomm_status_t cc_chunk_pool_grow(cc_chunk_pool_t *pool, cc_device_t *device);

/* Returns an idle chunk with which the device has finished, or null if there is none. */
cc_chunk_t *cc_chunk_pool_get(cc_chunk_pool_t *pool, cc_copier_t *copier);

/* Returns a chunk to its pool, and ignores null. */
void cc_chunk_pool_put(cc_chunk_t *chunk, cc_copier_t *copier);

#endif
