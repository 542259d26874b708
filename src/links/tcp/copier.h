/*
 * The link's copies to and from GPU memory, in order on one stream. Work has a ticket, which the
 * stream stores in pinned memory when it gets there, but only once somebody waits for it. Ticket 0
 * is always reached. After a failure nothing more is queued, so no signal follows a lost copy.
 */
#ifndef CC_LINKS_TCP_COPIER_H
#define CC_LINKS_TCP_COPIER_H

#include "links/link.h"
#include "links/merge.h"

enum {
    CC_COPIER_BATCH = 256
};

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

#endif
