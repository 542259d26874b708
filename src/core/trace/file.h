/*
 * A trace's file: a JSON array in the Trace Event Format, which is whole after every commit, so
 * that a process which hangs or is killed leaves one that opens. Any thread may call these.
 */
#ifndef CC_CORE_TRACE_FILE_H
#define CC_CORE_TRACE_FILE_H

#include "base/log.h"
#include "base/settings.h"

typedef struct cc_trace_file cc_trace_file_t;

typedef enum cc_phase {
    CC_PHASE_INSTANT = 'i',
    CC_PHASE_BEGIN = 'B',
    CC_PHASE_END = 'E',
    CC_PHASE_SPAN = 'X',
} cc_phase_t;

enum {
    CC_EVENT_ARGS = 2
};

typedef struct cc_event {
    const char *name;
    cc_phase_t phase;
    uint32_t track;
    uint64_t time;     /* Of cc_now(). */
    uint64_t duration; /* Of a span. */
    struct {
        const char *name; /* Null if there is none. */
        uint64_t value;
    } args[CC_EVENT_ARGS];
} cc_event_t;

/* Makes a new file in CCOMM_TRACE_DIR, and that folder if need be. The logger outlives it. */
ccomm_status_t cc_trace_file_open(const cc_settings_t *settings, const cc_logger_t *logger,
                                  cc_trace_file_t **opened);
void cc_trace_file_close(cc_trace_file_t *file);

/* Names the file's tracks after a rank. The first call counts. */
void cc_trace_file_name_rank(cc_trace_file_t *file, int rank);

/* Never gives 0. */
uint32_t cc_trace_file_add_track(cc_trace_file_t *file, const char *name);

void cc_trace_file_write(cc_trace_file_t *file, const cc_event_t *event);

/* Records that `count` events of some kind are missing here. */
void cc_trace_file_note_loss(cc_trace_file_t *file, const char *name, uint64_t count);

void cc_trace_file_commit(cc_trace_file_t *file);

#endif
