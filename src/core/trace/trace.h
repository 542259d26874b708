/*
 * A context's trace. The proxy and kernels only fill rings, and a thread of the trace's own writes
 * the file, so neither ever waits for a disk. What outruns that thread is counted as lost.
 */
#ifndef CC_CORE_TRACE_TRACE_H
#define CC_CORE_TRACE_TRACE_H

#include "core/trace/file.h"
#include "device/device.h"

typedef struct cc_trace cc_trace_t;

/* Gives null without CCOMM_TRACE_DIR. The device and the logger outlive the trace. */
ccomm_status_t cc_trace_open(const cc_settings_t *settings, const cc_logger_t *logger,
                             cc_device_t *device, cc_trace_t **opened);

/* Writes what is left. Ignores null. */
void cc_trace_close(cc_trace_t *trace);

cc_trace_file_t *cc_trace_file(cc_trace_t *trace);

/* For the progress thread alone. The event's texts must be static. False if it was lost. */
bool cc_trace_record(cc_trace_t *trace, const cc_event_t *event);

/* The first call starts to take marks. */
ccomm_status_t cc_trace_take_marks(cc_trace_t *trace, ccomm_trace_t *handle);

#endif
