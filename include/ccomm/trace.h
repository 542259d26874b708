/*
 * With CCOMM_TRACE_DIR set, each context writes a timeline of its ports that Perfetto opens.
 * Kernels add to it with the marks of <ccomm/device/trace.h>.
 */
#ifndef CCOMM_TRACE_H
#define CCOMM_TRACE_H

#include <ccomm/context.h>

CCOMM_BEGIN_DECLS

/** What ccomm_trace_handle() calls. */
CCOMM_API ccomm_status_t ccomm_trace_handle_versioned(ccomm_context_t *context, int layout_version,
                                                      ccomm_trace_t *trace);

/**
 * Gives a kernel's handle to the context's trace, which is valid as long as the context. Without
 * CCOMM_TRACE_DIR the handle is zeros, and marks on it do nothing. With it, the first call
 * allocates, and on a GPU sets a thread polling for marks.
 */
static inline ccomm_status_t ccomm_trace_handle(ccomm_context_t *context, ccomm_trace_t *trace)
{
    return ccomm_trace_handle_versioned(context, CCOMM_LAYOUT_VERSION, trace);
}

CCOMM_END_DECLS

#endif
