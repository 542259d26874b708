/* The reader of the ring that kernels write marks to. <ccomm/device/impl/layout.h> has the format.
 */
#ifndef CC_CORE_TRACE_MARKS_H
#define CC_CORE_TRACE_MARKS_H

#include "core/trace/file.h"

/* Starts zeroed, but for the first two. */
typedef struct cc_marks {
    const uint64_t *ring;
    cc_trace_file_t *file;
    uint64_t position;
    uint64_t offset;     /* From the GPU's clock to the host's. */
    uint64_t measured;   /* When `offset` was, or 0. */
    uint64_t next_look;  /* When to look past a slot that stays empty. */
    uint64_t seen_ahead; /* The furthest mark that the last look found. */
    uint64_t given_up;   /* Slots before this position are awaited no longer. */
    void *tracks;        /* A tree, by place. */
} cc_marks_t;

/* Writes some of the marks that have arrived to the file. Returns false if there were none. */
bool cc_marks_drain(cc_marks_t *marks, bool is_closing);

void cc_marks_finish(cc_marks_t *marks);

#endif
