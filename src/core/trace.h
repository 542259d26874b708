#ifndef CC_CORE_TRACE_H
#define CC_CORE_TRACE_H

#include "base/log.h"
#include "base/settings.h"
#include "device/device.h"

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

typedef struct cc_trace cc_trace_t;

/* Gives null without CCOMM_TRACE_DIR. The device and the logger outlive the trace. */
ccomm_status_t cc_trace_open(const cc_settings_t *settings, const cc_logger_t *logger,
                             cc_device_t *device, cc_trace_t **opened);

/* Writes what is left. Ignores null. */
void cc_trace_close(cc_trace_t *trace);

/* For the progress thread alone. The event's texts must be static. False if it was lost. */
bool cc_trace_record(cc_trace_t *trace, const cc_event_t *event);

/* The first call starts to take marks. */
ccomm_status_t cc_trace_take_marks(cc_trace_t *trace, ccomm_trace_t *handle);

void cc_trace_name_rank(cc_trace_t *trace, int rank);

uint32_t cc_trace_add_track(cc_trace_t *trace, const char *name);

#endif
