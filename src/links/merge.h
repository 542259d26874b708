/* A driver call costs microseconds whatever its size, so small copies go as few large ones. */
#ifndef CC_LINKS_MERGE_H
#define CC_LINKS_MERGE_H

#include "device/device.h"

typedef struct cc_copy {
    char *to;
    const char *from;
    uint64_t bytes;   /* Of each row. */
    uint64_t regions; /* Copies merge only if this is equal: the driver sees each region apart. */
    uint32_t rows;
    uint32_t to_pitch;
    uint32_t from_pitch;
    uint32_t original_index;
} cc_copy_t;

/*
 * Takes copies with their first four fields set, and returns how many remain. Adjacent ones become
 * one, and evenly spaced ones become rows. The order changes only if no two targets overlap.
 */
size_t cc_merge_copies(cc_copy_t *copies, size_t count);

/* Queues a merged copy, row by row if the driver refuses its pitches. */
ccomm_status_t cc_queue_copy(cc_stream_t *stream, const cc_copy_t *copy);

#endif
