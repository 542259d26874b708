/*
 * A context's trace. The proxy and kernels only fill rings, and a thread of the trace's own writes
 * the file, so neither of them ever waits for a disk. Events that outrun that thread are counted as
 * lost.
 */
#ifndef CC_CORE_TRACE_H
#define CC_CORE_TRACE_H

#include "base/log.h"
#include "base/settings.h"
#include "device/device.h"

/* The values are those of the Trace Event Format. */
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
    uint64_t time;     /* On the clock of cc_now(). */
    uint64_t duration; /* Only for a span. */
    struct {
        const char *name; /* Null if there is none. */
        uint64_t value;
    } args[CC_EVENT_ARGS];
} cc_event_t;

typedef struct cc_trace cc_trace_t;

/* Gives null without CCOMM_TRACE_DIR. The device and the logger outlive the trace. */
ccomm_status_t cc_trace_open(const cc_settings_t *settings, const cc_logger_t *logger,
                             cc_device_t *device, cc_trace_t **opened);

/* Writes the remaining events, and frees the trace. Ignores null. */
void cc_trace_close(cc_trace_t *trace);

/*
 * Only the progress thread may call this. The event's texts must be static. Returns false if the
 * ring was full, and the event is lost.
 */
bool cc_trace_record(cc_trace_t *trace, const cc_event_t *event);

/* Gives the handle by which kernels make marks. The first call allocates their ring. */
ccomm_status_t cc_trace_take_marks(cc_trace_t *trace, ccomm_trace_t *handle);

/* Names the file's process after a rank. Only the first call has an effect. */
void cc_trace_name_rank(cc_trace_t *trace, int rank);

/* Gives the number of a new track, which is never 0. */
uint32_t cc_trace_add_track(cc_trace_t *trace, const char *name);

#endif
