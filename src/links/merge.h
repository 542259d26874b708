/*
 * Merges many small copies into a few large ones, because a call to the GPU's driver costs
 * microseconds whatever its size.
 */
#ifndef CC_LINKS_MERGE_H
#define CC_LINKS_MERGE_H

#include "device/device.h"

typedef struct cc_copy {
    char *to;
    const char *from;
    uint64_t bytes; /* The length of each row. */
    /*
     * Identifies the two regions. Copies merge only if it is equal, because to the driver each
     * region is a separate allocation.
     */
    uint64_t regions;
    uint32_t rows;
    uint32_t to_pitch;
    uint32_t from_pitch;
    uint32_t original_index;
} cc_copy_t;

/*
 * Takes copies whose first four fields are set, and returns how many remain. Adjacent copies become
 * one, and evenly spaced ones become the rows of one. Their order changes only if no two targets
 * overlap.
 */
size_t cc_merge_copies(cc_copy_t *copies, size_t count);

/* Queues a merged copy, row by row if the driver refuses its pitches. */
ccomm_status_t cc_queue_copy(cc_stream_t *stream, const cc_copy_t *copy);

#endif
